"""Lightning's callbacks and utilities give on two ranks what they give under DDP."""

import inspect
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks, profilers
from lightning.pytorch.core import hooks
from lightning.pytorch.utilities import grad_norm, measure_flops
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn
from torch.utils.data import DataLoader

from tests.support.oracle import (
    CROWDED,
    OFFLOADED,
    ON_DEVICE,
    WIDTH,
    Program,
    Seeing,
    assert_matches_ddp,
    block,
    observe,
    see,
)


class Backboned(Program):
    def extend(self):
        self.backbone = nn.Sequential(block(), nn.BatchNorm1d(WIDTH, eps=0.1))  # Or three rows blow rounding up.
        self.error_so_far = torchmetrics.MeanSquaredError()
        self.example_input_array = torch.ones(2, WIDTH)

    def forward(self, inputs):
        return self.net(self.backbone(inputs))

    def validation_step(self, inputs):
        self.error_so_far(self(inputs), inputs.flip(1))
        self.log("error", self.error_so_far)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.02, eps=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class BuiltLate(Backboned):
    def configure_model(self):
        if not hasattr(self, "late"):
            self.late = nn.Sequential(block(), block())

    def forward(self, inputs):
        return self.late(super().forward(inputs))


class Summarised(Backboned):
    def on_fit_start(self):
        see("summary", str(ModelSummary(self, max_depth=-1)))

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))


class Measured(Backboned):
    def on_train_start(self):
        self.flops_per_batch = measure_flops(self.net, lambda: self.net(torch.ones(3, WIDTH, device=self.device)))
        see("flops", self.flops_per_batch)


class SameBackbone(callbacks.BackboneFinetuning):
    """DDP does not average what is unfrozen after set-up, so the reference has to."""

    def on_after_backward(self, trainer, module):
        for parameter in module.backbone.parameters():
            if type(parameter.grad) is torch.Tensor:
                parameter.grad.copy_(trainer.strategy.reduce(parameter.grad.clone()))


class Lottery(callbacks.ModelPruning):
    """On the CPU, Lightning's reset makes the saved copy the trained weight too. This is what it does on a GPU."""

    @staticmethod
    def _copy_param(new, old, name):
        callbacks.ModelPruning._copy_param(new, old, name)
        for suffixed in (name, f"{name}_orig"):
            if type(target := getattr(new, suffixed, None)) is nn.Parameter:
                target.data = target.data.clone()


CASES = {
    "summary and grad_norm": (Summarised, lambda: [callbacks.ModelSummary(2), callbacks.RichModelSummary()]),
    "rate monitor": (Backboned, lambda: [callbacks.LearningRateMonitor(log_momentum=True, log_weight_decay=True)]),
    "accumulation": (Backboned, lambda: [callbacks.GradientAccumulationScheduler({1: 2, 2: 4})]),
    "finetuning": (Backboned, lambda: [SameBackbone(1), callbacks.LearningRateMonitor()]),
    "averaging": (Backboned, lambda: [callbacks.WeightAveraging(use_buffers=False)]),
    "ema": (BuiltLate, lambda: [callbacks.EMAWeightAveraging(device="cpu", decay=0.7)]),
    "swa": (Backboned, lambda: [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)]),
    "pruning": (
        Backboned,
        lambda: [callbacks.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)],
    ),
    "lottery ticket": (Backboned, lambda: [Lottery("l1_unstructured", amount=0.2, use_global_unstructured=False)]),
    "early stopping": (Backboned, lambda: [callbacks.EarlyStopping("error", min_delta=10, patience=1)]),
    "throughput": (Measured, lambda: [callbacks.ThroughputMonitor(len, window_size=2)]),
}


def _fit(name, trainer):
    module, make_callbacks = CASES[name]
    settings = {"max_epochs": 3, "limit_train_batches": 4, "logger": Seeing(), "log_every_n_steps": 1}
    trainer = trainer(callbacks=make_callbacks(), enable_model_summary=module is Summarised, **settings)
    trainer.fit(model := module())
    see("epochs", trainer.current_epoch)
    trainer.validate(model, verbose=False)


@pytest.mark.parametrize("name", CASES)
def test_a_callback_gives_ddps_result(ranks, name):
    assert_matches_ddp(ranks(2), partial(_fit, name), CROWDED)


