"""Runs a LightningModule under DDP and under us, on the same ranks from the same seed, and compares what it saw."""

import os
import random
import tempfile
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import lightning as L
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_zero3 import Zero3Strategy
from lightning_zero3.storage.streams import Streams
from lightning_zero3.storage.tile_streamer import TileStreamer
from lightning_zero3.storage.worker import Worker
from tests.support.ranks import DEVICE, ON_GPU

WIDTH = 6
STARVED = {"chunk_size": 256, "device_memory": 0}  # A chunk for each parameter, and no cache.
CROWDED = {"chunk_size": 512, "device_memory": 4096}  # A cache that prefetches, and evicts all the time.
ON_DEVICE = {"offload_parameters": "none", "offload_optimizer": "none", "chunk_size": 1024}
ROOMY = ON_DEVICE | {"device_memory": "1MB"}  # An optimizer's own step gets ordinary tensors.
OFFLOADED = {"offload_parameters": "cpu", "offload_optimizer": "cpu"}
DDP = None
NO_WRAPPER = "no wrapper"  # The reference on one rank, for what DDP itself cannot do.

_seen = []


def see(name, value):
    """Record something that must be the same under both strategies."""
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().to("cpu", copy=True)
    _seen.append((name, value))


class SharedCard(CUDAAccelerator):
    parse_devices = staticmethod(int)
    get_parallel_devices = staticmethod(lambda count: [DEVICE] * count)


class Observer(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, *_):
        if outputs and "loss" in outputs:
            see("loss", outputs["loss"])

    def on_train_end(self, trainer, module):
        for name, value in module.state_dict().items():
            see(f"final {name}", value)


def make_trainer(options, callbacks=(), find_unused=True, **settings):
    """A quiet Trainer for the ranks that this process is one of. `options` are ours, or DDP."""
    nodes, size = int(os.environ.get("TEST_NODES", 1)), torch.distributed.get_world_size()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    strategy = (
        Zero3Strategy(**options) if isinstance(options, dict) else DDPStrategy(find_unused_parameters=find_unused)
    )
    if options == NO_WRAPPER:
        strategy.configure_ddp = lambda: None
    return L.Trainer(
        strategy=strategy,
        accelerator=SharedCard() if ON_GPU else "cpu",
        devices=size // nodes,
        num_nodes=nodes,
        callbacks=[*callbacks, Observer()],
        **{"max_epochs": 2} | quiet | settings,
    )


def block(inputs=WIDTH, outputs=WIDTH):
    return nn.Sequential(nn.Linear(inputs, 13), nn.GELU(), nn.Linear(13, outputs))


def indices(inputs, count):
    return (inputs.float() * 37).long().abs() % count


class Program(L.LightningModule):
    """Learns to reverse its input. A subclass changes one thing about that."""

    def __init__(self):
        super().__init__()
        self.net = block()
        self.extend()

    def extend(self):
        pass

    @classmethod
    def main(cls, trainer):
        """The user's script. `trainer()` makes a Trainer."""
        trainer().fit(cls())

    def forward(self, inputs):
        return self.net(inputs)

    def error(self, inputs):
        return (self(inputs) - inputs.flip(1)).square().mean()

    def training_step(self, inputs, index):
        return self.error(inputs)

    def validation_step(self, inputs):
        see("validation", self.error(inputs))

    def configure_optimizers(self):
        # With the usual eps, Adam would blow up rounding noise and hide a gradient of the wrong scale.
        return torch.optim.AdamW(self.parameters(), 0.02, eps=1e-2)

    def train_dataloader(self):
        count = 15 * self.trainer.world_size
        return DataLoader(torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(1)), 3, shuffle=True)

    def val_dataloader(self):
        return DataLoader(torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(2)), 12)


@contextmanager
def random_delays():
    """Hold up each job, each copy and the compute behind each copy, so that a missing wait changes the numbers."""
    rng, run, copy, dispatch = random.Random(os.getpid()), Worker._run, Streams._copy, TileStreamer._dispatch

    def late_run(*args):
        time.sleep(rng.choice([0, 0, 0.001, 0.005]))
        return run(*args)

    def late_aside(self, target, source, real=Streams.copy_aside):
        if target.is_cuda or source.is_cuda:
            with self._inward if target.is_cuda else self._outward:
                torch.cuda._sleep(rng.choice([0, 2_000_000]))
            return real(self, target, source)
        return lambda: real(self, target, source)()  # As late as the caller allows.

    def late_copy(self, stream, *args):
        if stream is not None:
            with stream:
                torch.cuda._sleep(rng.choice([0, 2_000_000]))
        transfer = copy(self, stream, *args)
        if stream is not None:
            torch.cuda._sleep(rng.choice([0, 0, 2_000_000]))
        return transfer

    def late_tile(self, lane, *args):
        if lane.stream is not None:
            with lane.stream:
                torch.cuda._sleep(rng.choice([0, 0, 500_000]))
        return dispatch(self, lane, *args)

    with (
        patch.object(Worker, "_run", late_run),
        patch.object(Streams, "_copy", late_copy),
        patch.object(Streams, "copy_aside", late_aside),
        patch.object(TileStreamer, "_dispatch", late_tile),
    ):
        yield


@contextmanager
def common_folder():
    """A temporary folder that all ranks know."""
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        torch.distributed.broadcast_object_list(folders)
        yield folders[0]
        torch.distributed.barrier()


def observe(main, options, delays=False, **settings):
    """Runs on each rank: everything that the script `main` saw."""
    _seen.clear()
    with ExitStack() as stack:
        folder = stack.enter_context(common_folder())
        if delays:
            stack.enter_context(random_delays())
        L.seed_everything(0, verbose=False)
        main(lambda **more: make_trainer(options, **{"default_root_dir": folder} | settings | more))
    return list(_seen)


def assert_same(wanted, got, tolerance=1e-5):
    """The default allows for fp32 sums in another order, over some ten steps."""
    for rank, (theirs, ours) in enumerate(zip(wanted, got, strict=True)):
        assert theirs and [name for name, _ in ours] == [name for name, _ in theirs]
        for (name, expected), (_, actual) in zip(theirs, ours, strict=True):
            where = f"{name} on rank {rank}"
            if isinstance(expected, torch.Tensor | float):
                torch.testing.assert_close(
                    actual, expected, rtol=tolerance, atol=tolerance, msg=f"{where}: {{}}".format
                )
            else:
                assert actual == expected, where


def assert_matches_ddp(pool, main, *all_options, tolerance=1e-5, delays=False, **settings):
    wanted = pool.run(observe, main, DDP, **settings)
    for options in all_options or [{}]:
        assert_same(wanted, pool.run(observe, main, options, delays, **settings), tolerance)
    return wanted


class Seeing(Logger):
    """What takes time differs from run to run."""

    name, version = "seeing", 0

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        for name, value in sorted(metrics.items()):
            see(f"{name} at {step}", None if name.endswith(("_per_sec", "time", "mfu")) else float(value))


def assert_equal(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
