"""Where each parameter's elements are in the flat tensors of DeepSpeed's ranks. All pure.

At stages 1 and 2 a group is one vector, cut among the ranks. At stage 3 each parameter is cut, and a rank has its
pieces of a sub-group end to end. Either way there is one flat tensor for each rank and each entry of `param_shapes`.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from lightning_zero3.tensor.layout import Span

Parts = list[tuple[int, Span]]  # In the parameter's order: a rank, and a span of its flat tensor.


class MisfitError(ValueError):
    pass


def cut_as_one(numels: Sequence[int], paddings: Sequence[int], lengths: Sequence[int]) -> Iterator[Parts]:
    """Yield each parameter's parts at stages 1 and 2. `paddings` follow the parameters; `lengths` are per rank."""
    needed = sum(numels) + sum(paddings)
    if len(paddings) != len(numels) or not needed <= sum(lengths) < needed + 2 * len(lengths):
        raise MisfitError(f"the ranks have {sum(lengths):,} elements of a group that has {needed:,}")
    shards = [Span(stop - length, stop) for length, stop in zip(lengths, accumulate(lengths), strict=True)]
    start = 0
    for numel, padding in zip(numels, paddings, strict=True):
        spans = [Span(start, start + numel).relative_to(shard) for shard in shards]
        yield [(rank, span) for rank, span in enumerate(spans) if span.numel]
        start += numel + padding


def cut_one_by_one(numels: Sequence[int], lengths: Sequence[int]) -> Iterator[Parts]:
    """Yield each parameter's parts at stage 3, where every parameter is cut evenly among the ranks."""
    size = len(lengths)
    if set(lengths) != {needed := shard_numel(numels, size)}:
        raise MisfitError(f"the ranks have {sorted(set(lengths))} elements each where they should have {needed}")
    start = 0
    for numel in numels:
        each = shard_numel([numel], size)
        counts = [min(each, numel - rank * each) for rank in range(size)]
        yield [(rank, Span(start, start + count)) for rank, count in enumerate(counts) if count > 0]
        start += each


def shard_numel(numels: Sequence[int], size: int) -> int:
    """Return the number of elements in each rank's flat tensor at stage 3."""
    return sum(-(-numel // size) for numel in numels)


def before_round_robin(names: Sequence[str], size: int) -> list[str]:
    """Restore the order of a group's parameters, which `round_robin_gradients` saves sorted by their rank."""
    dealt = sorted(range(len(names)), key=lambda index: index % size)
    return [name for _, name in sorted(zip(dealt, names, strict=True))]
