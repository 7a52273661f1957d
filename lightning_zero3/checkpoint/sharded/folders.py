"""Puts a sharded checkpoint in place, so that a failure or a kill at any moment leaves the old one whole.

Each save gives its data files names of their own, so they can join an old checkpoint's without harm. Replacing the
index is then the one step from the old to the new, and what the new one does not name is deleted after it.
"""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

import fsspec

from lightning_zero3.checkpoint import files
from lightning_zero3.checkpoint.files import DATA_SUFFIX, INDEX, METADATA


def data_name(token: str, rank: int) -> str:
    return f"__{rank}_{token}{DATA_SUFFIX}"


@contextmanager
def staging(path: str | Path) -> Iterator[tuple[str, str]]:
    """Yield the folder for the ranks' files and a token for their names. On success, commit it as `path`."""
    token = uuid.uuid4().hex
    filesystem, location = fsspec.core.url_to_fs(str(path))
    with files.explaining_failure(path):
        if not filesystem.exists(f"{location}/{INDEX}"):  # Otherwise the folder stays, with any other files in it.
            files.require_replaceable(path)
    if (target := files.local_path(path)) is None:  # Object stores cannot rename, and show only whole files.
        if filesystem.isfile(location):
            raise FileExistsError(f"{path} is a file. On this file system, a folder cannot take its place in one step.")
        filesystem.makedirs(location, exist_ok=True)
        try:
            yield str(path), token
        except Exception:
            _delete_data(path, lambda name: token in name)
            raise
        _delete_data(path, lambda name: token not in name)
        return
    with files.explaining_failure(path), files.temporary_in(target.parent) as temporary:
        temporary.mkdir()
        yield str(temporary), token
        files.sync_folder(temporary)
        if target.is_symlink() or not (target / INDEX).exists():
            files.put_in_place(temporary, target)
            return
        for step in (sorted(temporary.glob(f"*{DATA_SUFFIX}")), [temporary / METADATA, temporary / INDEX]):
            for file in step:
                file.replace(target / file.name)
            files.sync_folder(target)
        _delete_data(path, lambda name: token not in name)


def creating(folder: str, name: str) -> AbstractContextManager[IO[bytes]]:
    if (local := files.local_path(folder)) is None:
        return files.replacing(f"{folder}/{name}")
    if not local.is_dir():
        raise FileNotFoundError(
            "this rank does not see rank 0's folder. A sharded checkpoint needs a shared file system"
        )
    return files.creating(local / name)


def _delete_data(path: str | Path, chosen: Callable[[str], bool]) -> None:
    filesystem, location = fsspec.core.url_to_fs(str(path))
    with suppress(OSError):  # The next save here tries again.
        filesystem.invalidate_cache(location)
        for file in filesystem.ls(location, detail=False):
            if file.endswith(DATA_SUFFIX) and chosen(os.path.basename(file)):
                filesystem.rm_file(file)
