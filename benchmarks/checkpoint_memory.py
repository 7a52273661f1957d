"""Measure by how much saving and loading a 400M model's checkpoint raises peak memory, on the CPU with AdamW.

python benchmarks/checkpoint_memory.py --ranks 2 --precision bf16-true

The measure is the kernel's own high-water mark of resident memory, mapped pages included, summed over the ranks.
Saving is compared with what was held just before it. Loading is compared with what is held once it is over and the
file is closed, and the whole resumed run with the unbroken one. The exit status is 1 if any rise passes 10%.
"""

import argparse
import ctypes
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_zero3 import Zero3Strategy

VOCABULARY, WIDTH, LAYERS = 32_000, 1024, 44


def status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


class Measured(L.LightningModule):
    def __init__(self, save_to: Path | None) -> None:
        super().__init__()
        self.save_to, self.figures, self.started = save_to, {}, time.monotonic()

    def configure_model(self) -> None:
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)) for _ in range(LAYERS)
        )
        self.started = time.monotonic()

    def training_step(self, tokens: Tensor) -> Tensor:
        values = self.embedding(tokens)
        for layer in self.layers:
            values = values + layer(values).tanh() / LAYERS
        return values.square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def on_train_start(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)  # What loading has left in the heap is part of its cost.
        self.figures |= {"loading": status("VmHWM") - status("VmRSS"), "loading_s": time.monotonic() - self.started}

    def on_train_end(self) -> None:
        for parameter in self.parameters():  # A read waits for the last update, which touches new memory.
            parameter.flatten()[0].item()
        self.figures["run"] = status("VmHWM")
        if self.save_to is not None:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the mark.
            before, shared, started = status("VmRSS"), status("RssShmem"), time.monotonic()
            self.trainer.save_checkpoint(self.save_to)
            seen_for_the_first_time = status("RssShmem") - shared  # The other ranks' shards: no new memory.
            self.figures["saving"] = status("VmHWM") - before - seen_for_the_first_time
            self.figures["saving_s"] = time.monotonic() - started


def train(rank: int, port: int, arguments: argparse.Namespace, path: Path, resume: bool) -> dict[str, float]:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    trainer = L.Trainer(
        strategy=Zero3Strategy(**dict(option.split("=") for option in arguments.zero3)),
        accelerator="cpu",
        devices=arguments.ranks,
        precision=arguments.precision,
        max_epochs=1 + resume,
        barebones=True,
    )
    model = Measured(None if resume else path)
    trainer.fit(model, DataLoader(torch.arange(3 * arguments.ranks)), ckpt_path=path if resume else None)
    return model.figures


def run(arguments: argparse.Namespace, path: Path, resume: bool) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ProcessPoolExecutor(arguments.ranks, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(train, rank, port, arguments, path, resume) for rank in range(arguments.ranks)]
        ranks = [job.result() for job in jobs]
    return {name: (max if name.endswith("_s") else sum)(figures[name] for figures in ranks) for name in ranks[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--zero3", nargs="*", default=[], metavar="NAME=VALUE", help="arguments of Zero3Strategy")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (run(arguments, Path(folder, "a.ckpt"), resume) for resume in (False, True))
        size = sum(path.stat().st_size for path in Path(folder).rglob("*"))
    rises = {
        f"Saving ({unbroken['saving_s']:.1f} s)": unbroken["saving"],
        f"Loading ({resumed['loading_s']:.1f} s with set-up)": resumed["loading"],
        "The resumed run, over the unbroken one": resumed["run"] - unbroken["run"],
    }
    print(f"A checkpoint of {size / 1e9:.2f} GB, {arguments.ranks} rank(s), {arguments.precision}")
    for name, nbytes in rises.items():
        print(f"{name}: {nbytes / 1e6:+.0f} MB, {nbytes / size:+.1%}")
    sys.exit(max(rises.values()) > size / 10)


if __name__ == "__main__":
    main()
