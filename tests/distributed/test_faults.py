"""No wait is endless, and every rank learns the cause."""

import gc
import os
import signal
import subprocess
import time
import warnings
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import nn

from lightning_zero3.distributed.world import World
from lightning_zero3.ops.native import NativeKernels
from lightning_zero3.shards.reader import ShardReader
from tests.support.oracle import DDP, OFFLOADED, ON_DEVICE, STARVED, WIDTH, Program, assert_same, make_trainer, observe
from tests.support.ranks import DEVICE, ON_GPU, Ranks


def fit(program, options=STARVED, **settings):
    make_trainer(options, **settings).fit(program())


def failures(pool, *args, within_s=20, **kwargs):
    pool.run(time.time)  # Starts the ranks.
    return [failure for _, failure in pool.outcomes(fit, *args, limit_s=within_s, **kwargs)]


class Raises(Program):
    def on_after_backward(self):
        if (self.global_step, self.global_rank) == (2, 1):
            raise KeyError("the real cause")


class RaisesInBackward(Program):
    def forward(self, inputs):
        hidden = self.net[0](inputs)
        if self.training and self.global_rank == 1:
            hidden.register_hook(lambda _: {}["the real cause"])
        return self.net[1:](hidden)


class FailsInTheKernel(Program):
    def on_train_start(self):
        if self.global_rank == 1:
            NativeKernels.update = lambda *_, **__: {}["the real cause"]  # This process is not used again.
            if self.device.type == "cuda":
                import_module("lightning_zero3.ops.gpu").update = NativeKernels.update


@pytest.mark.parametrize("program", [Raises, RaisesInBackward, FailsInTheKernel])
def test_a_rank_that_raises_ends_the_others_with_its_cause(ranks, program):
    first, second = failures(ranks(2), program)
    assert "rank 1 failed with KeyError: 'the real cause'" in first and "the real cause" in second


def test_the_cause_reaches_other_nodes(ranks):
    assert all("the real cause" in failure for failure in failures(ranks(4, nodes=2), Raises, within_s=30))


class FailsInTheKernelBeforeASave(FailsInTheKernel):
    def on_train_batch_end(self, *_):
        self.trainer.save_checkpoint(os.path.join(self.trainer.default_root_dir, "a.ckpt"))


def test_a_threads_failure_ends_a_wait_for_something_else(ranks, tmp_path):
    for failure in failures(ranks(2), FailsInTheKernelBeforeASave, default_root_dir=tmp_path):
        assert "the real cause" in failure


class FreezesRankZero(Program):
    def on_before_backward(self, loss):
        if (self.global_step, self.global_rank) == (2, 0):
            subprocess.Popen(["sh", "-c", f"sleep 9; kill -CONT {os.getpid()}"])
            os.kill(os.getpid(), signal.SIGSTOP)


def _seconds_to_fail():
    started = time.monotonic()
    with pytest.raises((TimeoutError, RuntimeError)):
        fit(FreezesRankZero, {"timeout": 3})
    return time.monotonic() - started


def test_the_timeout_holds_while_the_rendezvous_store_is_frozen(ranks):
    _, seconds = ranks(2).run(_seconds_to_fail)
    ranks(2).close()
    assert seconds < 8


class FreezesBetweenBatches(Program):
    def on_train_batch_end(self, *_):
        if self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)


class FreezesInALightningCollective(Program):
    def on_train_start(self):
        if self.global_rank == 1:  # This process is not used again.
            torch.distributed.barrier = lambda **_: os.kill(os.getpid(), signal.SIGSTOP)
        self.trainer.strategy.barrier()


class FreezesInTheBroadcastOfBuffers(Program):
    def extend(self):
        self.register_buffer("count", torch.zeros(1))

    def on_train_batch_end(self, *_):
        if self.global_rank == 1:  # This process is not used again.
            torch.distributed._broadcast_coalesced = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)


