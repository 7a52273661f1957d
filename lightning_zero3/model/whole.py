"""Frozen parameters of a kind that we cannot shard. They stay whole on each device, as they do under DDP."""

from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.distributed.world import World
from lightning_zero3.model.weights import ignored_by_ddp, stays_whole
from lightning_zero3.storage.sizes import format_bytes


def whole_parameters(module: nn.Module) -> dict[str, Tensor]:
    ignored = ignored_by_ddp(module)
    return {name: p for name, p in module.named_parameters() if stays_whole(p) and name not in ignored}


def take_first_ranks_values(parameters: dict[str, Tensor], world: World) -> None:
    """Collective."""
    if parameters and world.size > 1:
        with world.on_default_group("the broadcast of unsharded weights"):
            torch_private.broadcast_coalesced([parameter.detach() for parameter in parameters.values()])


def nbytes_of(parameters: dict[str, Tensor]) -> int:
    """A wrapper has no memory but that of its attributes."""
    own = (p for p in parameters.values() if not torch_private.has_own_dispatch(type(p)))
    held = (value for p in parameters.values() for value in vars(p).values() if isinstance(value, Tensor))
    return sum(tensor.nbytes for tensor in (*own, *held))


def describe(parameters: dict[str, Tensor]) -> str:
    kinds = ", ".join(sorted({type(parameter).__name__ for parameter in parameters.values()}))
    return (
        f"lightning-zero3 cannot shard a {kinds}, so {format_bytes(nbytes_of(parameters))} of frozen weights, such as "
        f"{next(iter(parameters))}, stay whole on each device. It can shard those of bitsandbytes, and tensor "
        "subclasses that have `__tensor_flatten__`."
    )
