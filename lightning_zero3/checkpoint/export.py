"""Turns a checkpoint's weights into a safetensors file, one tensor at a time.

The file is the length of a JSON header, the header, and the tensors' bytes in row-major order without gaps. The
safetensors library can only write tensors that are all in memory at once.
"""

import json
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from lightning_zero3.checkpoint import extension
from lightning_zero3.checkpoint.matching import listed
from lightning_zero3.checkpoint.nesting import identity
from lightning_zero3.checkpoint.pages import MappedPages
from lightning_zero3.ops.master import REST_DTYPE, reconcile
from lightning_zero3.storage.tiers import TILE_NUMEL
from lightning_zero3.tensor.layout import Span
from lightning_zero3.tensor.sharded import ShardedTensor
from lightning_zero3.tensor.view import values_of

CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_HEADER_ALIGNMENT_BYTES = 8


@dataclass(frozen=True)
class Entry:
    name: str
    tensor: Tensor
    master: Tensor | None
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.tensor.numel() * self.dtype.itemsize


@dataclass(frozen=True)
class Plan:
    entries: list[Entry]
    ties: dict[str, str]  # Maps each tied name that is not written to the name that is.
    warnings: list[str]

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)


def plan(checkpoint: Mapping[str, Any], dtype: torch.dtype | None, prefix: str, key: str | None = None) -> Plan:
    """Choose the tensors to write. Of tied names only the first is kept, since transformers expects the embedding's."""
    key = chosen_key(checkpoint, key)
    tensors = {name: value for name, value in checkpoint[key].items() if isinstance(value, Tensor)}
    if made_of_parts := [name for name, tensor in tensors.items() if has_parts(tensor)]:
        raise ValueError(
            f"{listed(made_of_parts)} are tensor subclasses, such as quantized weights, which safetensors cannot hold. "
            "Use --format hf, or a checkpoint that was saved with `exclude_frozen_parameters`."
        )
    prefix = prefix and prefix.removesuffix(".") + "."
    new_names, masters = _renamed(list(tensors), prefix), _masters_under(key, checkpoint)
    tied: dict[Hashable, list[str]] = {}
    for name in sorted(tensors, key=lambda name: not name.startswith(prefix)):
        tied.setdefault(_identity(name, tensors[name]), []).append(name)
    entries, ties = [], dict[str, str]()
    for first, *others in tied.values():
        master = next((masters[name] for name in (first, *others) if name in masters), None)
        entries.append(_entry(new_names[first], tensors[first], master, dtype))
        ties.update((new_names[other], new_names[first]) for other in others)
    notable = {
        "These are not tensors, and are left out": [name for name in checkpoint[key] if name not in tensors],
        "These frozen weights are not in the checkpoint": list(extension.part(checkpoint, "frozen")),
        f"These do not start with {prefix!r}, and keep their names": [n for n in tensors if not n.startswith(prefix)],
    }
    return Plan(entries, ties, [f"{what}: {listed(names)}." for what, names in notable.items() if names])


def has_parts(value: object) -> bool:
    """Whether it is a tensor subclass that is made of other tensors, as torchao's are."""
    return hasattr(value, "__tensor_flatten__") and not isinstance(value, ShardedTensor)


def write(plan: Plan, file: IO[bytes], on_progress: Callable[[int], object]) -> None:
    header: dict[str, Any] = {"__metadata__": plan.ties | {"format": "pt"}}
    entries = sorted(plan.entries, key=lambda entry: -entry.dtype.itemsize)  # Each then starts aligned for its dtype.
    end = 0
    for entry in entries:
        start, end = end, end + entry.nbytes
        header[entry.name] = {"dtype": CODES[entry.dtype], "shape": entry.tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT_BYTES)
    file.write(len(text).to_bytes(8, "little") + text)
    pages = MappedPages()
    for entry in entries:
        for tile in _tiles(entry, pages):
            file.write(tile.view(torch.uint8).numpy().data)
            on_progress(tile.nbytes)