def _fit_once_warm(program, **settings):
    fit(Program, max_steps=1)  # What is slow the first time must not meet the short timeout.
    fit(program, {"timeout": 3}, **settings)


@pytest.mark.parametrize(
    ("program", "place"),
    [
        (FreezesBetweenBatches, "the end of a training batch"),
        (FreezesInALightningCollective, "a barrier of Lightning's"),
        (FreezesInTheBroadcastOfBuffers, "the broadcast of buffers"),
    ],
)
def test_the_timeout_holds_on_a_default_group_that_has_a_longer_one(program, place):
    pool = Ranks(2)
    pool.run(time.time)
    (_, failure), _ = pool.outcomes(_fit_once_warm, program, only=0, limit_s=60)
    last_line = failure.strip().splitlines()[-1]
    assert "(the `timeout`)" in last_line and (ON_GPU or place in last_line), failure


class WaitsLongerThanWeWould(Program):
    def on_train_start(self):
        self.trainer.strategy.barrier()
        time.sleep(4 * self.global_rank)
        torch.distributed.barrier()


@pytest.mark.skipif(ON_GPU, reason="only gloo's timeout is changed")
def test_the_programs_own_collectives_keep_their_timeout(ranks):
    assert ranks(2).outcomes(_fit_once_warm, WaitsLongerThanWeWould, max_steps=1) == [(None, None)] * 2


class ReducesAsGlooCannot(Program):
    def on_train_start(self):
        self.trainer.strategy.reduce(torch.ones(1), reduce_op=torch.distributed.ReduceOp.BAND)


@pytest.mark.skipif(ON_GPU, reason="the message is gloo's")
def test_a_mistake_in_a_lightning_collective_keeps_its_message(ranks):
    for failure in failures(ranks(2), ReducesAsGlooCannot):
        assert "Cannot use ReduceOp.BAND" in failure.strip().splitlines()[-1]


class IsTerminated(Program):
    def on_before_backward(self, loss):
        if self.global_step == 2 and self.global_rank in self.signalled:
            time.sleep(0.2 * self.global_rank)  # The other rank has launched its next collective by then.
            signal.raise_signal(signal.SIGTERM)


def _step_saved_at_sigterm(folder, signalled):
    model, saving = IsTerminated(), OnExceptionCheckpoint(folder)
    model.signalled = signalled
    with pytest.raises(SIGTERMException):
        make_trainer(ON_DEVICE | {"state_dict_type": "sharded"}, [saving], enable_checkpointing=True).fit(model)
    trainer = make_trainer(ON_DEVICE, max_steps=0, limit_val_batches=0)
    trainer.fit(Program(), ckpt_path=saving.ckpt_path)
    return trainer.global_step


@pytest.mark.parametrize("signalled", [[0], [1], [0, 1]], ids=str)
def test_sigterm_to_any_rank_ends_all_after_that_batch(ranks, tmp_path, signalled):
    assert ranks(2).run(_step_saved_at_sigterm, tmp_path, signalled, limit_s=60) == [3, 3]


class IsPruned(Program):
    def on_train_batch_end(self, *_):
        raise KeyError("pruned")


def _growth_over_failed_trials():
    counts = []
    for _ in range(5):
        with pytest.raises(KeyError):
            fit(IsPruned)
        gc.collect()
        counts.append(len(os.listdir("/proc/self/fd")))
    return counts[-1] - counts[0]


def _fail_alone_and_then_train():
    with pytest.raises((KeyError, RuntimeError), match="the real cause"):
        fit(Raises)
    return observe(Program.main, STARVED)


def test_failed_trials_leak_nothing_and_the_next_one_trains(ranks):
    assert max(ranks(2).run(_growth_over_failed_trials)) < 5
    wanted = ranks(2).run(observe, Program.main, DDP)
    assert_same(wanted, ranks(2).run(observe, Program.main, STARVED))
    assert_same(wanted, ranks(2).run(_fail_alone_and_then_train))
    ranks(2).close()  # A collective is left unfinished.


