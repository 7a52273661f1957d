"""Reads a JSON object from a file of bounded size, in any Unicode encoding."""

import json
from pathlib import Path
from typing import Any

_MOST_BYTES = 10 * 10**6


def read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{str(path)!r} is over the limit of {_MOST_BYTES // 10**6} MB. Give the JSON file alone.")
    try:
        document = json.loads(data)  # Given bytes, it tells UTF-8, UTF-16 and UTF-32 apart, with or without a BOM.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is not JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ValueError(f"{str(path)!r} holds a {type(document).__name__}, where a JSON object is needed.")
    return document
