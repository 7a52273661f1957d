"""Shards a module in this process, with no Trainer and no other rank."""

from contextlib import contextmanager
from datetime import timedelta

from lightning_zero3.partition.partitioner import Partitioner
from lightning_zero3.partition.placement import Fetch, Options, Route
from lightning_zero3.partition.team import Team
from lightning_zero3.storage.tiers import Tier
from tests.support.ranks import DEVICE


@contextmanager
def sharded(module, device_bytes=0, chunk_bytes=1, autocast=None):
    options = Options(Tier.HOST, Tier.HOST, device_bytes, None, chunk_bytes, Fetch.AUTO, Route.CPU)
    partitioner = Partitioner(module, options, Team(0, 1, 0, timedelta(seconds=30)), DEVICE, autocast)
    partitioner.adopt(everywhere=True)
    yield partitioner
    partitioner.close(together=True)
