"""Whichever route updates a weight, or a part of it, the weight gets the same bits."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch

from lightning_zero3.optim import routes, trial
from lightning_zero3.storage import conveyor
from tests.support.optimizers import OPTIMIZERS, Broad
from tests.support.oracle import DDP, OFFLOADED, ON_DEVICE, assert_same, observe, see


def fit(name, trainer):
    trainer(max_epochs=1).fit(Broad(OPTIMIZERS[name]))


def _in_small_tiles(name, options, **settings):
    """Also returns the elements that the CPU and the conveyor took."""
    made = []

    def construct(self, *args, real=routes.Routes.__init__):
        real(self, *args)
        made.append(self)

    with ExitStack() as stack:
        stack.enter_context(patch.object(routes.Routes, "__init__", construct))
        stack.enter_context(patch.multiple(routes, CPU_TURN_NUMEL=256, _LEAST_CONVEYOR_BYTES=0))
        stack.enter_context(patch.multiple(conveyor, _LEAST_LANE_BYTES=3000, _MOST_LANE_BYTES=3000))
        stack.enter_context(patch.object(trial.Trial, "streams", True))
        seen = observe(partial(fit, name), options, delays=True, **settings)
    return seen, (made[0].cpu.numel > 0, made[0].streamed.numel > 0)


ROUTES = [
    (OFFLOADED | {"update_route": "cpu"}, (True, False)),
    (OFFLOADED | {"update_route": "streamed"}, (False, True)),
    (OFFLOADED, (True, True)),
    ({"offload_parameters": "none", "offload_optimizer": "cpu"}, (True, True)),
    ({"offload_parameters": "cpu", "offload_optimizer": "none"}, (False, True)),
    (ON_DEVICE, (False, False)),
]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("adam with l2", "bf16-true"),
        ("rmsprop", "bf16-mixed"),
        ("sgd", "16-true"),
        ("groups with different state", "32"),
    ],
)
def test_all_routes_give_the_same_bits(ranks, name, precision):
    wanted = None
    for options, used in ROUTES:
        settings = {"precision": precision, "gradient_clip_val": 0.1}
        ((seen, got),) = ranks(1).run(_in_small_tiles, name, options | {"chunk_size": 4096}, **settings)
        assert got == used, options
        assert_same([wanted := wanted or seen], [seen], tolerance=0)


@pytest.mark.parametrize(("size", "nodes"), [(2, 1), (2, 2)])
def test_several_ranks_share_their_backlogs(ranks, size, nodes):
    results = ranks(size, nodes).run(_in_small_tiles, "adam with l2", OFFLOADED)
    assert [used for _, used in results] == [(True, True)] * size
    assert_same(ranks(size, nodes).run(observe, partial(fit, "adam with l2"), DDP), [seen for seen, _ in results])


def _streamed_steps(cost_of, steps=200):
    choice, streamed = trial.Trial(), []
    for step in range(steps):
        streamed += [step] * choice.streams
        choice.end_step(trial.Cost(*cost_of(step, choice.streams)))
    return streamed


@pytest.mark.parametrize("streamed_cost", [(1.2, 1.2), (0.95, 0.99), (0.5, 1.1)])
def test_streaming_that_does_not_pay_is_only_tried_and_ever_more_rarely(streamed_cost):
    assert _streamed_steps(lambda _, streams: streamed_cost if streams else (1, 1)) == [2, 34, 98]


def test_streaming_goes_on_for_as_long_as_it_pays():
    def cost_of(step, streams):
        return (1, 1) if not streams else (0.6, 0.8) if step < 50 else (1.2, 1.2)

    assert _streamed_steps(cost_of) == [2, *range(4, 34), *range(35, 98), 99]


def _with_a_broken_conveyor():
    with patch.object(conveyor.Conveyor, "_dispatch", side_effect=OSError("the link is down")):
        observe(partial(fit, "sgd"), OFFLOADED | {"update_route": "streamed"})


def test_a_failure_while_streaming_reaches_the_training_loop(ranks):
    assert "the link is down" in ranks(1).outcomes(_with_a_broken_conveyor, limit_s=60)[0][1]


class Profiled(Broad):
    def on_train_batch_start(self, _, index):
        if index == 1:
            settings = torch.profiler._ExperimentalConfig(profile_all_threads=True)
            self.profiler = torch.profiler.profile(experimental_config=settings)
            self.profiler.start()
        if index == 4:
            self.profiler.stop()
            see("ranges", {event.name for event in self.profiler.events() if event.name.startswith("zero3::")})


def _fit_profiled(trainer):
    trainer(max_epochs=1).fit(Profiled(OPTIMIZERS["sgd"]))


def test_a_trace_names_each_fetch_reduction_update_and_wait(ranks):
    ranges = dict(ranks(2).run(observe, _fit_profiled, OFFLOADED)[0])["ranges"]
    assert {f"zero3::{verb} chunk 0 (net.0.weight)" for verb in ("fetch", "reduce", "add", "update")} <= ranges
    assert "zero3::wait for the optimizer step" in ranges
