"""Reads single values as people type them. Each reader takes the key, for its error."""

import difflib
import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from lightning_zero3.compat.config.text import shown

Reader = Callable[[str, Any], Any]

_TRUTHS = {"true": True, "false": False}


def plain(value: Any) -> Any:
    """Convert text that spells a number or a boolean into one, and a whole float such as `5e8` into an integer."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, str):
        word = _bare(value)
        value = _TRUTHS.get(word, value)
        with suppress(ValueError):
            value = float(word)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def is_auto(value: object) -> bool:
    return isinstance(value, str) and _bare(value) == "auto"


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def wrong(key: str, wanted: str, value: object) -> ValueError:
    return ValueError(f"`{key}` in the DeepSpeed config must be {wanted}, but is {shown(value)}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:80].lower(), by_lower_case, n=1)
    return "".join(f" Did you mean `{by_lower_case[match]}`?" for match in matches)


def truth(key: str, value: Any) -> bool:
    if plain(value) not in (True, False):
        raise wrong(key, "true or false", value)
    return bool(plain(value))


def number(least: float, most: float = math.inf, whole: bool = False) -> Reader:
    def read(key: str, value: Any) -> Any:
        if not (is_number(given := plain(value)) and least <= given <= most and (isinstance(given, int) or not whole)):
            bounds = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
            raise wrong(key, f"a {'whole ' * whole}number {bounds}", value)
        return given

    return read


def word(*choices: str) -> Reader:
    def read(key: str, value: Any) -> str:
        if (given := _bare(str(value))) not in choices:
            raise wrong(key, f"one of {', '.join(map(repr, choices))}", value)
        return given

    return read


def text(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise wrong(key, "text", value)
    return str(value).strip()


def block(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise wrong(key, "a block of keys", value)
    return value


def _bare(word: str) -> str:
    return word.strip().rstrip(",").lower()  # Hjson takes `True,` for text, comma included.
