"""Any optimizer gives DDP's numbers, and in 16 bits those of an fp32 master."""

import warnings
from functools import partial

import pytest
import torch
from torch import optim

from lightning_zero3.optim.fused import FusedStep
from lightning_zero3.tensor.sharded import ShardedTensor
from tests.support.optimizers import (
    OPTIMIZERS,
    OnMasters,
    Optimized,
    fit,
    fit_quietly,
    two_groups,
)
from tests.support.oracle import (
    CROWDED,
    NO_WRAPPER,
    ON_DEVICE,
    STARVED,
    Program,
    assert_matches_ddp,
    assert_same,
    make_trainer,
    observe,
)
from tests.support.ranks import ON_GPU


def listed_twice(parameters):
    parameters = list(parameters)
    return optim.SGD([*parameters, parameters[0]], 0.1, momentum=0.9, foreach=False)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_ddp(ranks, name):
    assert_matches_ddp(ranks(2), partial(fit, OPTIMIZERS[name]), CROWDED, gradient_clip_val=0.4, max_epochs=1)


def test_a_parameter_that_is_listed_twice_is_stepped_twice(ranks):
    assert_matches_ddp(ranks(2), partial(fit, listed_twice), CROWDED, max_epochs=1)


@pytest.mark.skipif(ON_GPU, reason="there, torch scales both entries of such a gradient at the same time")
@pytest.mark.parametrize("size", [1, 2])
def test_a_parameter_that_is_listed_twice_counts_twice_in_the_norm(ranks, size):
    assert_matches_ddp(ranks(size), partial(fit, listed_twice), CROWDED, max_epochs=1, gradient_clip_val=0.05)


def test_lbfgs_matches_ddp(ranks):
    lbfgs = partial(optim.LBFGS, lr=0.1, max_iter=3, history_size=3)
    assert_matches_ddp(
        ranks(2), partial(fit_quietly, lbfgs), CROWDED, precision="64-true", tolerance=1e-9, max_epochs=1
    )


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("weights", ["cpu", "none"])
@pytest.mark.parametrize("state", ["cpu", "none"])
def test_every_pair_of_tiers(ranks, size, weights, state):
    options = {"offload_parameters": weights, "offload_optimizer": state, "chunk_size": 512}
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
    assert_matches_ddp(ranks(size), partial(fit, two_groups), options, delays=True, **settings)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
@pytest.mark.parametrize("name", ["adam with l2", "adagrad", "adafactor", "third party"])
def test_16_bit_weights_follow_fp32_masters(ranks, name, precision):
    make = OPTIMIZERS[name]
    wanted = ranks(1).run(observe, partial(fit_quietly, partial(OnMasters, make)), NO_WRAPPER, precision=precision)
    for options in (CROWDED, ON_DEVICE, {"offload_parameters": "none"}, {"offload_optimizer": "none"}):
        got = ranks(1).run(observe, partial(fit_quietly, make), options, precision=precision)
        # Masters that differ in their last fp32 bit could round to different weights. With this seed, none does.
        assert_same(wanted, got, tolerance=0)


class Creeps(Program):
    """Each update is a fifth of bf16's spacing at 1, so that without a master nothing would move."""

    def extend(self):
        self.slow = torch.nn.Parameter(torch.ones(70))

    def training_step(self, inputs, index):
        return -self.slow.sum()

    def on_train_batch_end(self, *_):
        self.slow.data.clamp_(0, 5)

    def configure_optimizers(self):
        return optim.Adam(self.parameters(), 2**-7 / 5)


def _creep_over_three_fits():
    model, trainer = Creeps(), make_trainer(STARVED, precision="bf16-true", limit_train_batches=2, max_epochs=0)
    for epochs in (1, 2, 3):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(model)
        trainer.validate(model, verbose=False)
    return model.slow.tolist()


def test_small_updates_survive_edits_and_later_fits(ranks):
    assert ranks(2).run(_creep_over_three_fits) == [[1 + 2**-7] * 70] * 2


def _kinds_of_state(name):
    model, fused_steps = Optimized(OPTIMIZERS[name]), []

    def counting(fused, real=FusedStep.step):
        fused_steps.append(slots := real(fused))
        return slots

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FusedStep, "step", counting)
        (trainer := make_trainer({}, max_epochs=1)).fit(model)
    state = trainer.optimizers[0].state[model.net[0].weight]
    return sum(map(bool, fused_steps)), {isinstance(value, ShardedTensor) for value in state.values() if value.ndim}


@pytest.mark.parametrize(
    ("name", "fused_steps"),
    [("adam with l2", 5), ("sgd", 5), ("adagrad", 5), ("lion", 5), ("nadam, foreach", 0), ("third party", 0)],
)
def test_state_is_sharded_and_known_classes_are_fused(ranks, name, fused_steps):
    assert ranks(2).run(_kinds_of_state, name) == [(fused_steps, {True})] * 2


def _step_on_nan():
    model = Program()
    model.net[0].bias.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.warns(UserWarning, match="A gradient is not finite"):
        make_trainer({}, max_steps=1, gradient_clip_val=1.0).fit(model)
    return all(parameter.isnan().all() for parameter in model.parameters())


def _warnings_of_a_late_infinity(options, name):
    """From the second batch on the weights are resident, and no norm is taken unless something clips."""
    model = Program()
    if name is not None:
        model.get_parameter(name).register_hook(lambda gradient: gradient / (model.global_step < 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(options, max_steps=3).fit(model)
    return sum("A gradient is not finite" in str(each.message) for each in caught)


@pytest.mark.parametrize("options", [ON_DEVICE, CROWDED], ids=["resident", "offloaded"])
def test_any_gradient_that_is_not_finite_is_noticed_without_clipping(ranks, options):
    for name in (None, *dict(Program().named_parameters())):
        assert ranks(1).run(_warnings_of_a_late_infinity, options, name) == [int(name is not None)]


def test_a_nan_gradient_spreads_as_in_torch_with_a_warning(ranks):
    assert ranks(1).run(_step_on_nan) == [True]


def _reloads_in_bf16():
    class Reloads(Optimized):
        def on_train_epoch_end(self):
            self.trainer.optimizers[0].load_state_dict(self.trainer.optimizers[0].state_dict())

    (trainer := make_trainer({}, precision="bf16-true", max_epochs=2)).fit(model := Reloads(optim.RAdam))
    return int(trainer.optimizers[0].state[model.net[0].weight]["step"])


def test_the_users_own_load_state_dict_may_cast_the_state(ranks):
    assert ranks(1).run(_reloads_in_bf16) == [10]
