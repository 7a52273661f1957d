"""Replaces files so that a failure or a kill at any moment leaves the old one whole.

Note [Drafts]
What is new is written in a hidden folder beside its destination, synced, and renamed into place. The writer holds a
lock in that folder, which the kernel drops however the process ends. So the next writer can tell the drafts of killed
runs from those of running ones, and deletes the former before it needs their room.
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
from typing import IO

import fsspec

# In a sharded checkpoint's folder: our index, that of `torch.distributed.checkpoint`, and the ranks' files.
INDEX, METADATA, DATA_SUFFIX = "zero3.pt", ".metadata", ".distcp"

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_DRAFT = ".zero3-draft-"  # Without the destination's name: Lightning finds "hpc_ckpt_" anywhere in a name.
_ABANDONED_AFTER_S = 600  # For where a lock proves nothing: some cluster file systems keep theirs per machine.


def local_path(path: str | Path) -> Path | None:
    """None for a URL of another file system."""
    is_local = fsspec.utils.get_protocol(str(path)) in ("file", "local")
    return Path(fsspec.core.url_to_fs(str(path))[1]) if is_local else None


@contextmanager
def replacing(path: str | Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is whole."""
    with explaining_failure(path):
        require_replaceable(path)
        if (target := local_path(path)) is None:
            filesystem, location = fsspec.core.url_to_fs(str(path))
            filesystem.makedirs(os.path.dirname(location), exist_ok=True)
            with filesystem.transaction, filesystem.open(location, "wb") as file:
                yield file
            return
        with drafting(target.parent) as draft:
            with creating(draft) as file:
                yield file
            put_in_place(draft, target)


def put_in_place(draft: Path, target: Path) -> None:
    """Rename a file or folder. What had the name is gone, or now has the draft's."""
    is_folder = target.is_dir() and not target.is_symlink()
    if not (is_folder or (draft.is_dir() and os.path.lexists(target))):
        draft.replace(target)
    elif not _exchange(draft, target):  # A kill between these renames leaves the old one whole, under another name.
        aside = target.rename(target.with_name(f"previous-{uuid.uuid4().hex}.ckpt"))
        draft.rename(target)
        aside.rename(draft)
    sync_folder(target.parent)


def require_replaceable(path: str | Path) -> None:
    """A folder is replaced only if it is a sharded checkpoint, or what a failed one left."""
    filesystem, location = fsspec.core.url_to_fs(str(path))
    if filesystem.isdir(location):
        names = [os.path.basename(name) for name in filesystem.ls(location, detail=False)]
        if not all(name in (INDEX, METADATA) or name.endswith(DATA_SUFFIX) for name in names):
            raise IsADirectoryError(errno.EISDIR, "it is a folder with other files than a checkpoint's")


def remove(path: str | Path) -> None:
    """A folder first loses its name, so that a kill cannot leave half a checkpoint to be found."""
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
    """A new local file that is on the disk when the block ends."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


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
def drafting(folder: Path) -> Iterator[Path]:
    """An unused name on the file system of `folder`. What has it when the block ends is deleted. See Note [Drafts]."""
    folder.mkdir(parents=True, exist_ok=True)
    for other in folder.glob(f"{_DRAFT}*"):
        with suppress(OSError):  # Another user's, or just finished.
            if _is_abandoned(other):
                shutil.rmtree(other)
    own = folder / f"{_own_prefix()}{uuid.uuid4().hex}"
    own.mkdir()
    try:
        with (own / "unlocked").open("wb") as lock:
            with suppress(OSError):  # Without locks, age alone decides.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (own / "unlocked").rename(own / "lock")  # So that it is never seen free while we live.
            yield own / "new"
    finally:
        shutil.rmtree(own, ignore_errors=True)


def sync_folder(folder: Path) -> None:
    """Make a rename outlast a power cut, before an older checkpoint is deleted on the strength of it."""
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
    return f"{_DRAFT}{zlib.crc32(socket.gethostname().encode()):08x}-"


def _is_abandoned(draft: Path) -> bool:
    if (draft / "lock").exists():
        with (draft / "lock").open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Raises while its writer lives.
        if draft.name.startswith(_own_prefix()):
            return True
    return time.time() - max(path.lstat().st_mtime for path in (draft, *draft.rglob("*"))) > _ABANDONED_AFTER_S
