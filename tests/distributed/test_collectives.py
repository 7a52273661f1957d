"""One rank forced onto the path of several. Its collectives end at once, which shows a missing wait for a stream."""

import warnings
from unittest.mock import patch

import pytest

from lightning_zero3.gradients.hooks import GradientHooks
from lightning_zero3.gradients.reduction import Reducer
from lightning_zero3.shards.allocator import Allocator
from tests.support.oracle import CROWDED, DDP, ON_DEVICE, Program, assert_same, observe


def _observe_through_collectives(options):
    def reducing(hooks, store, accumulators, construct=GradientHooks.__init__):
        construct(hooks, store, accumulators)
        hooks._reducer = Reducer(accumulators)

    with (
        patch.object(GradientHooks, "__init__", reducing),
        patch.object(Allocator, "sees_whole", lambda *_: False),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*stream does not match.*")
        return observe(Program.main, options, delays=True, gradient_clip_val=0.2)


@pytest.mark.parametrize("options", [CROWDED, ON_DEVICE], ids=["offloaded", "on the device"])
def test_reduce_scatter_and_all_gather_on_the_default_backend(ranks, options):
    got = ranks(1).run(_observe_through_collectives, options)
    assert_same(ranks(1).run(observe, Program.main, DDP, gradient_clip_val=0.2), got)
