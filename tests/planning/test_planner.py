"""The planner fills a stand-in card, gives way to the program, and never changes a number."""

from collections import Counter
from functools import partial
from unittest.mock import patch

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_zero3.planning import planner
from lightning_zero3.plugins import strategy
from lightning_zero3.shards.reader import ShardReader
from lightning_zero3.storage import machine
from lightning_zero3.storage.tiers import Role
from tests.support.cards import Card, RestlessCard, allocate, planning_on
from tests.support.oracle import DDP, NO_WRAPPER, WIDTH, Program, assert_same, observe, see
from tests.support.planning import (
    ALL_BYTES,
    CHUNKS,
    LAYER_BYTES,
    WEIGHT_BYTES,
    Deep,
    HookTakesMore,
    TenSteps,
    assert_moved_both_ways,
    buffers,
    observe_on_card,
    run,
)

# Of 100 kB, 10 go to activations, 2 to their headroom, 2 to slack and 12.5 to the window. That leaves 17 layers.
FILLED_BYTES = 17 * 4 * LAYER_BYTES


def test_a_model_that_fits_leaves_nothing_on_the_host(ranks):
    usages, told, _ = run(ranks(1), Deep, 2 * ALL_BYTES)
    assert [(buffers(usage, "device"), buffers(usage, "host")) for usage in usages] == [(ALL_BYTES, 0)] * 6
    assert len(told) == 1 and "10.0 kB of the device for activations" in told[0] and "host: nothing" in told[0]


def test_a_larger_model_fills_the_card_and_the_tiers_add_up(ranks):
    usages, _, failures = run(ranks(1), Deep, 100_000)
    assert buffers(usages[-1], "device") == FILLED_BYTES and not failures
    assert {buffers(usage, "device") for usage in usages} == {ALL_BYTES - buffers(usages[-1], "host")}


def test_device_memory_caps_the_plan(ranks):
    usages, *_ = run(ranks(1), Deep, 2 * ALL_BYTES, {"device_memory": 90_000})
    assert all(40_000 < buffers(usage, "device") <= usage["device"].total() <= 90_000 for usage in usages)


@pytest.mark.parametrize(
    ("options", "on_device"),
    [
        ({"offload_parameters": "cpu"}, {"gradients", "optimizer state"}),
        ({"offload_optimizer": "cpu"}, set()),
        ({"offload_parameters": "none"}, {"weights", "gradients", "optimizer state"}),
        ({"offload_optimizer": "none"}, {"weights", "gradients", "optimizer state"}),
    ],
)
def test_a_named_tier_is_kept(ranks, options, on_device):
    usages, *_ = run(ranks(1), Deep, 2 * ALL_BYTES, options)
    assert set(usages[-1]["device"]) - {"cached weights"} == on_device


class Longer(Deep):
    rows = [2] * 3 + [14] + [2] * 45 + [14]


def test_room_is_made_for_a_longer_batch_and_taken_back_in_time(ranks):
    usages, _, failures = run(ranks(1), Longer, 100_000)
    before, during, soon, later, again = (buffers(usages[index], "device") for index in (2, 3, 10, -2, -1))
    assert before == later == FILLED_BYTES > 20_000 > max(during, soon, again) and not failures


class Quadratic(Deep):
    rows = (2, 2, 2, 4, 2, 4)

    def need(self, inputs):
        return len(inputs) ** 4 * 350


class ValidatesWithMore(Deep):
    def need(self, inputs):
        return super().need(inputs) if self.training else 95_000


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("program", [Quadratic, ValidatesWithMore, HookTakesMore])
def test_an_operator_that_runs_out_is_retried_with_the_same_random_numbers(ranks, program, size):
    assert run(ranks(size), program, 100_000)[2] > 0


class Generates(Deep):
    """A familiar batch, in which memory grows little by little."""

    def training_step(self, inputs, index):
        with torch.no_grad():
            for _ in range(80 * (index == 4)):
                self.net[0](allocate(inputs, 1000).expand(16))
        if Card.present is not None:
            Card.present.taken = 0
        return self.error(inputs)


def test_memory_is_watched_at_each_read(ranks):
    usages, _, failures = run(ranks(1), Generates, 120_000)
    assert buffers(usages[3], "device") > 80_000 > buffers(usages[4], "device") and not failures


class Holds(Deep):
    def on_train_batch_start(self, _, index):
        allocate(torch.ones(1, device=self.device), 40_000 * (index == 3))


def test_the_plan_adapts_to_a_tensor_that_stays(ranks):
    usages, told, _ = run(ranks(1), Holds, 100_000)
    assert (
        buffers(usages[2], "device") == FILLED_BYTES
        and 20_000 < buffers(usages[-1], "device") < 50_000
        and len(told) == 2
    )


def test_the_device_takes_what_the_host_cannot_and_the_plan_says_so(ranks):
    usages, told, _ = run(ranks(1), Deep, 160_000, {"host_memory": WEIGHT_BYTES})
    assert buffers(usages[-1], "host") <= WEIGHT_BYTES and "The host can take back only" in told[0]


