"""Measure the host memory of several ranks that build and train a 400M model on the CPU, in 32-true with AdamW.

python benchmarks/partitioned_memory.py --ranks 4

The measure is PSS, which splits a shared page among the processes that map it. It is sampled from outside, from
before the model is built until after `fit`, less what each rank used before. One copy of everything is 16 bytes a
parameter.
"""

import argparse
import multiprocessing
import os
import socket
import time
from multiprocessing.synchronize import Barrier
from pathlib import Path

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

WIDTH, LAYERS = 2000, 100
PARAMETERS = LAYERS * (WIDTH + 1) * WIDTH


class Deep(L.LightningModule):
    def configure_model(self) -> None:
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def training_step(self, values: Tensor) -> Tensor:
        for layer in self.layers:
            values = values + layer(values).tanh() / LAYERS
        return values.square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def train(rank: int, arguments: argparse.Namespace, port: int, checkpoint: Barrier) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    trainer = L.Trainer(
        strategy=arguments.strategy, accelerator="cpu", devices=arguments.ranks, max_epochs=1, barebones=True
    )
    checkpoint.wait()  # The baseline is read between these two.
    checkpoint.wait()
    trainer.fit(Deep(), DataLoader(torch.randn(3 * 4 * arguments.ranks, WIDTH), 4))
    checkpoint.wait()


def pss_bytes(pid: int | None) -> int:
    return 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--strategy", default="zero3_offload")
    arguments = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    checkpoint = context.Barrier(arguments.ranks + 1, timeout=600)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = [context.Process(target=train, args=(rank, arguments, port, checkpoint)) for rank in range(arguments.ranks)]
    for process in ranks:
        process.start()
    checkpoint.wait()
    baselines, samples = [pss_bytes(process.pid) for process in ranks], []
    checkpoint.wait()
    while checkpoint.n_waiting < arguments.ranks:
        samples.append([pss_bytes(process.pid) - baseline for process, baseline in zip(ranks, baselines, strict=True)])
        time.sleep(0.05)
    checkpoint.wait()

    print(f"{PARAMETERS:,} parameters, {arguments.ranks} ranks, {len(samples)} samples")
    peaks = {
        "Sum of each rank's peak": sum(map(max, zip(*samples, strict=True))),
        "Peak of the sum": max(map(sum, samples)),
    }
    for name, nbytes in peaks.items():
        print(f"{name}: {nbytes / 1e9:.2f} GB, {nbytes / (16 * PARAMETERS):.2f} times 16 bytes a parameter")


if __name__ == "__main__":
    main()
