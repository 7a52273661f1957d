"""What can be run. Nothing here imports torch, so the runner stays small beside a row that fills the memory."""

import random
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

SEQUENCE_TOKENS = 2048


class Size(NamedTuple):
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    key_value_heads: int
    checkpointing: bool
    model_type: str = "llama"  # As transformers names it.
    sequence_tokens: int = SEQUENCE_TOKENS
    more_settings: tuple[tuple[str, Any], ...] = ()

    @property
    def masked(self) -> bool:
        return self.model_type == "bert"

    @property
    def config(self) -> dict[str, Any]:
        return {
            "model_type": self.model_type,
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_value_heads,
            "use_cache": False,
        } | dict(self.more_settings)


_FEW_EXPERTS = (("num_experts", 4), ("num_experts_per_tok", 2), ("moe_intermediate_size", 16))
SIZES = {
    "tiny": Size(256, 32, 64, 2, 4, 2, checkpointing=True),
    "1.1B": Size(32_000, 2048, 5632, 22, 32, 4, checkpointing=False),
    "6.7B": Size(32_000, 4096, 11008, 32, 32, 32, checkpointing=True),
    "8B": Size(128_256, 4096, 14336, 32, 32, 8, checkpointing=True),
    "13B": Size(32_000, 5120, 13824, 40, 40, 40, checkpointing=True),
    "32B": Size(32_000, 5120, 27648, 64, 40, 8, checkpointing=True),
    "70B": Size(32_000, 8192, 28672, 80, 64, 8, checkpointing=True),
    "neox-tiny": Size(256, 32, 128, 2, 4, 4, checkpointing=True, model_type="gpt_neox"),
    "neox-20B": Size(50_432, 6144, 24576, 44, 64, 64, checkpointing=True, model_type="gpt_neox"),
    "moe-tiny": Size(256, 32, 64, 2, 4, 2, True, "qwen3_moe", more_settings=_FEW_EXPERTS),
    "moe-7.6B": Size(32_000, 2048, 6144, 12, 32, 4, True, "qwen3_moe", more_settings=(("head_dim", 128),)),
    "bert-tiny": Size(256, 32, 64, 2, 4, 4, checkpointing=False, model_type="bert", sequence_tokens=16),
    "bert-large": Size(30_522, 1024, 4096, 24, 16, 16, checkpointing=False, model_type="bert", sequence_tokens=128),
}
OPTIMIZERS = ("adamw", "muon", "adamw8bit", "handwritten")
CLIP = 0.01  # Far below the norms of these models, so that every step clips. At 1.0 some steps would not.

_OFFLOADED = {"offload_parameters": "cpu", "offload_optimizer": "cpu"}
_ON_DEVICE = {"offload_parameters": "none", "offload_optimizer": "none"}
ROWS: dict[str, tuple[str, dict[str, Any]]] = {  # The module in `systems`, and the arguments of `Zero3Strategy`.
    "floor": ("plain", {}),
    "plain": ("plain", {}),
    "ddp": ("plain", {}),
    "reference": ("plain", {}),
    "zero3": ("zero3", _ON_DEVICE),
    "zero3_offload": ("zero3", {}),
    "zero3-12GB": ("zero3", {"device_memory": "12GB"}),
    "zero3-cpu": ("zero3", _OFFLOADED),
    "zero3-bf16-sums": ("zero3", {"gradient_dtype": "bfloat16"}),
    "route-gpu": ("zero3", _ON_DEVICE),
    "route-cpu": ("zero3", _OFFLOADED | {"update_route": "cpu"}),
    "route-streamed": ("zero3", _OFFLOADED | {"update_route": "streamed"}),
    "deepspeed-default": ("deepspeed", {}),
    "deepspeed-tuned": ("deepspeed", {}),
    "deepspeed-reflow": ("deepspeed", {}),
    "fsdp2": ("fsdp2", {}),
    "fsdp2-gpu": ("fsdp2", {}),
}
ONE_RANK_ROWS = ("plain", "reference")


