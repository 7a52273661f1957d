"""Real tensors for code that cannot work on sharded ones."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.tensor.dispatch import making_state
from lightning_zero3.tensor.sharded import Bindable
from lightning_zero3.tensor.view import values_of


@contextmanager
def gathered(*items: Tensor | nn.Module) -> Iterator[list[Tensor]]:
    """Give whole, ordinary tensors to foreign code, such as a C++ extension that takes a weight.

    Yields one tensor for each tensor given, and for each parameter of each module given. Within the block, the
    modules also hold these tensors in the place of their parameters. Gradients flow back through them. One that is
    changed in place is written to the shards on leaving, which every rank must then do alike.

    Tensors that are not sharded are yielded as they are, so the same code runs under any strategy.
    """
    originals = [tensor for item in items for tensor in ([item] if isinstance(item, Tensor) else item.parameters())]
    sharded = {id(tensor): tensor for tensor in originals if isinstance(tensor, Bindable)}
    with making_state(None):
        real = {key: tensor.clone() for key, tensor in sharded.items()}
    with ExitStack() as restore:
        for module in (module for item in items if isinstance(item, nn.Module) for module in item.modules()):
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if id(parameter) in real:
                    torch_private.put_in_place_of_parameter(module, name, real[id(parameter)])
                    restore.callback(torch_private.put_in_place_of_parameter, module, name, parameter)
        yield [real.get(id(tensor), tensor) for tensor in originals]
    with torch.no_grad():
        for key, tensor in sharded.items():  # Values are compared, since a write through a pointer leaves no mark.
            if not torch.equal(_bits(real[key]), _bits(values_of(tensor.data))):  # type: ignore[arg-type]
                tensor.data.copy_(real[key])


def _bits(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8)