class IsKilled(Program):
    def on_before_backward(self, loss):
        if (self.global_step, self.global_rank) == (2, 1):
            os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_rank_ends_the_others(ranks):
    first, second, third = failures(ranks(3), IsKilled)
    assert second == "died"
    assert all("rank 1 has ended" in failure and "host memory" in failure for failure in (first, third))


class WritesAlone(Program):
    def on_after_backward(self):
        if self.trainer.is_global_zero:
            self.net[0].bias.grad.zero_()


def test_a_lone_writer_is_named_at_once(ranks):
    for failure in failures(ranks(2), WritesAlone):
        assert "a write to the gradient of net.0.bias" in failure and "is_global_zero" in failure


class WritesAloneWhileOthersSleep(WritesAlone):
    def on_after_backward(self):
        super().on_after_backward()
        time.sleep(6)


def test_a_lone_writer_gives_up_at_the_timeout(ranks):
    first, _ = failures(ranks(2), WritesAloneWhileOthersSleep, {"timeout": 3})
    assert (
        "waited 3 s (the `timeout`) for a write to the gradient of net.0.bias (13 elements), and ranks [1] never"
        in first
    )
    assert ("asynchronous collective" in first) == ON_GPU


class ClearsAlone(Program):
    def on_after_backward(self):
        if self.global_rank == 1:
            self.net[0].bias.grad = None


class ClipsAlone(Program):
    def configure_gradient_clipping(self, optimizer, *_, **__):
        if self.global_rank == 0:
            self.clip_gradients(optimizer, 0.1)


class StepsItsOwnShare(Program):
    def configure_optimizers(self):
        return torch.optim.RAdam([self.net[2 * self.global_rank].weight])


class BroadcastsALoneWrite(WritesAlone):
    def on_after_backward(self):
        super().on_after_backward()
        torch.distributed.broadcast(self.net[0].bias.grad, 0)


class BuildsAnotherModel(Program):
    def setup(self, stage):
        self.extra = nn.Linear(2, 2 + self.global_rank)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (ClearsAlone, "disagree about which parameters"),
        (ClipsAlone, "to the gradients' norm"),
        (StepsItsOwnShare, "state for net.2.weight"),
        (BroadcastsALoneWrite, "a collective on the gradient of net.0.bias"),
        (BuildsAnotherModel, "rank 0 has extra.weight (torch.float32"),
    ],
)
def test_ranks_that_disagree_are_stopped(ranks, program, cause):
    assert all(cause in failure for failure in failures(ranks(2), program))


class Drifts(Program):
    def on_train_batch_start(self, *_):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * self.global_rank  # Rank 0's changes nothing.
        self.net[0].bias.data.copy_(torch.arange(13).roll(self.global_rank))


def _warnings_and_bias():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer({}).fit(model := Drifts())
    return [str(warning.message)[:30] for warning in caught if "rank 0's" in str(warning.message)], model.net[
        0
    ].bias.tolist()


def test_ranks_that_would_drift_apart_follow_rank_0_with_one_warning(ranks):
    wanted = ["The ranks wrote different valu", "The ranks' learning rates or o"], list(range(13))
    assert ranks(2).run(_warnings_and_bias) == [wanted] * 2


def _observe_without_shared_memory():
    with (
        patch.object(World, "map_shared", side_effect=OSError("the ranks are in different containers")),
        pytest.warns(UserWarning, match="cannot share memory.*all-gathered"),
    ):
        return observe(Program.main, {})


def test_ranks_that_cannot_share_memory_all_gather_with_a_warning(ranks):
    assert_same(ranks(2).run(observe, Program.main, DDP), ranks(2).run(_observe_without_shared_memory))


class Large(Program):
    def extend(self):
        self.wide = nn.Linear(500, 500)  # 1 MB of weights, and 4 MB in training.

    def on_sanity_check_start(self):
        raise AssertionError("Training has started.")


