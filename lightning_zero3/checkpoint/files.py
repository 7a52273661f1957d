"""Replaces files so that a failure or a kill at any moment leaves the old one whole.

Note [Atomic saves]
A new file is written in a hidden temporary folder beside its destination, synced, and renamed into place. The writer
holds a lock in that folder, which the kernel drops however the process ends. So the next writer can tell the folders
of killed runs from those of running ones, and deletes the former before it needs their space.
"""

import ctypes
import errno
import fcntl
import os
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

import fsspec

from lightning_zero3.checkpoint.writer.direct import DirectFile

# In a sharded checkpoint's folder: our index, that of `torch.distributed.checkpoint`, and the ranks' files.
INDEX, METADATA, DATA_SUFFIX = "zero3.pt", ".metadata", ".distcp"

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_TEMPORARY = ".zero3-draft-"  # Without the target's name: Lightning finds "hpc_ckpt_" anywhere in a name.
_ABANDONED_AFTER_S = 600  # For other machines' folders: some cluster file systems keep locks per machine.


def local_path(path: str | Path) -> Path | None:
    """Return `path` as a local path, or None if it is a URL of another file system."""
    is_local = fsspec.utils.get_protocol(str(path)) in ("file", "local")
    return Path(fsspec.core.url_to_fs(str(path))[1]) if is_local else None


@contextmanager
def replacing(path: str | Path) -> Iterator[IO[bytes]]:
    """Open a new file that replaces `path` only once it is completely written."""
    with explaining_failure(path):
        require_replaceable(path)
        if (target := local_path(path)) is None:
            filesystem, location = fsspec.core.url_to_fs(str(path))
            filesystem.makedirs(os.path.dirname(location), exist_ok=True)
            with filesystem.transaction, filesystem.open(location, "wb") as file:
                yield file
            return
        with temporary_in(target.parent) as temporary:
            with creating(temporary) as file:
                yield file
            put_in_place(temporary, target)


def put_in_place(temporary: Path, target: Path) -> None:
    """Rename a file or folder over `target`. The old `target` is deleted, or left under the temporary name."""
    is_folder = target.is_dir() and not target.is_symlink()
    if not (is_folder or (temporary.is_dir() and os.path.lexists(target))):
        temporary.replace(target)
    elif not _exchange(temporary, target):  # A kill between these renames leaves the old one under another name.
        aside = target.rename(target.with_name(f"previous-{uuid.uuid4().hex}.ckpt"))
        temporary.rename(target)
        aside.rename(temporary)
    sync_folder(target.parent)


def require_replaceable(path: str | Path) -> None:
    """Raise if `path` is a folder with anything but a sharded checkpoint's files, which a save must not delete."""
    filesystem, location = fsspec.core.url_to_fs(str(path))
    if filesystem.isdir(location):
        names = [os.path.basename(name) for name in filesystem.ls(location, detail=False)]
        if not all(name in (INDEX, METADATA) or name.endswith(DATA_SUFFIX) for name in names):
            raise IsADirectoryError(errno.EISDIR, "it is a folder with other files than a checkpoint's")


def remove(path: str | Path) -> None:
    """Delete a checkpoint. A folder is renamed first, so that a kill cannot leave half of it under its name."""
    if (local := local_path(path)) is None:
        filesystem, location = fsspec.core.url_to_fs(str(path))
        if filesystem.exists(location):
            filesystem.rm(location, recursive=True)
    elif local.is_dir() and not local.is_symlink():
        shutil.rmtree(local.rename(local.with_name(f"{_own_prefix()}{uuid.uuid4().hex}")))  # If we die, it is swept.
    else:
        local.unlink(missing_ok=True)


@contextmanager
def creating(path: Path) -> Iterator[IO[bytes]]:
    """Create a local file that cannot seek, and `fsync` it when the block ends."""
    with path.open("xb", buffering=0) as opened, DirectFile(opened.fileno()) as file:
        yield cast(IO[bytes], file)
        file.finish()


@contextmanager
def explaining_failure(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if "Could not write" in str(error):  # By a step within this one, or by another rank.
            raise
        message = f"Could not write {path}: {error.strerror or error}. What was saved earlier is unchanged."
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


@contextmanager
def temporary_in(folder: Path) -> Iterator[Path]:
    """Yield an unused path in a hidden folder in `folder`, which is deleted afterwards. See Note [Atomic saves]."""
    folder.mkdir(parents=True, exist_ok=True)
    for other in folder.glob(f"{_TEMPORARY}*"):
        with suppress(OSError):  # Another user's, or just finished.
            if _is_abandoned(other):
                shutil.rmtree(other)
    own = folder / f"{_own_prefix()}{uuid.uuid4().hex}"
    own.mkdir()
    try:
        with (own / "unlocked").open("wb") as lock:
            with suppress(OSError):  # Without locks, age alone decides.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (own / "unlocked").rename(own / "lock")  # Only now, so that nobody finds it unlocked while we run.
            yield own / "new"
    finally:
        shutil.rmtree(own, ignore_errors=True)


def sync_folder(folder: Path) -> None:
    """`fsync` a folder, so that a rename survives a power cut before an older checkpoint is deleted."""
    with suppress(OSError):  # Some file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, where the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def _own_prefix() -> str:
    return f"{_TEMPORARY}{zlib.crc32(socket.gethostname().encode()):08x}-"


def _is_abandoned(temporary: Path) -> bool:
    if (temporary / "lock").exists():
        with (temporary / "lock").open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Raises while its writer lives.
        if temporary.name.startswith(_own_prefix()):
            return True
    return time.time() - max(path.lstat().st_mtime for path in (temporary, *temporary.rglob("*"))) > _ABANDONED_AFTER_S
