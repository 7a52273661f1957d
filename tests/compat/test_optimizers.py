"""Under the strategy, DeepSpeed's optimizers run fused in any tier, and give what they give under DDP."""

import tempfile
from functools import partial
from unittest.mock import patch

import pytest
import torch

from lightning_zero3 import Zero3Strategy, ops
from lightning_zero3.ops.stepping import KernelOptimizer
from lightning_zero3.optim.known import recipe_for
from tests.support.optimizers import OnMasters, Optimized, fit, fit_quietly
from tests.support.oracle import (
    CROWDED,
    NO_WRAPPER,
    OFFLOADED,
    ON_DEVICE,
    assert_matches_ddp,
    assert_same,
    observe,
    see,
)

ON_DISK = {"offload_parameters": "nvme", "offload_optimizer": "nvme", "nvme_path": tempfile.gettempdir()}
LAMB = partial(ops.FusedLamb, lr=0.02, eps=1e-2, weight_decay=0.1)
OPTIMIZERS = {
    "cpu adam": partial(ops.DeepSpeedCPUAdam, lr=0.02, eps=1e-2, weight_decay=0.1, adamw_mode=False),
    "fused adam": partial(ops.FusedAdam, lr=0.02, eps=1e-2, weight_decay=0.1, bias_correction=False),
    "adagrad": partial(ops.DeepSpeedCPUAdagrad, lr=0.05, eps=1e-2, weight_decay=0.1),
    "cpu lion": partial(ops.DeepSpeedCPULion, lr=0.01, weight_decay=0.1),
    "fused lion": partial(ops.FusedLion, lr=0.01),
    "lamb": LAMB,
}


class Counted(Optimized):
    def on_train_end(self):
        optimizer = self.trainer.optimizers[0]
        for _, state in sorted(optimizer.state_dict()["state"].items()):
            see("step", repr(state["step"]))
            for key in optimizer._keys:
                see(key, state[key])


def fit_fused(make_optimizer, trainer):
    made = trainer()
    is_ours = isinstance(made.strategy, Zero3Strategy)
    with patch.object(KernelOptimizer, "_update_dense", None if is_ours else KernelOptimizer._update_dense):
        made.fit(Counted(make_optimizer))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_runs_fused_in_every_tier(ranks, name):
    """With one chunk, the middle of the model is cut between the ranks, so LAMB's norms need both."""
    main, tiers = partial(fit_fused, OPTIMIZERS[name]), (OFFLOADED, ON_DEVICE, ON_DISK)
    assert_matches_ddp(ranks(2), main, *tiers, gradient_clip_val=0.4, max_epochs=1, limit_val_batches=0)


def test_lamb_with_delays_accumulation_and_clipping_by_value(ranks):
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
    assert_matches_ddp(ranks(3), partial(fit_fused, LAMB), CROWDED, delays=True, max_epochs=1, **settings)


def test_lamb_steps_the_fp32_master(ranks):
    settings = {"precision": "bf16-true", "max_epochs": 1, "limit_val_batches": 0}
    wanted = ranks(1).run(observe, partial(fit_quietly, partial(OnMasters, LAMB)), NO_WRAPPER, **settings)
    assert_same(wanted, ranks(1).run(observe, partial(fit_quietly, LAMB), OFFLOADED, **settings))


class Subclass(ops.DeepSpeedCPUAdam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("make", [partial(LAMB, eps_inside_sqrt=True), partial(Subclass, lr=0.02, eps=1e-2)])
def test_what_is_not_fused_takes_its_own_step(ranks, make):
    assert_matches_ddp(ranks(2), partial(fit, make), CROWDED, max_epochs=1, limit_val_batches=0)


def test_deepspeeds_own_class_is_recognised():
    theirs = type("DeepSpeedCPUAdam", (torch.optim.Optimizer,), {"__module__": "deepspeed.ops.adam.cpu_adam"})
    defaults = {"lr": 0.5, "betas": (0.5, 0.75), "eps": 0.25, "weight_decay": 0.125, "bias_correction": True}
    optimizer = theirs([torch.ones(1)], defaults)
    optimizer.adam_w_mode = False
    assert recipe_for(optimizer).read(optimizer, defaults) == (0.5, 0.5, 0.75, 0.25, 0.125, False, True)
