"""Stands in for `deepspeed.zero`. A sharded parameter can be read anywhere, so little is left for these to do."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_zero3.model.construction import building_world
from lightning_zero3.shards.backings import InStore
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.sharded import ShardedTensor, become, wrap
from lightning_zero3.tensor.source import Backing, Private
from lightning_zero3.tensor.view import blank_like

__all__ = ["GatheredParameters", "Init", "register_external_parameter"]


class Init:
    """A context in which DeepSpeed shards what is built. Here `configure_model` and `trainer.init_module()` do that.

    Only `dtype` has an effect: it is the default dtype within the block. The strategy places the parameters.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        zero_param_parallel_group: Any = None,
        zero_quantized_weights: bool = False,
        zero_quantized_nontrainable_weights: bool = False,
        sequence_data_parallel_group: Any = None,
        param_swapper: Any = None,
        tensor_overrides: Any = None,
    ) -> None:
        self._enabled, self._dtype, self._outer_dtypes = enabled, dtype, list[torch.dtype]()
        lacking = {
            "data_parallel_group": data_parallel_group not in (None, dist.group.WORLD),
            "sequence_data_parallel_group": sequence_data_parallel_group not in (None, dist.group.WORLD),
            "mpu": mpu is not None,
            "zero_quantized_weights": zero_quantized_weights,
            "zero_quantized_nontrainable_weights": zero_quantized_nontrainable_weights,
        }
        for name in (name for name, is_given in lacking.items() if enabled and is_given):
            raise ValueError(f"`zero.Init` does not support `{name}`: all ranks share unquantized shards. Remove it.")
        idle = {"remote_device": remote_device, "config_dict_or_path": config_dict_or_path, "config": config}
        idle |= {"pin_memory": pin_memory, "zero_param_parallel_group": zero_param_parallel_group}
        idle |= {"param_swapper": param_swapper, "tensor_overrides": tensor_overrides, "module": module}
        if enabled and (names := [name for name, value in idle.items() if value]):
            warnings.warn(f"`zero.Init` ignores {', '.join(names)}. The strategy's arguments decide.", stacklevel=2)

    def __enter__(self) -> None:
        self._outer_dtypes.append(torch.get_default_dtype())
        if self._enabled and building_world() is None:
            warnings.warn(
                "`zero.Init` shards nothing here, so each rank builds the whole model, and it is sharded when the run "
                "starts. If it is too large for that, build it in `configure_model` or under `trainer.init_module()`.",
                stacklevel=2,
            )
        if self._enabled and self._dtype is not None:
            torch.set_default_dtype(self._dtype)

    def __exit__(self, *_: object) -> None:
        torch.set_default_dtype(self._outer_dtypes.pop())


class GatheredParameters:
    """A context in which one rank, `modifier_rank`, may write to parameters alone. Every rank must enter it.

    On leaving, all take that rank's values. Without `modifier_rank` it does nothing, since reads need no help.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        self._rank, self._stack = modifier_rank, ExitStack()
        given = [params] if params is None or isinstance(params, Tensor) else params
        tensors = {id(item): item for item in given if isinstance(item, Tensor)}
        self._parameters = list(tensors.values()) if enabled and modifier_rank is not None else []

    def __enter__(self) -> None:
        parameters = self._parameters  # Ordinary ones too: a model's are, before and after a run.
        size = dist.get_world_size() if dist.is_initialized() else 1
        if parameters and self._rank not in range(size):
            raise ValueError(f"`modifier_rank` is {self._rank!r}, but the ranks are numbered from 0 to {size - 1}.")
        if parameters and size > 1:
            assert self._rank is not None
            self._stack.enter_context(_written_by(self._rank, parameters))

    def __exit__(self, *failure: Any) -> None:
        self._stack.__exit__(*failure)


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """Does nothing: any module may use any parameter."""


class _Scratch(Private):
    """A backing that keeps this rank's writes local, so that the other ranks need not make them."""

    def write(self, values: Tensor) -> bool:
        self.values = values.to(HOST, copy=True)
        return True


@contextmanager
def _written_by(rank: int, parameters: list[Tensor]) -> Iterator[None]:
    backings = (p.zero3_source.backing for p in parameters if isinstance(p, ShardedTensor))
    world = next((each.store.world for each in backings if isinstance(each, InStore)), None) or building_world()
    if world is not None:
        world.exchange(f"`GatheredParameters` of {len(parameters)} parameter(s) for rank {rank}")
    with ExitStack() as stack:
        for parameter in parameters:
            if isinstance(parameter, ShardedTensor):
                stack.enter_context(_in_scratch(parameter))
        shapes = [parameter.shape for parameter in parameters]
        yield
        if shapes != [parameter.shape for parameter in parameters]:
            raise RuntimeError("A parameter's shape cannot change in `GatheredParameters`. Assign a new parameter.")
        written = [parameter.detach().to(HOST, copy=True) for parameter in parameters]
    for parameter, values in zip(parameters, written, strict=True):
        message: list[Any] = [values if dist.get_rank() == rank else None]
        with nullcontext() if world is None else world.on_default_group("the end of `GatheredParameters`"):
            dist.broadcast_object_list(message, rank)
        parameter.data.copy_(message[0])


@contextmanager
def _in_scratch(parameter: ShardedTensor) -> Iterator[None]:
    """Give the parameter a local copy for the block. It stays the same tensor, so autograd graphs still reach it."""
    backing: Backing = parameter.zero3_source.backing
    source, binding, geometry, device = (
        parameter.zero3_source,
        parameter.zero3_binding,
        blank_like(parameter),
        parameter.device,
    )
    source.release_copies()
    source.backing = _Scratch(backing.read(parameter.dtype, HOST).clone())
    try:
        yield
    finally:
        if getattr(parameter, "zero3_source", None) is not source:  # By `parameter.data = value`.
            become(parameter, wrap(source, geometry, device))
            parameter.zero3_binding = binding
        source.release_copies()
        source.backing = backing