def test_without_room_on_the_host_the_operator_fails_as_it_would(ranks):
    options = CHUNKS | {"host_memory": WEIGHT_BYTES}
    ((_, failure),) = ranks(1).outcomes(observe_on_card, HookTakesMore, options, Card(160_000))
    assert "OutOfMemoryError: No room for 90000 bytes" in failure


def test_a_model_larger_than_both_tiers_is_refused_before_training(ranks):
    options = CHUNKS | {"host_memory": 50_000, "device_memory": 60_000}
    ((_, failure),) = ranks(1).outcomes(observe_on_card, Deep, options, Card(100_000))
    assert "needs 163.8 kB of host memory" in failure and "The devices can take only 60.0 kB" in failure


class Resumes(Deep):
    @classmethod
    def main(cls, trainer):
        (first := trainer(limit_val_batches=0)).fit(cls())
        first.save_checkpoint(path := f"{first.default_root_dir}/saved.ckpt")
        trainer(limit_val_batches=0, max_epochs=2).fit(cls(), ckpt_path=path)


def test_a_model_that_fills_both_tiers_resumes(ranks):
    usages, *_ = run(ranks(1), Resumes, 120_000, {"host_memory": 90_000})
    assert buffers(usages[-1], "device") == buffers(usages[0], "device")


def _on_a_full_host(*args, **kwargs):
    def teardown(self, real=strategy.Zero3Strategy.teardown):
        with patch.object(machine, "free_host_bytes", lambda: 0):
            real(self)

    with patch.object(strategy.Zero3Strategy, "teardown", teardown):
        return observe_on_card(*args, **kwargs)[0]


def test_what_the_host_cannot_take_at_teardown_stays_readable(ranks):
    got = ranks(1).run(_on_a_full_host, Resumes, CHUNKS, Card(120_000), max_epochs=1, num_sanity_val_steps=0)
    assert_same(ranks(1).run(observe, Resumes.main, DDP, max_epochs=1, num_sanity_val_steps=0), got)


class CountsFetches(L.Callback):
    def __init__(self):
        self.counts = []

    def on_train_batch_start(self, trainer, *_):
        if trainer.fit_loop.epoch_loop.total_batch_idx % trainer.accumulate_grad_batches == 0:
            self.counts.append(Counter())


class Accumulates(Deep):
    rows = [2] * 12


def _fetches_by_step(capacity):
    def copy(reader, buffer, *args, real=ShardReader._copy):
        if counter.counts and buffer.role is Role.WEIGHTS:
            counter.counts[-1][buffer.name] += 1
        return real(reader, buffer, *args)

    counter = CountsFetches()
    settings = {"accumulate_grad_batches": 3, "limit_val_batches": 0, "max_epochs": 1, "callbacks": [counter]}
    with patch.object(ShardReader, "_copy", copy):
        observe_on_card(Accumulates, CHUNKS, Card(capacity), **settings)
    return [max(counts.values(), default=0) for counts in counter.counts[:3]]


@pytest.mark.parametrize(("size", "capacity", "fetches"), [(1, 150_000, 0), (2, 200_000, 1)])
def test_with_accumulation_weights_that_fit_are_fetched_once_a_step_at_most(ranks, size, capacity, fetches):
    assert all(counts[1:] == [fetches] * 2 for counts in ranks(size).run(_fetches_by_step, capacity))


def test_with_accumulation_weights_and_sums_get_the_device_before_state(ranks):
    settings = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.3, "delays": True}
    usages, *_ = run(ranks(1), TenSteps, 140_000, **settings)
    device, host = usages[-1]["device"], usages[-1]["host"]
    assert device["weights"] == device["gradients"] == WEIGHT_BYTES and not host["weights"] + host["gradients"]
    assert 0 < host["mirrors"] == host["optimizer state"] < 2 * WEIGHT_BYTES


@pytest.mark.parametrize(("capacity", "options"), [(80_000, {}), (2 * ALL_BYTES, {"offload_optimizer": "cpu"})])
def test_with_accumulation_weights_get_the_device_before_sums(ranks, capacity, options):
    usages, *_ = run(ranks(1), TenSteps, capacity, options, accumulate_grad_batches=2, delays=True)
    device, host = usages[-1]["device"], usages[-1]["host"]
    assert device["weights"] == WEIGHT_BYTES <= host["mirrors"] and host["gradients"] > WEIGHT_BYTES / 2


class Thaws(TenSteps):
    def on_train_batch_start(self, *_):
        self.net[20:].requires_grad_(self.global_step >= 4)


def test_mirrors_give_way_to_buffers_that_come_later(ranks):
    options = {"offload_parameters": "none", "offload_optimizer": "cpu", "host_memory": 3 * WEIGHT_BYTES}
    usages, *_ = run(ranks(1), Thaws, 2 * ALL_BYTES, options, accumulate_grad_batches=2)
    assert usages[6]["host"]["mirrors"] == WEIGHT_BYTES / 2 and buffers(usages[-1], "host") == 3 * WEIGHT_BYTES


