"""Writes the file that `torch.save` would, a piece at a time, so that no second copy of the model is needed.

The file is a stored zip: a pickle that names each storage, then one record for each. Plain `torch.load` reads it,
mapped or not, with `weights_only=True`.
"""

import io
import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.checkpoint.nesting import map_tensors
from lightning_zero3.checkpoint.writer import records
from lightning_zero3.ops.master import Master
from lightning_zero3.shards.backings import InBuffer, InCompactBuffer
from lightning_zero3.shards.chunk import InSlot
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage import host
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.layout import Span
from lightning_zero3.tensor.sharded import ShardedTensor
from lightning_zero3.tensor.source import Backing, Source
from lightning_zero3.tensor.view import blank_like, is_whole, shown_in, values_of

_TILE_BYTES = 8 << 20


@dataclass(frozen=True)
class _ShardedStorage:
    source: Source
    dtype: torch.dtype

    def nbytes(self) -> int:
        return self.source.numel * self.dtype.itemsize


_Storage = _ShardedStorage | torch.UntypedStorage


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)  # The one that `weights_only=True` reads.
        self.records: dict[_Storage, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ShardedTensor) and is_whole(value) and not isinstance(value, nn.Parameter):
            return torch_private.saved_tensor_recipe(
                _ShardedStorage(value.zero3_source, value.dtype), blank_like(value)
            )
        return NotImplemented

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _ShardedStorage):  # Tied weights compare equal, so they share a record.
            return self._record(value, value.dtype, value.nbytes())
        if isinstance(value, torch.TypedStorage):
            storage = torch_private.untyped(value)
            return self._record(storage, value.dtype, storage.nbytes())
        if isinstance(value, torch.UntypedStorage):
            return self._record(value, torch.uint8, value.nbytes())
        return None

    def _record(self, storage: _Storage, dtype: torch.dtype, nbytes: int) -> tuple[Any, ...]:
        key = self.records.setdefault(storage, str(len(self.records)))
        kind = torch_private.saved_storage_type(dtype)
        return "storage", kind, key, "cpu", nbytes if kind is torch.UntypedStorage else nbytes // dtype.itemsize


class Contents:
    """A pickled value and the storages that it names. The storages are read only when they are written out."""

    def __init__(self, value: object) -> None:
        index = io.BytesIO()
        pickler = _Pickler(index)
        pickler.dump(value)
        self._index = index.getvalue()
        self._storages: dict[str, _Storage] = {key: storage for storage, key in pickler.records.items()}

    @property
    def nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages.values())

    def snapshot(self) -> None:
        """Copy every storage to the host now, so that training may go on while another thread writes the copies."""
        self._storages = {key: _copy_of(storage) for key, storage in self._storages.items()}

    def write(self, file: IO[bytes], extras: Mapping[str, bytes] | None = None) -> list[int]:
        """Write the zip, with `extras` as records that `torch.load` ignores. Return each storage's file offset."""
        small = {"data.pkl": self._index, "byteorder": sys.byteorder.encode(), "version": b"3", **(extras or {})}
        contents = {f"archive/{name}": iter([memoryview(content)]) for name, content in small.items()}
        for key, storage in self._storages.items():
            contents[f"archive/data/{key}"] = (tile.numpy().data for tile in _tiles_of(storage))
        return records.write(file, contents)[len(small) :]


def with_plain_tensors(checkpoint: Any) -> Any:
    """Replace sharded tensors by full host copies, for a custom `CheckpointIO`. Tied weights stay tied."""
    copies: dict[_ShardedStorage, Tensor] = {}

    def plain(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            return tensor
        if not is_whole(tensor):
            return values_of(tensor, HOST).clone()
        if (storage := _ShardedStorage(tensor.zero3_source, tensor.dtype)) not in copies:
            copies[storage] = storage.source.backing.read(storage.dtype, HOST).clone()
        return shown_in(copies[storage], tensor)

    return map_tensors(plain, checkpoint)


def buffers_of(backing: Backing, dtype: torch.dtype) -> tuple[list[FlatBuffer], Span, ShardStore] | None:
    """Return the flat buffers, span and store that hold a backing's values in `dtype`, or None if none do."""
    if isinstance(backing, InSlot) and backing.own_copy is None:
        chunk = backing.slot.chunk
        return [chunk.weight] if dtype == chunk.weight.dtype else chunk.buffers, backing.slot.span, chunk.store
    return ([backing.buffer], backing.span, backing.store) if isinstance(backing, InBuffer) else None


def _tiles_of(storage: _Storage) -> Iterator[Tensor]:
    """Yield a storage's bytes on the host. A tile may be the live memory itself, so it must not be kept or written."""
    dtype = storage.dtype if isinstance(storage, _ShardedStorage) else torch.uint8
    parts = _parts_of(storage) if storage.nbytes() else []
    for tiles in zip(*(part.split(_TILE_BYTES // dtype.itemsize) for part in parts), strict=True):
        yield Master(*map(_on_host, tiles)).value().to(dtype).view(torch.uint8)


def _parts_of(storage: _Storage) -> list[Tensor]:
    """Return a storage's flat values, or the two parts of a master: in place if this rank has them in memory."""
    if not isinstance(storage, _ShardedStorage):
        return [torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)]
    backing = storage.source.backing
    if (found := buffers_of(backing, storage.dtype)) and not isinstance(backing, InCompactBuffer):
        buffers, span, store = found
        for buffer in buffers:
            store.reader.wait(buffer)
        parts = [buffer.whole[span.slice] for buffer in buffers if isinstance(buffer.whole, Tensor)]
        if len(parts) == len(buffers):
            return parts
    return [backing.read(storage.dtype, HOST)]


def _on_host(tile: Tensor) -> Tensor:
    """A GPU's tile goes to pinned memory, which torch reuses for the next, so that no page has to be faulted in."""
    if tile.is_cuda:
        return torch.empty(len(tile), dtype=tile.dtype, device=HOST, pin_memory=True).copy_(tile)
    return tile.to(HOST)


def _copy_of(storage: _Storage) -> torch.UntypedStorage:
    copy, end = host.empty(storage.nbytes(), torch.uint8), 0
    for tile in _tiles_of(storage):
        copy[end : end + len(tile)] = tile
        end += len(tile)
    return copy.untyped_storage()
