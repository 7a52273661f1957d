"""Stand-ins for a GPU's memory, so that the planner runs anywhere, and on models of a few kilobytes."""

import os
import random
from contextlib import contextmanager
from functools import cached_property
from unittest.mock import patch

import torch

from lightning_zero3.planning import planner
from lightning_zero3.shards import placement
from lightning_zero3.storage import tile_streamer
from lightning_zero3.storage.memory_probe import Reading


class Card:
    """Holds what the planner holds, and what the test says that its program does."""

    present = None

    def __init__(self, capacity):
        self.capacity, self.taken, self.peak, self.planner, self.failures = capacity, 0, 0, None, 0

    @property
    def held(self):
        return self.planner._held_bytes() if self.planner else 0

    def take(self, nbytes):
        if self.held + self.taken + nbytes > self.capacity:
            self.failures += 1
            raise torch.OutOfMemoryError(f"No room for {nbytes} bytes beside {self.held} of the planner's")
        self.taken += nbytes
        self.read()

    def capacity_bytes(self):
        return self.capacity

    def read(self):
        self.peak = max(self.peak, self.held + self.taken)
        return Reading(self.held + self.taken, self.peak, 0)

    def release_unused(self):
        pass

    avoid_gaps = close = release_unused


class RestlessCard(Card):
    """Other programs come and go all the time, differently on each rank, so buffers move at any moment."""

    @cached_property
    def rng(self):
        """Seeded at first use, since the card may be made before it is sent to the ranks."""
        return random.Random(int(os.environ.get("RANK", 0)))

    def take(self, nbytes):
        self.taken = min(self.taken, self.capacity - nbytes)  # The others leave what it would need under any strategy.
        super().take(nbytes)

    def read(self):
        if self.planner is None:
            return super().read()
        demand = self.planner._demand
        demand._growths.clear()
        demand._peak = demand._earlier_peak = 0
        is_planning = self.planner._store.is_steady
        self.taken = self.rng.randrange(self.capacity) if self.rng.random() < (0.5 if is_planning else 0.02) else 0
        return Reading(self.held + self.taken, 0, 0)


@torch.library.custom_op("zero3_tests::allocate", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def allocate(like: torch.Tensor, nbytes: int) -> torch.Tensor:
    """An operator that draws a number, and then needs that much of the card."""
    drawn = torch.rand((), device=like.device)
    if Card.present is not None:
        Card.present.take(nbytes)
    return drawn


@contextmanager
def planning_on(card):
    def construct(self, *args, real=planner.Planner.__init__):
        card.planner = None
        real(self, *args)
        card.planner = self

    with (
        patch.object(placement, "probe_for", lambda *_: card),
        patch.object(planner.Planner, "__init__", construct),
        patch.object(planner, "_LOOK_EVERY_S", 0),
        patch.multiple(tile_streamer, _LEAST_LANE_BYTES=1536, _MOST_LANE_BYTES=1536),
        patch.object(Card, "present", card),
    ):
        yield card
    card.planner = None