def _resume_averaging(trainer):
    first = trainer(max_epochs=1, callbacks=[callbacks.EMAWeightAveraging(decay=0.7)])
    first.fit(BuiltLate())
    first.save_checkpoint(path := Path(first.default_root_dir, "a.ckpt"))
    trainer(max_epochs=2, callbacks=[callbacks.EMAWeightAveraging(decay=0.7)]).fit(BuiltLate(), ckpt_path=path)


def test_an_average_is_saved_and_resumed(ranks):
    assert_matches_ddp(ranks(2), _resume_averaging, ON_DEVICE)


class Weighed(Backboned):
    def on_train_start(self):
        see("state", self.trainer.strategy.memory_usage()["device"].get("optimizer state", 0))
        see("weights", self.trainer.strategy.memory_usage()["device"]["weights"])


def _weigh(trainer):
    for callback in (callbacks.WeightAveraging(), callbacks.StochasticWeightAveraging(0.01)):
        trainer(max_steps=1, callbacks=[callback]).fit(Weighed())
        assert {type(parameter).__name__ for parameter in callback._average_model.parameters()} == {"ShardedTensor"}


def test_each_rank_holds_its_share_of_an_average(ranks):
    seen = dict(ranks(2).run(observe, _weigh, ON_DEVICE | {"chunk_size": 1})[0])
    assert seen["state"] == seen["weights"]


def _fit_in_bf16(validates, trainer):
    average = callbacks.WeightAveraging()
    trainer(callbacks=[average], precision="bf16-true", limit_val_batches=int(validates)).fit(Program().bfloat16())


def test_swapping_in_the_average_for_validation_keeps_the_masters(ranks):
    runs = [ranks(1).run(observe, partial(_fit_in_bf16, validates), OFFLOADED)[0] for validates in (True, False)]
    torch.testing.assert_close(
        *([value for name, value in run if name != "validation"] for run in runs), rtol=0, atol=0
    )


def _profile(kind, trainer):
    probe = trainer()
    profiler = kind(dirpath=probe.default_root_dir, filename="profile")
    trainer(max_epochs=1, profiler=profiler).fit(Program())
    report = Path(probe.default_root_dir, f"fit-profile-{probe.global_rank}.txt")
    assert "training_step" in report.read_text() or (kind is profilers.PyTorchProfiler and report.stat().st_size)


@pytest.mark.parametrize("kind", [profilers.SimpleProfiler, profilers.AdvancedProfiler, profilers.PyTorchProfiler])
def test_a_profiler_reports_and_changes_nothing(ranks, kind):
    assert_matches_ddp(ranks(2), partial(_profile, kind), {})


def _noting(base, owners):
    """A subclass whose every hook is seen."""

    def noting(name):
        def hook(self, *args, **kwargs):
            see(f"{base.__name__}.{name}", None)
            return getattr(base, name)(self, *args, **kwargs)

        hook.__signature__ = inspect.signature(getattr(base, name))
        return hook

    names = {name for owner in owners for name, value in vars(owner).items() if inspect.isfunction(value)}
    return type(base.__name__, (base,), {name: noting(name) for name in names if not name.startswith("_")})


class Complete(Program):
    test_dataloader, test_step = Program.val_dataloader, Program.validation_step

    def predict_dataloader(self):
        return DataLoader(torch.ones(8, WIDTH), batch_size=2)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def _every_stage(trainer):
    own = ["backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "clip_gradients"]
    own += ["configure_optimizers", "configure_callbacks", "lr_scheduler_step", "training_step", "zero_grad"]
    steps = type("Steps", (), {name: getattr(Complete, name) for name in own})
    module = _noting(Complete, [hooks.ModelHooks, hooks.DataHooks, hooks.CheckpointHooks, steps])
    del module.configure_sharded_model
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "limit_train_batches": 3}
    path = None
    for epochs in (1, 2):
        run = trainer(max_epochs=epochs, callbacks=[_noting(L.Callback, [L.Callback])()], **settings)
        run.fit(model := module(), ckpt_path=path)
        run.save_checkpoint(path := Path(run.default_root_dir, "a.ckpt"))
    for stage in (run.validate, run.test):
        stage(model, ckpt_path=path, verbose=False)
    run.predict(model)


def test_hooks_come_in_ddps_order_call_for_call(ranks):
    wanted = assert_matches_ddp(ranks(2), _every_stage, {})
    assert len({name for name, _ in wanted[0]}) > 90
