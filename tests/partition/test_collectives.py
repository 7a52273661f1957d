"""NCCL refuses two ranks on one card. Forcing the path of several ranks on one is as near to it as one GPU gets."""

import warnings
from unittest.mock import patch

import pytest

from lightning_zero3.partition.intake import Intake
from lightning_zero3.partition.reduction import Reducer
from lightning_zero3.partition.store import Store
from tests.support.oracle import CROWDED, DDP, ON_DEVICE, Program, assert_same, observe


def _observe_through_collectives(options):
    def reducing(intake, store, accumulators, construct=Intake.__init__):
        construct(intake, store, accumulators)
        intake._reducer = Reducer(store, accumulators)

    with (
        patch.object(Intake, "__init__", reducing),
        patch.object(Store, "sees_whole", lambda *_: False),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".*stream does not match.*")
        return observe(Program.main, options, delays=True, gradient_clip_val=0.2)


@pytest.mark.parametrize("options", [CROWDED, ON_DEVICE], ids=["offloaded", "on the device"])
def test_reduce_scatter_and_all_gather_on_the_default_backend(ranks, options):
    got = ranks(1).run(_observe_through_collectives, options)
    assert_same(ranks(1).run(observe, Program.main, DDP, gradient_clip_val=0.2), got)
