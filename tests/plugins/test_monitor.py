"""The monitor's figures are true, and its advice names what was made slow on purpose."""

import time
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.utilities import grad_norm

from lightning_zero3 import Zero3Monitor
from lightning_zero3.optim.update import Update
from lightning_zero3.plugins import monitor
from lightning_zero3.storage.streams import Streams
from lightning_zero3.storage.volume import Volume
from tests.support.oracle import DDP, OFFLOADED, ON_DEVICE, STARVED, Program, Seeing, observe, see
from tests.support.ranks import needs_gpu

DELAY_S = 0.03
ONE_CHUNK = OFFLOADED | {"update_route": "cpu"}


class Normed(Program):
    def on_before_optimizer_step(self, optimizer):
        see("true norm", float(grad_norm(self, 2)["grad_2.0_norm_total"]))

    def on_train_batch_end(self, *_):
        self.log("own", 0.0)


def _fit(trainer, module=Program, **settings):
    told = []
    with patch.object(monitor, "rank_zero_info", told.append):
        settings = {"log_every_n_steps": 1, "limit_val_batches": 0} | settings
        trainer(callbacks=[Zero3Monitor()], logger=Seeing(), **settings).fit(module())
    see("advice", told)


def test_it_logs_the_norm_bytes_and_hits_at_lightnings_steps(ranks):
    main = partial(_fit, module=Normed, log_every_n_steps=2, accumulate_grad_batches=2, gradient_clip_val=0.01)
    seen = ranks(2).run(observe, main, OFFLOADED | {"chunk_size": 256, "device_memory": "1MB"})[0]
    norms, logged = [value for name, value in seen if name == "true norm"], dict(seen)
    assert [logged[f"zero3/grad_norm at {step}"] for step in (1, 3, 5)] == pytest.approx(norms[1::2], rel=1e-5)
    assert "own at 3" in logged and "zero3/grad_norm at 2" not in logged
    assert logged["zero3/bytes/host at 5"] >= 175 * 16 and 0.5 <= logged["zero3/prefetch_hits at 5"] < 1


def test_without_a_cache_nothing_hits(ranks):
    assert dict(ranks(1).run(observe, _fit, OFFLOADED | STARVED)[0])["zero3/prefetch_hits at 5"] == 0


def _slowly(real):
    return lambda *args, **kwargs: (time.sleep(DELAY_S), real(*args, **kwargs))[1]


def _slow_link(self, stream, *args, real=Streams._copy):
    with stream:
        torch.cuda._sleep(int(DELAY_S * 2e9))
    return real(self, stream, *args)


class LateRank(Program):
    def on_before_backward(self, _):
        time.sleep(3 * DELAY_S * self.global_rank)


def _fit_slowed(cause, trainer):
    slowed = {
        "cpu": patch.object(Update, "apply", _slowly(Update.apply)),
        "disk": patch.object(Volume, "transfer", _slowly(Volume.transfer)),
        "pcie": patch.object(Streams, "_copy", _slow_link),
    }
    with slowed.get(cause, nullcontext()):
        _fit(trainer, LateRank, max_epochs=1)


@pytest.mark.parametrize(
    ("cause", "size", "options", "advice"),
    [
        ("cpu", 1, ONE_CHUNK, "waiting for the CPU."),
        ("disk", 1, ONE_CHUNK | {"offload_optimizer": "nvme"}, "waiting for the disk."),
        ("ranks", 2, ONE_CHUNK, None),
        pytest.param("pcie", 1, ONE_CHUNK, "waiting for PCIe.", marks=needs_gpu),
    ],
)
def test_lost_time_goes_to_its_cause(ranks, cause, size, options, advice):
    seen = dict(ranks(size).run(observe, partial(_fit_slowed, cause), options)[0])
    lost = {
        name: sum(seen[f"zero3/wait_s/{name} at {step}"] for step in (2, 3, 4))
        for name in ("pcie", "cpu", "disk", "ranks")
    }
    assert max(lost, key=lost.get) == cause and lost[cause] > DELAY_S
    assert advice is None or (len(seen["advice"]) == 1 and advice in seen["advice"][0])


class Busy(Program):
    def on_before_backward(self, _):
        time.sleep(3 * DELAY_S)


def test_a_run_that_is_not_bound_gets_no_advice(ranks):
    assert dict(ranks(1).run(observe, partial(_fit, module=Busy, max_epochs=1), ON_DEVICE)[0])["advice"] == []


def _under_ddp(trainer):
    with pytest.warns(match="has no effect under `DDPStrategy`"):
        _fit(trainer)


def test_under_another_strategy_it_says_that_it_does_nothing(ranks):
    ranks(1).run(observe, _under_ddp, DDP)


class SlowToStep(Program):
    class Slow(torch.optim.NAdam):
        def step(self, closure):
            loss = super().step(closure)
            time.sleep(DELAY_S)
            return loss

    def configure_optimizers(self):
        return self.Slow(self.parameters())

    def training_step(self, inputs, index):
        time.sleep(DELAY_S if index == 3 else 0)
        return super().training_step(inputs, index)


def test_it_counts_an_optimizers_own_step_without_its_closure(ranks):
    seen = dict(ranks(1).run(observe, partial(_fit, module=SlowToStep), {})[0])
    assert DELAY_S <= seen["zero3/wait_s/optimizer at 3"] <= seen["zero3/step_s at 3"] - DELAY_S
    assert "waiting for the optimizer's step" in seen["advice"][0]
