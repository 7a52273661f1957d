"""Whichever route updates a weight, or a part of it, the weight gets the same bits."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from lightning_zero3.optim.routes import Routes
from lightning_zero3.storage import tile_streamer
from lightning_zero3.storage.tile_streamer import TileStreamer
from tests.support.cards import Card
from tests.support.optimizers import OPTIMIZERS, Broad
from tests.support.oracle import DDP, OFFLOADED, ON_DEVICE, assert_same, observe, see
from tests.support.planning import CHUNKS, TenSteps, observe_on_card


def fit(name, trainer):
    trainer(max_epochs=1).fit(Broad(OPTIMIZERS[name]))


def _in_small_tiles(name, options, **settings):
    """Also returns whether the CPU and the streamer had any of the work."""
    with (
        patch.object(Routes, "_run_on_cpu", autospec=True, side_effect=Routes._run_on_cpu) as on_cpu,
        patch.object(TileStreamer, "run", autospec=True, side_effect=TileStreamer.run) as streamed,
        patch.multiple(tile_streamer, _LEAST_LANE_BYTES=3000, _MOST_LANE_BYTES=3000),
    ):
        return observe(partial(fit, name), options, delays=True, **settings), (on_cpu.called, streamed.called)


ROUTES = [
    (OFFLOADED | {"update_route": "cpu"}, (True, False)),
    (OFFLOADED | {"update_route": "streamed"}, (False, True)),
    (OFFLOADED, (True, False)),
    ({"offload_parameters": "none", "offload_optimizer": "cpu"}, (True, False)),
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
def test_several_ranks_stream_their_shards(ranks, size, nodes):
    results = ranks(size, nodes).run(_in_small_tiles, "adam with l2", OFFLOADED | {"update_route": "streamed"})
    assert [used for _, used in results] == [(False, True)] * size
    assert_same(ranks(size, nodes).run(observe, partial(fit, "adam with l2"), DDP), [seen for seen, _ in results])


def _accumulate_with_little_room(options, batches):
    settings = {"precision": "bf16-true", "accumulate_grad_batches": batches, "max_epochs": 1, "delays": True}
    with patch.object(TileStreamer, "run", autospec=True, side_effect=TileStreamer.run) as streamed:
        seen, usages, *_ = observe_on_card(TenSteps, CHUNKS | options, Card(10**6), **settings)
    return seen, usages[-1]["host"], streamed.called


@pytest.mark.parametrize("batches", [2, 4], ids=["sharded", "resident"])
@pytest.mark.parametrize(("state_dtype", "streams"), [("int8", True), ("bfloat16", False)])
def test_small_state_is_streamed_to_weights_and_sums_on_the_device(ranks, state_dtype, streams, batches):
    options = {"state_dtype": state_dtype, "device_memory": 84_000}
    ((wanted, *_),) = ranks(1).run(_accumulate_with_little_room, options | {"update_route": "cpu"}, batches)
    ((seen, host, streamed),) = ranks(1).run(_accumulate_with_little_room, options, batches)
    assert host["optimizer state"] and (streamed, not host["mirrors"]) == (streams, streams)
    assert_same([wanted], [seen], tolerance=0)


def _with_a_broken_streamer():
    with patch.object(TileStreamer, "_dispatch", side_effect=OSError("the link is down")):
        observe(partial(fit, "sgd"), OFFLOADED | {"update_route": "streamed"})


def test_a_failure_while_streaming_reaches_the_training_loop(ranks):
    assert "the link is down" in ranks(1).outcomes(_with_a_broken_streamer, limit_s=60)[0][1]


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
