"""Verifies a checkpoint's checksums and opens it. `torch.load` checks none, so flipped bits would go unnoticed."""

import errno
import pickle
import socket
import struct
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import fsspec
import torch

from lightning_zero3.checkpoint import extension, files
from lightning_zero3.checkpoint.agreement import Exchange, alone, failing_together
from lightning_zero3.checkpoint.nesting import map_tensors
from lightning_zero3.checkpoint.sharded import pieces

LOADING = "the loading of a checkpoint"
_READ_BYTES = 1 << 22
TRAINERS_PARTS = ("state_dict", extension.UNAVERAGED, "optimizer_states", extension.KEY)
_PICKLE_START = b"\x80"  # Of what `torch.save` wrote before it wrote zips.


def load(
    path: str | Path,
    weights_only: bool | None,
    exchange: Exchange = alone,
    restored: Collection[str] | None = TRAINERS_PARTS,
) -> dict[str, Any]:
    """Open a checkpoint. If it is local, the `restored` entries (all, for None) stay on disk until read. Collective.

    The other entries are copied into memory, because Lightning or a hook may keep them after the file is gone.
    """
    share = share_of_checks(path, exchange)
    with failing_together(exchange, LOADING):
        folder = str(files.local_path(path) or path) if is_folder(path) else None
        index = path if folder is None else f"{folder}/{files.INDEX}"
        is_zip = verify(index, share)
    with failing_together(exchange, LOADING):
        checkpoint = _unpickle(index, weights_only, is_zip)
        restored = list(checkpoint) if restored is None else restored
        if is_zip and files.local_path(index) is not None:
            placeholders = {
                id(tensor): tensor for tensor in extension.part(checkpoint, "shards").get("placeholders", ())
            }
            kept = {key: value for key, value in checkpoint.items() if key not in restored}
            checkpoint.update(deepcopy(kept, placeholders))
        if folder is not None:
            with _as_damage(path):
                table = pieces.listed_in(folder)
                pieces.verify(folder, table, share)
                checkpoint = pieces.assemble(checkpoint, folder, table, restored)
        elif extension.part(checkpoint, "shards"):
            raise ValueError(f"{path} is only the index of a sharded checkpoint. Give the path of its folder.")
    with failing_together(exchange, LOADING):  # Only now has every piece been checked, by one rank or another.
        _copy_extra_state(checkpoint)
    return checkpoint


def is_folder(path: str | Path) -> bool:
    filesystem, location = fsspec.core.url_to_fs(str(path))
    return filesystem.isdir(location)


def _copy_extra_state(checkpoint: dict[str, Any]) -> None:
    """Clone each `_extra_state`. A module keeps what `set_extra_state` is handed, so it must not map the file."""
    for weights in (checkpoint, *(entry for entry in checkpoint.values() if isinstance(entry, dict))):
        for name in [name for name in weights if str(name).rpartition(".")[2] == "_extra_state"]:
            weights[name] = map_tensors(torch.clone, weights[name])


def _damaged(path: object, cause: object) -> RuntimeError:
    return RuntimeError(
        f"The checkpoint {path} is truncated or corrupt: {cause}. Nothing was loaded. Use an earlier checkpoint, or "
        "copy this one again."
    )


def share_of_checks(path: str | Path, exchange: Exchange) -> slice:
    """Return the slice of records that this rank verifies. Ranks with the same host and path divide them."""
    own = (socket.gethostname(), str(files.local_path(path) or path)), uuid.uuid4().hex
    everyones = exchange(LOADING, own)
    alike = [theirs for theirs in everyones if theirs[0] == own[0]]
    return slice(alike.index(own), None, len(alike))


def verify(path: str | Path, share: slice) -> bool:
    """Verify the checksums of a `share` of the file's records, and return whether it is a zip at all."""
    filesystem, location = fsspec.core.url_to_fs(str(path))
    if not filesystem.exists(location):
        raise FileNotFoundError(errno.ENOENT, f"Checkpoint file not found: {path}")
    with filesystem.open(location, "rb") as file:
        if file.read(1) == _PICKLE_START:
            return False
        with _as_damage(path), zipfile.ZipFile(file) as archive:
            for record in archive.infolist()[share]:
                if record.flag_bits & 1:
                    raise zipfile.BadZipFile(f"{record.filename} is marked as encrypted")
                with archive.open(record) as content:
                    while record.CRC and content.read(_READ_BYTES):  # torch can be told to write none.
                        pass
    return True


def _unpickle(path: str | Path, weights_only: bool | None, is_zip: bool) -> dict[str, Any]:
    local = files.local_path(path) if is_zip else None
    try:
        with nullcontext() if is_zip else _as_damage(path):  # A zip is known to be sound by now.
            if local is not None:
                checkpoint = torch.load(local, "cpu", weights_only=weights_only, mmap=True)
            else:
                filesystem, location = fsspec.core.url_to_fs(str(path))
                with filesystem.open(location, "rb") as file:
                    checkpoint = torch.load(file, "cpu", weights_only=weights_only)
    except (RuntimeError, pickle.UnpicklingError) as error:
        if str(path) in str(error):
            raise
        kind = RuntimeError if isinstance(error, RuntimeError) else pickle.UnpicklingError
        raise kind(f"Could not load the checkpoint {path}: {error}") from error
    if not isinstance(checkpoint, dict):
        raise ValueError(f"{path} is not a checkpoint: it holds a {type(checkpoint).__name__}, not a dictionary.")
    extension.check_version(checkpoint, path)
    return checkpoint


@contextmanager
def _as_damage(path: object) -> Iterator[None]:
    """Turn what `zipfile` and `pickle` raise on corrupt bytes into one error that names the checkpoint."""
    try:
        yield
    except (
        pieces.DamagedError,
        zipfile.BadZipFile,
        EOFError,
        zlib.error,
        struct.error,
        UnicodeError,
        NotImplementedError,
    ) as error:
        raise _damaged(path, str(error) or "it ends too soon") from error
    except OSError as error:
        if error.errno != errno.EINVAL:  # A seek to where no file has bytes.
            raise
        raise _damaged(path, "its directory points outside it") from error
