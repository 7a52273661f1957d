"""However the loop is driven, the numbers and the order of hooks are DDP's."""

import gc
import os
import threading

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.data import DataLoader

from tests.support.oracle import (
    CROWDED,
    NO_WRAPPER,
    ON_DEVICE,
    STARVED,
    WIDTH,
    Program,
    assert_matches_ddp,
    assert_same,
    block,
    make_trainer,
    observe,
    see,
)

LOOPS = []


def loop(cls):
    LOOPS.append(cls)
    return cls


@loop
class TwoOptimizers(Program):
    def extend(self):
        self.judge, self.automatic_optimization = block(outputs=1), False

    def training_step(self, inputs, index):
        for sign, optimizer in zip((-1, 1), self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            loss = sign * self.judge(self(inputs)).tanh().mean()
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.05, "norm")
            optimizer.step()
            optimizer.zero_grad(set_to_none=index % 2 == 0)
            self.untoggle_optimizer(optimizer)
            see("loss", loss)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), 0.02, eps=1e-2), torch.optim.RMSprop(
            self.judge.parameters(), eps=0.1
        )


@loop
class TwoBackwardsAndARawStep(Program):
    def extend(self):
        self.automatic_optimization = False

    def training_step(self, inputs, index):
        optimizer = self.optimizers(use_pl_optimizer=False)
        self.manual_backward(self.error(inputs))
        see("norm", nn.utils.clip_grad_norm_(self.parameters(), 0.1))
        self.manual_backward(self.error(-inputs))
        optimizer.step()
        self.zero_grad()


@loop
class PerturbsBetweenBackwards(Program):
    """Sharpness-aware minimisation."""

    def extend(self):
        self.automatic_optimization = False

    def training_step(self, inputs, index):
        self.manual_backward(self.error(inputs))
        kept = [parameter.grad for parameter in self.parameters()]
        self.optimizers().zero_grad()
        with torch.no_grad():
            torch._foreach_add_(list(self.parameters()), kept, alpha=0.1)
        self.manual_backward(self.error(inputs))
        with torch.no_grad():
            torch._foreach_sub_(list(self.parameters()), kept, alpha=0.1)
        self.optimizers().step()
        self.optimizers().zero_grad()


@loop
class EditsGradients(Program):
    def on_after_backward(self):
        self.net[0].weight.grad[1].zero_()
        self.net[0].bias.grad = self.net[0].bias.grad * 2
        self.net[2].weight.grad *= 0.5
        self.net[2].weight.grad.data = self.net[2].weight.grad.data.clamp(-0.05, 0.05)
        if self.global_step % 2:
            self.net[2].bias.grad = None

    def on_before_optimizer_step(self, optimizer):
        see("norm", grad_norm(self, 2)["grad_2.0_norm_total"])

    def configure_gradient_clipping(self, optimizer, *_, **__):
        self.clip_gradients(optimizer, 0.04, "value")
        self.clip_gradients(optimizer, 0.15, "norm")
        see("clipped", self.net[0].weight.grad)


@loop
class HooksGradients(Program):
    def on_train_start(self):
        def clamp(weight):
            weight.grad.clamp_(-0.02, 0.02)

        self.net[0].weight.register_post_accumulate_grad_hook(clamp)
        self.trainer.optimizers[0].register_step_post_hook(lambda *_: see("after the step", self.net[0].weight.grad))

    def backward(self, loss, *args, **kwargs):
        loss.backward()
        see("within backward", self.net[2].bias.grad)


@loop
class SwapsData(Program):
    """Whoever holds the old `.data` keeps the old values."""

    def configure_optimizers(self):
        self.averages = [parameter.detach().clone() for parameter in self.parameters()]
        return super().configure_optimizers()

    def on_before_optimizer_step(self, optimizer):
        gradient, raw = self.net[0].weight.grad, self.net[0].weight.grad.data
        self.net[0].weight.grad.data = raw.sign() * 0.01
        see("residual", raw - gradient)
        see("alias", self.net[0].weight._grad is gradient)

    def on_validation_start(self):
        for average, parameter in zip(self.averages, self.parameters(), strict=True):
            average.data, parameter.data = parameter.data, average.data

    on_validation_end = on_validation_start


@loop
class AttacksItsInput(Program):
    def training_step(self, inputs, index):
        self.error(inputs.requires_grad_()).backward()
        return self.error(inputs.detach() + 0.1 * inputs.grad.sign())


@loop
class ExportsItsMoments(Program):
    def on_train_epoch_end(self):
        moment = self.trainer.optimizers[0].state[self.net[0].weight]["exp_avg"]
        see("through the storage", torch.empty(0, device=self.device).set_(moment.untyped_storage()).clone())