def read(entry: Entry) -> Tensor:
    """Return what would be written for an entry, in memory of its own."""
    values, end = torch.empty(entry.tensor.numel(), dtype=entry.dtype), 0
    for tile in _tiles(entry, MappedPages()):
        start, end = end, end + len(tile)
        values[start:end] = tile
    return values.view(entry.tensor.shape)


def chosen_key(checkpoint: Mapping[str, Any], key: str | None) -> str:
    """Return the checkpoint's key that holds the weights. Under Fabric the user names it, so it is searched for."""
    keys = [name for name, entry in checkpoint.items() if _holds_weights(entry)]
    if key is None and isinstance(checkpoint.get("state_dict"), Mapping):
        return "state_dict"
    if not keys:
        raise ValueError('The file has no "state_dict", and no other entry that is a dictionary of weights.')
    if key is None and len(keys) == 1:
        return keys[0]
    if key is None or key not in keys:
        raise ValueError(f"The checkpoint has weights under {listed(keys)}. Choose one of these with --key.")
    return key


def _holds_weights(entry: object) -> bool:
    return isinstance(entry, Mapping) and any(isinstance(value, Tensor) for value in entry.values())


def _masters_under(key: str, checkpoint: Mapping[str, Any]) -> Mapping[str, Tensor]:
    """Return the fp32 masters of the weights under `key`. Averaged weights have none."""
    if "pytorch-lightning_version" not in checkpoint:  # Fabric's.
        return extension.part_under(checkpoint, "masters", key)
    trained = extension.UNAVERAGED if extension.UNAVERAGED in checkpoint else "state_dict"
    return extension.part(checkpoint, "masters") if key == trained else {}


def _renamed(names: list[str], prefix: str) -> dict[str, str]:
    if prefix and not any(name.startswith(prefix) for name in names):
        starts = dict.fromkeys(name.split(".")[0] for name in names)
        raise ValueError(f"No name in the checkpoint starts with {prefix!r}. They start with {listed(starts)}.")
    old_names: dict[str, str] = {}
    for name in names:
        if (other := old_names.setdefault(name.removeprefix(prefix), name)) != name:
            raise ValueError(f"Without {prefix!r}, {other!r} and {name!r} would have the same name.")
    return {old: new for new, old in old_names.items()}


def _identity(name: str, tensor: Tensor) -> Hashable:
    return identity(tensor) if tensor.layout == torch.strided and tensor.numel() else name


def _entry(name: str, tensor: Tensor, master: Tensor | None, dtype: torch.dtype | None) -> Entry:
    dtype = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    if dtype not in CODES:
        raise ValueError(f"{name} is of {dtype}, which safetensors cannot hold.")
    helps = master is not None and master.shape == tensor.shape and tensor.dtype in REST_DTYPE and dtype != tensor.dtype
    return Entry(name, tensor, master if helps else None, dtype)


def _tiles(entry: Entry, pages: MappedPages) -> Iterator[Tensor]:
    weight = _row_major(entry.tensor)
    master = None if entry.master is None else _row_major(entry.master)
    for span in Span(0, len(weight)).tiles(TILE_NUMEL):
        values = weight[span.slice]
        if master is not None:
            values = reconcile(master[span.slice].float(), values)
        tile = values.to(entry.dtype)
        if tile is not values and tile.isinf().any() and (tile.isinf() & values.double().isfinite()).any():
            raise ValueError(f"{entry.name} has values too large for {entry.dtype}. Choose another dtype.")
        yield tile
        pages.release(weight[span.slice])
        pages.release(master if master is None else master[span.slice])
    pages.release(entry.tensor)  # A tensor that is not row-major was copied whole, so all its pages were read.
    pages.release(entry.master)


def _row_major(tensor: Tensor) -> Tensor:
    values = values_of(tensor) if isinstance(tensor, ShardedTensor) else tensor.detach().to_dense()
    return values.contiguous().as_strided((values.numel(),), (1,))
