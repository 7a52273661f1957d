"""Opens checkpoint files so that a failed save loses nothing, and a load needs no second copy of the model."""

import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import IO, Any

import fsspec
import torch

from lightning_zero3.checkpoint import masters


def is_local(path: str | Path) -> bool:
    return fsspec.utils.get_protocol(str(path)) in ("file", "local")


def can_map(path: str | Path) -> bool:
    return is_local(path) and zipfile.is_zipfile(fsspec.core.url_to_fs(str(path))[1])


@contextmanager
def replacing(path: str | Path) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is whole."""
    filesystem, location = fsspec.core.url_to_fs(str(path))
    filesystem.makedirs(os.path.dirname(location), exist_ok=True)
    if not is_local(path):
        with filesystem.transaction, filesystem.open(location, "wb") as file:
            yield file
        return
    draft = Path(os.path.dirname(location), f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(location)
    finally:
        draft.unlink(missing_ok=True)


def load_mapped(path: str | Path, weights_only: bool | None) -> dict[str, Any]:
    """Load a local file, leaving its large parts on disk until they are read."""
    checkpoint = torch.load(fsspec.core.url_to_fs(str(path))[1], "cpu", weights_only=weights_only, mmap=True)
    copied_on_restore = (
        "state_dict",
        "optimizer_states",
        masters.KEY,
    )  # The rest may be kept, so it must not be mapped.
    return {key: value if key in copied_on_restore else deepcopy(value) for key, value in checkpoint.items()}