@loop
class ValidatesInsideAWindow(Program):
    @classmethod
    def main(cls, trainer):
        trainer(accumulate_grad_batches=3, val_check_interval=2, gradient_clip_val=0.2).fit(cls())


@loop
class ResetsItsOptimizer(Program):
    def on_train_batch_start(self, *_):
        optimizer = self.trainer.optimizers[0]
        if self.global_step == 2:
            optimizer.state.clear()
        if self.global_step == 4:
            optimizer.state[self.net[0].weight]["exp_avg"].mul_(-1)
            optimizer.state[self.net[2].weight]["exp_avg_sq"] = torch.ones_like(self.net[2].weight)
        if self.global_step == 6:
            optimizer.load_state_dict(optimizer.state_dict())
        if self.global_step == 8:
            self.trainer.strategy.setup_optimizers(self.trainer)


@loop
class EveryStageTwice(Program):
    test_step, test_dataloader = Program.validation_step, Program.val_dataloader

    def predict_dataloader(self):
        return DataLoader(torch.linspace(-1, 1, 5 * WIDTH).view(5, WIDTH))  # Uneven over two ranks.

    @classmethod
    def main(cls, trainer):
        model, first = cls(), trainer(max_epochs=1)
        first.validate(model, verbose=False)
        first.fit(model)
        first.test(model, verbose=False)
        first.fit_loop.max_epochs = 2
        first.fit(model)
        trainer().fit(model)
        see("predictions", torch.cat(trainer().predict(model)))
        see("afterwards", (model(torch.ones(WIDTH)).requires_grad, [type(p).__name__ for p in model.parameters()]))


@loop
class FindsItsRate(Program):
    lr = 1e-3

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr, eps=1e-2)

    @classmethod
    def main(cls, trainer):
        model, chosen = cls(), trainer(max_epochs=4)
        Tuner(chosen).lr_find(model, min_lr=1e-3, max_lr=0.05, num_training=15, early_stop_threshold=None)
        see("rate", model.lr)
        chosen.fit(model)


@loop
class RecordsHooks(Program):
    def configure_callbacks(self):
        def recorder(name):
            return lambda *_, **__: see("hook", name)

        names = [name for name in dir(L.Callback) if name.startswith("on_") or name in ("setup", "teardown")]
        return type("Recorder", (L.Callback,), {name: recorder(name) for name in names})()

    def extend(self):
        self.register_forward_pre_hook(lambda *_: see("hook", "the module's own forward hook"))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("program", LOOPS)
def test_loop(ranks, program, size):
    resident = [ON_DEVICE] if size == 1 else []
    assert_matches_ddp(ranks(size), program.main, CROWDED, STARVED, *resident, delays=size == 1)


class KeepsTheGradientsGraph(Program):
    def extend(self):
        self.automatic_optimization = False

    def training_step(self, inputs, index):
        self.manual_backward(self.error(inputs), create_graph=True)
        (curvature,) = torch.autograd.grad(self.net[0].bias.grad.sum(), self.net[0].bias)
        see("curvature", curvature)
        self.optimizers().step()
        self.optimizers().zero_grad()


def test_backward_may_create_a_graph_on_one_rank(ranks):
    plain, ours = (ranks(1).run(observe, KeepsTheGradientsGraph.main, options) for options in (NO_WRAPPER, STARVED))
    assert_same(plain, ours)


def _usage_while_validating():
    class Looks(Program):
        def on_validation_end(self):
            self.usage = self.trainer.strategy.memory_usage()

    make_trainer({}, precision="bf16-true").validate(model := Looks(), verbose=False)
    return model.usage["host"]


def test_evaluation_costs_the_weights_alone(ranks):
    assert [list(usage) for usage in ranks(2).run(_usage_while_validating)] == [["weights"]] * 2


def _resources_after_each_of_many_trainers():
    counts = []
    for options in [{}, {"fetch": "all_gather"}] * 4:
        make_trainer(options, max_epochs=1).fit(Program())
        gc.collect()
        with open("/proc/self/maps") as maps:
            mappings = sum("lightning-zero3" in line for line in maps)
        threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("zero3")]
        counts.append((mappings, threads, psutil.Process().num_fds(), len(os.listdir("/proc/self/task"))))
    return counts


@pytest.mark.parametrize("size", [1, 2])
def test_many_trainers_leave_nothing_behind(ranks, size):
    ranks(size).close()  # The counts are the whole process's, and would include what other tests still refer to.
    for counts in ranks(size).run(_resources_after_each_of_many_trainers):
        assert counts[-1] == counts[1] and counts[-1][:2] == (0, [])
