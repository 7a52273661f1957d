"""Which copy of `lightning_zero3` a job runs. The fork server imports none, so each job can have its own."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

NAME = "lightning_zero3"


def is_in(folder: str | Path) -> bool:
    return Path(folder, NAME, "__init__.py").is_file()


def first_on_python_path() -> str | None:
    return next((entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry and is_in(entry)), None)


def import_from(folder: str) -> None:
    """A place in `sys.path` is not enough: the working folder and an editable install both come before PYTHONPATH."""
    assert NAME not in sys.modules
    sys.meta_path.insert(0, _Finder(folder))


def describe() -> dict[str, str | None]:
    folder = Path(import_module(NAME).__file__).parents[1]
    return {"folder": str(folder), "commit": _commit(folder), "native": _native()}


def _native() -> str | None:
    """Loads the library, so that the job runs the one that its record names. One that is there may still not load."""
    with suppress(ImportError):
        return import_module(f"{NAME}._native").__file__
    return None


def _commit(folder: Path) -> str | None:
    if (folder / ".git").exists():  # Otherwise git would answer for whichever repository is around the folder.
        with suppress(OSError, subprocess.CalledProcessError):
            words = ["git", "describe", "--always", "--dirty"]
            return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    return None


class _Finder:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path or [self._folder]) if name.partition(".")[0] == NAME else None
