"""The resident parameter: an ordinary tensor on its chunk's device memory, so that no operator on it runs our Python.

It is the same Python object as the sharded parameter, with other contents. Only reads are quick. Whatever changes the
parameter, or would keep its memory, goes by the sharded form, so that it does the same wherever the weight is.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.tensor.pointers import storage_for
from lightning_zero3.tensor.sharded import Bindable, ShardedTensor, plain_gradient, set_plain_gradient, wrap
from lightning_zero3.tensor.view import Geometry
from lightning_zero3.torch_private import compiler

_ASSIGNMENTS = (
    "setitem",
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "idiv",
    "ifloordiv",
    "imod",
    "ipow",
    "iand",
    "ior",
    "ixor",
)
_IN_PLACE = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")} - {"requires_grad_"}
_BY_THE_SHARDED_FORM = {*_IN_PLACE, *(f"__{name}__" for name in (*_ASSIGNMENTS, "reduce_ex", "deepcopy"))}


def _with_sharded_methods(cls: type["Resident"]) -> type["Resident"]:
    def method_for(name: str) -> Callable[..., Any]:
        def method(self: "Resident", *args: Any, **kwargs: Any) -> Any:
            with self.zero3_contents.hidden():
                return getattr(self, name)(*args, **kwargs)

        return method

    for name in _BY_THE_SHARDED_FORM:
        setattr(cls, name, method_for(name))
    return cls


@compiler.never_compiled
@_with_sharded_methods
class Resident(Bindable):
    __torch_function__ = torch_private.no_torch_function
    zero3_contents: "PlainContents"

    @property
    def data(self) -> Tensor:
        return sharded_form(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is not self:
            with self.zero3_contents.hidden():
                self.data = value

    @property
    def grad(self) -> Tensor | None:
        if compiler.in_compiler():  # It asks this of each input, and could not trace the answer for a plain tensor.
            with compiler.outside_tracing():
                self.zero3_contents.hide_all()
            compiler.restart()
        return super().grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self._grad = value

    @grad.deleter
    def grad(self) -> None:
        self._grad = None

    def detach(self) -> Tensor:
        if torch_private.is_wrapping_in_parameter():  # It insists on getting a tensor of the class that it was given.
            self.zero3_contents.hide_all()
        return self.data

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with self.zero3_contents.hidden():
            return repr(self)


class ResidentParameter(Resident, nn.Parameter):
    pass


@cache
def _resident_class(plain_class: type[Tensor]) -> type[Resident]:
    if plain_class in (Tensor, nn.Parameter):
        return Resident if plain_class is Tensor else ResidentParameter

    def to(self: Resident, *args: Any, **kwargs: Any) -> Tensor:
        self.zero3_contents.hide_all()  # Its class makes a new parameter on the same memory, even with nothing to move.
        return self.to(*args, **kwargs)

    return type(plain_class.__name__, (Resident, plain_class), {"to": to})


def sharded_form(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a sharded alias of a resident parameter, which may show another `dtype`. Any other tensor stays as is."""
    if not isinstance(tensor, Resident):
        return tensor
    with torch.inference_mode(False):
        return wrap(tensor.zero3_source, Geometry(*_geometry(tensor), dtype or tensor.dtype), tensor.device)