def bytes_of(size: str | int) -> int:
    match = re.fullmatch(r"([\d.]+(?:e\d+)?) ?(?:([kmgt])(i?))?b?", str(size).lower())
    if match is None:
        raise ValueError(f"{size!r} is not a number of bytes, or a size such as 24GB or 1.5GiB.")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def variations(record: dict[str, Any]) -> list[str]:
    """How a record's work differs from a full fine-tune with AdamW."""
    forms = {"optimizer": "{}", "lora_rank": "LoRA of rank {}", "sequence": "sequences of {:,}"}
    forms |= {"loss_chunk": "the loss in chunks of {:,}", "nf4": "an NF4 base"}
    return [form.format(record[key]) for key, form in forms.items() if record.get(key)]


@dataclass(frozen=True)
class Phase:
    """Steps on one batch or on batches that vary, or calls of `generate`. Each has its own warm-up and record."""

    tokens: int  # In one batch, in the smallest batch, or in the prompt.
    warm_up: int  # Steps, or the new tokens of one call.
    steps: int  # Or calls.
    clip: float | None  # The limit of the gradients' norm.
    hold: str | None = None  # Device memory that another tensor takes as the phase begins: "20GB", or "80%" of free.
    most_tokens: int | None = None  # If set, batches vary from `tokens` up to this.
    validate: int | None = None  # Timed steps from one validation to the next.
    generate: int | None = None  # New tokens in each call.

    @property
    def kind(self) -> str:
        return "generation" if self.generate else "varying" if self.most_tokens else "timing"


@dataclass(frozen=True)
class Job:
    """All that one process does, or each rank's."""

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
    card_bytes: int | None = None  # The most that torch may take of the GPU.
    package: str | None = None  # The folder that holds `lightning_zero3`, if it is not to be found as usual.
    label: str | None = None
    ranks: int = 1
    rank: int = 0
    optimizer: str = "adamw"
    lora_rank: int | None = None
    nf4: bool = False
    loss_chunk: int | None = None  # Tokens whose logits exist at once.
    sequence: int | None = None  # Tokens, in the place of the size's own.

    @property
    def sequence_tokens(self) -> int:
        return self.sequence or SIZES[self.size].sequence_tokens

    @property
    def family(self) -> str:
        return ROWS[self.row][0]

    @property
    def traced_steps(self) -> int:
        """After each phase. The first lets the profiler settle, so that the second is as any other step."""
        return 2 if self.trace else 0

    def tokens_by_step(self, phase: Phase) -> list[int]:
        """In a batch of each of the phase's training steps: the warm-up, the timed steps and the traced ones."""
        steps = 0 if phase.generate else phase.warm_up + phase.steps + self.traced_steps
        draw, length = random.Random(0), self.sequence_tokens
        drawn = [draw.randint(phase.tokens, phase.most_tokens or phase.tokens) for _ in range(steps)]
        return [tokens if tokens < length else round(tokens / length) * length for tokens in drawn]

    def title(self, index: int) -> str:
        phase = self.phases[index]
        tokens = f"{phase.tokens}-{phase.most_tokens}" if phase.most_tokens else phase.tokens
        parts = [
            self.row,
            self.label,
            *(f"{name}={value}" for name, value in self.options.items()),
            self.card_bytes and f"{self.card_bytes / 1e9:g} GB card",
            self.size,
            *variations(self.describe(index)),
            f"generate={phase.generate}" if phase.generate else f"{tokens} tokens",
            self.accumulation > 1 and f"{self.accumulation} batches a step",
            self.ranks > 1 and f"{self.ranks} ranks",
        ]
        return ", ".join(filter(None, parts))

    def describe(self, index: int) -> dict[str, Any]:
        """The part of a phase's record that is known before it runs."""
        phase = self.phases[index]
        return {
            "row": self.row,
            "options": self.options | ({"compile": True} if self.compile_layers else {}),
            "size": self.size,
            "precision": self.precision,
            "accumulation": self.accumulation,
            "ranks": self.ranks if self.ranks > 1 else None,
            "optimizer": self.optimizer if self.optimizer != "adamw" else None,
            "lora_rank": self.lora_rank,
            "nf4": self.nf4 or None,
            "loss_chunk": self.loss_chunk,
            "sequence": self.sequence,
            "learning_rate": self.learning_rate,
            "card_limit_bytes": self.card_bytes,
            "label": self.label,
            "kind": "check" if self.check else phase.kind,
            **vars(phase),
            "tokens_by_step": self.tokens_by_step(phase)[: phase.warm_up + phase.steps] if phase.most_tokens else None,
            "earlier": [vars(each) | {"steps_in_all": len(self.tokens_by_step(each))} for each in self.phases[:index]],
        }
