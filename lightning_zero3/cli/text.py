"""Reads numbers as people type them, and prints text that came from outside."""

import re
from collections.abc import Sequence
from decimal import Decimal

from lightning_zero3.cli.survey import RATES

_NUMBER = r"((?:\d{1,3}(?:,\d{3})+|\d{1,20}\.?\d{0,20}|\.\d{1,20})(?:e[+-]?\d{1,2})?)"
_COUNT = re.compile(_NUMBER + r"\s*(k|m|b|g|t|million|billion|trillion|)")
_SHARE = re.compile(_NUMBER + r"\s*(%?)")
_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_LEAST_BYTES, _MOST_BYTES = 10**6, 10**18


def is_count(text: str) -> bool:
    return _COUNT.fullmatch(_plain(text)) is not None


def read_count(name: str, text: str, least: int, most: int) -> int:
    """Parse a count from text such as 4096, 4,096, 6.7B or 7e9."""
    match = _COUNT.fullmatch(_plain(text))
    count = Decimal(match[1].replace(",", "")) * _FACTORS[match[2][:1]] if match else None
    if count is None or count != count.to_integral_value() or not least <= count <= most:
        raise ValueError(f"{name} must be a whole number from {least:,} to {most:,}, but is {text!r}.")
    return int(count)


def read_share(name: str, text: str) -> float:
    match = _SHARE.fullmatch(_plain(text))
    share = float(match[1].replace(",", "")) / (100 if match[2] else 1) if match else 0
    if not 0 < share <= 1:
        raise ValueError(f"{name} must be a share above 0 and up to 1, such as 0.005 or 0.5%, but is {text!r}.")
    return share


def read_bytes(name: str, text: str, may_be_zero: bool = False) -> int:
    """Parse a size as the strategy does, but refuse one under 1 MB: a bare 80 was not meant as bytes."""
    from lightning_zero3.engine.options import read_size

    nbytes = read_size(name, text)
    if not _LEAST_BYTES <= nbytes <= _MOST_BYTES and not (may_be_zero and nbytes == 0):
        raise ValueError(f"{name} must be from 1MB to 1,000,000TB, with its unit as in 80GB, but is {text!r}.")
    return nbytes


def format_rate(name: str, rate: float) -> str:
    _, unit, scale = RATES[name]
    return f"{rate / scale:,.{0 if rate >= 100 * scale else 1 if rate >= 10 * scale else 2}f} {unit}"


def format_rows(rows: Sequence[tuple[str, object]]) -> list[str]:
    width = max((len(label) for label, _ in rows), default=0)
    return [f"  {label:<{width}}  {value}" for label, value in rows]


def print_lines(lines: Sequence[str]) -> None:
    """Print the lines with control characters escaped, so that a name cannot drive the terminal."""
    for line in lines:
        print("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line))


def _plain(text: str) -> str:
    return text.strip().lower().replace("_", "")
