"""Runs with a config, beside DDP runs that are given the same settings by hand."""

import json
import logging
import math
import os
import pickle
import sys
from functools import partial
from unittest.mock import patch

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities import rank_zero_only

from lightning_zero3 import Zero3Precision, Zero3Strategy, cli, compat
from lightning_zero3.pytorch_lightning import DeepSpeedStrategy as OtherNamespaces
from tests.support import oracle
from tests.support.optimizers import OnMasters, fit_quietly
from tests.support.oracle import DDP, NO_WRAPPER, Program, assert_same, common_folder, make_trainer, observe, see
from tests.support.ranks import DEVICE

SHORT = {"max_epochs": 1, "limit_val_batches": 0}
ADAM = {"type": "Adam", "params": {"lr": 0.02, "eps": 1e-2, "weight_decay": 0.1, "betas": "auto"}}
DECAY = {"warmup_max_lr": "auto", "warmup_num_steps": 2, "warmup_type": "linear", "total_num_steps": "auto"}
CONFIG = {
    "optimizer": ADAM,
    "scheduler": {"type": "WarmupDecayLR", "params": DECAY},
    "gradient_clipping": 0.3,
    "gradient_accumulation_steps": 2,
    "steps_per_print": 10,
    "zero_optimization": {"stage": 2, "cpu_offload": True, "overlap_comm": True},
}


class ByHand(Program):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, eps=1e-2, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 0, 0.5, 1, 0.75, 0.5, 0.25].__getitem__)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class WithoutOptimizer(Program):
    configure_optimizers = L.LightningModule.configure_optimizers


def by_hand(ranks, size):
    return ranks(size).run(
        observe, ByHand.main, DDP, gradient_clip_val=0.3, accumulate_grad_batches=2, limit_val_batches=0
    )


@pytest.mark.parametrize("program", [Program, WithoutOptimizer])
def test_a_config_trains_as_the_same_settings_by_hand(ranks, program):
    assert_same(by_hand(ranks, 2), ranks(2).run(observe, program.main, {"config": CONFIG}, limit_val_batches=0))


def main_of_the_cli(yaml_file, trainer):
    made = trainer()
    defaults = {"accelerator": DEVICE.type, "devices": 1, "max_epochs": 2, "limit_val_batches": 0}
    defaults |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with patch.object(sys, "argv", ["train.py"]):
        LightningCLI(
            Program,
            args=["fit", "--config", str(yaml_file), "--seed_everything=0"],
            trainer_defaults=defaults | {"callbacks": made.callbacks},
            save_config_callback=None,
        )


def test_the_converted_yaml_trains_alike(ranks, tmp_path):
    on_disk = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": str(tmp_path / "new")}}
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG | {"zero_optimization": on_disk}))
    assert cli.main(["convert", str(tmp_path / "ds.json"), str(tmp_path / "cli.yaml")]) == 0
    assert_same(by_hand(ranks, 1), ranks(1).run(observe, partial(main_of_the_cli, tmp_path / "cli.yaml"), DDP))


def test_lightning_cli_builds_the_stand_in(ranks, tmp_path):
    strategy = {"class_path": "lightning_zero3.compat.DeepSpeedStrategy", "init_args": {"config": CONFIG}}
    (tmp_path / "cli.yaml").write_text(json.dumps({"trainer": {"strategy": strategy}}))
    assert_same(by_hand(ranks, 1), ranks(1).run(observe, partial(main_of_the_cli, tmp_path / "cli.yaml"), DDP))


def notices_of(main, config=CONFIG):
    with patch.object(logging.Logger, "info") as info:
        observe(main, {"config": config}, **SHORT)
    return [call.args[0] for call in info.call_args_list if "DeepSpeed config" in str(call.args[0])]


def fit_twice(trainer):
    made, model = trainer(), Program()
    made.fit(model)
    made.validate(model, verbose=False)
    made.fit(model)
    assert "configure_optimizers" not in vars(model)


def fit_as_if_spawned(trainer):
    made = trainer()
    with patch.object(rank_zero_only, "rank", 0):
        made.fit(WithoutOptimizer())


def test_only_the_first_spawned_rank_reports(ranks):
    config = {"steps_per_print": 1, "optimizer": ADAM}
    assert list(map(len, ranks(2).run(notices_of, fit_as_if_spawned, config))) == [1, 0]


