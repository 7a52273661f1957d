"""Any optimizer gives DDP's numbers, and in 16 bits those of an fp32 master."""

from functools import partial

import lion_pytorch
import pytest
import torch
from torch import optim

from lightning_zero3.optim.fused import FusedStep
from lightning_zero3.partition.tensor import ShardedTensor
from tests.oracle import (
    CROWDED,
    NO_WRAPPER,
    ON_DEVICE,
    STARVED,
    Program,
    assert_matches_ddp,
    assert_same,
    make_trainer,
    observe,
    see,
)


class Signum(optim.Optimizer):
    """Written the way that third-party optimizers often are."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self, closure=None):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["average"] = 0.8 * state.get("average", 0) + parameter.grad.data
            parameter.data = parameter.data - 0.01 * state["average"].tanh()
        return loss


def two_groups(parameters):
    parameters = list(parameters)
    groups = [{"params": parameters[:1], "amsgrad": True}, {"params": parameters[1:], "betas": (0.7, 0.8), "lr": 0.03}]
    return optim.AdamW(groups, 0.01, eps=1e-2)


def groups_with_different_state(parameters):
    first, second, *others = parameters
    groups = [{"params": [first], "momentum": 0.5}, {"params": [second], "centered": True}, {"params": others}]
    return optim.RMSprop(groups, 0.01, eps=1e-2)


def listed_twice(parameters):
    parameters = list(parameters)
    return optim.SGD([*parameters, parameters[0]], 0.1, momentum=0.9, foreach=False)


OPTIMIZERS = {
    "adam with l2": partial(optim.Adam, lr=0.02, eps=1e-2, weight_decay=0.1),
    "adamw, fused=True": partial(optim.AdamW, lr=0.02, eps=1e-2, fused=True),
    "adamw, maximize": partial(optim.AdamW, lr=0.002, eps=1e-2, maximize=True),
    "one group fused and one not": two_groups,
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
    "sgd, fused=True": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "adagrad": partial(optim.Adagrad, lr=0.05, initial_accumulator_value=0.125),
    "sgd without momentum": partial(optim.SGD, lr=0.1, maximize=True),
    "sgd, dampened": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    "rmsprop": partial(optim.RMSprop, lr=0.01, eps=1e-2, momentum=0.5, centered=True),
    "groups with different state": groups_with_different_state,
    "lion": partial(lion_pytorch.Lion, lr=0.01, weight_decay=0.1),
    "nadam, foreach": partial(optim.NAdam, lr=0.02, eps=1e-2, foreach=True),
    "adafactor": partial(optim.Adafactor, lr=0.05),
    "third party": Signum,
}


class Optimized(Program):
    def __init__(self, make_optimizer):
        super().__init__()
        self.make_optimizer = make_optimizer

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        return [optimizer], [{"scheduler": optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def on_train_end(self):
        for _, state in sorted(self.trainer.optimizers[0].state_dict()["state"].items()):
            for key in sorted(state):
                see(key, state[key])


def fit(make_optimizer, trainer):
    trainer().fit(Optimized(make_optimizer))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_ddp(ranks, name):
    assert_matches_ddp(ranks(2), partial(fit, OPTIMIZERS[name]), CROWDED, gradient_clip_val=0.4, max_epochs=1)


def test_a_parameter_that_is_listed_twice_is_stepped_twice(ranks):
    """Without clipping: on a GPU, torch scales both entries of such a gradient in one kernel, at the same time."""
    assert_matches_ddp(ranks(2), partial(fit, listed_twice), CROWDED, max_epochs=1)


def test_lbfgs_matches_ddp(ranks):
    lbfgs = partial(optim.LBFGS, lr=0.1, max_iter=3, history_size=3)
    assert_matches_ddp(
        ranks(2), partial(fit_quietly, lbfgs), CROWDED, precision="64-true", tolerance=1e-9, max_epochs=1
    )


def fit_quietly(make_optimizer, trainer):
    model = Program()
    model.configure_optimizers = lambda: make_optimizer(model.parameters())
    trainer().fit(model)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("weights", ["cpu", "none"])
@pytest.mark.parametrize("state", ["cpu", "none"])
def test_every_pair_of_tiers(ranks, size, weights, state):
    options = {"offload_parameters": weights, "offload_optimizer": state, "chunk_size": 512}
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
    assert_matches_ddp(ranks(size), partial(fit, two_groups), options, delays=True, **settings)


class OnMasters(optim.Optimizer):
    """The reference for 16-bit training: an optimizer that steps fp32 copies of the parameters."""

    def __init__(self, make_optimizer, parameters):
        self.pairs = [(parameter, parameter.detach().float()) for parameter in parameters]
        super().__init__([parameter for parameter, _ in self.pairs], {})
        self.inner = make_optimizer([master for _, master in self.pairs])

    def step(self, closure):
        closure()
        for parameter, master in self.pairs:
            master.grad = parameter.grad.float()
        self.inner.step(lambda: None)
        for parameter, master in self.pairs:
            parameter.data.copy_(master)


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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FusedStep, "_update", lambda *args, real=FusedStep._update: fused_steps.append(real(*args)))
        (trainer := make_trainer({}, max_epochs=1)).fit(model)
    state = trainer.optimizers[0].state[model.net[0].weight]
    return len(fused_steps), {isinstance(value, ShardedTensor) for value in state.values() if value.ndim}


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
