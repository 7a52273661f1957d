"""A torch optimizer that runs a rule's kernel on whole tensors, wherever they are.

Under the strategy the fused step takes the parameters first, so this sees only those that it leaves.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero3.ops import reference
from lightning_zero3.ops.kernels import Kernels, KernelSet
from lightning_zero3.ops.master import Master, master_dtype
from lightning_zero3.ops.native import NativeKernels
from lightning_zero3.ops.rules import Hyperparameters, Step

Group = dict[str, Any]
Job = tuple[Sequence[Tensor], Tensor, Step]

_CPU = torch.device("cpu")


class KernelOptimizer(Optimizer):
    _keys: tuple[str, ...]  # Of the state that the rule advances.
    _attributes: tuple[str, ...] = ()  # The settings that are not in the groups.
    _takes_one_pass = True
    fp32_optimizer_states = False
    set_grad_none = True

    @staticmethod
    def _read(optimizer: Any, group: Group) -> Hyperparameters | None:
        """Return the group's hyperparameters, or None if no kernel supports them."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        self._check(self.defaults | param_group)
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        together: list[Job] = []
        try:
            with torch.no_grad():
                for group in self.param_groups:
                    self._step_group(group, together)
        finally:  # Their steps are counted already.
            if together and (native := _native()):
                native.update_all(together)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state as torch does, but without rounding fp32 state to a 16-bit parameter's dtype."""
        for state in filter(None, state_dict["state"].values()):
            if absent := [key for key in ("step", *self._keys) if key not in state]:
                raise ValueError(f"The state has no {absent[0]!r}, so it is not from a {type(self).__name__}.")
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        for group in groups:
            self._check(group)
        super().load_state_dict(state_dict | {"param_groups": groups})
        for saved, group in zip(groups, self.param_groups, strict=True):
            states = [state_dict["state"].get(number) for number in saved["params"]]
            # DeepSpeed's FusedAdam and FusedLion count in a group's last parameter, and leave the others at zero.
            groups_count = max((int(state["step"]) for state in states if state), default=0)
            for state, parameter in zip(states, group["params"], strict=True):
                if state:
                    self.state[parameter] = {"step": int(state["step"]) or groups_count} | {
                        key: state[key].to(parameter.device, self._state_dtype(parameter)) for key in self._keys
                    }

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._attributes}

    def _check(self, group: Group) -> None:
        name = type(self).__name__
        if group.get("amsgrad") and "betas" in group:
            raise RuntimeError(f"{name} does not support the AMSGrad variant. `torch.optim.AdamW` does.")
        if group.get("maximize"):
            raise ValueError(f"{name} does not support `maximize`. Negate the loss.")
        for option in ("lr", "eps", "weight_decay"):
            if not group.get(option, 0) >= 0:
                raise ValueError(f"{name} needs `{option}` to be at least 0, but it is {group[option]!r}.")
        if "betas" in group and not (len(group["betas"]) == 2 and all(0 <= beta < 1 for beta in group["betas"])):
            raise ValueError(f"{name} needs two `betas` from 0 to below 1, but they are {group['betas']!r}.")

    def _state_dtype(self, parameter: Tensor) -> torch.dtype:
        return master_dtype(parameter.dtype) if self.fp32_optimizer_states else parameter.dtype

    def _step_group(self, group: Group, together: list[Job]) -> None:
        """Update one group. Parameters that the C++ kernel can update in place are only appended to `together`."""
        rule, stepped = self._read(self, group), []
        on_cpu = any(parameter.is_cpu for parameter in group["params"])
        step_for = cache(rule.step) if rule and self._takes_one_pass and on_cpu and _native() else None
        for parameter in group["params"]:
            if (grad := parameter.grad) is None:
                continue
            state = self._state_of(parameter)
            count, tensors = int(state["step"]) + 1, [parameter, *(state[key] for key in self._keys)]
            if grad.is_sparse:
                self._update_sparse(group, count, tensors, grad)
            elif step_for and grad.is_cpu and all(map(_suits_kernels, (*tensors, grad))):
                together.append((tensors, grad, step_for(count)))
            else:
                self._update_dense(group, count, tensors, grad)
            state["step"] = count
            stepped.append(parameter)
        torch.autograd.graph.increment_version(stepped)  # The kernels write through pointers.

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        if not parameter.is_floating_point():
            raise TypeError(f"{type(self).__name__} cannot update a parameter of {parameter.dtype}.")
        state = self.state[parameter]
        state.setdefault("step", 0)
        for key in self._keys:
            if key not in state:
                state[key] = torch.zeros_like(parameter, dtype=self._state_dtype(parameter))
            if state[key].shape != parameter.shape or state[key].device != parameter.device:
                raise ValueError(
                    f"The optimizer's {key} is {tuple(state[key].shape)} on {state[key].device}, but its parameter is "
                    f"{tuple(parameter.shape)} on {parameter.device}. Delete a parameter's state when it changes."
                )
        return state

    def _update_sparse(self, group: Group, count: int, tensors: Sequence[Tensor], grad: Tensor) -> None:
        raise RuntimeError(f"{type(self).__name__} does not support sparse gradients. `torch.optim.SparseAdam` does.")

    def _update_dense(self, group: Group, count: int, tensors: Sequence[Tensor], grad: Tensor) -> None:
        device, dtype = grad.device, master_dtype(tensors[0].dtype)
        on_its_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()  # Triton launches there.
        with on_its_device, _edited_flat(tensors, dtype) as (weight, *moments):
            self._update(_kernels_on(device, dtype), group, count, weight, _flat(grad, dtype), moments)

    def _update(
        self, kernels: KernelSet, group: Group, count: int, weight: Tensor, grad: Tensor, moments: Sequence[Tensor]
    ) -> None:
        rule = self._read(self, group)
        assert rule is not None
        kernels.update(Master(weight), grad, moments, rule.step(count))


def _kernels_on(device: torch.device, dtype: torch.dtype) -> KernelSet:
    return _kernels(device, torch.get_num_threads()).on(device, dtype) if device.type in ("cpu", "cuda") else reference


def _native() -> NativeKernels | None:
    return _kernels(_CPU, torch.get_num_threads()).native(torch.float32)


@lru_cache(maxsize=16)
def _kernels(device: torch.device, threads: int) -> Kernels:
    """Return kernels that all optimizers share, so that each does not start its own thread pool."""
    return Kernels([device], threads)


def _suits_kernels(tensor: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether a kernel can use the tensor's memory directly. A subclass may have none of its own."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype == dtype and tensor.is_contiguous()


def _flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not _suits_kernels(tensor, dtype):
        tensor = torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
    return tensor.view(-1)


@contextmanager
def _edited_flat(tensors: Sequence[Tensor], dtype: torch.dtype) -> Iterator[list[Tensor]]:
    """Yield a flat view of each tensor, or else a flat copy that is written back when the block ends."""
    flats = [_flat(tensor, dtype) for tensor in tensors]
    yield flats
    for tensor, flat in zip(tensors, flats, strict=True):
        if not _suits_kernels(tensor, dtype):
            tensor.copy_(flat.view(tensor.shape))
