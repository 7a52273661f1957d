"""What shares a parameter's or a gradient's memory under DDP keeps its link, or is refused by name."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

from lightning_zero3.model import sharded_model
from tests.support.oracle import CROWDED, ON_DEVICE, STARVED, WIDTH, Program, assert_matches_ddp, make_trainer, see
from tests.support.ranks import DEVICE


class KeepsViewsInADictionary(Program):
    def setup(self, stage):
        if not hasattr(self, "views"):
            weight = self.to(DEVICE).net[0].weight
            self.views = {
                "row": weight.data[1],
                "transposed": weight.detach().T,
                "state": self.state_dict()["net.2.bias"],
            }

    def on_train_epoch_end(self):
        self.views["row"].mul_(0.5)
        for name, view in self.views.items():
            see(name, view)

    @classmethod
    def main(cls, trainer):
        trainer().fit(model := cls())
        if DEVICE.type == "cpu":  # From a GPU, DDP leaves the views behind.
            see("class", type(model.views["row"]))
            trainer().fit(model)


class WritesThroughAConjugate(Program):
    def extend(self):
        self.phase = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))

    def forward(self, inputs):
        return (self.net(inputs) * self.phase.conj()).imag

    def on_train_epoch_end(self):
        self.phase.data.conj()[:2] = 1 + 2j
        self.phase.data.conj().imag[3] = 0.5

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


class HasAFlatGradient(Program):
    def on_train_start(self):
        sizes = [weight.numel() for weight in self.parameters()]
        self.flat = torch.zeros(sum(sizes), device=self.device)
        for weight, part in zip(self.parameters(), self.flat.split(sizes), strict=True):
            weight.grad = part.view(weight.shape)

    def optimizer_zero_grad(self, *_):
        see("after the step", self.flat)
        self.flat.zero_()

    def on_before_optimizer_step(self, optimizer):
        see("before the step", self.flat)
        self.flat.clamp_(-0.05, 0.05)


class SharesAGradient(Program):
    def extend(self):
        self.shadow = nn.Parameter(torch.zeros(WIDTH))

    def on_before_optimizer_step(self, optimizer):
        self.shadow.grad = self.net[2].bias.grad
        self.net[2].bias.grad.mul_(2)
        see("shadow", self.shadow.grad)


class HooksAnAccumulator(Program):
    def on_train_start(self):
        self.node = torch.autograd.graph.get_gradient_edge(self.net[0].weight).node
        self.node.register_hook(lambda *_: see("hook", self.global_step))


class CutsAndSwapsLayers(Program):
    def configure_model(self):
        fused, others = nn.Linear(WIDTH, 2 * WIDTH), [nn.Linear(30, 30) for _ in range(3)]
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.first.weight = nn.Parameter(fused.weight.data[:WIDTH])
        self.second.weight = nn.Parameter(fused.weight.data[WIDTH:])
        self.first.bias.data, self.second.bias.data = fused.bias.data.chunk(2)
        self.third = nn.Linear(30, 30)
        self.third.weight.data = others[0].weight.data

    def forward(self, inputs):
        return self.net(self.first(inputs) * self.second(inputs)) + self.third.weight.mean()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("program", "settings"),
    [
        (KeepsViewsInADictionary, {}),
        (WritesThroughAConjugate, {}),
        (HasAFlatGradient, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
        (SharesAGradient, {}),
        (HooksAnAccumulator, {}),
        (CutsAndSwapsLayers, {}),
    ],
)
def test_program(ranks, size, program, settings):
    assert_matches_ddp(ranks(size), program.main, CROWDED, STARVED, ON_DEVICE, **settings)


class KeepsAViewWithAGraph(Program):
    def setup(self, stage):
        self.views = {"row": self.to(DEVICE).net[0].weight[0]}


class WaitsForAllGradients(Program):
    def on_train_start(self):
        torch.autograd.graph.register_multi_grad_hook(list(self.parameters()), lambda all_: see("hooked", len(all_)))


class WaitsForAllGradientsEarly(Program):
    def setup(self, stage):
        WaitsForAllGradients.on_train_start(self.to(DEVICE))


class TrainsALayerThatComesAndGoes(Program):
    def extend(self):
        self.head = nn.Linear(WIDTH, WIDTH)
        self.kept = [self.head]

    def on_train_batch_start(self, _, index):
        self.head = None if index in (1, 2, 3) else self.kept[0]

    def forward(self, inputs):
        return self.kept[0](self.net(inputs))


class WidensItsGradients(Program):
    def on_train_start(self):
        for parameter in self.parameters():
            parameter.grad_dtype = None

    def on_after_backward(self):
        see("dtypes", [parameter.grad_dtype for parameter in self.parameters()])


class RebuildsParametersByTheirType(Program):
    def on_train_batch_end(self, *_):
        made = type(weight := self.net[0].weight)(weight.detach() * 2, requires_grad=False)
        see("kind", (type(made), made.requires_grad))
        see("made", made)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "program", [WaitsForAllGradients, TrainsALayerThatComesAndGoes, WidensItsGradients, RebuildsParametersByTheirType]
)
def test_what_a_program_holds_of_a_parameter_keeps_working(ranks, size, program):
    assert_matches_ddp(ranks(size), program.main, STARVED, ON_DEVICE, accumulate_grad_batches=2)


class HooksAnAccumulatorEarly(Program):
    def setup(self, stage):
        HooksAnAccumulator.on_train_start(self.to(DEVICE))


class TiesTwoNewLayers(Program):
    def configure_model(self):
        old = [nn.Linear(30, 30) for _ in range(3)]
        self.first, self.second = nn.Linear(30, 30), nn.Linear(30, 30)
        self.first.weight.data = self.second.weight.data = old[0].weight.data


class TiesTwoLayersToOneThatLeaves(Program):
    def configure_model(self):
        self.first, self.second, self.old = (nn.Linear(30, 30).requires_grad_(False) for _ in range(3))

    def on_train_batch_start(self, _, index):
        if index == 1:
            self.first.weight.data = self.second.weight.data = self.old.weight.data
            self.old.weight.data = torch.ones(30, 30, device=self.device)


def _fit(program):
    make_trainer(STARVED).fit(program())


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (KeepsAViewWithAGraph, "shares memory with the parameter net.0.weight"),
        (HooksAnAccumulatorEarly, "gradient accumulator of net.0.weight"),
        (WaitsForAllGradientsEarly, "gradient accumulator of net.0.weight"),
        (TiesTwoNewLayers, "first.weight and second.weight share memory"),
        (TiesTwoLayersToOneThatLeaves, "first.weight and second.weight share memory"),
    ],
)
def test_a_link_that_cannot_be_kept_is_refused_by_name(ranks, program, message):
    with pytest.raises(Exception, match=message):
        ranks(1).run(_fit, program)


class CastsWhileItBuilds(Program):
    """As PEFT does with its adapters."""

    def configure_model(self):
        self.cast = nn.Sequential(*(nn.Linear(30, 30) for _ in range(3))).double().float().requires_grad_(False)


def _listings_of_the_weights(batches):
    with patch.object(sharded_model, "named_weights", side_effect=sharded_model.named_weights) as listing:
        make_trainer(STARVED, max_epochs=1, limit_train_batches=batches).fit(CastsWhileItBuilds())
    return listing.call_count


def test_a_cast_is_not_looked_into_again_before_every_batch(ranks):
    assert ranks(1).run(_listings_of_the_weights, 1) == ranks(1).run(_listings_of_the_weights, 3)
