"""Whatever an optimizer's step runs before its closure sees masters. A step that runs nothing there is spared them."""

import inspect
from functools import wraps
from unittest.mock import patch

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lightning_zero3.optim import unfused
from lightning_zero3.optim.known import calls_closure_first
from tests.support.optimizers import Optimized, Signum
from tests.support.oracle import ROOMY, make_trainer

STEPS = {"max_steps": 3, "limit_val_batches": 0, "precision": "bf16-true"}
OF_TORCH = [each for each in vars(optim).values() if inspect.isclass(each) and issubclass(each, optim.Optimizer)]


class Watching(TorchFunctionMode):
    def __init__(self, tensor):
        super().__init__()
        self.tensor, self.was_used = tensor, False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.was_used |= any(each is self.tensor for each in tree_leaves((args, kwargs)))
        return function(*args, **(kwargs or {}))


def eight_bit(parameters):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters)


def _stop():
    raise StopIteration


@pytest.mark.parametrize("make", [*(each for each in OF_TORCH if each is not optim.Optimizer), eight_bit])
def test_the_known_steps_do_call_their_closure_first(make):
    optimizer = make([parameter := nn.Parameter(torch.ones(2, 2))])
    optim.lr_scheduler.StepLR(optimizer, 1)
    with Watching(parameter) as watching, pytest.raises(StopIteration):
        optimizer.step(_stop)
    assert not watching.was_used
    # After any `torch.compile`, the steps of these two are in a wrapper that we do not know.
    assert calls_closure_first(optimizer.step) or make in (optim.SparseAdam, optim.LBFGS)


def _wrapped(optimizer, look):
    step = optimizer.step

    @wraps(step.__func__)
    def wrapper(self, closure):
        look(self)
        return step(closure)

    optimizer.step = wrapper.__get__(optimizer)


def _wrapped_under_a_scheduler(optimizer, look):
    _wrapped(optimizer, look)
    optim.lr_scheduler.StepLR(optimizer, 1)


def _subclassed(optimizer, look):
    class Looking(type(optimizer)):
        def step(self, closure):
            look(self)
            return super().step(closure)

    optimizer.__class__ = Looking


def _hooked(optimizer, look):
    return optimizer.register_step_pre_hook(look)


def _hooked_for_all(_, look):
    return register_optimizer_step_pre_hook(look)


def _dtypes_before_the_closure(attach):
    dtypes, handles = [], []

    def make(parameters):
        optimizer = optim.NAdam(parameters)
        handles.append(attach(optimizer, lambda self, *_: dtypes.append(self.param_groups[0]["params"][0].dtype)))
        return optimizer

    try:
        make_trainer(ROOMY, **STEPS).fit(Optimized(make))
    finally:
        for handle in filter(None, handles):
            handle.remove()
    return dtypes


@pytest.mark.parametrize("attach", [_wrapped, _wrapped_under_a_scheduler, _subclassed, _hooked, _hooked_for_all])
def test_code_before_the_closure_sees_masters(ranks, attach):
    assert ranks(1).run(_dtypes_before_the_closure, attach) == [[torch.float32] * 3]


def _times_masters_are_shown(make):
    with patch.object(unfused, "showing_masters", wraps=unfused.showing_masters) as showing:
        make_trainer(ROOMY, **STEPS).fit(Optimized(make))
    return showing.call_count


@pytest.mark.parametrize(("size", "make", "times"), [(1, optim.NAdam, 3), (2, optim.NAdam, 6), (1, Signum, 6)])
def test_a_lone_ranks_known_step_is_shown_masters_once(ranks, size, make, times):
    assert ranks(size).run(_times_masters_are_shown, make) == [times] * size
