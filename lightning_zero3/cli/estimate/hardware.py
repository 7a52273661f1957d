"""The machines that a plan is for, and how they are read from what `lightning-zero3 report --json` prints. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_zero3.cli.estimate.cards import Card
from lightning_zero3.cli.survey import FORMAT, RATES

# What CUDA holds outside torch's tensors: a 1.1B Llama on an H100 took 12.9 GB of the card with 11.8 GB allocated.
CONTEXT_BYTES = 1_100_000_000
_MOST = 1e20  # Far above any size or rate, and far below what overflows.


@dataclass(frozen=True)
class Hardware:
    gpus: int  # In each node. With none, one rank in each node trains on the CPU.
    gpu_bytes: int  # Of each, less what other processes hold.
    host_bytes: int  # Free in each node.
    disk_bytes: int = 0
    nodes: int = 1
    rates: Mapping[str, float] = field(default_factory=dict)  # Only the measured ones.
    card: Card | None = None  # Its rates come before those that were measured, which are another card's.

    @property
    def node_ranks(self) -> int:
        return max(self.gpus, 1)

    @property
    def ranks(self) -> int:
        return self.node_ranks * self.nodes


def hardware_of(report: Mapping[str, Any], source: str) -> Hardware:
    """Read the hardware from a report. Every GPU counts as the fullest one, and unreadable memory as zero."""
    try:
        if report["format"] != FORMAT:
            raise ValueError(f"its format is {report['format']!r}, and this version reads {FORMAT}")
        gpus, host, disk = report["gpus"], report["host"], report["disk"]
        usable = [min(_number(gpu, "total_bytes"), _number(gpu, "free_bytes") + CONTEXT_BYTES) for gpu in gpus]
        return Hardware(
            gpus=len(usable),
            gpu_bytes=int(min(usable, default=0)),
            host_bytes=int(_number(host, "free_bytes")) if host else 0,
            disk_bytes=int(_number(disk, "free_bytes")) if disk else 0,
            rates={name: _number(report["rates"], name, least=1) for name in RATES if name in report["rates"]},
        )
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{source} is not what `lightning-zero3 report --json` prints: {cause}.") from None


def _number(part: Mapping[str, Any], key: str, least: int = 0) -> float:
    value = part[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < _MOST:
        raise ValueError(f"its {key} is {value!r}")
    return value
