"""An update made during backward is taken if it is the step's own, and leaves no trace if it is not."""

import time
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_zero3.optim.early import EarlyUpdates
from tests.support.cards import Card, planning_on
from tests.support.optimizers import OPTIMIZERS, Optimized
from tests.support.oracle import DDP, NO_WRAPPER, assert_same, observe, see

NO_ROOM = {"device_memory": 0, "chunk_size": 256}
ODD_STEP = 4  # The first whose predecessor has been made early.


def _observe(main, options, **settings):
    """Also returns the steps in which any early update was taken. Backward is made to last until all are done."""
    steps = []

    def stop(self, real=EarlyUpdates.stop):
        if self._last_job is not None:
            self._last_job.result()
        time.sleep(0.02)
        steps.append(0)
        real(self)

    def take(self, update, real=EarlyUpdates.take):
        steps[-1] += (taken := real(self, update))
        return taken

    with planning_on(Card(10**9)), patch.multiple(EarlyUpdates, stop=stop, take=take):
        return observe(main, options, **settings), steps


def fit(program, name, trainer):
    trainer(limit_val_batches=0).fit(program(OPTIMIZERS[name]))


def taken_by_step(pool, program, name="adam with l2", options=(), reference=DDP, **settings):
    main = partial(fit, program, name)
    results = pool.run(_observe, main, NO_ROOM | dict(options), **settings)
    assert_same(pool.run(observe, main, reference, **settings), [seen for seen, _ in results])
    return results[0][1]


@pytest.mark.parametrize(
    ("size", "name", "options", "settings"),
    [
        (1, "adam with l2", {}, {}),
        (1, "sgd, dampened", {}, {"accumulate_grad_batches": 5, "max_epochs": 5}),
        (1, "rmsprop", {}, {"gradient_clip_val": 100.0}),
        (1, "lion", {}, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
        (2, "adagrad", {}, {}),
        (2, "adam with l2", {"fetch": "all_gather"}, {}),
    ],
)
def test_from_the_third_step_every_chunk_is_updated_early(ranks, size, name, options, settings):
    taken = taken_by_step(ranks(size), Optimized, name, options, **settings)
    assert taken[:2] == [0, 0] and set(taken[2:]) == {4}


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "bf16-mixed"])
def test_the_bits_are_those_of_a_late_update(ranks, precision):
    main = partial(fit, Optimized, "adam with l2")
    (early, taken), (late, none) = (
        ranks(1).run(_observe, main, NO_ROOM | {"update_route": route}, precision=precision)[0]
        for route in ("auto", "cpu")
    )
    assert_same([late], [early], tolerance=0)
    assert all(taken[2:]) and not any(none)


def test_nothing_is_tried_while_clipping_fires(ranks):
    assert not any(taken_by_step(ranks(1), Optimized, gradient_clip_val=0.01))


def test_spares_keep_to_the_hosts_budget(ranks):
    assert 0 < max(taken_by_step(ranks(1), Optimized, options={"host_memory": 12_000})) < 4


class Surprises(Optimized):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step == ODD_STEP:
            time.sleep(0.02)
            see("weight before the step", self.net[2].weight)
            with torch.no_grad():
                self.surprise(optimizer, self.net[2].weight)

    def surprise(self, optimizer, weight):
        pass


class ClipsOnce(Surprises):
    def surprise(self, optimizer, weight):
        self.trainer.precision_plugin.clip_grad_by_norm(optimizer, 0.01)


class ChangesTheRate(Surprises):
    def surprise(self, optimizer, weight):
        optimizer.param_groups[0]["lr"] *= 2


class EditsAWeight(Surprises):
    def surprise(self, optimizer, weight):
        weight.mul_(0.5)


class EditsAGradient(Surprises):
    def surprise(self, optimizer, weight):
        weight.grad[0] = 1


class DropsAGradient(Surprises):
    def surprise(self, optimizer, weight):
        weight.grad = None


class AssignsAGradient(Surprises):
    def surprise(self, optimizer, weight):
        weight.grad = torch.ones(weight.shape, device=self.device)


class EditsState(Surprises):
    def surprise(self, optimizer, weight):
        optimizer.state[weight]["exp_avg"].zero_()


class ForgetsState(Surprises):
    def surprise(self, optimizer, weight):
        del optimizer.state[weight]


class GetsAGradientTwice(Optimized):
    def extend(self):
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        hidden = inputs * self.gain
        for _ in range(1 + (self.global_step == ODD_STEP)):
            hidden = checkpoint(self.net, hidden, use_reentrant=True)
        return hidden


@pytest.mark.parametrize(
    ("program", "taken"),
    [
        (Surprises, 4),
        (ClipsOnce, 0),
        (ChangesTheRate, 0),
        (EditsAWeight, 3),
        (EditsAGradient, 3),
        (DropsAGradient, 3),
        (AssignsAGradient, 3),
        (EditsState, 3),
        (ForgetsState, 3),
        (GetsAGradientTwice, 1),
    ],
)
def test_a_wrong_guess_is_dropped(ranks, program, taken):
    by_step = taken_by_step(ranks(1), program, reference=NO_WRAPPER)
    assert by_step[ODD_STEP] == taken and by_step[ODD_STEP - 1] == by_step[-1] >= 4


class TwoOptimizersOfTheSameWeights(Optimized):
    def extend(self):
        self.automatic_optimization = False

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters()), torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, inputs, index):
        self.zero_grad()
        self.manual_backward(self.error(inputs))
        for optimizer in self.optimizers():
            optimizer.step()


def test_only_one_optimizer_writes_a_chunks_spares(ranks):
    assert taken_by_step(ranks(1), TwoOptimizersOfTheSameWeights)[-2:] == [4, 0]
