"""Lightning's rate finder gives what it gives under DDP, and `auto_lr_find` what one process finds."""

import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from lightning_zero3 import Zero3Precision
from lightning_zero3.plugins.finders import range_test, rate_finder
from lightning_zero3.plugins.finders.curve import Curve
from tests.support.oracle import DDP, OFFLOADED, WIDTH, Program, assert_matches_ddp, assert_same, observe, see
from tests.support.ranks import DEVICE

ON_DISK = {"offload_parameters": "nvme", "offload_optimizer": "nvme"}
AUTO = {"auto_lr_find": True}
SHORT = {"num_training": 16, "min_lr": 1e-4}
SCHEDULERS = {
    "lambda": lambda optimizer, rate: lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 8),
    "one cycle": lambda optimizer, rate: lr_scheduler.OneCycleLR(optimizer, rate, total_steps=20),
}


class Tunable(Program):
    def __init__(self, lr=0.02, scheduler=None, rows=6, noisy=True):
        self.noisy = noisy
        super().__init__()
        self.save_hyperparameters("lr")
        self.lr, self.scheduler, self.rows = lr, scheduler, rows

    def extend(self):
        if self.noisy:
            self.net.extend([nn.BatchNorm1d(WIDTH), nn.Dropout(0.1)])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, eps=1e-2)
        if self.scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": SCHEDULERS[self.scheduler](optimizer, self.lr), "interval": "step"}]

    def train_dataloader(self):
        data = torch.randn(36, WIDTH, generator=torch.Generator().manual_seed(1))
        return DataLoader(data, self.rows // self.trainer.world_size, shuffle=True)


def tune_and_fit(trainer):
    model, trainer = Tunable(rows=12), trainer(max_epochs=6, limit_val_batches=0)
    finder = Tuner(trainer).lr_find(model, **SHORT)
    see("curve", torch.tensor(finder.results["loss"]))
    see("rate", [finder.suggestion()])
    trainer.fit_loop.max_epochs = 1
    trainer.fit(model)


def fit_with_the_callback(trainer):
    finder = LearningRateFinder(min_lr=1e-4, num_training_steps=16)
    trainer(max_epochs=3, callbacks=[finder], limit_train_batches=5).fit(model := Tunable())
    see("rate", [model.lr])


@pytest.mark.parametrize(("size", "main"), [(1, tune_and_fit), (3, tune_and_fit), (2, fit_with_the_callback)])
def test_the_stock_finder_gives_what_it_gives_under_ddp(ranks, size, main):
    # The search ends at rates that blow rounding up.
    wanted = assert_matches_ddp(ranks(size), main, OFFLOADED, ON_DISK, tolerance=1e-4)
    assert 1e-3 < dict(wanted[0])["rate"][0] < 1


class Examined(LearningRateFinder):
    """Searches from a trained state, so that there is some of every kind to get back."""

    trained = None

    def on_fit_start(self, trainer, module):
        trainer.strategy.load_optimizer_state_dict(self.trained)
        trainer.precision_plugin.on_load_checkpoint(self.trained)
        before = self.state_of(trainer)
        assert before["0 step"] == 6 and ("master net.0.weight" in before or before["scale"] == 128)
        self.lr_find(trainer, module)
        torch.testing.assert_close(self.state_of(trainer), before, rtol=0, atol=0)
        see("points", len(self.optimal_lr.results["lr"]))
        see("files", os.listdir(trainer.default_root_dir))

    @staticmethod
    def state_of(trainer):
        optimizer = {
            f"{n} {k}": v for n, own in trainer.optimizers[0].state_dict()["state"].items() for k, v in own.items()
        }
        masters = {f"master {name}": value for name, value in trainer.strategy._engine.masters().items()}
        state = trainer.lightning_module.state_dict() | optimizer | masters | trainer.precision_plugin.state_dict()
        return {key: value.to("cpu", copy=True) if torch.is_tensor(value) else value for key, value in state.items()}


def _search_after_training(precision, trainer):
    def make(**settings):
        scaler = torch.amp.GradScaler(DEVICE.type, 64, growth_interval=4) if precision == "16-mixed" else None
        return trainer(max_epochs=1, plugins=Zero3Precision(precision, scaler), **settings)

    (first := make()).fit(model := Tunable(noisy=False))
    first.save_checkpoint(path := Path(first.default_root_dir, "a.ckpt"))
    finder = Examined(min_lr=1e-4, max_lr=0.1, num_training_steps=6, update_attr=False)
    finder.trained = torch.load(path)
    model.hparams["path"] = Path("what `weights_only` refuses")
    make(callbacks=[finder]).fit(model)


@pytest.mark.parametrize(("precision", "options"), [("bf16-true", ON_DISK), ("16-mixed", OFFLOADED)])
def test_a_search_leaves_weights_masters_moments_counts_and_loss_scale_as_they_were(ranks, precision, options):
    seen = dict(ranks(2).run(observe, partial(_search_after_training, precision), options)[0])
    assert seen["points"] == 6 and seen["files"] == ["a.ckpt"]


def _fit(trainer, settings=None, **arguments):
    trainer = trainer(**{"max_epochs": 1} | (settings or {}))
    trainer.fit(model := Tunable(**arguments))
    see("rate", [model.lr, model.hparams.lr])
    see("plots", [path.read_bytes()[1:4] for path in Path(trainer.default_root_dir).glob("*.png")])


def _plain_range_test():
    """The losses of the same batches, by a loop of our own."""
    L.seed_everything(0, verbose=False)
    model, losses = Tunable(noisy=False, rows=12).to(DEVICE), []
    optimizer, data = model.configure_optimizers(), torch.randn(36, WIDTH, generator=torch.Generator().manual_seed(1))
    for step in range(80):
        sampler = DistributedSampler(data, 1, 0)
        sampler.set_epoch(step // 3)
        optimizer.param_groups[0]["lr"] = 1e-8 * 1e8 ** ((step + 1) / 100) if step else 1e-8
        optimizer.zero_grad()
        (loss := model.error(data[list(sampler)[step % 3 * 12 :][:12]].to(DEVICE))).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _find_together(rows, accumulation, trainer):
    def note(trainer, **arguments):
        see("control" if arguments else "curve", (curve := range_test.search(trainer, **arguments)).losses.tolist())
        return curve

    with patch.object(rate_finder, "search", note):
        _fit(trainer, {"accumulate_grad_batches": accumulation}, noisy=False, rows=rows)


@pytest.mark.parametrize(("size", "rows", "accumulation", "wish"), [(3, 12, 1, True), (1, 6, 2, "lr")])
def test_it_finds_the_rate_of_one_process_on_the_same_global_batch(ranks, size, rows, accumulation, wish):
    (wanted,), (alone,) = ranks(1).run(_plain_range_test), ranks(1).run(observe, partial(_find_together, 12, 1), AUTO)
    for seen in ranks(size).run(observe, partial(_find_together, rows, accumulation), {"auto_lr_find": wish}):
        assert dict(seen)["rate"] == dict(alone)["rate"] and 3e-3 < dict(seen)["rate"][0] < 0.1
        assert dict(seen)["curve"][:80] == pytest.approx(wanted, rel=1e-4)


class NoisyBatches(Tunable):
    """The batches differ by far more than training gains."""

    gain = 1

    def training_step(self, inputs, index):
        return self.gain * self.error(inputs) + 10 + torch.randn(())


class LearnsNothing(NoisyBatches):
    gain = 0


def _find(kind, trainer):
    with patch.object(rate_finder, "rank_zero_warn", partial(see, "warning")):
        trainer(max_steps=1).fit(model := kind(lr=1e-7, noisy=False))
    see("rate", [model.lr])


def test_noise_between_batches_neither_hides_a_fall_nor_makes_one(ranks):
    noisy, flat = (dict(ranks(1).run(observe, partial(_find, kind), AUTO)[0]) for kind in (NoisyBatches, LearnsNothing))
    assert 3e-3 < noisy["rate"][0] < 0.1 and "warning" not in noisy
    assert flat["rate"] == [1e-7] and "keeps its own value" in flat["warning"]


@pytest.mark.parametrize(("scheduler", "precision"), [("lambda", "bf16-true"), ("one cycle", "32-true")])
def test_the_fit_that_follows_is_a_fresh_fit_at_that_rate(ranks, scheduler, precision):
    fit = partial(_fit, scheduler=scheduler, settings={"precision": precision, "max_epochs": 2, "min_epochs": 2})
    (found,) = ranks(1).run(observe, partial(fit, lr=None), OFFLOADED | AUTO)
    (fresh,) = ranks(1).run(observe, partial(fit, lr=dict(found)["rate"][0]), OFFLOADED)
    assert_same([fresh[:-1]], [found[:-1]], tolerance=0)
    assert dict(found)["plots"] == [b"PNG"]


class Stream:
    position = 0

    def __len__(self):
        return 6

    def __iter__(self):
        for _ in range(6):
            self.position += 1
            yield torch.tensor(self.position / 50)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Habitual(Tunable):
    """Has state that no checkpoint holds."""

    def extend(self):
        super().extend()
        self.mean = torchmetrics.MeanMetric(sync_on_compute=False)  # After `fit` it is on the CPU, and NCCL is not.

    def on_train_epoch_start(self):
        self.logger.log_metrics({"begun": 1})
        if self.current_epoch == 1:
            self.net[-1].eval()

    def training_step(self, batch, index):
        self.mean.update(loss := self.error(batch["rows"] + batch["shift"]))
        return loss


class Counting(Habitual):
    def setup(self, stage):
        see("steps", self.trainer.estimated_stepping_batches)  # It sets the loaders up before the search.


def _fit_with_habits(kind, lr, trainer):
    rows, generator = torch.randn(36, WIDTH), torch.Generator().manual_seed(3)
    loader = DataLoader(rows, 6, sampler=WeightedRandomSampler([1] * 36, 36, generator=generator))
    trainer = trainer(val_check_interval="00:01:00:00")
    trainer.logger = CSVLogger(trainer.default_root_dir)
    with (
        patch.object(range_test, "STEPS", 22),
        patch.object(rate_finder, "_save_plot"),
        patch.multiple(Curve, choice=0.01, is_certain=False),
    ):
        trainer.fit(model := kind(lr), {"rows": loader, "shift": Stream()})
    see("mean", model.mean.compute())
    see("logged", Path(trainer.log_dir, "hparams.yaml").read_text())


@pytest.mark.parametrize("kind", [Habitual, Counting])
def test_loaders_modes_metrics_and_the_logged_rate_are_those_of_a_fresh_fit(ranks, kind):
    fresh = ranks(1).run(observe, partial(_fit_with_habits, kind, 0.01), DDP)
    assert_same(fresh, ranks(1).run(observe, partial(_fit_with_habits, kind, 0.5), AUTO))


class SelfScheduling(Tunable):
    def on_before_optimizer_step(self, optimizer):
        optimizer.param_groups[0]["lr"] = self.lr * self.global_step / 500

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(epoch=self.current_epoch)


def _see_the_curve(kind, trainer):
    with (
        patch.object(range_test, "STEPS", 22),
        patch.object(rate_finder, "_save_plot", lambda curve, _: see("curve", curve.losses.tolist())),
    ):
        trainer(max_steps=1).fit(kind())


def test_a_modules_own_schedule_does_not_bend_the_curve(ranks):
    plain, own = (ranks(1).run(observe, partial(_see_the_curve, kind), AUTO) for kind in (Tunable, SelfScheduling))
    assert dict(own[0])["curve"] == dict(plain[0])["curve"]


def _resume(trainer):
    (first := trainer(max_epochs=1)).fit(model := Tunable())
    first.save_checkpoint(path := Path(first.default_root_dir, "a.ckpt"))
    (second := trainer(max_epochs=2)).fit(resumed := Tunable(), ckpt_path=path)
    assert model.lr != 0.02 and resumed.lr == second.optimizers[0].param_groups[0]["lr"] == model.lr
    assert int(second.optimizers[0].state_dict()["state"][0]["step"]) == second.global_step == 12
    with pytest.warns(match="makes Lightning drop the optimizer's state"):
        trainer(max_epochs=2, callbacks=[LearningRateFinder(num_training_steps=2)]).fit(Tunable(), ckpt_path=path)


def test_a_resumed_run_skips_the_search_and_keeps_the_rate(ranks):
    ranks(1).run(observe, _resume, AUTO)


class Fixed(Tunable):
    configure_optimizers = Program.configure_optimizers


class Manual(Tunable):
    def extend(self):
        self.automatic_optimization = False


class NotFinite(Tunable):
    def training_step(self, inputs, index):
        return self.error(inputs) / (2 - self.global_step)


def _refusals(trainer):
    for model, settings, data, message in [
        (Program(), {}, None, "have no `lr` or `learning_rate`"),
        (Fixed(), {}, None, "does not follow `lr`"),
        (Manual(), {}, None, "needs automatic optimization"),
        (Tunable(), {"callbacks": [LearningRateFinder()]}, None, "would be undone by the `LearningRateFinder`"),
        (Tunable(), {}, iter([]), "would use up the iterator"),
        (NotFinite(), {}, None, "got only 2 points"),
    ]:
        before = model.net[0].weight.detach().clone()
        with pytest.raises((ValueError, AttributeError, RuntimeError), match=message):
            trainer(**settings).fit(model, data)
        assert getattr(model, "lr", 0.02) == 0.02 and torch.equal(model.net[0].weight.cpu(), before)


def test_a_search_that_cannot_work_is_refused_with_nothing_changed(ranks):
    ranks(1).run(observe, _refusals, AUTO)


class Failing(Tunable):
    def training_step(self, inputs, index):
        return self.error(inputs) if (self.global_rank, index) != (1, 2) else {}["the real cause"]


def _fail_on_one_rank(trainer):
    with pytest.raises((KeyError, RuntimeError), match="the real cause"):
        (trainer := trainer()).fit(Failing())
    assert os.listdir(trainer.default_root_dir) == []


def test_a_rank_that_fails_in_the_search_is_named_and_no_file_is_left(ranks):
    ranks(2).run(observe, _fail_on_one_rank, AUTO)
    ranks(2).close()  # A collective is left unfinished.
