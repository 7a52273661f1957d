"""Whatever a hook may do gives the same result under the mode."""

import copy
from typing import ClassVar

import pytest
import torch
from torch import nn

from lightning_zero3.planning.oom_retry import OomRetryMode
from tests.support.planning import Deep, run
from tests.support.ranks import DEVICE
from tests.support.sharding import sharded


@torch.library.custom_op("zero3_tests::square", mutates_args=())
def square(matrix: torch.Tensor) -> torch.Tensor:
    return matrix @ matrix


def complex_matrix():
    return torch.randn(4, 3, dtype=torch.complex64, device=DEVICE)


def autocast_custom_operator():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return square(torch.randn(3, 3, device=DEVICE))


def foreach_counts_writes():
    torch._foreach_add_(tensors := [torch.ones(2, device=DEVICE)], 1)
    return tensors[0]._version > 0


def nested_in_inference_mode():
    with torch.inference_mode():
        nested = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)])
        return nn.functional.linear(nested, torch.randn(4, 4)).reshape(2, -1, 2, 2).unbind()


HABITS = {
    "data of a parameter": lambda: nn.Linear(2, 2).weight.data,
    "deepcopy": lambda: copy.deepcopy(nn.Linear(2, 2)).weight,
    "a lazy module": lambda: nn.LazyLinear(2)(torch.ones(3)),
    "export": lambda: torch.export.export(nn.Linear(2, 2), (torch.ones(2),)).module()(torch.ones(2)),
    "vmap": lambda: torch.func.vmap(torch.func.grad(torch.sin))(torch.randn(3)),
    "lazy conjugates": lambda: torch.linalg.pinv(complex_matrix()),
    "a custom operator under autocast": autocast_custom_operator,
    "foreach": foreach_counts_writes,
    "nested tensors": nested_in_inference_mode,
}


@pytest.mark.filterwarnings("ignore:.*nested tensors.*")
@pytest.mark.parametrize("habit", HABITS)
def test_the_retry_mode_changes_nothing(habit):
    torch.manual_seed(0)
    wanted = HABITS[habit]()
    torch.manual_seed(0)
    mode = OomRetryMode(DEVICE, rescue=lambda: False, after_operator=lambda: None, may_stand_down=lambda: False)
    mode.arm()
    try:
        got = HABITS[habit]()
    finally:
        mode.disarm()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_an_operator_on_a_sharded_tensor_keeps_its_kernels_conjugates():
    module = nn.ParameterList([values := complex_matrix()])
    wanted = torch.linalg.pinv(values.clone())
    with sharded(module):
        torch.testing.assert_close(torch.linalg.pinv(module[0]), wanted)


@pytest.mark.parametrize("has_room", [False, True])
def test_the_mode_stands_down_in_a_long_hook_if_there_is_room(has_room):
    seen, layer, inputs = [], nn.Identity(), torch.ones(1, device=DEVICE)
    mode = OomRetryMode(DEVICE, lambda: False, lambda: seen.append(None), may_stand_down=lambda: has_room)
    mode.arm()
    try:
        for _ in range(600):
            layer(inputs + 1)
        in_hook = len(seen)
        mode.resume()
        layer(inputs + 1)
    finally:
        mode.disarm()
    assert (in_hook, len(seen) - in_hook) == (500 if has_room else 600, 1)
    assert not nn.modules.module._global_forward_pre_hooks


@torch.library.custom_op("zero3_tests::count_and_run_out", mutates_args=["counter"])
def count_and_run_out(counter: torch.Tensor) -> None:
    counter.add_(1)
    raise torch.OutOfMemoryError


def test_a_custom_operator_that_writes_is_never_run_twice():
    counter, rescues = torch.zeros(1, device=DEVICE), [True, True, False]
    mode = OomRetryMode(DEVICE, lambda: rescues.pop(0), lambda: None, lambda: False)
    mode.arm()
    try:
        with pytest.raises(torch.OutOfMemoryError):
            count_and_run_out(counter)
    finally:
        mode.disarm()
    assert counter.item() == 1 and len(rescues) == 2


class StepsByItself(Deep):
    watched: ClassVar = []

    def configure_optimizers(self):
        optimizer = torch.optim.NAdam(self.parameters(), eps=1e-2)
        optimizer.register_step_post_hook(lambda *_: self.watched.append(torch._C._len_torch_dispatch_stack() > 0))
        return optimizer


def _take_watched():
    watched, StepsByItself.watched[:] = StepsByItself.watched[:6], []
    return watched


@pytest.mark.parametrize(("capacity", "later"), [(10**6, False), (120_000, True)])
def test_an_optimizers_own_step_is_watched_at_first_and_on_a_crowded_card(ranks, capacity, later):
    run(ranks(1), StepsByItself, capacity, limit_val_batches=0)
    assert ranks(1).run(_take_watched) == [[True] * 2 + [later] * 4]
