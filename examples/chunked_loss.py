"""A language model's loss without all of its logits: at 65,536 tokens and 128,256 words, they would take 100 GB."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def chunked_loss(model: nn.Module, tokens: Tensor, chunk_tokens: int) -> Tensor:
    """Return the mean loss of predicting each next token. Backward computes each chunk's logits again."""
    head, states = model.get_output_embeddings(), model.get_decoder()(tokens, use_cache=False).last_hidden_state

    def summed(states: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(head(states.to(head.weight.dtype)).float(), targets, reduction="sum")

    targets = nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)  # Ignored. Slicing the states would copy them.
    chunks = zip(states.flatten(0, 1).split(chunk_tokens), targets.flatten().split(chunk_tokens), strict=True)
    return sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks) / tokens[:, 1:].numel()


@torch.no_grad()
def require_plain_head(model: nn.Module, tokens: Tensor) -> None:
    """Refuse a model whose loss is more than its head on its decoder's last states, as Gemma 2's and Granite's is."""
    head, few = model.get_output_embeddings(), tokens[:1, :8]
    outputs = model(few, labels=few, output_hidden_states=True)
    if not torch.equal(head(outputs.hidden_states[-1].to(head.weight.dtype)).float(), outputs.logits.float()):
        why = "scales or caps its logits"
    elif outputs.get("aux_loss") is not None:
        why = "adds a loss for its routers"
    elif "last_hidden_state" not in model.get_decoder()(few, use_cache=False):
        why = "has no decoder apart from its head"
    else:
        return
    raise ValueError(f"This model {why}, so its loss cannot be taken in chunks. Set `loss_chunk` to 0.")
