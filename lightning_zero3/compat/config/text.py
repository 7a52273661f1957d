"""Reads a config as people save it: any Unicode encoding, with comments and trailing commas, in any letter case."""

import json
import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

MOST_BYTES, MOST_DEPTH = 1_000_000, 32
_COMMENT_MARKS = ("_", "#", "//", "$")  # Of keys. JSON has no comments, so people write "_comment".
_SWALLOWED_KEY = re.compile(r"""[^,]*,\s*["']?\w+["']?\s*:""")

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
shown = _short.repr  # For the user's text in a message: quoted, escaped and of bounded length.


def read(config: object) -> dict[str, Any]:
    """A copy of a dictionary, or the contents of a file, with its keys in lower case."""
    if isinstance(config, str | os.PathLike):
        config = _parse(Path(os.fspath(config)).expanduser())
    if not isinstance(config, Mapping):
        raise ValueError(f"A DeepSpeed config must be a dictionary, or a file with one, but this is {shown(config)}.")
    return _Copier().copy(config, 1)


def _parse(path: Path) -> object:
    import hjson  # Only here, so that no run without such a file needs it.

    if not os.path.isfile(path):  # A pipe could make us wait for ever.
        raise FileNotFoundError(f"The DeepSpeed config {shown(str(path))} is not a file. Give a path or a dictionary.")
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"{path} is over 1 MB, so it is not read as a DeepSpeed config.")
    try:
        text = content.decode(json.detect_encoding(content))
        if not text.strip():
            raise ValueError("it is empty")
        return hjson.loads(text, object_pairs_hook=_block_of_a_file)  # DeepSpeed's own grammar.
    except UnicodeError as error:
        raise ValueError(f"The DeepSpeed config {path} is not UTF-8 or UTF-16 ({error}). Save it as UTF-8.") from None
    except RecursionError:
        raise _too_deep() from None
    except IndexError:  # hjson 3.1 reads past the end of a comment that is never closed.
        raise ValueError(f"The DeepSpeed config {path} cannot be read: it ends too soon.") from None
    except (ValueError, OverflowError) as error:
        raise ValueError(f"The DeepSpeed config {path} cannot be read: {error}.") from None


def _block_of_a_file(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build one block, refusing a bare word such as `True`: Hjson reads it, and any keys after it, as one string."""
    block = _without_repeats(pairs)
    for key, value in block.items():
        if isinstance(value, str) and _SWALLOWED_KEY.match(value):
            raise ValueError(f"{shown(key)} has the value {shown(value)}. Write true, false or null, or use quotes")
    return block


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key).strip().lower()) in result:
            raise ValueError(f"The key {shown(key)} is given twice in one block of the DeepSpeed config")
        if not name.startswith(_COMMENT_MARKS):
            result[name] = value
    return result


class _Copier:
    """Copies a config dictionary under a file's limits on size and depth. Shared lists count each time they appear."""

    def __init__(self) -> None:
        self._least_bytes = 0  # That it would take as a file.

    def copy(self, value: Any, depth: int) -> Any:
        self._least_bytes += 1 + len(value) if isinstance(value, str) else 2
        if self._least_bytes > MOST_BYTES:
            raise ValueError("The DeepSpeed config is over 1 MB.")
        if isinstance(value, str | bytes) or not isinstance(value, (Sequence, Mapping)):
            return value
        if depth > MOST_DEPTH:
            raise _too_deep()
        if isinstance(value, Sequence):  # Hydra's lists are no `list`.
            return [self.copy(item, depth + 1) for item in value]
        return _without_repeats((self.copy(str(key), depth), self.copy(item, depth + 1)) for key, item in value.items())


def _too_deep() -> ValueError:
    return ValueError(f"The DeepSpeed config is nested more than {MOST_DEPTH} deep.")
