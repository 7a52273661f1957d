"""Check that our own costs neither creep up over a long run nor grow faster than the number of parameter tensors.

python benchmarks/overheads.py --devices 2
"""

import argparse
import statistics
import time
from itertools import pairwise

import lightning as L
import psutil
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader


class ManyLayers(L.LightningModule):
    def __init__(self, tensors: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(tensors // 2))
        self.starts: list[float] = []
        self.resident_bytes: list[int] = []

    def on_train_batch_start(self, *_: object) -> None:
        self.starts.append(time.perf_counter())
        self.resident_bytes.append(psutil.Process().memory_info().rss)

    def training_step(self, inputs: Tensor) -> Tensor:
        return (torch.stack([layer(inputs) for layer in self.layers]) - inputs.cos()).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def run(tensors: int, width: int, steps: int, devices: int) -> tuple[float, list[float], list[int]]:
    """Seconds from `fit` to the first step, seconds for each step, and the memory at each step."""
    model = ManyLayers(tensors, width)
    trainer = L.Trainer(strategy="zero3_offload", devices=devices, max_epochs=1, gradient_clip_val=1.0, barebones=True)
    start = time.perf_counter()
    trainer.fit(model, DataLoader(torch.randn(4 * devices * (steps + 1), width), 4))
    return model.starts[0] - start, [end - start for start, end in pairwise(model.starts)], model.resident_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=1)
    devices = parser.parse_args().devices

    _, seconds, resident = run(tensors=40, width=256, steps=2050, devices=devices)
    early, late = (statistics.median(seconds[step - 50 : step + 50]) for step in (100, 2000))
    lines = [
        f"Step 100 to step 2,000: {1e3 * early:.1f} to {1e3 * late:.1f} ms ({late / early - 1:+.1%}), "
        f"{resident[100] / 1e6:.1f} to {resident[2000] / 1e6:.1f} MB ({resident[2000] / resident[100] - 1:+.2%})"
    ]
    few, many = (run(tensors, width=16, steps=8, devices=devices) for tensors in (1_000, 10_000))
    steps = [statistics.median(result[1][1:]) for result in (few, many)]
    for name, (small, large) in {"set-up": (few[0], many[0]), "step": steps}.items():
        lines.append(f"1,000 to 10,000 tensors, {name}: {small:.3f} to {large:.3f} s ({large / small:.1f} times)")
    L.pytorch.utilities.rank_zero_only(print)(*lines, sep="\n")


if __name__ == "__main__":
    main()
