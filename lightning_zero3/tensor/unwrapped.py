"""A sharded tensor as an ordinary one for a while, so that no operator on it runs our Python."""

import gc
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.tensor.pointers import storage_for
from lightning_zero3.tensor.sharded import ShardedTensor, set_plain_gradient, wrap
from lightning_zero3.tensor.source import Source
from lightning_zero3.tensor.view import Geometry, values_of


class Lent:
    """A source's flat values, on a storage of their own, whose use count then tells of their views."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.storage = values, storage_for(values)

    @property
    def has_views(self) -> bool:
        return torch_private.tensors_on(self.storage) > 0

    def shown_as(self, view: Tensor) -> Tensor:
        return self.values.new_empty(0).set_(self.storage, view.storage_offset(), view.shape, view.stride())


class _LentParameter(nn.Parameter):
    """It keeps its binding, which a copy must not take along."""

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        torch_private.set_data(self, values_of(value).clone() if isinstance(value, ShardedTensor) else value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class Unwrapped:
    """Gives a sharded tensor ordinary contents. It stays the same Python object, with its attributes and hooks."""

    def __init__(self, tensor: ShardedTensor, lent: Lent) -> None:
        self.tensor, self.source, is_parameter = tensor, tensor.zero3_source, tensor.zero3_binding is not None
        self._aside = lent.shown_as(tensor)
        self._place = place_of(self._aside)
        self._swap()
        vars(self._aside)["zero3_source"] = self.source  # Views and graphs may refer to these contents.
        if is_parameter:
            tensor.__class__ = _LentParameter  # type: ignore[assignment]
        else:
            del tensor.zero3_source

    def restore(self) -> Tensor | None:
        """Make it sharded again. Return what it showed, if that was no longer the memory that it was lent."""
        assigned = None if place_of(self.tensor) == self._place else self.tensor.data
        set_plain_gradient(self.tensor, None)
        self._swap()
        self.tensor.zero3_source = self.source
        del self._aside
        return assigned

    def _swap(self) -> None:
        torch_private.copy_version(self._aside, self.tensor)
        torch_private.swap_contents(self.tensor, self._aside)


def place_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def shard_views(sources: Mapping[Lent, Source]) -> None:
    """Make each ordinary view of lent values a sharded view of their source. It searches the whole heap."""
    by_storage = {lent.storage: lent for lent in sources}
    for view in [each for each in gc.get_objects() if type(each) in (Tensor, nn.Parameter)]:
        lent = by_storage.get(view.untyped_storage()) if torch_private.has_storage(view) else None
        if lent is not None and not torch_private.is_in_a_graph(view):
            flat = wrap(sources[lent], Geometry(lent.values.shape, (1,), 0, lent.values.dtype), view.device)
            sharded = flat.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset()).data
            weakref.finalize(view, id, lent.storage)  # A numpy array may lead to it, and must not be left dangling.
            torch_private.swap_contents(view, sharded)
            vars(view).update(vars(sharded))
