"""Takes gradients from autograd: straight into the accumulators with one rank, through a reduction with several."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.partition.chunk import Chunk, Slot
from lightning_zero3.partition.gradients import Accumulators
from lightning_zero3.partition.reduction import Reducer, Round
from lightning_zero3.partition.store import Store
from lightning_zero3.partition.tensor import ShardedTensor, plain_gradient, set_plain_gradient


class Giver(Protocol):
    slot: Slot
    parameter: ShardedTensor

    def take_gradient(self) -> Tensor | None: ...


class Intake:
    def __init__(self, store: Store, accumulators: Accumulators) -> None:
        self.accumulators = accumulators
        self.hidden: set[Slot] = set()  # `p.grad` is None for these, so that an optimizer's own step passes them by.
        self.refusal: str | None = None  # If set, the error for a gradient that comes outside `backward`.
        self._team = store.team
        self._reducer = Reducer(store, accumulators) if store.team.size > 1 else None
        self._round: Round | None = None
        self._givers: Sequence[Giver] = ()

    @contextmanager
    def backward(self, givers: Sequence[Giver]) -> Iterator[None]:
        """On leaving, every gradient is averaged over the ranks. Collective."""
        if self._reducer is None:
            yield
            return
        self._begin_round(givers, [giver for giver in givers if giver.parameter.requires_grad])
        try:
            yield
            if self._round is None:
                self.collect(givers)
            else:
                self._finish_round()
        finally:
            self._round, self._givers = None, ()

    def arrive(self, giver: Giver) -> None:
        """Autograd has left a gradient in a parameter's own `grad`."""
        if self.refusal and self._reducer is not None and self._round is None:
            raise RuntimeError(self.refusal)
        self.receive(giver)

    def receive(self, giver: Giver) -> None:
        """Take a parameter's own `grad`, if it can go now."""
        gradient = plain_gradient(giver.parameter)
        if gradient is None or (gradient.is_sparse and not self.has_sum(giver.slot)):
            return
        with torch.no_grad():
            if self._round is not None:
                self._round.offer(giver.slot, giver.take_gradient())  # type: ignore[arg-type]
            elif self._reducer is None and (not gradient.requires_grad or self.has_sum(giver.slot)):
                self.accumulators.add(giver.slot, giver.take_gradient())  # type: ignore[arg-type]

    def collect(self, givers: Sequence[Giver]) -> None:
        """Take the gradients that came outside `backward`. Collective."""
        waiting = [giver for giver in givers if plain_gradient(giver.parameter) is not None]
        if self._reducer is None:
            for giver in waiting:
                self.receive(giver)
        elif any(self._team.meet("the use of the gradients", bool(waiting))):
            self._begin_round(givers, [giver for giver in waiting if not _is_sparse(giver)])
            self._finish_round()

    def has_sum(self, slot: Slot) -> bool:
        return slot in (self.accumulators.sums if self._round is None else self._round.had_gradient)

    def make_readable(self, giver: Giver) -> bool:
        """Bring a gradient into one place, if that needs no other rank or the ranks are bound to be in step."""
        if self._round is not None and not torch_private.in_backward():
            self._finish_round()  # An overridden `LightningModule.backward` looks at its result.
        if self._round is not None:
            return giver.slot not in self._round.had_gradient and giver.slot not in self._round.arrived
        if plain_gradient(giver.parameter) is not None and self.has_sum(giver.slot):
            self.receive(giver)
            return self._reducer is None
        return True

    def shows_sum(self, slot: Slot) -> bool:
        """Whether `p.grad` is the accumulator."""
        return self.has_sum(slot) and slot not in self.hidden

    def _begin_round(self, givers: Sequence[Giver], candidates: Sequence[Giver]) -> None:
        assert self._reducer is not None
        slots: Mapping[Chunk, list[Slot]] = {giver.slot.chunk: [] for giver in givers}
        for giver in givers:
            slots[giver.slot.chunk].append(giver.slot)
        self._round = self._reducer.begin(slots, (giver.slot for giver in candidates))
        self._givers = givers

    def _finish_round(self) -> None:
        assert self._reducer is not None and self._round is not None
        for giver in self._givers:
            self.receive(giver)
        finished, self._round = self._round, None
        with torch.no_grad():
            if finished.finish(has_sparse=any(map(_is_sparse, self._givers))):
                self._average_sparse()
        self._reducer.learn(finished)

    def _average_sparse(self) -> None:
        """Sparse gradients are small, and some optimizers need them sparse, so every rank keeps the whole average."""
        own = {
            giver.slot.number: _to_parts(plain_gradient(giver.parameter)) for giver in self._givers if _is_sparse(giver)
        }
        everyones = self._team.meet("the averaging of sparse gradients", own)
        for giver in self._givers:
            parameter, number = giver.parameter, giver.slot.number
            if parts := [_from_parts(theirs[number], parameter) for theirs in everyones if number in theirs]:
                average = sum(parts[1:], parts[0]).coalesce() / self._team.size
                set_plain_gradient(parameter, None)
                if (dense := parameter.grad) is None:
                    set_plain_gradient(parameter, average)
                else:
                    dense.add_(average)


def _is_sparse(giver: Giver) -> bool:
    return (gradient := plain_gradient(giver.parameter)) is not None and gradient.is_sparse


def _to_parts(gradient: Any) -> tuple[Tensor, Tensor]:
    gradient = gradient.coalesce()
    return gradient.indices().cpu(), gradient.values().cpu()


def _from_parts(parts: tuple[Tensor, Tensor], like: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(*parts, like.shape, device=like.device, check_invariants=False)
