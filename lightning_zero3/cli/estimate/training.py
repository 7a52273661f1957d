"""How a model is trained, and what that makes each parameter cost. Pure."""

from collections import Counter
from dataclasses import dataclass

import torch

from lightning_zero3.cli.estimate.choices import PRECISIONS, STATE_DTYPES, STATES
from lightning_zero3.ops.master import REST_DTYPE, master_dtype
from lightning_zero3.shards.chunk import weight_dtype
from lightning_zero3.storage.tiers import Role


@dataclass(frozen=True)
class Training:
    tokens: int  # In one batch of one rank.
    sequence: int
    precision: str = "bf16-true"
    optimizer: str = "adamw"
    checkpointing: bool = False
    trainable: float = 1.0  # The share of the parameters.
    accumulate: int = 1
    offload: str = "auto"
    device_memory: int | None = None
    state_dtype: str = "auto"
    gradient_dtype: str = "auto"
    chunked_loss: bool = False
    base: str | None = None  # How the frozen matrices are quantized.
    offload_activations: str = "auto"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of a parameter as the model sees it."""
        return getattr(torch, PRECISIONS[self.precision][0])

    @property
    def compute_dtype(self) -> torch.dtype:
        return getattr(torch, PRECISIONS[self.precision][1])

    @property
    def state_itemsize(self) -> int:
        """The bytes of a trained element that only its update uses."""
        costs = self.parameter_bytes(True, 1)
        return costs.total() - costs[Role.GRADIENTS] - self.read_dtype(True).itemsize

    def read_dtype(self, trained: bool) -> torch.dtype:
        """Return the dtype of the flat buffer that is fetched for compute."""
        return weight_dtype(self.dtype, trained, None if self.compute_dtype == self.dtype else self.compute_dtype)

    def parameter_bytes(self, trained: bool, ranks: int) -> Counter[Role]:
        """Return the bytes that one element of a parameter takes across all ranks, by role."""
        dtype, read_as, master = self.dtype, self.read_dtype(trained), master_dtype(self.dtype)
        costs = Counter({Role.WEIGHTS: read_as.itemsize + (REST_DTYPE[read_as].itemsize if read_as != dtype else 0)})
        if trained:
            costs[Role.MASTERS] = REST_DTYPE[dtype].itemsize if dtype in REST_DTYPE else 0
            sums_exactly = ranks * self.accumulate > 1 and self.gradient_dtype == "auto"
            costs[Role.GRADIENTS] = (master if sums_exactly else dtype).itemsize
            costs[Role.STATE] = STATES[self.optimizer] * (STATE_DTYPES[self.state_dtype] or master.itemsize)
        return costs