class SharesMemory(Program):
    def extend(self):
        self.twin = nn.Parameter(self.net[0].weight.data[2:])


class KeepsAView(Program):
    def setup(self, stage):
        self.transposed = self.to(DEVICE).net[0].weight.T


class TiesLate(Program):
    def on_train_start(self):
        self.net[2].weight.data = self.net[0].weight.data.T


class Lazy(Program):
    def extend(self):
        self.lazy = nn.LazyLinear(3)


def _refusal(program, options):
    model = program()
    before = model.net[0].weight.tolist()
    with pytest.raises((MemoryError, TypeError, ValueError)) as refusal:
        make_trainer(options).fit(model)
    assert model.net[0].weight.tolist() == before and type(model.net[0].weight) is nn.Parameter
    return str(refusal.value)


@pytest.mark.parametrize(
    ("program", "options", "cause"),
    [
        (
            Large,
            OFFLOADED | {"host_memory": "500kB"},
            "needs 1.0 MB of host memory (1.0 MB of weights), but only 500.0 kB",
        ),
        (Large, OFFLOADED | {"host_memory": "3MB"}, "1.0 MB of gradients, 2.0 MB of optimizer state), but only 3.0 MB"),
        (Large, {"offload_optimizer": "none", "device_memory": 0}, "3.0 MB of device memory"),
        (SharesMemory, {}, "net.0.weight and twin share memory"),
        (KeepsAView, {}, "transposed shares memory with the parameter net.0.weight"),
        (Lazy, {}, "lazy.weight cannot be sharded: it has no shape yet"),
    ],
)
def test_what_cannot_work_is_refused_before_training_with_nothing_lost(ranks, program, options, cause):
    assert cause in ranks(1).run(_refusal, program, options)[0]


def test_a_tie_made_through_data_is_refused(ranks):
    assert "net.0.weight and net.2.weight share memory" in failures(ranks(1), TiesLate)[0]


class Interrupted(Program):
    def on_before_backward(self, loss):
        if self.global_step == 3:
            self.expected = self(torch.ones(WIDTH, device=DEVICE)).cpu()
            raise KeyError


def _outputs_after_an_exception():
    with pytest.raises(KeyError):
        make_trainer(STARVED).fit(model := Interrupted())
    torch.testing.assert_close(model(torch.ones(WIDTH)), model.expected)
    make_trainer(STARVED, max_steps=2).fit(model)
    return type(model.net[0].weight)


@pytest.mark.parametrize("size", [1, 2])
def test_after_an_exception_the_module_is_usable_and_trains_again(ranks, size):
    assert ranks(size).run(_outputs_after_an_exception) == [nn.Parameter] * size


class FailsAlone(Program):
    def training_step(self, inputs, index):
        return self.error(inputs) / (1 / (index - 2) if self.global_rank == 0 else 1)


def test_a_save_on_exception_does_not_keep_the_other_rank_waiting(ranks, tmp_path):
    settings = {"callbacks": [OnExceptionCheckpoint(tmp_path)], "enable_checkpointing": True}
    first, second = failures(ranks(2), FailsAlone, OFFLOADED, default_root_dir=tmp_path, **settings)
    assert "ZeroDivisionError" in first and "came to" in second and (tmp_path / "on_exception.ckpt").exists()


class FailsToServe(Program):
    def on_train_start(self):
        if self.global_rank == 1:
            error = torch.OutOfMemoryError("the real cause")
            patch.object(ShardReader, "serve", side_effect=error).start()  # This process is not used again.
            time.sleep(4)
            self.trainer.strategy.barrier()
        else:
            self.net[0].weight.sum()


def test_a_read_servers_failure_is_reported(ranks):
    assert all(
        "the real cause" in failure for failure in failures(ranks(2), FailsToServe, ON_DEVICE, num_sanity_val_steps=0)
    )
