"""With "auto", several ranks gather their weights where that beats the node's shared copy."""

from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from lightning_zero3 import Zero3Strategy
from lightning_zero3.distributed.world import World
from lightning_zero3.shards import placement
from lightning_zero3.storage.tiers import Role, Tier
from tests.support.cards import Card, RestlessCard, planning_on
from tests.support.oracle import DDP, Program, assert_same, observe


def _tier_of_weights(options, nodes, gathers_faster, fitting=True):
    world = World(dist.get_rank(), 2, dist.get_rank() % nodes, timedelta(seconds=30))
    with patch.object(placement, "Transport") as transport, planning_on(Card(10**9)):
        transport().is_nccl = True
        transport().gathers_faster_than_it_fetches.return_value = gathers_faster
        read, empty = Zero3Strategy(**options)._engine.options, placement.ModelBytes(0, 0)
        chosen = placement.place(read, world, torch.device("cpu"), empty, fitting)
    return "shared" if chosen.shared and chosen.tiers[Role.WEIGHTS] is Tier.HOST else chosen.tiers[Role.WEIGHTS]


@pytest.mark.parametrize(
    ("options", "nodes", "gathers_faster", "wanted"),
    [
        ({}, 1, True, None),  # The planner's to move.
        ({}, 1, False, "shared"),
        ({}, 2, False, None),
        ({"fetch": "shared"}, 2, True, "shared"),
        ({"offload_parameters": "cpu"}, 1, True, "shared"),
        ({"offload_parameters": "cpu"}, 2, False, Tier.HOST),
    ],
)
def test_the_choice(ranks, options, nodes, gathers_faster, wanted):
    assert ranks(2).run(_tier_of_weights, options, nodes, gathers_faster) == [wanted] * 2


def test_evaluation_shares_the_weights(ranks):
    assert ranks(2).run(_tier_of_weights, {}, 2, True, fitting=False) == ["shared"] * 2


def _observe_on_a_restless_card(options):
    with planning_on(RestlessCard(20_000)):
        return observe(Program.main, options | {"chunk_size": 256}, delays=True, accumulate_grad_batches=3)


@pytest.mark.parametrize(
    "options", [{"fetch": "all_gather"}, {"offload_parameters": "none", "offload_optimizer": "none"}]
)
def test_ranks_whose_room_differs_gather_and_accumulate_as_ddp(ranks, options):
    wanted = ranks(2).run(observe, Program.main, DDP, accumulate_grad_batches=3)
    assert_same(wanted, ranks(2).run(_observe_on_a_restless_card, options))
