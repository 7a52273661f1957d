"""Attaches to the user's optimizer, which stays the object that Lightning, schedulers and the rate finder see.

Its own `step` always runs, with its hooks. The fused route first takes the parameters that it can, inside the
closure, and hides their gradients; the optimizer then finds only the others to update. That closure is put in by a
hook of the class's `step`, so a wrapper around it may still edit the gradients or skip the update.

A subclass's `step` could do anything, so it runs as an unknown optimizer's does. If it gets to the step that it
inherits, the fused route takes over there. So it does where a wrapper gets to the step of an optimizer inside it.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from lightning_zero3 import torch_private
from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.model.parameter import BoundParameter, binding_of, bindings_of
from lightning_zero3.ops.master import REST_DTYPE
from lightning_zero3.optim import unfused
from lightning_zero3.optim.fused import FusedStep
from lightning_zero3.optim.inner import InnerOptimizers
from lightning_zero3.optim.known import calls_closure_first, recipe_for
from lightning_zero3.optim.lending import Lender
from lightning_zero3.planning.planner import FixedPlanner
from lightning_zero3.planning.working_memory import WorkingMemory
from lightning_zero3.shards.chunk import InSlot, Slot
from lightning_zero3.storage.tiers import HOST, Role
from lightning_zero3.storage.waits import Cause, waiting_for
from lightning_zero3.tensor.sharded import Bindable, ShardedTensor, on_host, plain_gradient, refusing_pointers, wrap
from lightning_zero3.torch_private import compiler

Args = tuple[Any, ...]
Keywords = dict[str, Any]

optimizers_in_use: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # To find a parameter's state by.


@compiler.never_compiled
class OffloadOptimizer:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        fuse: Callable[[torch.optim.Optimizer], FusedStep | None],
        hooks: GradientHooks,
        planner: FixedPlanner,
        working: WorkingMemory,
    ) -> None:
        """`fuse` gives None for an optimizer that we do not know."""
        self.optimizer, self._fuse, self._hooks = optimizer, fuse, hooks
        self._fused, self._inner = fuse(optimizer), InnerOptimizers(self._fuse_inner)
        self._planner, self._working = planner, working
        self._store = hooks.accumulators.store
        self._own_step_context, self._workspace_context = ExitStack(), ExitStack()  # The second is inside the first.
        self._lender, self._stepped_by_itself, self._has_stepped = Lender(optimizer, hooks), False, False
        self._overridden_step = vars(optimizer).get("step")  # A scheduler's wrapper, usually.
        own_step = optimizer.step

        @wraps(getattr(own_step, "__func__", own_step))
        def step(_: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            return own_step(*args, **kwargs) if self._store.closed else self._step(own_step, *args, **kwargs)

        self._step_method = optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
        if getattr(optimizer.zero_grad, "__func__", None) is torch.optim.Optimizer.zero_grad:
            optimizer.zero_grad = self._zero_grad  # type: ignore[method-assign]
        self._step_hooks = []
        self._fuses_at_once = self._fused is not None and not self._fused.is_overridden
        self._taken: list[Slot] = []  # By the fused route, within an inherited step or an inner optimizer's.
        if self._fuses_at_once:
            before, after = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
            self._step_hooks = [before(self._before_own_step), after(self._after_own_step)]
        self._own_load, self._serves_loading = optimizer.load_state_dict, False
        self._take_over_state()
        unfused.widen_first_state(self._store, optimizer, self._bound())
        optimizers_in_use.add(optimizer)

    def needs(self, sums_gradients: bool) -> Counter[Role]:
        """Return the bytes that the first step will add to the optimizer's tier. Unknown optimizers may add more."""
        needs = Counter[Role]()
        missing = self._fused.missing_itemsizes() if self._fused and self._fuses_at_once else {}
        for chunk in {bound.slot.chunk for bound in self._bound() if bound.parameter.requires_grad}:
            per_byte = self._store.allocator.footprint(chunk.layout, 1, Role.STATE)
            gradient_dtype = self._hooks.accumulators.sum_dtype(chunk) if sums_gradients else chunk.dtype
            needs[Role.GRADIENTS] += per_byte * gradient_dtype.itemsize
            needs[Role.MASTERS] += per_byte * REST_DTYPE[chunk.dtype].itemsize if chunk.lacks_master else 0
            needs[Role.STATE] += per_byte * missing.get(chunk, 0)
        return needs

    @property
    def is_all_fused(self) -> bool:
        return self._fused is not None and len(self._fused.covers()) == len(self.optimizer.param_groups)

    def describe(self) -> str:
        """Say which route each group takes, and why."""
        name, numbers = type(self.optimizer).__name__, set(range(len(self.optimizer.param_groups)))
        slower = "on whole copies of its tensors, which is slower than a fused one"
        if self._fused is None:
            told = f"lightning-zero3 has no kernel for {name}, so it takes its own step {slower}."
            may_wrap = not type(self.optimizer).__module__.startswith("torch.")
            return told + " Any of torch's that it wraps are fused, if there is a kernel for them." * may_wrap
        where = "" if self._fuses_at_once else " where it calls the one that it inherits"
        told = f"lightning-zero3 fuses {name}'s step{where}."
        if isinstance(self.optimizer, torch.optim.Muon):
            told += " It runs on the device, wherever its state is, so `update_route` has no effect on it."
        if others := sorted(numbers - self._fused.covers()):
            told += f" No kernel covers the options of groups {others}, so they take its own step {slower}."
        return told

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As the optimizer's own, which would cast all state to its parameter's dtype and device. Collective."""
        self._store.workspace.close()
        parameters = {
            number: parameter
            for saved, group in zip(state_dict.get("param_groups", ()), self.optimizer.param_groups, strict=False)
            for number, parameter in zip(saved["params"], group["params"], strict=False)
        }

        def keep_on_host(value: Any, parameter: Tensor | None) -> Any:
            if isinstance(parameter, Bindable) and unfused.is_per_element(value, parameter):
                if isinstance(value, ShardedTensor):  # Its values stay in their file until their turn comes.
                    return wrap(value.zero3_source, value, parameter.device)
                return on_host(value.to(HOST), parameter.device, "loaded optimizer state")
            return value.clone() if isinstance(value, Tensor) else value  # Not a view of the mapped file.

        if "state" in state_dict:
            state = {
                number: {key: keep_on_host(value, parameters.get(number)) for key, value in entries.items()}
                if isinstance(entries, dict)
                else entries
                for number, entries in state_dict["state"].items()
            }
            state_dict = state_dict | {"state": state}
        with unfused.showing_masters(self._bound()):
            self._own_load(state_dict)
        self._take_over_state(after_load=True)

    def serve_loading(self) -> None:
        """Take over the optimizer's `load_state_dict` too, for programs that call it themselves."""
        load = wraps(self._own_load)(lambda state_dict: self.load_state_dict(state_dict))
        self.optimizer.load_state_dict, self._serves_loading = load, True  # type: ignore[method-assign]

    def detach(self) -> None:
        """Give the optimizer its own step back. Its state stays sharded, and shows the host as its device."""
        optimizers_in_use.discard(self.optimizer)
        for fused in filter(None, (self._fused, *self._inner.fused.values())):
            fused.close()
        for hook in self._step_hooks:
            hook.remove()
        if vars(self.optimizer).get("zero_grad") == self._zero_grad:
            del self.optimizer.zero_grad
        if self._serves_loading:
            del self.optimizer.load_state_dict
        if vars(self.optimizer).get("step") is self._step_method:  # Otherwise it was wrapped again, and stays idle.
            del self.optimizer.step
            if self._overridden_step is not None:
                self.optimizer.step = self._overridden_step  # type: ignore[method-assign]
        for state in (state for each in (self.optimizer, *self._inner.fused) for state in each.state.values()):
            for key, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, ShardedTensor):
                    state[key] = wrap(value.zero3_source, value, HOST)

    def _zero_grad(self, set_to_none: bool = True) -> None:
        """As the optimizer's own, which would make a tensor for each gradient only to drop it."""
        has_others = False
        for parameter in self._parameters():
            if set_to_none and (bound := binding_of(parameter)) and self._hooks.shows_sum(bound.slot):
                bound.set_gradient(None)
            elif not has_others:
                has_others = parameter.grad is not None
        if has_others:
            torch.optim.Optimizer.zero_grad(self.optimizer, set_to_none)

    def _step(self, own_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._stepped_by_itself = False
        try:
            if self._fuses_at_once:
                torch_private.run_step_hooks_innermost(self.optimizer, *self._step_hooks)
            elif _closure_in(args, kwargs) is None:
                self._begin_updates()
            else:
                if not self._may_wait_for_closure(own_step):
                    self._enter_own_step()  # Some steps keep or perturb the parameters before the closure.
                args, kwargs = self._with_updates(args, kwargs)
            with self._fusing_from_within():
                result = own_step(*args, **kwargs)
        except BaseException:
            self._store.workspace.abandon()
            raise
        finally:
            self._after_own_step()
        self._hooks.assigned.hand_back()
        self._has_stepped = True
        if self._stepped_by_itself:
            unfused.shard_state(self._store, self.optimizer, self._bound(), after_step=True)
        return result

    def _may_wait_for_closure(self, own_step: Callable[..., Any]) -> bool:
        """Whether nothing needs the masters before the closure. Several ranks could disagree, by their hooks."""
        is_alone = self._store.world.size == 1 and not self._store.workspace.is_open
        return is_alone and calls_closure_first(own_step) and not torch_private.has_step_pre_hooks(self.optimizer)

    def _before_own_step(self, optimizer: torch.optim.Optimizer, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
        if self._store.closed:
            return args, kwargs
        others, kwargs = self._with_updates(args[1:], kwargs)
        return (optimizer, *others), kwargs

    def _with_updates(self, args: Args, kwargs: Keywords) -> tuple[Args, Keywords]:
        """Return a step's arguments, with a closure that begins our updates after the given one."""
        closure = _closure_in(args, kwargs)

        def closure_then_updates() -> Any:
            self._own_step_context.close()
            loss = closure() if closure is not None else None
            self._begin_updates()
            return loss

        return ((closure_then_updates, *args[1:]), kwargs) if args else ((), kwargs | {"closure": closure_then_updates})

    def _begin_updates(self) -> None:
        if self._hooks.hidden:  # They have begun: torch runs its hooks twice if someone has patched the class's `step`.
            return
        lone_writes = self._store.lone_writes
        everyones = self._hooks.collect("the start of the optimizer step", lambda: lone_writes.dtypes)
        lone_writes.settle(everyones, self._weights)
        if self._fused is not None and self._fuses_at_once:
            with torch.no_grad():
                self._hooks.hidden.update(self._fused.step())
            took_all = len(self._hooks.hidden) == sum(len(group["params"]) for group in self.optimizer.param_groups)
            if took_all or all(parameter.grad is None for parameter in self._parameters()):
                return
        elif not self._taken:  # Otherwise the fused route is expected to plan, as it did last time.
            with self._planner.step({}):
                pass
        is_fused_within = self._inner.fused or (self._fused is not None and not self._fuses_at_once)
        self._taken = []
        self._enter_own_step()
        if self._has_stepped and not is_fused_within:  # State that the first step makes is sharded at once.
            self._lender.lend(self._bound())

    def _fusing_from_within(self) -> AbstractContextManager[object]:
        if self._fused is None:
            return self._inner.watching(self._fusing)
        if self._fused.is_overridden and (step := self._fused.torch_step):
            return torch_private.around_collecting(self.optimizer, step, partial(self._fusing, self._fused))
        return nullcontext()

    def _fuse_inner(self, inner: torch.optim.Optimizer) -> FusedStep | None:
        """One that the closure steps is the program's affair, as is one that has other tensors than our weights."""
        parameters = (parameter for group in inner.param_groups for parameter in group["params"])
        recipe = recipe_for(inner) if self._store.workspace.is_open and inner not in optimizers_in_use else None
        return self._fuse(inner) if recipe and recipe.torch_step and bindings_of(parameters) else None

    @contextmanager
    def _fusing(self, fused: FusedStep, group: dict[str, Any]) -> Iterator[None]:
        """Around torch's look at one group, in which its step must find only what the fused route has left."""
        if group is fused.optimizer.param_groups[0]:
            keeps_masters = self._may_keep_showing_masters()
            (self._workspace_context if keeps_masters else self._own_step_context).close()
            self._hooks.collect("the step of a wrapped optimizer")
            self._taken = fused.step()
            self._open_workspace() if keeps_masters else self._enter_own_step()
        self._hooks.hidden.update(self._taken)
        try:
            yield
        finally:
            self._hooks.hidden.clear()

    def _may_keep_showing_masters(self) -> bool:
        """Resident parameters take long to change form, and only an assigned gradient needs their own dtype back."""
        is_showing = self._store.world.size == 1 and self._store.workspace.is_open
        return is_showing and all(plain_gradient(parameter) is None for parameter in self._parameters())

    def _enter_own_step(self) -> None:
        self._store.workspace.close()  # Another optimizer's step may have called this one.
        self._stepped_by_itself = True
        self._own_step_context.enter_context(self._planner.own_step())
        unfused.shard_state(self._store, self.optimizer, self._bound())  # The user may have loaded some.
        self._own_step_context.enter_context(unfused.showing_masters(self._bound()))
        self._open_workspace()

    def _open_workspace(self) -> None:
        context = self._own_step_context.enter_context(self._workspace_context)
        context.enter_context(waiting_for(Cause.OPTIMIZER))
        context.enter_context(self._working.for_own_step(unfused.without_views(self._bound())))
        context.enter_context(unfused.sharding_new_state(self._store))
        context.enter_context(refusing_pointers())
        context.enter_context(torch.compiler.set_stance("force_eager"))  # A compiled step could not write to shards.

    def _after_own_step(self, *_: Any) -> None:
        self._own_step_context.close()
        self._hooks.hidden.clear()

    def _take_over_state(self, after_load: bool = False) -> None:
        if self._fused is not None and self._fuses_at_once:  # A subclass may mean something else by the same keys.
            self._fused.take_over_state()
        unfused.shard_state(self._store, self.optimizer, self._bound(), after_load=after_load)

    def _weights(self) -> dict[int, InSlot]:
        """Return all the run's weights by their slots' numbers, ready to be written."""
        bound = bindings_of(owner.parameter for owner in self._hooks.owners.values())
        for item in bound:
            item.parameter.zero3_source.release_copies()
        return {item.slot.number: item.backing for item in bound}

    def _parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.optimizer.param_groups for parameter in group["params"])

    def _bound(self) -> Sequence[BoundParameter]:
        return bindings_of(self._parameters())


def _closure_in(args: Args, kwargs: Keywords) -> Callable[[], Any] | None:
    return args[0] if args else kwargs.get("closure")