class PlainContents:
    """Makes a sharded parameter resident, until `withdraw`.

    A graph refers to a tensor's contents, not to the Python object. So `hidden` puts the same contents back, and
    contents that have left keep the parameter's hooks, which hand on any gradient that still arrives there.
    """

    def __init__(self, parameter: ShardedTensor, memory: Tensor, hide_all: Callable[[], None]) -> None:
        """`memory` is flat. `hide_all` makes all the run's parameters sharded for the rest of the batch."""
        self.parameter, self.hide_all, self._depth = parameter, hide_all, 1
        self._sharded_class, self._resident_class = type(parameter), _resident_class(parameter.zero3_plain_class)
        self._aside: Tensor = self._tensor_on(memory)  # The plain contents, while hidden.
        self.address = self._aside.data_ptr()
        vars(parameter)["zero3_contents"] = self
        self._show()

    @property
    def plain(self) -> Tensor:
        return self._aside if self._depth else self.parameter

    @property
    def is_hidden(self) -> bool:
        return self._depth > 0

    def is_idle(self, graphs_are_spent: bool) -> bool:
        """Whether nothing but the parameter needs these contents."""
        plain = self.plain
        return is_in_no_graph(plain, graphs_are_spent) and torch_private.has_memory_to_itself(plain)

    def hide(self, dtype: torch.dtype | None = None) -> None:
        self._depth += 1
        if self._depth == 1:
            self._aside = self._swap_in(sharded_form(self.parameter, dtype))
            self.parameter.__class__, self._aside.__class__ = self._sharded_class, nn.Parameter

    @contextmanager
    def hidden(self, dtype: torch.dtype | None = None) -> Iterator[None]:
        """Within the block, the parameter is sharded. Unless it already was, it shows `dtype`."""
        self.hide(dtype)
        try:
            yield
        finally:
            if vars(self.parameter).get("zero3_contents") is self:
                self._show()

    def move_to(self, memory: Tensor) -> None:
        """Follow the weight to new memory. Views stay on the old."""
        torch_private.set_data(self.plain, self._tensor_on(memory))
        self.address = self.plain.data_ptr()

    def withdraw(self, frees_memory: bool = False) -> None:
        """Leave the parameter sharded. With `frees_memory`, not even a spent graph keeps the weight's memory."""
        self.hide()
        del vars(self.parameter)["zero3_contents"]
        if frees_memory:
            torch_private.set_data(self._aside, self._aside.new_empty(()).expand(self._aside.shape))
            torch.autograd.graph.increment_version(self._aside)  # A graph that does read it must fail.

    def _show(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        parameter, plain = self.parameter, self._aside
        if _geometry(parameter) != _geometry(plain):  # By `t_` or the like.
            torch_private.set_data(plain, plain.detach().as_strided(*_geometry(parameter)))
        plain.__class__ = self._resident_class
        vars(self._swap_in(plain))["zero3_source"] = parameter.zero3_source
        del self._aside

    def _swap_in(self, other: Tensor) -> Tensor:
        """Exchange contents with `other`, and return it. The version and a waiting gradient stay the parameter's."""
        parameter, gradient = self.parameter, plain_gradient(self.parameter)
        set_plain_gradient(parameter, None)
        torch_private.copy_version(other, parameter)
        torch_private.swap_contents(parameter, other)
        set_plain_gradient(parameter, None if gradient is None else gradient.to(parameter.dtype))
        return other

    def _tensor_on(self, memory: Tensor) -> Tensor:
        """The parameter's geometry on a storage of its own, whose use count then tells of this parameter's views."""
        with torch.inference_mode(False):
            values = memory.new_empty(0).set_(storage_for(memory), 0, self.parameter.shape, self.parameter.stride())
            return nn.Parameter(values, requires_grad=False)


def is_in_no_graph(parameter: Tensor, graphs_are_spent: bool) -> bool:
    """Whether no view or graph refers to a parameter. A loss kept after backward still holds its accumulator."""
    references = torch_private.other_references(parameter)
    if references == 1 and graphs_are_spent:
        return parameter.requires_grad and not has_accumulator_hooks(parameter)
    return references == 0


def has_accumulator_hooks(parameter: Tensor) -> bool:
    """Whether a hook is on the node that accumulates the parameter's gradient. New contents would have another node."""
    if not (parameter.requires_grad and torch_private.other_references(parameter)):
        return False
    if torch_private.has_multi_grad_hook(parameter):
        return True
    with torch.inference_mode(False):
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:  # A handle leads to all the hooks.
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (after, before))


def _geometry(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
