"""Our one addition to Lightning's checkpoint: the fp32 masters of 16-bit parameters. See docs/checkpoints.md."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_zero3.ops.master import REST_DTYPE, reconcile
from lightning_zero3.partition.partitioner import binding_of
from lightning_zero3.partition.plane import HOST
from lightning_zero3.partition.view import flat_in_order_of

KEY = "lightning_zero3"
VERSION = 1


def add_to(checkpoint: dict[str, Any], masters: Mapping[str, Tensor]) -> dict[str, Any]:
    """Masters are training state, so a checkpoint of weights alone goes without."""
    if not masters or "optimizer_states" not in checkpoint:
        return checkpoint
    return checkpoint | {KEY: {"version": VERSION, "masters": dict(masters)}}


def found_in(checkpoint: Mapping[str, Any]) -> Mapping[str, Tensor]:
    ours = checkpoint.get(KEY, {"version": VERSION, "masters": {}})
    if ours["version"] > VERSION:
        raise ValueError(
            f"The checkpoint is in version {ours['version']} of lightning-zero3's format, and this release reads up "
            f"to version {VERSION}. Upgrade lightning-zero3."
        )
    return ours["masters"]


def restore(module: nn.Module, masters: Mapping[str, Tensor]) -> None:
    """Put masters behind the module's present 16-bit weights, and erase any that are not given. Collective.

    The weights decide: where one was edited after its master was taken, the master is dropped.
    """
    for name, parameter in module.named_parameters():
        bound, master = binding_of(parameter), masters.get(name)
        if bound is None or parameter.dtype not in REST_DTYPE:
            continue
        if master is not None and master.shape == parameter.shape:
            weight = bound.home.read(parameter.dtype, HOST)
            bound.parameter.zero3_source.write(reconcile(flat_in_order_of(parameter, master).to(HOST), weight))
        elif not bound.slot.chunk.lacks_master:
            bound.parameter.zero3_source.write(bound.home.read(parameter.dtype, HOST).float())
