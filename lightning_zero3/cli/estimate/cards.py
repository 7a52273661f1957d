"""The GPUs that `plan --gpu` knows, from NVIDIA's data sheets. Pure."""

import re
from typing import NamedTuple

# What an H100 reached of its own sheet's figures. Every card is taken to reach the same.
_MATMUL_SHARE, _COPY_SHARE = 750 / 989, 3.0 / 3.35
_TO_GPU, _BOTH_WAYS = 40e9, 26e9  # On PCIe 5. Each generation before has half.


class Card(NamedTuple):
    name: str
    gib: int
    memory_gb_s: float
    tflops_16: float  # Dense, with sums in fp32.
    tflops_32: float  # Without TF32, which is torch's default.
    tflops_64: float
    pcie: int
    nvlink_gb_s: float = 0  # Each way.
    usable_share: float = 0.99  # The driver keeps the rest of the memory.

    @property
    def nbytes(self) -> int:
        return int(self.gib * self.usable_share * 2**30)

    @property
    def rates(self) -> dict[str, float]:
        tflops = {"bfloat16": self.tflops_16, "float16": self.tflops_16}
        tflops |= {"float32": self.tflops_32, "float64": self.tflops_64}
        link = 2 ** (self.pcie - 5)
        return {f"gpu_matmul_{dtype}": peak * 1e12 * _MATMUL_SHARE for dtype, peak in tflops.items()} | {
            "gpu_copy": self.memory_gb_s * 1e9 * _COPY_SHARE,
            "to_gpu": _TO_GPU * link,
            "both_ways": _BOTH_WAYS * link,
            "between_gpus": self.nvlink_gb_s * 1e9 * _BOTH_WAYS / _TO_GPU or _BOTH_WAYS * link,
        }


CARDS = (
    Card("RTX 3090", 24, 936, 71, 35.6, 0.56, pcie=4),
    Card("RTX 4090", 24, 1008, 165.2, 82.6, 1.29, pcie=4),
    Card("RTX 5090", 32, 1792, 209.5, 104.8, 1.64, pcie=5),
    Card("A6000", 48, 768, 154.8, 38.7, 0.6, pcie=4),
    Card("L40S", 48, 864, 362, 91.6, 1.4, pcie=4, usable_share=0.93),  # Error correction takes a sixteenth.
    # The boards in SXM form.
    Card("A100", 80, 2039, 312, 19.5, 19.5, pcie=4, nvlink_gb_s=300),
    Card("A100 40GB", 40, 1555, 312, 19.5, 19.5, pcie=4, nvlink_gb_s=300),
    Card("H100", 80, 3350, 989, 67, 67, pcie=5, nvlink_gb_s=450),
    Card("H200", 141, 4800, 989, 67, 67, pcie=5, nvlink_gb_s=450),
)


def card_named(name: str) -> Card:
    """Return the card for a name as people type it, or as `nvidia-smi` prints it."""
    for card in CARDS:
        if _plain(name) in (_plain(card.name), _plain(f"{card.name}{card.gib}GB")):
            return card
    raise ValueError(
        f"--gpu knows {', '.join(card.name for card in CARDS)}, but not {name!r}. Give another card's size with "
        "--gpu-memory, and the number of cards with --gpus."
    )


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|sxm\d?(?!\d)|hbm\de?|[\s_-]", "", name.lower())