class EditsLate(TenSteps):
    """Changes a sum after the last backward, by which time it has been copied for the CPU."""

    def on_before_optimizer_step(self, _):
        if self.global_step == 3:
            self.net[-1].weight.grad.mul_(30)
        if self.global_step == 4:
            (self.net[-2].weight * 5).sum().backward()


@pytest.mark.parametrize("options", [{}, {"host_memory": 110_000}], ids=str)
def test_a_sum_that_changes_after_its_copy_is_copied_again(ranks, options):
    settings = {"max_epochs": 1, "accumulate_grad_batches": 3, "use_distributed_sampler": False}
    got = ranks(1).run(observe_on_card, EditsLate, CHUNKS | options, Card(140_000), delays=True, **settings)
    assert_same(ranks(1).run(observe, EditsLate.main, NO_WRAPPER, **settings), [got[0][0]])


class MostlyFrozen(Deep):
    def setup(self, stage):
        self.net[5:].requires_grad_(False)


def test_frozen_weights_come_first(ranks):
    usages, *_ = run(ranks(1), MostlyFrozen, 65_000)
    assert 0 < usages[-1]["host"]["weights"] < 5 * LAYER_BYTES


def _cached_while_validating():
    class Looks(Deep):
        def on_validation_end(self):
            see("usage", self.trainer.strategy.memory_usage()["device"])

        def val_dataloader(self):
            return DataLoader([torch.ones(1, WIDTH)] * 3, None)

    with planning_on(Card(100_000)):
        return observe(lambda trainer: trainer().validate(Looks(), verbose=False), CHUNKS)[-1][1]


def test_evaluation_keeps_all_weights_that_fit_on_the_device(ranks):
    assert ranks(1).run(_cached_while_validating) == [{"weights": WEIGHT_BYTES}]


class Shallow(TenSteps):
    def setup(self, stage):
        self.net = self.net[:10]


class Mixed(Program):
    def validation_step(self, inputs):
        see("composite", torch.linalg.multi_dot([inputs, inputs.T, inputs]).dtype)
        see("weights", self.net(inputs).dtype)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("options", [{}, {"fetch": "all_gather"}, {"update_route": "streamed"}], ids=str)
def test_buffers_may_move_at_any_moment(ranks, size, options):
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "delays": True}
    usages, *_ = run(ranks(size), Shallow, 50_000, options, RestlessCard, **settings)
    assert_moved_both_ways(usages, "device", "host", ranks=size)


def test_the_retry_mode_leaves_autocast_alone_in_inference_mode(ranks):
    settings = {"precision": "bf16-mixed", "max_steps": 0}
    main = partial(_validate, Mixed)
    assert ranks(1).run(_with_retries, main, **settings) == ranks(1).run(observe, main, DDP, **settings)


class LoadsInWorkers(Program):
    def train_dataloader(self):
        return DataLoader(range(2), num_workers=1, multiprocessing_context="fork", collate_fn=_count_modes)

    def training_step(self, modes, index):
        see("modes", (modes, torch._C._len_torch_dispatch_stack()))
        return self.error(torch.ones(1, WIDTH, device=self.device))


def _count_modes(_):
    return torch._C._len_torch_dispatch_stack()


def test_the_retry_mode_is_off_in_workers_and_in_familiar_batches(ranks):
    (seen,) = ranks(1).run(_with_retries, LoadsInWorkers.main, max_epochs=1)
    assert [value for name, value in seen if name == "modes"] == [(0, 1), (0, 0)]


def _validate(program, trainer):
    trainer().validate(program(), verbose=False)


def _with_retries(main, **settings):
    with planning_on(Card(100_000)):
        return observe(main, {}, **settings)


def _small_window(*args, **kwargs):
    """A real card's window is too small to hide what the plan has overlooked."""
    with patch.object(planner, "WINDOW_BYTES", 0):
        return observe_on_card(*args, **kwargs)[1]


class WakesLayers(Deep):
    def on_train_batch_start(self, _, index):
        self.net[20:].requires_grad_(index >= 3)

    def on_after_backward(self):
        assert Card.present.held + self.need(range(2)) <= Card.present.capacity


def test_buffers_that_come_after_the_plan_do_not_take_the_programs_room(ranks):
    (usages,) = ranks(1).run(_small_window, WakesLayers, CHUNKS, Card(100_000), max_epochs=1, num_sanity_val_steps=0)
    assert buffers(usages[-1], "device") > 60_000


def test_a_host_that_is_just_large_enough_is_used(ranks):
    usages, *_ = run(ranks(1), Deep, 100_000, {"host_memory": ALL_BYTES + 100, "device_memory": 0})
    assert buffers(usages[-1], "host") == ALL_BYTES


class SuddenlyNeedsMore(Deep):
    def need(self, inputs):
        return super().need(inputs) * (4 if self.global_step == 4 else 1)


def test_what_cannot_be_retried_says_what_was_held_and_what_to_set(ranks):
    ((_, failure),) = ranks(1).outcomes(
        observe_on_card, SuddenlyNeedsMore, CHUNKS, Card(100_000), num_sanity_val_steps=0
    )
    assert "No room for 40000 bytes" in failure and "was holding" in failure and "set `device_memory`" in failure
