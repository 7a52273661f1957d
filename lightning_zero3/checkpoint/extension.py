"""Reads and writes our one key in Lightning's checkpoint, and its version. See "Format" in docs/checkpoints.md."""

from collections.abc import Mapping
from typing import Any

KEY = "lightning_zero3"
# Where `WeightAveraging` moves the weights that are being trained, to put its average in "state_dict".
UNAVERAGED = "current_model_state"
_FIRST_VERSION_WITH = {"masters": 1, "frozen": 2, "shards": 2, "rate": 2, "configs": 1}
VERSION = max(_FIRST_VERSION_WITH.values())


def adding(checkpoint: dict[str, Any], name: str, content: Any) -> dict[str, Any]:
    """Return the checkpoint with `content` added under our key, marked with the oldest version that has all parts."""
    if not content:
        return checkpoint
    ours = checkpoint.get(KEY, {"version": 1, "masters": {}})
    return checkpoint | {KEY: ours | {"version": max(ours["version"], _FIRST_VERSION_WITH[name]), name: content}}


def part(checkpoint: Mapping[str, Any], name: str) -> Any:
    return checkpoint.get(KEY, {}).get(name, {})


def part_under(checkpoint: Mapping[str, Any], name: str, key: str) -> dict[str, Any]:
    """Return a part's entries for the module that was saved as `key`, by their names in that module."""
    entries = part(checkpoint, name)
    own = {each.removeprefix(f"{key}."): entries[each] for each in entries if each.startswith(f"{key}.")}
    # Fabric's names start with their key. A Trainer's checkpoint has one module, and its names do not.
    return entries if not own and "pytorch-lightning_version" in checkpoint else own


def check_version(checkpoint: Mapping[str, Any], path: object) -> None:
    ours = checkpoint.get(KEY, {"version": VERSION})
    if not isinstance(ours, Mapping) or not isinstance(ours.get("version"), int):
        raise ValueError(f"The checkpoint {path} has a {KEY!r} entry without a version, which we did not write.")
    if ours["version"] > VERSION:
        raise ValueError(
            f"The checkpoint {path} is in version {ours['version']} of lightning-zero3's format, and this release "
            f"reads up to version {VERSION}. Upgrade lightning-zero3."
        )
