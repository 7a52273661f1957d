"""The optimizers that the tests train with, and programs that take any of them."""

from functools import partial

import lion_pytorch
from torch import nn, optim

from tests.support.oracle import (
    WIDTH,
    Program,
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


def fit_quietly(make_optimizer, trainer):
    model = Program()
    model.configure_optimizers = lambda: make_optimizer(model.parameters())
    trainer().fit(model)


class OnMasters(optim.Optimizer):
    """The reference for 16-bit training: an optimizer that steps fp32 copies of the parameters."""

    def __init__(self, make_optimizer, parameters):
        self.pairs = [(parameter, parameter.detach().float()) for parameter in parameters]
        super().__init__([parameter for parameter, _ in self.pairs], {})
        self.inner = make_optimizer([master for _, master in self.pairs])

    def step(self, closure):
        closure()
        for parameter, master in self.pairs:
            master.grad = None if parameter.grad is None else parameter.grad.float()
        self.inner.step(lambda: None)
        for parameter, master in self.pairs:
            parameter.data.copy_(master)


class Broad(Optimized):
    def extend(self):
        self.net = nn.Sequential(nn.Linear(WIDTH, 70), nn.Tanh(), nn.Linear(70, 71), nn.Tanh(), nn.Linear(71, WIDTH))
