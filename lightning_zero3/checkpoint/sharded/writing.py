"""Writes the sharded form: a `torch.distributed.checkpoint` folder in which each rank has put its own shards.

`dcp.save` itself is not called. It keeps each tensor that it has written until its file ends, which is a second copy
of the shards; it overwrites an old checkpoint in place; and it writes no checksums that it later looks at.
"""

import io
import json
import pickle
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec
import torch
from torch import Tensor, nn

from lightning_zero3.checkpoint import archive, extension, files
from lightning_zero3.checkpoint.agreement import SAVING, Exchange, failing_together
from lightning_zero3.checkpoint.nesting import Place, identity, map_tensors, tensors_in
from lightning_zero3.checkpoint.sharded import folders
from lightning_zero3.checkpoint.sharded.boxes import boxes_of
from lightning_zero3.checkpoint.sharded.pieces import PIECES, Piece
from lightning_zero3.ops.master import Master
from lightning_zero3.shards.backings import InCompactBuffer
from lightning_zero3.shards.flat_buffer import FlatBuffer
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.host import trim_heap
from lightning_zero3.storage.tiers import HOST, TILE_NUMEL
from lightning_zero3.tensor.layout import Span
from lightning_zero3.tensor.sharded import ShardedTensor
from lightning_zero3.tensor.view import blank_like, flat_in_order_of, is_whole, values_of
from lightning_zero3.torch_private import loading


class _Tile(NamedTuple):
    record: int
    like: Tensor  # The geometry of the whole tensor.
    span: Span  # Of its memory.
    values: Tensor  # A copy that nothing else has.


class _Record(NamedTuple):
    """One tensor that goes into the data files, under all its tied names."""

    places: list[Place]
    placeholder: Tensor
    is_split: bool  # Otherwise rank 0 writes all of it.


class _Written(NamedTuple):
    record: int
    offsets: list[int]
    sizes: list[int]
    item: list[int]  # Where its `torch.save` archive starts in the file, and its length.
    piece: list[Any]


@dataclass
class ShardedSave:
    """One rank's part in a save. Until `snapshot`, it reads the live tensors."""

    rank: int
    records: list[_Record]  # On rank 0.
    tiles: Iterable[_Tile]
    rest: archive.Contents | None  # On rank 0: the checkpoint with placeholders.
    nbytes: int

    def snapshot(self) -> None:
        self.tiles = list(self.tiles)
        if self.rest is not None:
            self.rest.snapshot()

    def write(self, path: str | Path, exchange: Exchange) -> None:
        """Collective."""
        with failing_together(exchange, SAVING), ExitStack() as stack:
            with failing_together(exchange, SAVING):
                offer = stack.enter_context(folders.staging(path)) if self.rank == 0 else None
            folder, token = exchange(SAVING, offer)[0]
            with (
                failing_together(exchange, SAVING),
                files.explaining_failure(path),
                folders.creating(folder, folders.data_name(token, self.rank)) as file,
            ):
                table = self._write_data(file, folders.data_name(token, self.rank))
            tables = exchange(SAVING, table)
            if self.rest is not None:
                with files.explaining_failure(path):
                    self._write_indices(folder, [*_read_tables(folder, token, tables)], self.rest)

    def _write_data(self, file: IO[bytes], name: str) -> tuple[int, int]:
        """Write this rank's boxes, then a table of them that is too large to send to rank 0. Return its range."""
        table, end = [], 0
        for number, like, span, values in self.tiles:
            for box in boxes_of(span, like.shape, like.stride()):
                flat, item = values[box.span.relative_to(span).slice].clone(), io.BytesIO()
                (start,) = archive.Contents(flat.as_strided(box.sizes, like.stride())).write(item)
                crc = zlib.crc32(item.getbuffer()[start : start + flat.nbytes])
                piece = Piece(name, end + start, box.span.start * like.itemsize, flat.nbytes, crc)
                table.append((number, box.offsets, box.sizes, (end, item.getbuffer().nbytes), piece))
                end += file.write(item.getbuffer())
            trim_heap(values.nbytes)
        return end, end + file.write(json.dumps(table).encode())

    def _write_indices(self, folder: str, written: list[_Written], rest: archive.Contents) -> None:
        by_record: list[list[_Written]] = [[] for _ in self.records]
        for box in written:
            by_record[box.record].append(box)
        with folders.creating(folder, files.METADATA) as file:
            pickle.dump(_metadata(self.records, by_record), file)
        with folders.creating(folder, files.INDEX) as file:
            rest.write(file, {PIECES: json.dumps([[box.piece for box in boxes] for boxes in by_record]).encode()})


