"""Every rank launches our collectives and the program's in one order, as NCCL needs, whatever the timing."""

import os
import random
import time
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_zero3.distributed.launches import are_in_step
from lightning_zero3.distributed.transport import Transport
from lightning_zero3.torch_private import collectives
from tests.support.oracle import DDP, ON_DEVICE, Program, assert_same, block, make_trainer, observe, see
from tests.support.ranks import needs_gpu

SETTINGS = {"max_steps": 4, "limit_val_batches": 0}
GATHERING = {"fetch": "all_gather", "chunk_size": 256}
_launched = []


def average(values):
    time.sleep(random.Random(os.getpid() + len(_launched)).choice([0, 0, 0.01]))
    _launched.append("the program's")
    dist.all_reduce(values := values.detach().clone(memory_format=torch.contiguous_format))
    return values / dist.get_world_size()


class Average(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, values: average(values))


class SkipsLayersBetweenCollectives(Program):
    """Each rank's gradients for a layer are complete on another side of a collective."""

    def extend(self):
        self.layers = nn.ModuleList(block() for _ in range(4))

    def forward(self, inputs):
        inputs = inputs + self.layers[0](inputs)
        for number, layer in enumerate(self.layers[1:]):
            inputs = inputs + self.between(inputs)
            if (number + self.global_rank + self.global_step) % 2:
                inputs = inputs + layer(inputs)
        return self.net(inputs)

    def between(self, inputs):
        return Average.apply(inputs)


class BeginsItsCollectivesLater(SkipsLayersBetweenCollectives):
    def between(self, inputs):
        return Average.apply(inputs) if self.global_step > 2 else inputs


class ReadsAloneBeforeACollective(Program):
    """The other ranks already wait in the collective."""

    def on_after_backward(self):
        self.gradient_norm = self.share(lambda: self.net[0].weight.grad).cpu()  # This would block inside the driver.

    def on_train_batch_end(self, *_):
        weight_norm = self.share(lambda: self.net[0].weight)
        see("after", self.net[0].weight.sum() + weight_norm + self.gradient_norm)

    def on_train_end(self):
        if self.global_rank == 0:
            time.sleep(0.1)  # The others are ending the run.
            see("last gradient", self.net[0].weight.grad)

    def share(self, read):
        return average(read().norm() if self.global_rank == 0 else torch.zeros((), device=self.device))


def _seen_and_launched(program, options):
    def noting(name):
        real = getattr(Transport, name)
        return lambda *args: (_launched.append(name), real(*args))[1]

    _launched.clear()
    with ExitStack() as stack:
        for name in ("gather", "broadcast", "start_sum"):
            stack.enter_context(patch.object(Transport, name, noting(name)))
        return observe(program.main, options, delays=True, **SETTINGS), _launched


@pytest.mark.parametrize(
    ("program", "size"),
    [(SkipsLayersBetweenCollectives, 2), (BeginsItsCollectivesLater, 3), (ReadsAloneBeforeACollective, 2)],
)
def test_the_order_is_the_same_on_every_rank(ranks, program, size):
    wanted = ranks(size).run(observe, program.main, DDP, **SETTINGS)
    for options in ({"chunk_size": 256}, GATHERING, ON_DEVICE | {"device_memory": "1MB"}):
        seen, launched = zip(*ranks(size).run(_seen_and_launched, program, options), strict=True)
        assert_same(wanted, seen)
        assert "start_sum" in launched[0] and all(each == launched[0] for each in launched)


@pytest.mark.parametrize(
    ("positions", "in_step"),
    [
        ([{}, {}, {}], True),
        ([{}, None, {}], False),
        ([{("all", 3): 2}] * 3, True),
        ([{("all", 3): 2}, {("all", 3): 1}, {("all", 3): 2}], False),
        ([{("pair", 2): 1}, {}, {("pair", 2): 1}], True),
        ([{("pair", 2): 1}, {}, {}], False),
    ],
)
def test_ranks_are_in_step_if_each_groups_members_have_launched_as_much(positions, in_step):
    assert are_in_step(positions) == in_step


def _waits_seen():
    seen, values, size = [], torch.ones(2), dist.get_world_size()
    launches = {
        "all_reduce": lambda: dist.all_reduce(values),
        "broadcast": lambda: dist.broadcast(values, 0),
        "all_gather": lambda: dist.all_gather([torch.empty(2) for _ in range(size)], values),
        "all_to_all": lambda: dist.all_to_all_single(torch.empty(2), values),
        "async": lambda: dist.all_reduce(values, async_op=True).wait(),
        "point to point": lambda: dist.recv(values, 0) if dist.get_rank() else dist.send(values, 1),
    }
    before = dict(vars(dist.ProcessGroup)), dict(vars(dist.Work))
    for name, launch in launches.items():
        with collectives.after_each_wait(lambda _: True, partial(seen.append, name)):
            launch()
        with collectives.after_each_wait(lambda _: False, partial(seen.append, "not watched")):
            launch()
    return seen == list(launches), before == (dict(vars(dist.ProcessGroup)), dict(vars(dist.Work)))


def test_every_wait_for_a_collective_is_seen_and_torch_is_left_as_it_was(ranks):
    assert ranks(2).run(_waits_seen) == [(True, True)] * 2


class LaunchesOnEitherSideOfBackward(Program):
    def on_train_start(self):
        self.group, self.values = dist.new_group(), torch.ones(1, device=self.device)
        dist.all_reduce(self.values, group=self.group)

    def on_before_backward(self, loss):
        if self.global_rank == 0:
            self.work = dist.all_reduce(self.values, group=self.group, async_op=True)

    def on_train_batch_end(self, *_):
        (self.work if self.global_rank == 0 else dist.all_reduce(self.values, group=self.group, async_op=True)).wait()


def _fit_with_a_short_timeout():
    make_trainer({}, max_steps=1).fit(Program())  # What is slow the first time must not meet the timeout.
    make_trainer({"timeout": 5}).fit(LaunchesOnEitherSideOfBackward())


@needs_gpu
def test_an_order_that_nccl_forbids_ends_at_the_timeout(ranks):
    assert all("the `timeout`" in failure for _, failure in ranks(2).outcomes(_fit_with_a_short_timeout, limit_s=90))
