"""Writes the single-file format. Rank 0 writes, and the other ranks serve its reads while they wait in an exchange."""

from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_zero3.checkpoint import archive, files
from lightning_zero3.checkpoint.agreement import SAVING, Exchange, failing_together


class SingleSave:
    """One rank's part in a save. Until `snapshot`, it reads the live tensors."""

    def __init__(self, checkpoint: dict[str, Any], rank: int) -> None:
        self._checkpoint = checkpoint if rank == 0 else None

    @property
    def nbytes(self) -> int:
        return self._contents.nbytes if self._contents else 0

    def snapshot(self) -> None:
        if self._contents is not None:
            self._contents.snapshot()

    def write(self, path: str | Path, exchange: Exchange) -> None:
        """Write the file. Collective, but only at the end, so rank 0 can still save after it has failed alone."""
        with failing_together(exchange, SAVING):
            if self._contents is not None:
                with files.replacing(path) as file:
                    self._contents.write(file)

    @cached_property
    def _contents(self) -> archive.Contents | None:
        checkpoint, self._checkpoint = self._checkpoint, None
        return None if checkpoint is None else archive.Contents(checkpoint)
