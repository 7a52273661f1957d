"""Writes the file that `torch.save` would, one tensor at a time, so that no second copy of the model is needed.

The file is a stored zip: a pickle that names each storage, then one record for each. Plain `torch.load` reads it,
mapped or not, with `weights_only=True`.
"""

import io
import pickle
import struct
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor, nn

from lightning_zero3 import torch_private
from lightning_zero3.checkpoint.nesting import map_tensors
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.sharded import ShardedTensor
from lightning_zero3.tensor.source import Source
from lightning_zero3.tensor.view import blank_like, is_whole, shown_in, values_of

_ALIGNMENT_BYTES = 64  # As `torch.save`: mapped tensors then start on a cache line.
_WRITE_BYTES = 1 << 24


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
        self._storages = {key: _bytes_of(storage).clone().untyped_storage() for key, storage in self._storages.items()}

    def write(self, file: IO[bytes], extras: Mapping[str, bytes] | None = None) -> list[int]:
        """Write the zip, with `extras` as records that `torch.load` ignores. Return each storage's file offset."""
        records = {"data.pkl": self._index, "byteorder": sys.byteorder.encode(), "version": b"3", **(extras or {})}
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in records.items():
                _add(archive, file, name, memoryview(content))
            storages = self._storages.items()
            return [_add(archive, file, f"data/{key}", _bytes_of(storage).numpy().data) for key, storage in storages]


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


def _bytes_of(storage: _Storage) -> Tensor:
    if isinstance(storage, _ShardedStorage):
        values = storage.source.backing.read(storage.dtype, HOST)
        return values.view(torch.uint8) if values.numel() else torch.empty(0, dtype=torch.uint8, device=HOST)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).to(HOST)


def _add(archive: zipfile.ZipFile, file: IO[bytes], name: str, content: memoryview) -> int:
    info = zipfile.ZipInfo(f"archive/{name}")
    info.CRC = 0
    padding = -(file.tell() + len(info.FileHeader(zip64=True)) + 4) % _ALIGNMENT_BYTES
    info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)  # An extra field that readers skip.
    with archive.open(info, "w", force_zip64=True) as record:
        first_byte = file.tell()
        for start in range(0, len(content), _WRITE_BYTES):
            record.write(content[start : start + _WRITE_BYTES])
    return first_byte
