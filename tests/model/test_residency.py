"""Weights that stay on a lone rank's device are ordinary tensors, and every program still gets DDP's numbers."""

import copy
import io
import random
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_zero3
from lightning_zero3.compat import safe_get_full_fp32_param
from lightning_zero3.tensor.resident import ResidentParameter
from tests.support.cards import Card
from tests.support.oracle import (
    NO_WRAPPER,
    OFFLOADED,
    ON_DEVICE,
    WIDTH,
    Program,
    assert_matches_ddp,
    assert_same,
    make_trainer,
    observe,
    see,
)
from tests.support.planning import ALL_BYTES, Deep, TenSteps, buffers, run

PROGRAMS = []


def program(cls):
    PROGRAMS.append(cls)
    return cls


def _our_calls_in(function):
    calls, package = [], str(Path(lightning_zero3.__file__).parent)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    try:
        result = function()
    finally:
        sys.setprofile(None)
    return result, sum(name.startswith(package) for name in calls)


def _calls_in_each_forward(precision):
    class Counts(Program):
        def forward(self, inputs):
            outputs, calls = _our_calls_in(lambda: self.net(inputs))
            counts.append(calls)
            return outputs

        def on_train_epoch_end(self):
            with torch.no_grad():
                self(torch.ones(1, WIDTH, device=self.device, dtype=self.net[0].weight.dtype))

    counts = []
    make_trainer(ON_DEVICE, precision=precision, num_sanity_val_steps=0).fit(Counts())
    return counts


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_no_python_of_ours_runs_in_training_validation_or_a_hook(ranks, precision):
    ((first, *later),) = ranks(1).run(_calls_in_each_forward, precision)
    assert first > 0 and later == [0] * 15


def _classes_of_a_parameter_made_from_a_sharded_one():
    class Recasts(Program):
        """As PEFT does to its adapters."""

        def configure_model(self):
            self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
            self.net[0].weight = nn.Parameter(self.net[0].weight.data.to(torch.float32))

        def on_train_end(self):
            self.last_class = type(self.net[0].weight)

    make_trainer(ON_DEVICE | {"chunk_size": 64}, max_steps=3).fit(model := Recasts())
    return model.last_class, type(model.net[0].weight)


def test_a_parameter_made_from_a_sharded_one_is_like_any_other(ranks):
    assert ranks(1).run(_classes_of_a_parameter_made_from_a_sharded_one) == [(ResidentParameter, nn.Parameter)]


class Later(Program):
    """Does something once the weights have been resident for a while."""

    def on_train_batch_start(self, batch, index):
        if self.global_step in (3, 6):
            self.act(self.net[0].weight)


@program
class WritesInEveryWay(Later):
    @torch.no_grad()
    def act(self, weight):
        weight.mul_(0.9)
        weight[0] = 0.1
        weight.data.add_(0.01)
        weight.view(-1)[7:9].zero_()
        torch._foreach_mul_([weight], 1.1)
        torch.add(weight, 0.02, out=weight)
        self.load_state_dict({name: value / 2 for name, value in self.state_dict().items()})


@program
class CopiesStayAsTheyWere(Later):
    def act(self, weight):
        file = io.BytesIO()
        torch.save(weight, file)
        self.copies = [copy.deepcopy(weight), weight.detach().double(), torch.load(io.BytesIO(file.getvalue()))]
        with torch.no_grad():
            weight.view(-1).add_(0.1)

    def on_train_end(self):
        for each in self.copies:
            see("copy", each)
        see("text", repr(self.net[0].bias).startswith("Parameter containing"))


@program
class ViewsFollowTheUpdates(Later):
    views = ()

    def act(self, weight):
        self.views = [weight.data, weight.detach(), weight[1:3]]

    def on_train_epoch_end(self):
        for view in self.views:
            see("view", view)


@program
class AssignsData(Later):
    def act(self, weight):
        alias, row = weight.data, weight[0]
        weight.data = weight.data / 2
        see("alias", alias)
        see("row", row)


@program
class AssignsDataBetweenTwoUses(Program):
    def forward(self, inputs):
        hidden = self.net(inputs)
        if self.global_step == 4 and self.training:
            self.net[2].weight.data = self.net[2].weight.data / 2
        return self.net(hidden)


@program
class WrapsInANewParameter(Later):
    def act(self, weight):
        see("wrapped", nn.Parameter(weight))
        self.to(self.device)


@program
class KeepsItsLossesAndHooksItsWeights(Later):
    def extend(self):
        self.losses = []

    def act(self, weight):
        weight.register_hook(lambda gradient: gradient * 2)
        weight.register_post_accumulate_grad_hook(lambda parameter: see("in a hook", parameter.grad))
        weight.data = weight.data.clone()

    def training_step(self, inputs, index):
        self.losses.append(self.error(inputs))
        return self.losses[-1]


@program
class UsesEarlierGradientsInsideBackward(Program):
    def forward(self, inputs):
        if self.training and self.global_step == 2:
            self.net[0].weight.register_hook(self.look)
        return self.net(inputs)

    def look(self, _):
        see("earlier", self.net[2].weight.grad)
        self.net[2].weight.grad.mul_(0.5)
        self.net[2].bias.grad = None


@program
class GetsTwoGradientsInOneBackward(Program):
    def forward(self, inputs):
        hidden = inputs.requires_grad_()
        for _ in range(2):
            hidden = checkpoint(self.net, hidden, use_reentrant=True) if self.training else self.net(hidden)
        return hidden


@program
class HasAnUnknownOptimizer(Program):
    def configure_optimizers(self):
        return torch.optim.NAdam(self.parameters(), 0.02, eps=1e-2)


