"""Train a model whose state is three times `host_memory`, and compare a step with what the disk needs for its bytes.

    python benchmarks/disk_tier.py --folder /mnt/nvme

The disk's own time is that of plain O_DIRECT calls, 16 of 4 MiB in flight, for the bytes that a step read and wrote.
Reading and writing are timed in turn and at once, three times each, and the fastest counts: a virtual disk's rate
varies.
"""

import argparse
import fcntl
import mmap
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import lightning as L
import psutil
import torch
from torch import Tensor, nn

from lightning_zero3 import Zero3Strategy

WIDTH, BYTES_A_PARAMETER, WARM_UP_STEPS = 2048, 16, 2
REQUEST_BYTES, IN_FLIGHT, PLAIN_TURNS = 4 << 20, 16, 3


class Deep(L.LightningModule):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = layers
        self.marks: list[tuple[float, int, int]] = []  # At each step's start: the time, and bytes read and written.
        self.usage: dict[str, dict[str, int]] = {}

    def configure_model(self) -> None:
        self.net = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(self.layers))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5)

    def on_train_batch_start(self, *_: Any) -> None:
        counters = psutil.Process().io_counters()
        self.marks.append((time.perf_counter(), counters.read_bytes, counters.write_bytes))
        self.usage = self.trainer.strategy.memory_usage()

    def training_step(self, hidden: Tensor, index: int) -> Tensor:
        for layer in self.net:
            hidden = hidden + layer(hidden).tanh() / self.layers
        return hidden.square().mean()


def fit(model: Deep, steps: int, **options: Any) -> None:
    trainer = L.Trainer(strategy=Zero3Strategy(**options), devices=1, max_epochs=1, gradient_clip_val=1, barebones=True)
    trainer.fit(model, iter([torch.randn(1, WIDTH)] * steps))


def peak_growth_bytes(work: Callable[[], object]) -> int:
    """Of the resident set, by the kernel's own high-water mark."""

    def status(key: str) -> int:
        with open("/proc/self/status") as lines:
            return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(key))

    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the mark.
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def plain_seconds(folder: str, read_bytes: int, written_bytes: int) -> tuple[float, float]:
    """In turn, and at once."""
    local = threading.local()
    with tempfile.TemporaryFile(dir=folder) as file, ThreadPoolExecutor(IN_FLIGHT) as pool:
        os.posix_fallocate(file.fileno(), 0, max(read_bytes, written_bytes) + REQUEST_BYTES)
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)

        def call(request: tuple[int, Any]) -> None:
            if not hasattr(local, "buffer"):
                local.buffer = mmap.mmap(-1, REQUEST_BYTES)
                local.buffer.write(os.urandom(REQUEST_BYTES))
            assert request[1](file.fileno(), [local.buffer], request[0]) == REQUEST_BYTES

        def seconds(requests: list[tuple[int, Any]]) -> float:
            start = time.perf_counter()
            list(pool.map(call, requests))
            return time.perf_counter() - start

        reads = [(offset, os.preadv) for offset in range(0, read_bytes, REQUEST_BYTES)]
        writes = [(offset, os.pwritev) for offset in range(0, written_bytes, REQUEST_BYTES)]
        seconds([(offset, os.pwritev) for offset, _ in max(reads, writes, key=len)])  # Unwritten blocks read for free.
        mixed = [request for _, request in sorted(_spread(reads) + _spread(writes[::-1]), key=lambda pair: pair[0])]
        turns = [(seconds(reads) + seconds(writes), seconds(mixed)) for _ in range(PLAIN_TURNS)]
        return min(in_turn for in_turn, _ in turns), min(at_once for _, at_once in turns)


def _spread(requests: list[tuple[int, Any]]) -> list[tuple[float, tuple[int, Any]]]:
    return [(index / len(requests), request) for index, request in enumerate(requests)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default=tempfile.gettempdir())
    parser.add_argument("--layers", type=int, default=96, help=f"of {WIDTH * WIDTH:,} parameters each")
    parser.add_argument("--steps", type=int, default=5, help=f"timed, after {WARM_UP_STEPS} to warm up")
    parser.add_argument("--offload-parameters", default="auto")
    parser.add_argument("--offload-optimizer", default="nvme")
    arguments = parser.parse_args()

    state_bytes = arguments.layers * WIDTH * WIDTH * BYTES_A_PARAMETER
    options = {
        "offload_parameters": arguments.offload_parameters,
        "offload_optimizer": arguments.offload_optimizer,
        "nvme_path": arguments.folder,
        "host_memory": state_bytes // 3,
    }
    fit(Deep(1), 2, **options)  # So that libraries are loaded before memory is measured.
    model = Deep(arguments.layers)
    growth_bytes = peak_growth_bytes(lambda: fit(model, WARM_UP_STEPS + arguments.steps + 1, **options))
    steps = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(model.marks[WARM_UP_STEPS:])]
    seconds, read_bytes, written_bytes = (statistics.median(column) for column in zip(*steps, strict=True))
    in_turn, at_once = plain_seconds(arguments.folder, int(read_bytes), int(written_bytes))

    print(f"\n{state_bytes / 1e9:.2f} GB of training state, host_memory {state_bytes / 3e9:.2f} GB: {model.usage}")
    print(f"Peak growth of the resident set, from before building to after teardown: {growth_bytes / 1e9:.2f} GB")
    print(f"A step reads {read_bytes / 1e9:.2f} GB and writes {written_bytes / 1e9:.2f} GB in {seconds:.2f} s", end=" ")
    print(f"({min(step[0] for step in steps):.2f} to {max(step[0] for step in steps):.2f})")
    print(f"Plain calls take {in_turn:.2f} s in turn and {at_once:.2f} s at once")
    print(f"The step takes {seconds / min(in_turn, at_once):.2f} times the faster")


if __name__ == "__main__":
    main()
