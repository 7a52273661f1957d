"""An optimizer's own step fetches each tensor once and stores it once, and is right with any room for that."""

import os
from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import optim

from lightning_zero3.distributed.channel import ControlChannel
from lightning_zero3.shards.backings import InBuffer
from tests.support.optimizers import Optimized, fit_quietly
from tests.support.oracle import (
    NO_WRAPPER,
    ROOMY,
    Program,
    assert_matches_ddp,
    assert_same,
    make_trainer,
    observe,
    see,
)

SHORT = {"max_steps": 3, "limit_val_batches": 0}
ROOMS = [{"chunk_size": 256, "device_memory": nbytes} for nbytes in (700, 3000, 10**6)]


class Devious(optim.Optimizer):
    """Goes every way to its tensors that it can find."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        loss, (first, *others) = closure(), self.param_groups[0]["params"]
        with torch.no_grad():
            if torch.distributed.get_rank() == 0:
                see("read alone", sum(parameter.grad.norm() + parameter.norm() for parameter in others))
            before, kept = first.double(), first.grad
            for parameter in others:
                state = self.state[parameter]
                state.setdefault("m", torch.zeros_like(parameter)).mul_(0.5)
                parameter.grad.add_(parameter, alpha=0.1)
                state["m"].view(-1)[1:].add_(parameter.grad.view(-1)[:-1])
                parameter.data = parameter - 0.1 * state["m"]
            torch._foreach_add_(others, [parameter.grad for parameter in others], alpha=-0.1)
            first.sub_(kept.mul_(0.1))
            first.grad = None
            see("before, kept, and now", torch.stack([before.float(), kept.clone(), first.clone()]))
        assert first.grad is None
        return loss


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("make", [Devious, partial(optim.NAdam, eps=1e-2, foreach=True)], ids=["devious", "foreach"])
def test_any_room_gives_ddps_numbers(ranks, size, make):
    assert_matches_ddp(ranks(size), partial(fit_quietly, make), *ROOMS, ROOMY, delays=True, **SHORT)


class UsesTheRunInMidStep(Program):
    """What bypasses the workspace must find its writes."""

    def configure_optimizers(self):
        optimizer = optim.NAdam(self.parameters(), eps=1e-2)
        optimizer.register_step_post_hook(self.clip if self.trainer.world_size == 1 else self.save)
        return optimizer

    def clip(self, optimizer, *_):
        self.net[0].weight.grad.mul_(100)
        self.clip_gradients(optimizer, 0.1)
        see("clipped", self.net[2].weight.grad)

    def save(self, *_):
        self.trainer.save_checkpoint(path := os.path.join(self.trainer.default_root_dir, "a.ckpt"))
        see("saved", torch.load(path)["state_dict"]["net.0.weight"])
        self.trainer.strategy.barrier()


@pytest.mark.parametrize("size", [1, 2])
def test_clipping_and_saving_within_the_step(ranks, size):
    assert_matches_ddp(ranks(size), UsesTheRunInMidStep.main, {}, ROOMY, **SHORT)


class WatchesResidentWeights(Program):
    """Ordinary tensors show their memory: a view, and a parameter that the optimizer does not have."""

    def extend(self):
        self.average = torch.nn.Parameter(torch.zeros(13), requires_grad=False)

    def on_train_batch_start(self, *_):
        self.view = self.net[0].weight.view(-1).detach()

    def configure_optimizers(self):
        optimizer = optim.NAdam(self.net.parameters(), 0.02, eps=1e-2)
        optimizer.register_step_post_hook(self.after_step)
        return optimizer

    def after_step(self, *_):
        see("view", self.view)
        self.view.clamp_(-0.2, 0.2)
        self.average.lerp_(self.net[0].bias.detach(), 0.5)
        see("average", self.average * 1)


def test_resident_weights_stay_up_to_date(ranks):
    assert_matches_ddp(ranks(1), WatchesResidentWeights.main, ROOMY, **SHORT)


class RunsBackwardInMidStep(Program):
    """As sharpness-aware minimisation does. On a GPU, backward has a thread of its own."""

    def training_step(self, inputs, index):
        self.inputs = inputs
        return self.error(inputs)

    def configure_optimizers(self):
        optimizer = optim.NAdam(self.parameters(), 0.1, eps=1e-2)
        optimizer.register_step_post_hook(self.after_step)
        return optimizer

    def after_step(self, *_):
        weight = self.net[0].weight
        weight.grad.mul_(0.5)
        with torch.enable_grad():
            self.error(self.inputs).backward()
        see("gradient", weight.grad)


@pytest.mark.parametrize("options", [{}, ROOMY])
def test_a_plain_backward_within_the_step(ranks, options):
    wanted, got = (ranks(1).run(observe, RunsBackwardInMidStep.main, each, **SHORT) for each in (NO_WRAPPER, options))
    assert_same(wanted, got)


def _counts_in_the_last_step():
    counts = Counter()

    class Counted(Program):
        def on_before_optimizer_step(self, optimizer):
            counts.clear()

        def on_train_batch_end(self, *_):
            self.counted = dict(counts)

        def configure_optimizers(self):
            return optim.NAdam(self.parameters())

    def counting(cls, name):
        real = getattr(cls, name)
        return patch.object(cls, name, lambda *args, **more: (counts.update([name]), real(*args, **more))[1])

    with counting(InBuffer, "fetch"), counting(InBuffer, "store_together"), counting(ControlChannel, "exchange"):
        make_trainer({"offload_optimizer": "cpu"}, **SHORT).fit(model := Counted())
    return model.counted


def test_each_moment_is_fetched_and_stored_once_and_the_ranks_do_not_meet_for_each(ranks):
    assert ranks(2).run(_counts_in_the_last_step) == [{"fetch": 8, "store_together": 8, "exchange": 3}] * 2


class DiffersByRank(optim.SGD):
    def _init_group(self, group, *_):
        for parameter in group["params"]:
            parameter.fill_(torch.distributed.get_rank() + 1)


def _weight_after_differing_writes():
    with pytest.warns(UserWarning, match="different values"):
        make_trainer({}, **SHORT).fit(model := Optimized(DiffersByRank))
    return model.net[0].weight.unique().tolist()


def test_ranks_that_write_different_values_take_rank_0s(ranks):
    assert ranks(2).run(_weight_after_differing_writes) == [[1.0]] * 2
