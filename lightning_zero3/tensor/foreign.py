"""Serves the parts of torch that take a tensor without calling an operator: TorchScript, and control flow."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_zero3.tensor.sharded import ShardedTensor
from lightning_zero3.tensor.view import map_views, values_of
from lightning_zero3.torch_private import compiler, exporting


def serve(module: nn.Module) -> None:
    """Call once a module is sharded. Nothing changes for ordinary tensors."""
    exporting.serve_torchscript(ShardedTensor, _plain_copy)
    exporting.guard_old_onnx_exporter(_refuse_export)
    for cls in {ShardedTensor, *(type(weight) for weight in module.parameters() if isinstance(weight, ShardedTensor))}:
        compiler.serve_control_flow(cls, _with_values)


def _plain_copy(weight: ShardedTensor) -> Tensor:
    return nn.Parameter(values_of(weight).clone(), weight.requires_grad)


def _refuse_export(module: nn.Module) -> None:
    for name in (name for name, weight in module.named_parameters() if isinstance(weight, ShardedTensor)):
        raise RuntimeError(
            f"The ONNX exporter that is based on TorchScript cannot read {name}, which is sharded. Pass `dynamo=True`, "
            "or export after `fit`."
        )


def _with_values(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Autograd has saved the sharded operands already, so backward fetches them again."""
    return operator(*map(partial(map_views, lambda view: values_of(view).clone()), args), **kwargs)
