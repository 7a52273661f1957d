"""A lone rank's own step gets ordinary tensors where they are on the device, and nothing else changes by that."""

import contextlib
import copy
import io
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import optim

from lightning_zero3.gradients.accumulators import Accumulators
from lightning_zero3.optim.lending import Lender
from lightning_zero3.storage.streams import Streams
from lightning_zero3.tensor.sharded import ShardedTensor
from tests.support.optimizers import Optimized, fit_quietly
from tests.support.oracle import DDP, OFFLOADED, ON_DEVICE, ROOMY, assert_same, make_trainer, observe, see

STEPS = {"max_steps": 7, "limit_val_batches": 0, "gradient_clip_val": 0.2}


class Momentum(optim.Optimizer):
    """From its fourth step on, a subclass does something more with each parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.parameters, self.steps, self.kept, self.were_ordinary = self.param_groups[0]["params"], 0, {}, []

    def step(self, closure):
        loss, self.steps = closure(), self.steps + 1
        with torch.no_grad():
            for parameter in self.parameters:
                if not (state := self.state[parameter]):
                    state["m"], self.kept[parameter] = torch.zeros_like(parameter), self.keep(parameter)
                tensors = parameter, parameter.grad, state["m"]
                is_ordinary = not any(isinstance(tensor, ShardedTensor) for tensor in tensors)
                del tensors
                see("master", parameter)
                parameter.data.add_(state["m"].mul_(0.5).add_(parameter.grad.data.mul_(2)), alpha=-0.1)
                if self.steps > 3:
                    self.more(parameter, state)
        self.were_ordinary.append(is_ordinary)
        return loss

    def keep(self, parameter):
        return None

    def more(self, parameter, state):
        pass


class HasAnEarlyAlias(Momentum):
    def keep(self, parameter):
        return parameter.detach().view(-1), self.state[parameter].get("m")

    def more(self, parameter, state):
        alias, _ = self.kept[parameter]
        wide = alias.double()
        alias.mul_(0.9)
        parameter.add_(wide.view_as(parameter).to(parameter.dtype), alpha=0.05)


class TakesLateViews(Momentum):
    def more(self, parameter, state):
        if self.kept[parameter] is None:
            self.kept[parameter] = parameter.view(-1), state["m"].view(-1)[1:], state["m"].view(torch.uint8)
        weight, moment, _ = self.kept[parameter]
        weight[1:].add_(moment.mul_(0.9), alpha=0.01)


class KeepsTheGradient(Momentum):
    def more(self, parameter, state):
        parameter.sub_(state.get("last", parameter.grad), alpha=0.05)
        state["last"] = parameter.grad


class AssignsData(Momentum):
    def keep(self, parameter):
        return parameter.detach().clone()

    def more(self, parameter, state):
        old, parameter.data = parameter.data, self.kept[parameter]
        parameter.data = torch.lerp(parameter, old, 0.9)
        state["m"].data = state["m"] + 0.01 * state.get("old", old)
        state["old"] = old


class AssignsGradients(Momentum):
    def more(self, parameter, state):
        parameter.grad = parameter.grad / 2 if parameter.ndim > 1 else None


class ZeroesAndCopies(Momentum):
    def more(self, parameter, state):
        torch.save((parameter, state), file := io.BytesIO())
        for weight, its_state in torch.load(io.BytesIO(file.getvalue())), copy.deepcopy((parameter, state)):
            see("copies", weight.cpu() + its_state["m"].cpu())
        if parameter is self.parameters[-1]:
            self.zero_grad()


class ClipsWhileItHoldsViews(Momentum):
    def more(self, parameter, state):
        weight, gradient, moment = parameter.data, parameter.grad, state["m"].view(-1)
        self.module.clip_gradients(self, 0.2)
        weight.sub_(gradient, alpha=0.1)
        moment.mul_(0.9)


class Watched(Optimized):
    def on_train_start(self):
        self.trainer.optimizers[0].module = self

    def on_train_batch_end(self, *_):
        for parameter in self.parameters():
            see("gradient after the step", parameter.grad)


def _fit(make, trainer):
    (trainer := trainer()).fit(Watched(make))
    _fit.were_ordinary = trainer.optimizers[0].were_ordinary


def _with_and_without(make, **settings):
    with patch.object(Lender, "lend"):
        without = observe(partial(_fit, make), ROOMY, **settings)
    return without, observe(partial(_fit, make), ROOMY, **settings), _fit.were_ordinary


@pytest.mark.parametrize(
    ("make", "ordinary_steps"),
    [
        (Momentum, 6),
        (HasAnEarlyAlias, 6),
        (TakesLateViews, 3),
        (KeepsTheGradient, 3),
        (AssignsData, 6),
        (AssignsGradients, 6),
        (ZeroesAndCopies, 6),
        (ClipsWhileItHoldsViews, 2),
    ],
)
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_loan_changes_no_number(ranks, make, ordinary_steps, precision):
    ((without, lent, were_ordinary),) = ranks(1).run(_with_and_without, make, precision=precision, **STEPS)
    assert were_ordinary == [False] + [True] * ordinary_steps + [False] * (6 - ordinary_steps)
    assert_same([without], [lent], tolerance=1e-6 if precision == "32-true" else 1e-2)
    if precision == "32-true" and make is not AssignsData:  # There, `p.data = x` shares the memory of `x`.
        assert_same(ranks(1).run(observe, partial(_fit, make), DDP, **STEPS), [lent])


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "16-true", "bf16-mixed", "64-true"])
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_masters_keep_every_bit(ranks, precision, algorithm):
    settings = STEPS | {"precision": precision, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    ((without, lent, were_ordinary),) = ranks(1).run(_with_and_without, Momentum, **settings | {"max_epochs": -1})
    assert all(were_ordinary[1:])
    assert_same([without], [lent], tolerance=0)


class EditsAClippedGradient(Watched):
    def configure_gradient_clipping(self, *args, **kwargs):
        super().configure_gradient_clipping(*args, **kwargs)
        list(self.parameters())[1].grad.mul_(3)


def _fit_with_an_edit(trainer):
    trainer().fit(EditsAClippedGradient(Momentum))


def test_neighbours_may_have_different_scales(ranks):
    wanted, got = (ranks(1).run(observe, _fit_with_an_edit, options, **STEPS) for options in (DDP, ROOMY))
    assert_same(wanted, got)


class NotesItsWaits(Optimized):
    """For each wait for the device from its fifth batch to its sixth, whether all the state was lent by then."""

    def on_train_batch_start(self, *_):
        if self.global_step == 4:
            self.waits, drain = [], Streams.drain
            self.watch = patch.object(Streams, "drain", lambda *args: (self.note(), drain(*args)))
            self.watch.start()
        elif self.global_step == 5:
            self.watch.stop()

    def note(self):
        states = self.trainer.optimizers[0].state.values()
        self.waits.append(not any(isinstance(state["m"], ShardedTensor) for state in states))


def _waits():
    make_trainer(ROOMY, **STEPS).fit(model := NotesItsWaits(Momentum))
    return model.waits


def test_between_backward_and_the_step_the_host_waits_only_once_it_has_lent(ranks):
    before_the_closure, before_the_step, after_the_step = False, True, False
    assert ranks(1).run(_waits) == [[before_the_closure, before_the_step, after_the_step]]


class RunsOutOfMemoryOnce(Momentum):
    def step(self, closure):
        if self.steps == 3:
            failing = patch.object(Accumulators, "copy_into", side_effect=torch.OutOfMemoryError)
            with failing, contextlib.suppress(torch.OutOfMemoryError):
                closure()
            return super().step(lambda: None)
        return super().step(closure)


def _fit_through_a_failed_loan(trainer):
    trainer().fit(Watched(RunsOutOfMemoryOnce))


def test_a_loan_that_fails_halfway_leaves_the_gradients_alone(ranks):
    wanted, got = (ranks(1).run(observe, _fit_through_a_failed_loan, options, **STEPS) for options in (DDP, ROOMY))
    assert_same(wanted, got)


def _is_ever_lent(options):
    (trainer := make_trainer(options, **STEPS)).fit(Optimized(Momentum))
    return any(trainer.optimizers[0].were_ordinary)


@pytest.mark.parametrize(("size", "options"), [(2, ROOMY), (1, OFFLOADED), (1, ON_DEVICE | {"device_memory": 6000})])
def test_it_needs_a_lone_rank_with_room_on_its_device(ranks, size, options):
    assert ranks(size).run(_is_ever_lent, options) == [False] * size


class Fails(Momentum):
    def more(self, parameter, state):
        self.before = parameter.clone()
        raise KeyError


def _after_a_failed_step():
    with pytest.raises(KeyError):
        (trainer := make_trainer(ROOMY, **STEPS)).fit(model := Optimized(Fails))
    return torch.equal(next(model.parameters()).cpu(), trainer.optimizers[0].before.cpu())


def test_a_step_that_raises_keeps_what_it_wrote(ranks):
    assert ranks(1).run(_after_a_failed_step) == [True]


@pytest.mark.parametrize("make", [partial(optim.NAdam, eps=1e-2, foreach=True), optim.Adafactor, optim.LBFGS])
def test_optimizers_of_torch(ranks, make):
    wanted, got = (ranks(1).run(observe, partial(fit_quietly, make), options, max_steps=3) for options in (DDP, ROOMY))
    assert_same(wanted, got)
