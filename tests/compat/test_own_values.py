"""A config in the Hugging Face style takes its "auto" values from the module."""

import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from tests.support.oracle import DDP, Program, assert_same, make_trainer, observe

AUTO = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
OPTIMIZER = {"optimizer": {"type": "AdamW", "params": AUTO}}
WARM_UP = {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "warmup_type": "linear"}
BOTH = OPTIMIZER | {"scheduler": {"type": "WarmupLR", "params": WARM_UP}}


class Own(Program):
    def groups(self):
        return self.parameters()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.groups(), 0.03, betas=(0.8, 0.9), eps=1e-2, weight_decay=0.3)


class SparesBiases(Own):
    def groups(self):
        weights, biases = ([p for p in self.parameters() if p.ndim == ndim] for ndim in (2, 1))
        return [{"params": weights}, {"params": biases, "weight_decay": 0, "lr": 0.01}]


@pytest.mark.parametrize("program", [Own, SparesBiases])
def test_the_optimizer_trains_as_the_modules_own(ranks, program):
    assert_same(*(ranks(1).run(observe, program.main, options) for options in (DDP, {"config": OPTIMIZER})))


class WarmsUp(Own):
    delay = 0

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = LambdaLR(optimizer, lambda step: min(max(step - self.delay, 0) / 4, 1))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class WarmsUpAsDeepSpeed(WarmsUp):
    delay = 1  # DeepSpeed's schedules give their first rate twice.


def test_the_warm_up_is_as_long_as_the_modules(ranks):
    wanted = ranks(1).run(observe, WarmsUpAsDeepSpeed.main, DDP)
    assert_same(wanted, ranks(1).run(observe, WarmsUp.main, {"config": BOTH}))


class HasNone(Program):
    def configure_optimizers(self):
        raise NotImplementedError


def _warned_keys(program):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (trainer := make_trainer({"config": BOTH}, max_steps=1)).fit(program())
    keys = [str(each.message).split("`")[1].split(".")[-1] for each in caught if "the default" in str(each.message)]
    return sorted(keys), trainer.optimizers[0].defaults["lr"]


@pytest.mark.parametrize(
    ("program", "wanted"),
    [
        (WarmsUp, ([], 0.03)),
        (Own, (["warmup_num_steps"], 0.03)),
        (HasNone, (sorted([*AUTO, "warmup_num_steps"]), 1e-3)),
    ],
)
def test_a_default_comes_with_a_warning_that_names_its_key(ranks, program, wanted):
    assert ranks(1).run(_warned_keys, program) == [wanted]


def _resume(first_program, trainer):
    (first := trainer(max_epochs=1)).fit(first_program())
    first.save_checkpoint(path := Path(first.default_root_dir, "a.ckpt"))
    (second := trainer()).fit(SparesBiases(), ckpt_path=path)
    assert len(second.optimizers[0].param_groups) == len(first.optimizers[0].param_groups)


@pytest.mark.parametrize("first_program", [Own, SparesBiases])
def test_a_run_resumes_with_the_groups_that_it_saved(ranks, first_program):
    ranks(1).run(observe, partial(_resume, first_program), {"config": OPTIMIZER})
