"""DeepSpeed's `safe_get_full_*` and `safe_set_full_*`: whole tensors in full precision, whatever dtype is shown.

A getter gives a copy, or None if there is nothing to get. A setter is a write, so every rank must call it.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_zero3.ops.master import master_dtype
from lightning_zero3.optim.offload import optimizers_in_use
from lightning_zero3.shards.backings import InStore
from lightning_zero3.tensor.resident import sharded_form
from lightning_zero3.tensor.sharded import ShardedTensor
from lightning_zero3.tensor.view import blank_like, flat_in_order_of, is_whole, shown_in


def safe_get_full_fp32_param(param: Tensor) -> Tensor:
    """Return the fp32 master, of which a 16-bit parameter is the rounded value."""
    return _get(param)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    _set(param, value)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    return None if (grad := param.grad) is None else _get(grad)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    if (grad := param.grad) is None:
        raise ValueError("The parameter has no gradient to set. Set it between backward and the optimizer's step.")
    _set(grad, value)


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """Return one entry of the parameter's optimizer state, or None before its first step."""
    state = _state(param, optim_state_key)
    return None if state is None else _get(torch.as_tensor(state))


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    if not isinstance(state := _state(param, optim_state_key), Tensor):
        raise ValueError(f"The parameter has no tensor {optim_state_key!r} to set. State appears at its first step.")
    _set(state, value)


def _state(parameter: Tensor, key: str) -> Any:
    if not optimizers_in_use:
        raise RuntimeError("No run of `Zero3Strategy` is training. Read `optimizer.state[parameter]` instead.")
    states = [state for optimizer in optimizers_in_use if (state := optimizer.state.get(parameter))]
    if len(states) > 1:
        raise ValueError("Several optimizers have state for the parameter. Read `optimizer.state[parameter]` instead.")
    if states and key not in states[0]:
        raise ValueError(f"The optimizer's state has no {key!r}. It has {', '.join(map(repr, states[0]))}.")
    return states[0][key] if states else None


def _get(tensor: Tensor) -> Tensor:
    tensor, dtype = sharded_form(tensor), master_dtype(tensor.dtype)
    if isinstance(tensor, ShardedTensor):
        return shown_in(tensor.zero3_source.backing.read(dtype, tensor.device), tensor).clone()
    return tensor.detach().to(dtype, copy=True)


@torch.no_grad()
def _set(tensor: Tensor, value: Tensor) -> None:
    if value.numel() != tensor.numel():
        raise ValueError(f"The value has the shape {tuple(value.shape)}, which cannot fill {tuple(tensor.shape)}.")
    tensor = sharded_form(tensor)
    if isinstance(tensor, ShardedTensor) and is_whole(tensor):
        dtype = master_dtype(tensor.dtype) if isinstance(tensor.zero3_source.backing, InStore) else tensor.dtype
        tensor.zero3_source.write(flat_in_order_of(blank_like(tensor), value.reshape(tensor.shape), dtype))
    else:
        tensor.copy_(value.reshape(tensor.shape))
