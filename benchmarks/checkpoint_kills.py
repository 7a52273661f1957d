"""Kill a run at random moments of saving, and check that a whole checkpoint resumes each time.

python benchmarks/checkpoint_kills.py --kills 30 --ranks 2

Each run resumes from what the last one left, and saves over it after every step. It is killed within a save, a random
share of a save's duration after that began. What it resumed from must have the weights and moments that were noted
when that step was first saved, and must be no older than the last save that returned.
"""

import argparse
import logging
import multiprocessing
import os
import random
import socket
import tempfile
import time
import warnings
import zlib
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_zero3 import Zero3Strategy

PATIENCE_S = 120


class Saver(L.LightningModule):
    def __init__(self, width: int, path: Path, pipe: Connection) -> None:
        super().__init__()
        self.layers, self.path, self.pipe = nn.Sequential(*(nn.Linear(width, width) for _ in range(8))), path, pipe

    def training_step(self, values: Tensor) -> Tensor:
        return (self.layers(values) - 1).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def on_train_start(self) -> None:
        self.tell("started")

    def on_train_batch_end(self, *_: Any) -> None:
        self.tell("saving")
        self.trainer.save_checkpoint(self.path)
        if self.global_rank == 0:
            self.pipe.send(("saved", self.global_step, None))

    def tell(self, event: str) -> None:
        if self.global_rank == 0:
            state, checksum = self.trainer.optimizers[0].state, 0
            for parameter in self.parameters():
                for tensor in (parameter, *(value for _, value in sorted(state.get(parameter, {}).items()))):
                    checksum = zlib.crc32(tensor.detach().clone().numpy().tobytes(), checksum)
            self.pipe.send((event, self.global_step, checksum))


def train(rank: int, port: int, settings: argparse.Namespace, path: Path, pipe: Connection) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    trainer = L.Trainer(
        strategy=Zero3Strategy(**dict(option.split("=") for option in settings.zero3)),
        plugins=AsyncCheckpointIO() if settings.background else None,
        accelerator="cpu",
        devices=settings.ranks,
        max_epochs=-1,
        barebones=True,
    )
    batches = DataLoader(torch.randn(1000, settings.width))
    trainer.fit(Saver(settings.width, path, pipe), batches, ckpt_path=path if path.exists() else None)


def expect(pipe: Connection, wanted: str) -> tuple[int, int]:
    assert pipe.poll(PATIENCE_S), f"no word of {wanted!r}"
    event, step, checksum = pipe.recv()
    assert event == wanted
    return step, checksum


def kill_and_resume(settings: argparse.Namespace, folder: Path) -> int:
    """Raises unless every resumption is right. Returns how many kills left a draft, and so came in mid-write."""
    context, rng = multiprocessing.get_context("forkserver"), random.Random(settings.seed)
    path, checksums, oldest, interrupted = folder / "last.ckpt", dict[int, int](), 0, 0
    for number in range(settings.kills + 1):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        pipe, theirs = context.Pipe(duplex=False)
        ranks = [context.Process(target=train, args=(n, port, settings, path, theirs)) for n in range(settings.ranks)]
        try:
            for process in ranks:
                process.start()
            theirs.close()
            step, checksum = expect(pipe, "started")
            assert number == 0 or (step >= oldest and checksum == checksums[step]), f"kill {number} lost work"
            for _ in range(1 + settings.background):  # In the background, a save is whole once the next returns.
                step, checksums[step] = expect(pipe, "saving")
                began = time.monotonic()
                oldest = expect(pipe, "saved")[0] - settings.background
                duration_s = time.monotonic() - began
            step, checksums[step] = expect(pipe, "saving")
            time.sleep(rng.uniform(0, 1.1 * duration_s))
        finally:
            for process in rng.sample(ranks, len(ranks)):
                process.kill()
            for process in ranks:
                process.join()
        while True:
            try:
                event, step, checksum = pipe.recv()
            except EOFError:
                break
            if event == "saving":
                checksums[step] = checksum
            else:
                oldest = step - settings.background
        drafts = [other for other in folder.iterdir() if other != path and any(other.glob("new*"))]
        assert len(drafts) <= 1, f"drafts pile up: {drafts}"
        interrupted += bool(drafts) and number < settings.kills
    return interrupted


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--width", type=int, default=512, help="of the model's eight layers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--background", action="store_true", help="save through AsyncCheckpointIO")
    parser.add_argument("--zero3", nargs="*", default=[], metavar="NAME=VALUE", help="arguments of Zero3Strategy")
    return parser


def main() -> None:
    settings = parser().parse_args()
    multiprocessing.set_forkserver_preload(["lightning", "lightning_zero3.plugins.strategy", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        interrupted = kill_and_resume(settings, Path(folder))
    print(f"{settings.kills} kills, {interrupted} of them in mid-write: each time a whole checkpoint resumed.")


if __name__ == "__main__":
    main()
