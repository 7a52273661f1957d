"""Restores the fp32 masters of 16-bit parameters from a checkpoint or an earlier run. See docs/checkpoints.md."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_zero3.checkpoint.pages import MappedPages
from lightning_zero3.model.parameter import binding_of
from lightning_zero3.ops.master import REST_DTYPE, reconcile
from lightning_zero3.storage.tiers import HOST, TILE_NUMEL
from lightning_zero3.tensor.layout import Span
from lightning_zero3.tensor.view import flat_in_order_of


def restore(module: nn.Module, masters: Mapping[str, Tensor]) -> None:
    """Set the masters of the module's 16-bit weights. One that is not given is reset to its weight. Collective.

    Where a weight was edited after its master was saved, the weight wins and the master's element is dropped.
    """
    pages = MappedPages()
    for name, parameter in module.named_parameters():
        bound, master = binding_of(parameter), masters.get(name)
        if bound is None or parameter.dtype not in REST_DTYPE:
            continue
        if master is not None and master.shape == parameter.shape:
            weight = bound.backing.read(parameter.dtype, HOST)
            bound.parameter.zero3_source.write(_reconciled(flat_in_order_of(parameter, master, torch.float32), weight))
            pages.release(master)
        elif not bound.slot.chunk.lacks_master:
            bound.parameter.zero3_source.write(bound.backing.read(parameter.dtype, HOST).float())


def _reconciled(master: Tensor, weight: Tensor) -> Tensor:
    result = torch.empty_like(weight, dtype=torch.float32)
    for tile in Span(0, len(weight)).tiles(TILE_NUMEL):  # The temporaries are several times their input.
        result[tile.slice] = reconcile(master[tile.slice].to(HOST), weight[tile.slice])
    return result
