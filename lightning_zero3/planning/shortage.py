"""Adds to an out-of-memory error what was large, and the remedy."""

import math
import re
from collections.abc import Iterable, Iterator

from torch import Tensor

from lightning_zero3.planning.demand import Size
from lightning_zero3.storage.sizes import format_bytes
from lightning_zero3.storage.tiers import Tier

_REQUEST = re.compile(r"Tried to allocate ([\d.]+) ([KMG])iB")
_LEAST_VOCABULARY = 1000


def explain(message: str, size: Size, weights: Iterable[Tensor], tier: Tier | None, host_bytes: int) -> str:
    """`size` is the batch's, `tier` the user's `offload_activations`, and `host_bytes` what has gone there."""
    tokens, rows = size[1] * max(size[2], 1), max((len(weight) for weight in weights if weight.ndim == 2), default=0)
    if rows >= _LEAST_VOCABULARY and any(_is_request_for(tokens * rows * itemsize, message) for itemsize in (2, 4)):
        return (
            f"That is the size of this batch's logits, {tokens:,} tokens by {rows:,} classes, of which a loss keeps "
            "several copies. Compute the loss in chunks of tokens."
        )
    offloaded = f", although {format_bytes(host_bytes)} of them are on the host" if host_bytes else ""
    return f"The batch's activations do not fit{offloaded}. Use {', '.join(_remedies(size, tier, host_bytes))}."


def _is_request_for(nbytes: int, message: str) -> bool:
    """A shifted loss has a token fewer in each sequence, and the message rounds."""
    match = _REQUEST.search(message)
    return match is not None and math.isclose(float(match[1]) * 1024 ** " KMG".index(match[2]), nbytes, rel_tol=0.02)


def _remedies(size: Size, tier: Tier | None, host_bytes: int) -> Iterator[str]:
    yield "activation checkpointing if it is off"  # A call of `checkpoint` leaves no mark on the model.
    if tier is Tier.DEVICE or (tier is None and not host_bytes):
        yield '`offload_activations="cpu"`'
    if size[1] == 1:  # One sample cannot be split into batches.
        yield "a shorter sequence or smaller input, or a larger GPU"
    else:
        yield "or a smaller batch with `accumulate_grad_batches`"