def test_what_has_no_effect_is_reported_once(ranks):
    assert ranks(1).run(notices_of, fit_twice)[0] == [
        "These keys of the DeepSpeed config have no effect here: steps_per_print, zero_optimization.overlap_comm.",
        '`optimizer` in the DeepSpeed config is used, so `configure_optimizers` gives only the values that are "auto".',
    ]


@pytest.mark.parametrize(("params", "count"), [({}, 1), ({"warmup_max_lr": 0.02}, 0), ({"warmup_max_lr": None}, 0)])
def test_a_scheduler_that_overrules_the_optimizers_rate_is_reported(ranks, params, count):
    config = {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 9} | params}}
    notices = ranks(1).run(notices_of, Program.main, config)[0]
    assert [notice.split()[0] for notice in notices] == ["`scheduler.params.warmup_max_lr`"] * count


class Manual(Program):
    def extend(self):
        self.automatic_optimization = False


def failure(config, program=Program, **settings):
    try:
        make_trainer({"config": config}, **SHORT | settings).fit(program())
    except (ValueError, FloatingPointError) as error:
        return str(error)


class Endless(Program):
    def train_dataloader(self):
        return iter(super().train_dataloader().dataset.split(3))


class Diverged(Program):
    def training_step(self, inputs, index):
        return self.error(inputs) * math.nan


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"gradient_clipping": 0.5}, {"gradient_clip_val": 1.0}, "`gradient_clipping` in the DeepSpeed config is 0.5"),
        ({"gradient_clipping": 0.5}, {"gradient_clip_algorithm": "value"}, "gradient_clip_algorithm"),
        ({"gradient_accumulation_steps": 2}, {"accumulate_grad_batches": 3}, "`gradient_accumulation_steps`"),
        ({"fp16": {"enabled": True}}, {"precision": "bf16-true"}, "`fp16.enabled`"),
        ({"gradient_clipping": 0.5}, {"program": Manual}, "`gradient_clipping` in the DeepSpeed config cannot"),
        ({"scheduler": CONFIG["scheduler"]}, {"program": Endless}, "total_num_steps"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_type": "cubic"}}}, {}, "warmup_type"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 0.1}}}, {}, "warmup_num_steps"),
        ({"fp16": {"enabled": True, "initial_scale_power": 1}}, {"program": Diverged}, "min_loss_scale"),
    ],
)
def test_a_run_that_cannot_work_names_the_key(ranks, config, arguments, message):
    assert message in ranks(1).run(failure, config, **arguments)[0]


class Faint(Program):
    """Without a loss scale, fp16 rounds these gradients to zero."""

    def training_step(self, inputs, index):
        return self.error(inputs).float() * 2.0**-26

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1 * 2.0**26)


def test_fp16_is_16_true_with_a_loss_scale(ranks):
    """Powers of two cancel exactly, so the reference is the unscaled program on fp32 masters."""
    reference = partial(fit_quietly, partial(OnMasters, partial(torch.optim.SGD, lr=0.1)))
    wanted = ranks(1).run(observe, reference, NO_WRAPPER, precision="16-true", **SHORT)
    got = ranks(1).run(observe, Faint.main, {"config": {"fp16": {"enabled": True, "initial_scale_power": 26}}}, **SHORT)
    assert_same(*([[item for item in run[0] if item[0] != "loss"]] for run in (wanted, got)))


class Overflowing(Program):
    """On the last rank alone, in the second and third step."""

    def training_step(self, inputs, index):
        self.before = self.net[0].weight.detach().clone()
        return self.error(inputs) * (math.inf if index in (1, 2) and self.global_rank else 1)

    def on_train_batch_end(self, *_):
        see(
            "step", (not torch.equal(self.before, self.net[0].weight), self.trainer.precision_plugin.scaler.get_scale())
        )

    @classmethod
    def main(cls, trainer):
        with common_folder() as folder:
            (first := trainer(max_steps=4)).fit(cls())
            first.save_checkpoint(f"{folder}/saved.ckpt")
            trainer(max_steps=5, max_epochs=2).fit(cls(), ckpt_path=f"{folder}/saved.ckpt")


def overflow_in_mixed_precision(trainer):
    Overflowing.main(lambda **more: trainer(plugins=Zero3Precision("16-mixed"), **more))


