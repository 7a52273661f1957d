"""What can be run. Nothing here imports torch, so the runner stays small beside a row that fills the memory."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Size(NamedTuple):
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    key_value_heads: int
    checkpointing: bool


SIZES = {
    "tiny": Size(256, 32, 64, 2, 4, 2, checkpointing=True),
    "1.1B": Size(32_000, 2048, 5632, 22, 32, 4, checkpointing=False),
    "6.7B": Size(32_000, 4096, 11008, 32, 32, 32, checkpointing=True),
    "13B": Size(32_000, 5120, 13824, 40, 40, 40, checkpointing=True),
}
SEQUENCE_TOKENS = 2048
CLIP = 0.01  # Far below the norms of these models, so that every step clips. At 1.0 some steps would not.

_OFFLOADED = {"offload_parameters": "cpu", "offload_optimizer": "cpu"}
ROWS: dict[str, tuple[str, dict[str, Any]]] = {  # The module in `systems`, and the arguments of `Zero3Strategy`.
    "floor": ("plain", {}),
    "plain": ("plain", {}),
    "reference": ("plain", {}),
    "zero3_offload": ("zero3", {}),
    "zero3-12GB": ("zero3", {"device_memory": "12GB"}),
    "zero3-cpu": ("zero3", _OFFLOADED),
    "route-gpu": ("zero3", {"offload_parameters": "none", "offload_optimizer": "none"}),
    "route-cpu": ("zero3", _OFFLOADED | {"update_route": "cpu"}),
    "route-streamed": ("zero3", _OFFLOADED | {"update_route": "streamed"}),
    "deepspeed-default": ("deepspeed", {}),
    "deepspeed-tuned": ("deepspeed", {}),
    "deepspeed-reflow": ("deepspeed", {}),
    "fsdp2": ("fsdp2", {}),
}


@dataclass(frozen=True)
class Phase:
    """Steps on one batch. Each phase of a job has its own warm-up and its own record."""

    tokens: int  # In one batch.
    warm_up: int
    steps: int
    clip: float | None  # The limit of the gradients' norm.
    hold: str | None = None  # Device memory that another tensor takes as the phase begins: "20GB", or "80%" of free.


@dataclass(frozen=True)
class Job:
    """All that one process does."""

    row: str
    size: str
    phases: tuple[Phase, ...]
    precision: str
    accumulation: int
    learning_rate: float
    device: str
    timeout_s: float
    options: dict[str, Any] = field(default_factory=dict)  # Over the row's own.
    trace: str | None = None  # A folder.
    check: bool = False
    compile_layers: bool = False

    @property
    def family(self) -> str:
        return ROWS[self.row][0]

    @property
    def traced_steps(self) -> int:
        """After each phase. The first lets the profiler settle, so that the second is as any other step."""
        return 2 if self.trace else 0

    def describe(self, index: int) -> dict[str, Any]:
        """The part of a phase's record that is known before it runs."""
        return {
            "row": self.row,
            "options": self.options | ({"compile": True} if self.compile_layers else {}),
            "size": self.size,
            "precision": self.precision,
            "accumulation": self.accumulation,
            "learning_rate": self.learning_rate,
            "kind": "check" if self.check else "timing",
            **vars(self.phases[index]),
            "earlier": [
                vars(phase) | {"steps_in_all": phase.warm_up + phase.steps + self.traced_steps}
                for phase in self.phases[:index]
            ],
        }
