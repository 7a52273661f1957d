"""Shards a module in this process, with no Trainer and no other rank."""

from contextlib import contextmanager
from datetime import timedelta

from lightning_zero3.distributed.world import World
from lightning_zero3.engine.run import Run
from lightning_zero3.shards.placement import Fetch, Options, Route
from lightning_zero3.storage.tiers import Tier
from tests.support.ranks import DEVICE


@contextmanager
def sharded(module, device_bytes=0, chunk_bytes=1, precision="32-true"):
    options = Options(Tier.HOST, Tier.HOST, device_bytes, None, chunk_bytes, Fetch.AUTO, Route.CPU)
    run = Run(module, options, World(0, 1, 0, timedelta(seconds=30)), DEVICE, precision, True, print)
    run.shard(module)
    yield run
    run.close(together=True)