@pytest.mark.parametrize(
    ("main", "config", "scales"),
    [
        (Overflowing.main, {"fp16": {"enabled": True, "initial_scale_power": 3}}, [8, 8, 4, 4, 4]),
        (overflow_in_mixed_precision, {"fp16": {"enabled": "auto", "loss_scale": 16}}, [16] * 5),
        (Overflowing.main, {"bf16": {"enabled": True}}, [1] * 5),
    ],
)
def test_an_overflow_skips_the_step_on_every_rank(ranks, main, config, scales):
    for seen in ranks(2).run(observe, main, {"config": config}, gradient_clip_val=1, **SHORT):
        assert [value for name, value in seen if name == "step"] == list(zip([1, 0, 0, 1, 1], scales, strict=True))


class TorchsFused(Program):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02, eps=1e-2, fused=True)


def test_torchs_fused_optimizer_is_unscaled_and_clipped(ranks):
    config = {"config": {"fp16": {"enabled": True, "loss_scale": 16}, "gradient_clipping": 0.1}}
    assert_same(*(ranks(1).run(observe, each.main, config, **SHORT) for each in (Program, TorchsFused)), tolerance=0)


def fit_with_lightnings_arguments(trainer):
    with common_folder() as folder:
        offloads = {"offload_optimizer": True, "offload_parameters": True, "offload_optimizer_device": "nvme"}
        strategy = compat.DeepSpeedStrategy(stage=3, **offloads, nvme_path=f"{folder}/new", pin_memory=True)
        strategy.config["zero_force_ds_cpu_optimizer"] = False
        with patch.object(oracle, "Zero3Strategy", lambda: strategy):
            model, usage = Program(), []
            model.on_train_end = lambda: usage.append(strategy.memory_usage())
            trainer().fit(model)
    assert usage[0]["disk"] and "weights" in usage[0]["host"]


def test_lightnings_arguments_place_the_state(ranks):
    wanted = ranks(2).run(observe, Program.main, DDP, **SHORT)
    assert_same(wanted, ranks(2).run(observe, fit_with_lightnings_arguments, {}, **SHORT))


def test_arguments_without_effect_are_reported():
    with patch.object(logging.Logger, "info") as info:
        compat.DeepSpeedStrategy(stage=3, pin_memory=True, nvme_path="/a", hysteresis=3, allgather_bucket_size=2e8)
        compat.DeepSpeedStrategy(stage=3, config={"fp16": {}}, hysteresis=3)
    assert [call.args[0].split(": ")[1] for call in info.call_args_list] == [
        "nvme_path, pin_memory.",
        "stage, hysteresis.",
    ]


def test_load_full_weights_warns_that_the_optimizer_starts_afresh():
    with pytest.warns(UserWarning, match="load_full_weights"):
        assert not compat.DeepSpeedStrategy(stage=3, load_full_weights=True).lightning_restore_optimizer


@patch.dict(os.environ)  # Lightning's launcher leaves its variables there.
def test_the_config_may_come_from_the_environment_but_not_change_later(tmp_path):
    (tmp_path / "ds.json").write_text('{"bf16": {"enabled": true}}')
    with patch.dict(os.environ, PL_DEEPSPEED_CONFIG_PATH=str(tmp_path / "ds.json")):
        strategy = OtherNamespaces()
    trainer = pytorch_lightning.Trainer(strategy=strategy, accelerator="cpu", logger=False)
    assert trainer.precision == "bf16-true" and not isinstance(strategy, Zero3Strategy)
    assert pickle.loads(pickle.dumps(strategy)).precision_plugin.scaler.get_scale() == 1  # As spawning does.
    strategy.config["gradient_clipping"] = 1.0
    with pytest.raises(ValueError, match=r"`gradient_clipping` of `strategy\.config` was changed"):
        trainer.fit(pytorch_lightning.LightningModule())


class ClipsByHand(Manual):
    def training_step(self, inputs, index):
        (optimizer := self.optimizers()).zero_grad()
        self.manual_backward(loss := self.error(inputs))
        if index % 2:
            self.trainer.scaler.unscale_(optimizer)
        self.clip_gradients(optimizer, 0.1)
        optimizer.step()
        return loss


def test_manual_optimization_clips_unscaled_gradients_whether_or_not_it_unscales(ranks):
    config = {"config": {"fp16": {"enabled": True, "loss_scale": 16}}}
    wanted = ranks(1).run(observe, Program.main, config, gradient_clip_val=0.1, **SHORT)
    assert_same(wanted, ranks(1).run(observe, ClipsByHand.main, config, **SHORT), tolerance=0)
