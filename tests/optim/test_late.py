"""State that is stored during the next backward is the same state, to whoever looks and whenever."""

import math
from functools import partial
from unittest.mock import patch

import pytest

from lightning_zero3.optim import late
from tests.support.cards import Card, RestlessCard, planning_on
from tests.support.optimizers import OPTIMIZERS, Broad
from tests.support.oracle import DDP, assert_same, observe, see

NO_ROOM = {"device_memory": 0, "chunk_size": 4096}


class Looks(Broad):
    def on_train_batch_end(self, _, __, index):
        if index == 3:
            for key, value in sorted(self.trainer.optimizers[0].state[self.net[2].weight].items()):
                see(key, value)


def fit(name, trainer):
    trainer(limit_val_batches=0, gradient_clip_val=0.01).fit(Looks(OPTIMIZERS[name]))


def _observe(name, options, card, in_time=True, **settings):
    """Also returns how many chunks had a second pass. Backward is taken to last for ever, or no time at all."""
    passes = []

    def store_state(self, update, pieces, real=late.LateState._store_state):
        passes.append(bool(pieces))
        real(self, update, pieces)

    def on_gradient(self, chunk):
        self._needed_at.setdefault(chunk, math.inf if in_time else 0)

    with (
        planning_on(card),
        patch.multiple(late.LateState, _store_state=store_state, _on_gradient=on_gradient),
    ):
        return observe(partial(fit, name), options, delays=True, **settings), sum(passes)


@pytest.mark.parametrize(
    ("name", "precision", "splits"),
    [
        ("adamw, maximize", "bf16-true", True),
        ("sgd, dampened", "16-true", True),
        ("groups with different state", "32-true", True),
        ("adam with l2", "32-true", False),
    ],
)
def test_two_passes_give_the_bits_of_one(ranks, name, precision, splits):
    (two, passes), (one, none) = (
        ranks(1).run(_observe, name, NO_ROOM, Card(10**9), in_time, precision=precision)[0] for in_time in (True, False)
    )
    assert_same([one], [two], tolerance=0)
    assert (passes > 0, none) == (splits, 0)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "32-true"])
def test_weights_on_the_device_get_the_same_bits_by_their_mirrors(ranks, precision):
    (mirrored, passes), (offloaded, _) = (
        ranks(1).run(_observe, "adamw, maximize", options, Card(1000), precision=precision)[0]
        for options in ({"offload_parameters": "none", "chunk_size": 4096}, NO_ROOM)
    )
    assert_same([offloaded], [mirrored], tolerance=0)
    assert passes > 0


@pytest.mark.parametrize(
    ("options", "card"),
    [({"offload_optimizer": "cpu"}, Card(10**9)), ({"chunk_size": 4096}, RestlessCard(50_000))],
    ids=["shared state", "each rank's own plan"],
)
def test_several_ranks_agree_on_the_second_passes(ranks, options, card):
    results = ranks(2).run(_observe, "rmsprop", options, card, accumulate_grad_batches=2)
    wanted = ranks(2).run(observe, partial(fit, "rmsprop"), DDP, accumulate_grad_batches=2)
    assert_same(wanted, [seen for seen, _ in results])
    assert results[0][1] > 0
