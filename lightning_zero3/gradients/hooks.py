"""Takes gradients from autograd: straight into the accumulators with one rank, through a reduction with several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.gradients.assigned import AssignedGradients
from lightning_zero3.gradients.local import LocalSums
from lightning_zero3.gradients.reduction import BackwardReduction, Reducer
from lightning_zero3.shards.chunk import Chunk, Slot
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.tensor.sharded import ShardedTensor, plain_gradient, set_plain_gradient
from lightning_zero3.tensor.view import flat_in_order_of, shown_in

_MOST_WAITING_BYTES = 64 << 20


class GradientOwner(Protocol):
    slot: Slot
    parameter: ShardedTensor

    def take_gradient(self) -> Tensor | None: ...
    def set_gradient(self, value: Tensor | None) -> None: ...


class GradientHooks:
    def __init__(self, store: ShardStore, accumulators: Accumulators) -> None:
        self.accumulators, self.assigned = accumulators, AssignedGradients(accumulators)
        self.hidden: set[Slot] = set()  # `p.grad` is None for these, so that an optimizer's own step passes them by.
        self.refusal: str | None = None  # If set, the error for a gradient that comes outside `backward`.
        self._world, self._workspace = store.world, store.workspace
        self._reducer = Reducer(accumulators) if store.world.size > 1 else None
        self._reduction: BackwardReduction | None = None
        self.local, self._is_deferring = LocalSums(accumulators), False
        self.owners: dict[Slot, GradientOwner] = {}  # The parameters that are sharded now, in the order of their slots.
        # Resident parameters' gradients wait to be added together, which takes far less Python than one by one.
        self._waiting: dict[Chunk, list[GradientOwner]] = {}
        self._waiting_bytes, self._current_stream = 0, store.streams.current
        self._stream: object = None  # That of a lone rank's backward, while it runs. Gradients on others do not wait.

    @contextmanager
    def backward(self, syncs: bool) -> Iterator[None]:
        """On leaving, the gradients are averaged over the ranks. Unless it `syncs`, that may wait. Collective."""
        self._workspace.close()
        self.assigned.check_copies()
        self.assigned.find_shared()
        if self._reducer is None:
            outer, self._stream = self._stream, self._current_stream()
            try:
                yield
            finally:
                self._stream = outer
                self._add_waiting()
            return
        self._begin_reduction([owner for owner in self.owners.values() if owner.parameter.requires_grad], syncs)
        self._is_deferring = self._reduction is None
        try:
            yield
            if self._reduction is not None:
                self._finish_reduction()
            elif not self._is_deferring:
                self.collect("the gradients that backward has left")
            self.assigned.hand_back()
        finally:
            self._reduction, self._is_deferring = None, False

    def arrive(self, owner: GradientOwner) -> None:
        """Autograd has left a gradient in a parameter's own `grad`."""
        if self.refusal and self._reducer is not None and self._reduction is None and not self._is_deferring:
            raise RuntimeError(self.refusal)
        if self._reducer is None:  # An optimizer's own step may run backward by itself.
            self._workspace.close()
        self.assigned.find_shared()
        if owner.slot in self.assigned.shared:
            return
        chunk = owner.slot.chunk
        if not chunk.weight.is_exposed or self._stream is None or self._stream != self._current_stream():
            self.receive(owner)
            return
        self._waiting.setdefault(chunk, []).append(owner)
        self._waiting_bytes += owner.slot.span.numel * chunk.dtype.itemsize
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self._add_waiting()

    def receive(self, owner: GradientOwner) -> None:
        """Take a parameter's own `grad`, if it can go now."""
        gradient, has_local_sum = plain_gradient(owner.parameter), owner.slot in self.local.sums
        if has_local_sum and self._reduction is not None:
            if gradient is not None:
                self.local.add(owner.slot, owner.take_gradient())  # type: ignore[arg-type]
            self._reduction.offer(owner.slot, self.local.pop(owner.slot))  # type: ignore[arg-type]
            return
        if gradient is None or (gradient.is_sparse and not self.has_sum(owner.slot) and not has_local_sum):
            return
        if self._is_deferring:
            self.local.add(owner.slot, owner.take_gradient())  # type: ignore[arg-type]
        elif self._reduction is not None:
            self._reduction.offer(owner.slot, owner.take_gradient())  # type: ignore[arg-type]
        elif self._reducer is None and (not gradient.requires_grad or self.has_sum(owner.slot)):
            self.accumulators.add(owner.slot, owner.take_gradient())  # type: ignore[arg-type]

    def collect(self, what: str, message: Callable[[], Any] = lambda: None) -> Sequence[Any]:
        """Take the gradients that `backward` has not. Call it before they are used for `what`. Collective.

        Returns each rank's `message()` from after that. It is not our business: sending it here saves an exchange.
        """
        self._workspace.close()
        self.assigned.find_shared()
        waiting = [owner for owner in self.owners.values() if plain_gradient(owner.parameter) is not None]
        if self._reducer is None:
            for owner in waiting:
                self.receive(owner)
            return [message()]
        waiting += [self.owners[slot] for slot in self.local.sums]
        own = (True, None) if waiting else (False, message())
        have_any, messages = zip(*self._world.exchange(what, own), strict=True)
        if not any(have_any):
            return messages
        self._begin_reduction([owner for owner in waiting if not _is_sparse(owner)], syncs=True)
        self._finish_reduction()
        return self._world.exchange(what, message())

    def has_sum(self, slot: Slot) -> bool:
        return slot in (self.accumulators.sums if self._reduction is None else self._reduction.had_gradient)

    def make_readable(self, owner: GradientOwner) -> bool:
        """Bring a gradient into one place, if that needs no other rank or the ranks are bound to be in step."""
        if self._reduction is not None and not torch_private.in_backward():
            self._finish_reduction()  # An overridden `LightningModule.backward` looks at its result.
            self.assigned.hand_back()
        if (total := self.local.pop(owner.slot)) is not None:  # It becomes an ordinary gradient, as under DDP.
            parameter, latest = owner.parameter, owner.take_gradient()
            total = total.to(parameter.device) if latest is None else total.to(parameter.device).add_(latest)
            set_plain_gradient(parameter, shown_in(total.to(parameter.dtype), parameter))
            self.assigned.note(owner.slot, parameter)  # The reader may keep it.
        if self._reduction is not None:
            return owner.slot not in self._reduction.had_gradient and owner.slot not in self._reduction.arrived
        if plain_gradient(owner.parameter) is not None and (self.has_sum(owner.slot) or self._is_waiting(owner)):
            self.receive(owner)
            return self._reducer is None
        return True

    def shows_sum(self, slot: Slot) -> bool:
        """Whether `p.grad` is the accumulator."""
        return self.has_sum(slot) and slot not in self.hidden

    def _is_waiting(self, owner: GradientOwner) -> bool:
        return owner in self._waiting.get(owner.slot.chunk, ())

    def _add_waiting(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        for chunk, owners in waiting.items():
            gradients = {}
            for owner in owners:
                if (gradient := plain_gradient(owner.parameter)) is not None:
                    if gradient.is_sparse or gradient.requires_grad:
                        self.receive(owner)
                    else:
                        set_plain_gradient(owner.parameter, None)
                        is_flat = gradient.stride() == (1,)  # As biases and norms are, which is most parameters.
                        gradients[owner.slot] = gradient if is_flat else flat_in_order_of(owner.parameter, gradient)
            if gradients:
                self.accumulators.add_together(chunk, gradients)

    def _begin_reduction(self, candidates: Sequence[GradientOwner], syncs: bool) -> None:
        assert self._reducer is not None
        slots: dict[Chunk, list[Slot]] = {}
        for slot in self.owners:
            slots.setdefault(slot.chunk, []).append(slot)
        trainable = [owner.slot for owner in candidates]
        # A gradient cannot be read while part of it is an average and part is local.
        may_defer = not syncs and not self.accumulators.sums and self.local.would_fit(self.owners, trainable)
        self._reduction = self._reducer.begin(slots, trainable, may_defer, bool(self.local.sums))

    def _finish_reduction(self) -> None:
        assert self._reducer is not None and self._reduction is not None
        for owner in self.owners.values():
            self.receive(owner)
        finished, self._reduction = self._reduction, None
        own = any(map(_is_sparse, self.owners.values())), {slot.number for slot in self.assigned.shared}
        with torch.no_grad():
            has_sparse, shared = zip(*finished.finish(own), strict=True)
            self.assigned.keep_only(set.intersection(*shared))
            if any(has_sparse):
                self._average_sparse()
        self._reducer.learn(finished)

    def _average_sparse(self) -> None:
        """Sparse gradients are small, and some optimizers need them sparse, so every rank keeps the whole average."""
        own = {
            owner.slot.number: _to_parts(plain_gradient(owner.parameter))
            for owner in self.owners.values()
            if _is_sparse(owner)
        }
        everyones = self._world.exchange("the averaging of sparse gradients", own)
        for owner in self.owners.values():
            parameter, number = owner.parameter, owner.slot.number
            if parts := [_from_parts(theirs[number], parameter) for theirs in everyones if number in theirs]:
                average = sum(parts[1:], parts[0]).coalesce() / self._world.size
                set_plain_gradient(parameter, None)
                if (dense := parameter.grad) is None:
                    set_plain_gradient(parameter, average)
                else:
                    dense.add_(average)


def _is_sparse(owner: GradientOwner) -> bool:
    return (gradient := plain_gradient(owner.parameter)) is not None and gradient.is_sparse


def _to_parts(gradient: Any) -> tuple[Tensor, Tensor]:
    gradient = gradient.coalesce()
    return gradient.indices().cpu(), gradient.values().cpu()


def _from_parts(parts: tuple[Tensor, Tensor], like: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(*parts, like.shape, device=like.device, check_invariants=False)