def prepare(checkpoint: dict[str, Any], rank: int, exchange: Exchange) -> ShardedSave:
    """Agree on which rank writes what. As for a single file, rank 0's checkpoint decides the contents. Collective."""
    tensors = dict(tensors_in(checkpoint))
    in_buffers = {repr(place): tensor for place, tensor in tensors.items() if _buffers_of(tensor)}
    own = {place: _description(tensor) for place, tensor in in_buffers.items()}
    everyones = exchange(SAVING, own)
    # Fabric and `WeightAveraging` have state dicts under other keys.
    state_dicts = {"state_dict"} | {place[0] for place in tensors if len(place) == 2 and repr(place) in own}
    records: dict[object, _Record] = {}
    for place, tensor in tensors.items() if rank == 0 else ():
        is_split = repr(place) in own and all(theirs.get(repr(place)) == own[repr(place)] for theirs in everyones)
        if is_split or (place[0] in state_dicts and _is_ordinary(tensor)):
            records.setdefault(identity(tensor), _Record([], blank_like(tensor), is_split)).places.append(place)
    places = exchange(SAVING, [repr(record.places[0]) if record.is_split else None for record in records.values()])[0]

    split = {number: in_buffers[place] for number, place in enumerate(places) if place is not None}
    whole = {n: tensors[record.places[0]] for n, record in enumerate(records.values()) if not record.is_split}
    nbytes = sum(_own_span(tensor).numel * tensor.itemsize for tensor in split.values())
    nbytes += sum(tensor.nbytes for tensor in whole.values())
    with failing_together(exchange, SAVING):
        rest = archive.Contents(_with_placeholders(checkpoint, records)) if rank == 0 else None
    return ShardedSave(rank, list(records.values()), _tiles(split, whole), rest, nbytes + (rest.nbytes if rest else 0))


def _with_placeholders(checkpoint: dict[str, Any], records: dict[object, _Record]) -> dict[str, Any]:
    def replace(tensor: Tensor) -> Tensor:
        record = records.get(identity(tensor)) if _is_ordinary(tensor) else None
        return tensor if record is None else record.placeholder

    placeholders = [record.placeholder for record in records.values()]
    return extension.adding(map_tensors(replace, checkpoint), "shards", {"placeholders": placeholders})


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a plain dense tensor, which its shape, strides and bytes describe completely."""
    is_data = type(tensor) in (Tensor, ShardedTensor) and not isinstance(tensor, nn.Parameter)
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_conj())
    return is_data and is_dense and tensor.numel() > 0


def _buffers_of(tensor: Tensor) -> tuple[list[FlatBuffer], Span, ShardStore] | None:
    """Return the flat buffers, span and store that hold a tensor, or None unless it is sharded across the ranks."""
    if not (isinstance(tensor, ShardedTensor) and _is_ordinary(tensor) and is_whole(tensor)):
        return None
    return archive.buffers_of(tensor.zero3_source.backing, tensor.dtype)


def _description(tensor: Any) -> tuple[Any, ...]:
    return tensor.zero3_source.name, tuple(tensor.shape), tensor.stride(), str(tensor.dtype)


def _own_span(tensor: Tensor) -> Span:
    found = _buffers_of(tensor)
    assert found is not None
    return found[0][0].piece(found[1])[1]


def _own_values(tensor: Any, span: Span) -> Tensor:
    found = _buffers_of(tensor)
    assert found is not None
    buffers, (start, _), store = found
    in_buffers = Span(start + span.start, start + span.stop)
    if isinstance(backing := tensor.zero3_source.backing, InCompactBuffer):
        return backing.fetch_own(in_buffers)
    return Master(*(store.reader.fetch_own(buffer, in_buffers) for buffer in buffers)).value()


def _tiles(split: dict[int, Tensor], whole: dict[int, Tensor]) -> Iterator[_Tile]:
    for number, tensor in split.items():
        for span in _own_span(tensor).tiles(TILE_NUMEL):
            yield _Tile(number, blank_like(tensor), span, _own_values(tensor, span).to(tensor.dtype))
    for number, tensor in whole.items():
        like = blank_like(tensor)
        values = flat_in_order_of(like, values_of(tensor, HOST) if isinstance(tensor, ShardedTensor) else tensor)
        for span in Span(0, len(values)).tiles(TILE_NUMEL):
            yield _Tile(number, like, span, values[span.slice].to(HOST, copy=True))


def _read_tables(folder: str, token: str, tables: list[tuple[int, int]]) -> Iterator[_Written]:
    filesystem, location = fsspec.core.url_to_fs(folder)
    filesystem.invalidate_cache(location)
    for rank, (start, stop) in enumerate(tables):
        try:
            table = filesystem.cat_file(f"{location}/{folders.data_name(token, rank)}", start, stop)
        except FileNotFoundError:
            raise FileNotFoundError(f"rank 0 does not see the file of rank {rank}. Use a shared file system") from None
        yield from (_Written(*box) for box in json.loads(table))


def _metadata(records: list[_Record], by_record: list[list[_Written]]) -> object:
    """Build the metadata for `dcp.load`. We read our own index, which runs no code and does not change with torch."""
    from torch.distributed.checkpoint import metadata as dcp  # It takes a second, and most runs never need it.

    result = dcp.Metadata({}, planner_data={}, storage_data={})
    for record, boxes in zip(records, by_record, strict=True):
        like = record.placeholder
        chunks = [dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in boxes]
        for place in record.places:
            name = ".".join(map(str, place))
            result.planner_data[name] = tuple(map(str, place))
            result.state_dict_metadata[name] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(like.dtype), like.shape, chunks
            )
            for box in boxes:
                result.storage_data[dcp.MetadataIndex(name, box.offsets)] = loading.dcp_location(
                    box.piece[0], *box.item
                )
    return result
