"""Lends an optimizer's own step ordinary tensors, where a lone rank has them on its device.

Masters and gradients are copies, made and stored for many neighbours at once. State is lent where it lies. Sharded
aliases find the same memory through the workspace, and the loan ends when that closes. A view that outlasts it becomes
a sharded one, as if it had been taken of a sharded tensor.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.model.parameter import BoundParameter
from lightning_zero3.ops.master import Master, master_dtype
from lightning_zero3.shards.backings import InBuffer
from lightning_zero3.storage.tiers import Role
from lightning_zero3.tensor.layout import Span, runs_of
from lightning_zero3.tensor.sharded import ShardedTensor, plain_gradient, set_plain_gradient
from lightning_zero3.tensor.source import Source
from lightning_zero3.tensor.unwrapped import Lent, Unwrapped, place_of, shard_views


class Lender:
    def __init__(self, optimizer: torch.optim.Optimizer, hooks: GradientHooks) -> None:
        self._optimizer, self._hooks, self._store = optimizer, hooks, hooks.accumulators.store
        self._keeps_views = False  # Finding them takes longer than a loan saves.

    def lend(self, bound: Iterable[BoundParameter]) -> None:
        """Call while the parameters show their masters, and the workspace is open."""
        if self._store.world.size > 1 or self._store.has_other_readers or self._keeps_views:
            return
        members = sorted(dict.fromkeys(filter(self._can_lend, bound)), key=lambda item: item.slot.number)
        nbytes = sum(2 * item.slot.span.numel * item.parameter.itemsize for item in members)
        if not members or not self._store.workspace.can_lend(nbytes):
            return
        runs: list[_Run] = []
        states: list[tuple[Unwrapped, Lent]] = []
        slots = [item.slot for item in members]
        with ExitStack() as ending, torch.no_grad():
            ending.enter_context(self._store.steady)
            ending.callback(self._take_back, runs, states)
            for run, span in runs_of([slot.span for slot in slots], [slot.chunk for slot in slots]):
                runs.append(_Run(members[run], span, self._hooks))
            for tensor, values in self._state_at_hand(members):
                states.append((Unwrapped(tensor, lent := Lent(values)), lent))
            for each in runs:  # Last, since it waits for backward, which has hidden all the Python before it.
                each.copy_gradients()
            self._store.workspace.begin_loan(ending.pop_all().close)

    def _can_lend(self, item: BoundParameter) -> bool:
        chunk, parameter = item.slot.chunk, item.parameter
        return (
            self._hooks.shows_sum(item.slot)
            and plain_gradient(parameter) is None
            and parameter.zero3_plain_class is nn.Parameter
            and parameter.zero3_source.backing is item.backing
            and item.backing.uses_workspace
            and parameter.is_floating_point()
            and not chunk.lacks_master
            and all(buffer.is_resident for buffer in (*chunk.buffers, self._hooks.accumulators.buffers[chunk]))
        )

    def _state_at_hand(self, members: Iterable[BoundParameter]) -> Iterator[tuple[ShardedTensor, Tensor]]:
        for item in members:
            state = self._optimizer.state.get(item.parameter)
            for value in state.values() if isinstance(state, dict) else ():
                backing = value.zero3_source.backing if type(value) is ShardedTensor else None
                if type(backing) is InBuffer and backing.is_at_hand(value.dtype, value.device):
                    yield value, backing.fetch(value.dtype, value.device)

    @torch.no_grad()
    def _take_back(self, runs: Sequence["_Run"], states: Sequence[tuple[Unwrapped, Lent]]) -> None:
        for run in runs:
            run.store()
        sources: dict[Lent, Source] = {}
        for run in runs:
            sources |= run.restore()
        for unwrapped, lent in states:
            if (assigned := unwrapped.restore()) is not None:
                unwrapped.tensor.data = assigned
            elif lent.has_views:
                sources[lent] = unwrapped.source
        if sources:
            self._keeps_views = True
            shard_views(sources)


class _Run:
    """The loan of some neighbours' masters and gradients."""

    def __init__(self, members: Sequence[BoundParameter], span: Span, hooks: GradientHooks) -> None:
        self._members, self._span = members, span
        self._accumulators, self._chunk = hooks.accumulators, members[0].slot.chunk
        for buffer in self._chunk.buffers:
            self._chunk.store.reader.wait(buffer)
        self._masters = torch.empty_like(self._master().weight, dtype=master_dtype(self._chunk.dtype))
        self._accumulators.kernels.copy_master(Master(self._masters), self._master())
        self._gradients, self._has_gradients = torch.empty_like(self._masters), False
        self._loans = [self._lend(item) for item in members]

    def copy_gradients(self) -> None:
        self._accumulators.copy_into(self._gradients, [item.slot for item in self._members])
        self._has_gradients = True

    def store(self) -> None:
        copy = partial(self._accumulators.kernels.copy_master, self._master(), Master(self._masters))
        self._chunk.store.change_now(copy, self._chunk.buffers)
        if self._has_gradients:  # An error may have come first.
            self._accumulators.replace([item.slot for item in self._members], self._gradients)

    def restore(self) -> dict[Lent, Source]:
        """Make the parameters sharded, with what the step has assigned to them. Return the values that have views."""
        viewed, workspace = {}, self._chunk.store.workspace
        for item, (unwrapped, master, gradient, place) in zip(self._members, self._loans, strict=True):
            workspace.forget(item.slot)
            workspace.forget((Role.GRADIENTS, item.slot))
            shown, assigned = plain_gradient(item.parameter), unwrapped.restore()
            if type(shown) is not Tensor or shown.is_sparse or place_of(shown) != place:
                item.set_gradient(shown)
            else:
                del shown
                if gradient.has_views:
                    viewed[gradient] = self._accumulators.source(item.slot)
            if assigned is not None:
                item.assign(assigned)
            elif master.has_views:
                viewed[master] = item.parameter.zero3_source
        return viewed

    def _lend(self, item: BoundParameter) -> tuple[Unwrapped, Lent, Lent, object]:
        start, workspace = item.slot.span.start - self._span.start, self._chunk.store.workspace
        part = slice(start, start + item.slot.span.numel)
        master, gradient = Lent(self._masters[part]), Lent(self._gradients[part])
        item.parameter.zero3_source.release_copies()
        workspace.lend(item.slot, master.values)
        workspace.lend((Role.GRADIENTS, item.slot), gradient.values)
        unwrapped = Unwrapped(item.parameter, master)
        set_plain_gradient(item.parameter, shown := gradient.shown_as(item.parameter))
        return unwrapped, master, gradient, place_of(shown)

    def _master(self) -> Master:
        return Master(*(buffer.view(self._span) for buffer in self._chunk.buffers))
