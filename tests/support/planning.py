"""Trains a deep model on a stand-in card, and records where its buffers were."""

from collections import Counter
from itertools import pairwise
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_zero3.plugins import strategy
from lightning_zero3.storage.tiers import Role
from tests.support.cards import Card, allocate, planning_on
from tests.support.oracle import DDP, WIDTH, Program, assert_same, observe, see

LAYERS, LAYER_BYTES = 40, 16 * 16 * 4
WEIGHT_BYTES = LAYERS * LAYER_BYTES
ALL_BYTES = 4 * WEIGHT_BYTES
ROW_BYTES = 5000  # Of activations, for each row of a batch.
CHUNKS = {"chunk_size": LAYER_BYTES}

_usages = []


class Deep(Program):
    """Takes its activations from the card, in one piece and after its last weight."""

    rows = [2] * 6

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(LAYERS)))

    def forward(self, inputs):
        hidden = inputs.repeat(1, 3)[:, :16]
        for layer in self.net:
            hidden = hidden + layer(hidden).tanh() / 4
        return hidden[:, :WIDTH] + self.occupy(self.need(inputs))

    def need(self, inputs):
        return len(inputs) * ROW_BYTES

    def occupy(self, nbytes):
        drawn = allocate(torch.ones(1, device=self.device), nbytes)
        if Card.present is not None:
            Card.present.taken -= nbytes
        return drawn

    def on_train_batch_end(self, *_):
        usage = getattr(self.trainer.strategy, "memory_usage", dict)()
        _usages.append({tier: Counter(parts) for tier, parts in usage.items()})

    def train_dataloader(self):
        rows = [count for count in self.rows for _ in range(self.trainer.world_size)]
        generator = torch.Generator().manual_seed(1)
        return DataLoader([torch.randn(count, WIDTH, generator=generator) for count in rows], None)

    def val_dataloader(self):
        return DataLoader([torch.ones(1, WIDTH)] * self.trainer.world_size, None)


class TenSteps(Deep):
    """Of two batches each. A restless card leaves room at about every second step, so some step is sure to find it."""

    @property
    def rows(self):
        return [2] * (20 // self.trainer.world_size)


class HookTakesMore(Deep):
    def on_train_batch_start(self, _, index):
        see("drawn", self.occupy(90_000 if index == 3 else 0))


def observe_on_card(program, options, card, **settings):
    _usages.clear()
    told = []
    with planning_on(card), patch.object(strategy, "rank_zero_info", told.append):
        seen = observe(program.main, options, **settings)
    assert not torch._C._len_torch_dispatch_stack()
    return seen, list(_usages), [text for text in told if "'s plan" in text], card.failures


def run(pool, program, capacity, options=(), card=Card, tolerance=1e-5, **settings):
    """Checks the numbers against DDP's. Returns rank 0's usage after each batch, its messages and its failures."""
    settings = {"max_epochs": 1, "num_sanity_val_steps": 0, "use_distributed_sampler": False} | settings
    results = pool.run(observe_on_card, program, CHUNKS | dict(options), card(capacity), **settings)
    assert_same(pool.run(observe, program.main, DDP, **settings), [seen for seen, *_ in results], tolerance)
    return results[0][1:]


def buffers(usage, tier):
    return sum(usage[tier][role.value] for role in Role if role not in (Role.STAGING, Role.ACTIVATIONS))


def assert_moved_both_ways(usages, *tiers, ranks=1):
    """Each tier both gained and lost buffers between the batches of `TenSteps`."""
    usages = usages[1:]  # The first step has made the last buffer, so any change from here on is a move.
    copies = {"device": ranks}  # The device's figure is one rank's; the host's is the whole node's.
    assert len({sum(copies.get(tier, 1) * buffers(usage, tier) for tier in usage) for usage in usages}) == 1
    for tier in tiers:
        changes = [buffers(after, tier) - buffers(before, tier) for before, after in pairwise(usages)]
        assert min(changes) < 0 < max(changes), f"{tier}: {changes}"
