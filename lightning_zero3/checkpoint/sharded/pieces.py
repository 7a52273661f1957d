"""Reads a sharded checkpoint's tensors from the ranks' files. See "The sharded form" in docs/checkpoints.md."""

import json
import zipfile
import zlib
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import fsspec
import torch
from torch import Tensor

from lightning_zero3.checkpoint import extension
from lightning_zero3.checkpoint.files import INDEX
from lightning_zero3.checkpoint.nesting import map_tensors
from lightning_zero3.storage.host import trim_heap
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.sharded import wrap
from lightning_zero3.tensor.source import Backing, Source
from lightning_zero3.tensor.view import shown_in

PIECES = "pieces.json"  # A record in the index's zip: for each placeholder, its pieces.
_SMALL_BYTES = 1 << 20  # Smaller tensors are read at once, so hooks get most module buffers as plain tensors.


class Piece(NamedTuple):
    file: str
    offset: int  # Of its first byte in the file.
    start: int  # Of its first byte in the tensor's memory.
    nbytes: int
    crc: int


class DamagedError(RuntimeError):
    pass


def listed_in(folder: str) -> list[list[Piece]]:
    filesystem, location = fsspec.core.url_to_fs(folder)
    with filesystem.open(f"{location}/{INDEX}", "rb") as file, zipfile.ZipFile(file) as index:
        return [[Piece(*piece) for piece in pieces] for pieces in json.loads(index.read(f"archive/{PIECES}"))]


def verify(folder: str, table: list[list[Piece]], share: slice) -> None:
    for _ in _read(folder, sorted(piece for pieces in table for piece in pieces)[share]):
        pass


def assemble(
    checkpoint: dict[str, Any], folder: str, table: list[list[Piece]], lazy_keys: Collection[str]
) -> dict[str, Any]:
    """Replace each placeholder. Under `lazy_keys`, a large tensor's values stay in the files until they are read."""
    ours = dict(checkpoint[extension.KEY])
    placeholders = ours.pop("shards")["placeholders"]
    records = {id(placeholder): pieces for placeholder, pieces in zip(placeholders, table, strict=True)}
    made: dict[tuple[int, bool], Tensor] = {}

    def tensor(placeholder: Tensor, lazy: bool) -> Tensor:
        if (record := records.get(id(placeholder))) is None:
            return placeholder
        if (key := (id(placeholder), lazy)) not in made:
            backing = _InPieces(folder, record, placeholder)
            if lazy and placeholder.nbytes >= _SMALL_BYTES:
                made[key] = wrap(Source(f"a tensor of {folder}", placeholder.numel(), backing), placeholder, HOST)
            else:
                made[key] = shown_in(backing.joined(), placeholder)
        return made[key]

    def part(value: Any, lazy: bool) -> Any:
        return map_tensors(lambda placeholder: tensor(placeholder, lazy), value)

    return {key: part(value, key in lazy_keys) for key, value in (checkpoint | {extension.KEY: ours}).items()}


class _InPieces(Backing):
    copies_lazily = True

    def __init__(self, folder: str, pieces: list[Piece], like: Tensor) -> None:
        self._folder, self._pieces, self._nbytes, self.dtype = folder, sorted(pieces), like.nbytes, like.dtype
        end = 0
        for piece in sorted(pieces, key=lambda piece: piece.start):
            end = end + piece.nbytes if piece.start == end else -1
        if end != self._nbytes:
            raise DamagedError(f"the pieces of a tensor of the shape {tuple(like.shape)} do not cover it")

    def read(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        try:
            return self.joined().to(device, dtype)
        except DamagedError as error:  # All pieces were sound when the checkpoint was opened.
            raise RuntimeError(
                f"A tensor still reads from the checkpoint {self._folder}, which has been replaced or removed since it "
                f"was loaded: {error}. Where a hook keeps a tensor of a checkpoint, keep its `.clone()`."
            ) from None

    def joined(self) -> Tensor:
        trim_heap(self._nbytes)
        values = torch.empty(self._nbytes, dtype=torch.uint8, device=HOST)
        memory = values.numpy().data
        for piece, content in _read(self._folder, self._pieces):
            memory[piece.start : piece.start + piece.nbytes] = content
        return values.view(self.dtype)


def _read(folder: str, pieces: list[Piece]) -> Iterator[tuple[Piece, bytes]]:
    filesystem, location = fsspec.core.url_to_fs(folder)
    for name, in_file in groupby(pieces, lambda piece: piece.file):
        if "/" in name or not filesystem.exists(f"{location}/{name}"):
            raise DamagedError(f"its file {name} is missing")
        with filesystem.open(f"{location}/{name}", "rb") as file:
            for piece in in_file:
                file.seek(piece.offset)
                content = file.read(piece.nbytes)
                if len(content) != piece.nbytes or zlib.crc32(content) != piece.crc:
                    raise DamagedError(f"its file {name} has a wrong checksum at byte {piece.offset}")
                yield piece, content
