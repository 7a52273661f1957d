"""Reads a phase, and the settings in it, from the command line."""

import json
from typing import Any

from benchmarks.compare.jobs import Phase, Size, bytes_of

HELP = (
    "tokens in a batch, or a range of them, and any settings of its own: "
    "4096[-16384][,steps=3][,warm_up=1][,clip=off][,hold=8GB][,validate=10]; or generate=64[,steps=1][,warm_up=4]"
)
_GENERATION = {"tokens": 16, "warm_up": 4, "steps": 1, "clip": None}


def read_phase(text: str, size: Size, defaults: dict[str, Any]) -> Phase:
    first, *own = text.split(",")
    if first.startswith("generate="):
        settings = _GENERATION | dict(map(read_option, [first, *own]))
    else:
        least, dash, most = first.partition("-")
        tokens = {"tokens": int(least), "most_tokens": int(most) if dash else None}
        settings = defaults | tokens | dict(map(read_option, own))
    phase = Phase(**settings | {"clip": read_clip(settings["clip"])})

    counts = [phase.tokens, phase.steps, phase.warm_up + 1, phase.most_tokens, phase.validate, phase.generate]
    if not all(count is None or (isinstance(count, int) and count > 0) for count in counts):
        raise ValueError(f"The counts in the phase {text!r} must be whole numbers, and only the warm-up may be 0.")
    least, most = phase.tokens, phase.most_tokens or phase.tokens
    if least > most or any(tokens % min(tokens, size.sequence_tokens) for tokens in (least, most)):
        raise ValueError(f"The phase {text!r} needs whole sequences of up to {size.sequence_tokens}, the fewest first.")
    if phase.generate and size.masked:
        raise ValueError(f"The phase {text!r} needs a Llama: a masked language model does not generate.")
    if phase.hold is not None and not str(phase.hold).endswith("%"):
        bytes_of(phase.hold)
    return phase


def read_clip(limit: str | float | None) -> float | None:
    return None if limit in ("off", None) else float(limit) or None


def read_option(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value
