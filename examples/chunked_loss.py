"""A language model's loss without all of its logits: at 65,536 tokens and 128,256 words, they would take 100 GB."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def chunked_loss(model: nn.Module, tokens: Tensor, chunk_tokens: int) -> Tensor:
    """Return the mean loss of predicting each next token. Backward computes each chunk's logits again."""
    head, states = model.get_output_embeddings(), model.get_decoder()(tokens, use_cache=False).last_hidden_state

    def summed(states: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(head(states).float(), targets, reduction="sum")

    targets = nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)  # Ignored. Slicing the states would copy them.
    chunks = zip(states.flatten(0, 1).split(chunk_tokens), targets.flatten().split(chunk_tokens), strict=True)
    return sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks) / tokens[:, 1:].numel()


@torch.no_grad()
def require_plain_head(model: nn.Module, tokens: Tensor) -> None:
    """Refuse a model that does more than apply its head to its last states, as Gemma 2 and Granite do."""
    outputs = model(tokens[:1, :8], output_hidden_states=True)
    logits = model.get_output_embeddings()(outputs.hidden_states[-1])
    if not torch.equal(logits.float(), outputs.logits.float()):
        raise ValueError(
            "This model scales or caps its logits, which the chunked loss does not. Set `loss_chunk` to 0."
        )