@program
class CompilesLate(Program):
    def forward(self, inputs):
        return (torch.compile(self.net, backend="aot_eager") if self.global_step > 2 else self.net)(inputs)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("batches", [1, 2])
def test_program(ranks, program, batches):
    settings = {"accumulate_grad_batches": batches, "max_epochs": 2 * batches}
    assert_same(*(ranks(1).run(observe, program.main, options, **settings) for options in (NO_WRAPPER, ON_DEVICE)))


STATE_ON_HOST = {"offload_parameters": "none", "offload_optimizer": "cpu"}


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_whose_state_is_on_the_host(ranks, program):
    settings = {"accumulate_grad_batches": 4, "max_epochs": 8}
    wanted = ranks(1).run(observe, program.main, NO_WRAPPER, **settings)
    assert_same(wanted, ranks(1).run(observe, program.main, STATE_ON_HOST, delays=True, **settings))


class EditsSixteenBits(Later):
    @torch.no_grad()
    def act(self, weight):
        weight.clamp_(-0.2, 0.2)
        weight[0] = 0
        weight.data[1].mul_(2)

    def on_train_end(self):
        see("master", safe_get_full_fp32_param(self.net[0].weight))


def test_edits_leave_the_masters_that_they_leave_when_offloaded(ranks):
    offloaded, resident = (
        ranks(1).run(observe, EditsSixteenBits.main, options, precision="bf16-true")
        for options in (OFFLOADED, ON_DEVICE)
    )
    assert_same(offloaded, resident)


class ZeroesThroughAView(Later):
    @torch.no_grad()
    def act(self, weight):
        weight.view(-1).zero_()
        see("master", safe_get_full_fp32_param(weight))


def test_a_zero_written_beside_an_old_remainder_stays_a_number(ranks):
    (seen,) = ranks(1).run(observe, ZeroesThroughAView.main, ON_DEVICE, precision="bf16-true")
    assert all(value.isfinite().all() for _, value in seen)
    assert all(value.abs().max() < 1e-37 for name, value in seen if name == "master")


class Repoints(Later):
    @torch.no_grad()
    def act(self, weight):
        torch.Tensor.set_(weight, weight.clone())


class KeepsANeighboursView(Later):
    def act(self, weight):
        self.views = [weight[0], self.net[0].bias[:2]]
        weight.data = weight.data / 2


@pytest.mark.parametrize(
    ("program", "message"),
    [(Repoints, "net.0.weight was given other memory"), (KeepsANeighboursView, "A view of net.0.bias stopped")],
)
def test_a_lost_link_is_an_error(ranks, program, message):
    with pytest.raises(Exception, match=message):
        ranks(1).run(observe, program.main, ON_DEVICE)


_counts = []


class CountsResidents(TenSteps):
    def training_step(self, inputs, index):
        _counts.append(sum(isinstance(weight, ResidentParameter) for weight in self.parameters()))
        self.losses = [*getattr(self, "losses", ()), self.error(inputs)]  # Their graphs refer to the weights.
        return self.losses[-1]


def _take_counts():
    counts, _counts[:] = list(_counts), []
    return counts


@pytest.mark.parametrize("batches", [1, 4])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_weights_change_between_resident_and_offloaded_at_random(ranks, precision, batches):
    settings = {"precision": precision, "accumulate_grad_batches": batches, "max_epochs": batches, "delays": True}
    tolerance = 1e-5 if precision == "32-true" else 1e-2
    run(ranks(1), CountsResidents, 3 * ALL_BYTES, card=FickleCard, tolerance=tolerance, **settings)
    counts = ranks(1).run(_take_counts)[0][: 20 * batches]
    assert sum(before > after for before, after in pairwise(counts)) > 1 and max(counts) > 30, counts


@pytest.mark.parametrize(("batches", "are_resident"), [(3, False), (4, True)])
def test_weights_whose_state_is_offloaded_are_resident_in_long_steps(ranks, batches, are_resident):
    usages, *_ = run(ranks(1), CountsResidents, 80_000, accumulate_grad_batches=batches, delays=True)
    counts = ranks(1).run(_take_counts)[0][:20]
    assert not usages[-1]["device"]["optimizer state"]
    assert counts[-1] > 30 if are_resident else not any(counts)


class FickleCard(Card):
    """Another program takes a random part of it between steps."""

    def capacity_bytes(self):
        step = self.planner._model.module.global_step if self.planner else 0
        self.capacity = random.Random(step).choice([50_000, 120_000]) if step % 5 == 3 else 3 * ALL_BYTES
        return self.capacity


class OutgrowsItsRoomWithAViewKept(Deep):
    rows = (2, 2, 2, 30, 2, 2)

    def on_train_batch_end(self, *arguments):
        super().on_train_batch_end(*arguments)
        if self.global_step == 3:
            self.row = self.net[5].weight[0]
        if self.global_step > 3:
            see("row", self.row)


def test_a_larger_batch_takes_the_memory_back_and_a_kept_view_stays_right(ranks):
    usages, _, _ = run(ranks(1), OutgrowsItsRoomWithAViewKept, ALL_BYTES + 30_000, card=Card)
    assert buffers(usages[2], "device") > 4 * buffers(usages[3], "device") > 0


class LooksAfterwards(Program):
    @classmethod
    def main(cls, trainer):
        trainer().fit(model := cls())
        see("kinds", [(type(weight), vars(weight), weight.device.type) for weight in model.parameters()])


def test_the_parameters_are_ordinary_again_afterwards(ranks):
    assert_matches_ddp(ranks(1), LooksAfterwards.main, ON_DEVICE)
