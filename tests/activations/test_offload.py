"""With `offload_activations="cpu"` saved tensors do leave the device, and no program can tell."""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_zero3.activations.saved import Block, Whereabouts
from lightning_zero3.planning.demand import size_of
from lightning_zero3.planning.shortage import explain
from tests.support.oracle import (
    CROWDED,
    OFFLOADED,
    ON_DEVICE,
    WIDTH,
    Program,
    assert_matches_ddp,
    assert_same,
    block,
    make_trainer,
    observe,
    see,
)

ON_HOST = {"offload_activations": "cpu"}
SHORT = {"max_epochs": 1, "limit_train_batches": 3, "limit_val_batches": 1}


class Layers(Program):
    def extend(self):
        self.net = nn.ModuleList(block() for _ in range(4))

    def forward(self, hidden):
        for layer in self.net:
            hidden = hidden + self.through(layer, hidden)
        return hidden

    def through(self, layer, hidden):
        return layer(hidden)


class Checkpointed(Layers):
    def through(self, layer, hidden):
        return checkpoint(layer, hidden, use_reentrant=False)


class Reentrant(Layers):
    def through(self, layer, hidden):
        return layer(hidden) if layer is self.net[0] else checkpoint(layer, hidden, use_reentrant=True)


class Compiled(Layers):
    def extend(self):
        super().extend()
        for layer in self.net:
            layer.compile(backend="aot_eager")


class WithOwnHooks(Layers):
    def through(self, layer, hidden):
        if layer is not self.net[1]:
            return layer(hidden)
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.bfloat16(), lambda packed: packed.float()):
            return hidden.sin() * layer[2].bias


class WithTorchFunc(Layers):
    def through(self, layer, hidden):
        return layer(hidden) + 0.1 * torch.func.grad(lambda x: x.sin().sum())(hidden)


class WithForwardMode(Layers):
    def through(self, layer, hidden):
        return sum(torch.func.jvp(lambda x: (x * hidden).tanh().sin(), (layer(hidden),), (torch.ones_like(hidden),)))


class SeenFromOutside(Layers):
    def through(self, layer, hidden):
        first, second = layer(hidden).softmax(-1), hidden.softmax(-1)
        see("logged", float(first.detach().cpu().numpy().max()))
        second.detach().cpu().share_memory_()
        return first * 2 + second * 2


class WithViews(Layers):
    """One storage is saved through several views, a conjugate among them. RReLU saves its noise before it draws it."""

    def through(self, layer, hidden):
        first, second = nn.functional.rrelu(layer(hidden), training=True).t().chunk(2)
        turned = torch.complex(first, second)
        return torch.cat([first * second, (turned * turned.conj()).real[:1].expand(3, -1)]).t() / 4


class WrittenUnseen(Layers):
    """Backward sees a write through `.data`, as it does without hooks."""

    def through(self, layer, hidden):
        factor = torch.ones_like(hidden)
        result = layer(layer(hidden) * factor)
        factor.data.mul_(0.5)
        return result


class DifferentiatedTwice(Layers):
    def error(self, inputs):
        if not self.training:
            return super().error(inputs)
        error = super().error(inputs.requires_grad_())
        return error + torch.autograd.grad(error, inputs, create_graph=True)[0].square().sum()


class BackwardTwice(Layers):
    def extend(self):
        super().extend()
        self.automatic_optimization = False

    def training_step(self, inputs, index):
        self.optimizers().zero_grad()
        self.manual_backward(first := self.error(inputs), retain_graph=True)
        self.manual_backward(first * self.error(inputs.flip(0)))
        self.optimizers().step()


@contextmanager
def noting_departures():
    departures, leave = [], Block.finish_leaving

    def noted(self, *args):
        leave(self, *args)
        departures.append(self._storage.nbytes())

    with patch.object(Block, "finish_leaving", noted):
        yield departures


def _seen_and_departures(program, options, **settings):
    with noting_departures() as departures:
        return observe(program.main, options, True, **SHORT | settings), departures


@pytest.mark.parametrize(
    "program",
    [
        Layers,
        Checkpointed,
        Reentrant,
        Compiled,
        WithOwnHooks,
        WithTorchFunc,
        WithForwardMode,
        SeenFromOutside,
        WithViews,
        WrittenUnseen,
        DifferentiatedTwice,
        BackwardTwice,
    ],
)
def test_tensors_leave_and_every_bit_stays_the_same(ranks, program):
    for options in (CROWDED, ON_DEVICE):
        ((wanted, none),) = ranks(1).run(_seen_and_departures, program, options)
        ((got, departures),) = ranks(1).run(_seen_and_departures, program, options | ON_HOST)
        assert_same([wanted], [got], tolerance=0)
        assert not none and len(departures) >= 3 and not any(departures)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_on_several_ranks_with_accumulation(ranks, precision):
    settings = {"accumulate_grad_batches": 2, "precision": precision, "tolerance": 1e-5 if "32" in precision else 2e-2}
    assert_matches_ddp(ranks(2), Checkpointed.main, CROWDED | ON_HOST, delays=True, **settings)


class WritesInPlace(Layers):
    def through(self, layer, hidden):
        return layer(hidden).exp().add_(1) / 9


class WritesAWeight(Layers):
    def on_before_backward(self, loss):
        with torch.no_grad():
            self.net[2][0].weight.mul_(2)


def _refusal(program):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        make_trainer(ON_HOST, **SHORT).fit(program())
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@pytest.mark.parametrize("program", [WritesInPlace, WritesAWeight])
def test_a_write_to_a_saved_tensor_is_still_an_error(ranks, program):
    assert ranks(1).run(_refusal, program) == [None]


def _fetches_in_backward():
    """For each block that backward asked for, whether it was still on the host."""
    late, start = [], Block.start_returning

    class Noting(Checkpointed):
        def extend(self):
            self.net = nn.ModuleList(block() for _ in range(8))

    def fetch(self, block):
        late.append(block.whereabouts is Whereabouts.ON_HOST)
        start(block)

    with patch("lightning_zero3.activations.offload.ActivationOffload._fetch", fetch):
        make_trainer(ON_HOST, max_steps=1, limit_val_batches=0).fit(Noting())
    return late


def test_each_layers_input_is_fetched_before_backward_asks(ranks):
    (late,) = ranks(1).run(_fetches_in_backward)
    assert len(late) >= 8 and not any(late[1:])


class Large(Layers):
    def forward(self, inputs):
        return super().forward(inputs.repeat(500, 1, 1)).mean(0)

    def on_train_batch_end(self, *_):
        see("usage", getattr(self.trainer.strategy, "memory_usage", dict)().get("host"))


def _usages_and_warnings(options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = observe(Large.main, options | ON_HOST | OFFLOADED | {"chunk_size": 4096}, limit_val_batches=0)
    usages = [value for name, value in seen if name == "usage"]
    return usages, [value for name, value in seen if name == "loss"], {str(each.message) for each in caught}


def test_the_hosts_memory_is_reused_and_within_its_budget(ranks):
    ((usages, losses, _),) = ranks(1).run(_usages_and_warnings, {})
    assert 600_000 < usages[0]["activations"] <= usages[-1]["activations"] <= usages[0]["activations"] + 65_536
    ((usages, same_losses, told),) = ranks(1).run(_usages_and_warnings, {"host_memory": 205_000})
    assert usages[-1]["activations"] == 2 * 65_536  # A third slab would leave no room for the state.
    assert sum(usages[-1].values()) <= 205_000
    assert same_losses == losses and any("no room for more activations" in text for text in told)


class WithUnknownState(Large):
    def extend(self):
        super().extend()
        self.wide = nn.Linear(128, 128)

    def forward(self, inputs):
        return super().forward(inputs) + self.wide(inputs.new_ones(128)).mean()

    def configure_optimizers(self):
        return torch.optim.NAdam(self.parameters(), 0.02, eps=1e-2)

    on_train_batch_end = Program.on_train_batch_end


def test_activations_give_way_to_state_that_nobody_announced(ranks):
    assert_matches_ddp(ranks(1), WithUnknownState.main, ON_HOST | {"host_memory": 500_000, "chunk_size": 4096}, **SHORT)


class BreaksItsGraph(Layers):
    def through(self, layer, hidden):
        return layer(hidden) + hidden[hidden > 0].square().mean()


def _compiled_frames(options):
    torch._dynamo.reset()
    (frames := torch._dynamo.utils.counters["frames"]).clear()
    torch.manual_seed(0)
    model = BreaksItsGraph()
    model.forward = torch.compile(model.forward, backend="aot_eager")
    make_trainer(options, max_steps=1, limit_val_batches=0).fit(model)
    return frames["total"]


def test_the_hooks_are_not_compiled_at_a_graph_break(ranks):
    assert ranks(1).run(_compiled_frames, ON_HOST) == ranks(1).run(_compiled_frames, {})


def _fit_within_the_users_hooks():
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: [saved.detach()], lambda packed: packed[0]):  # noqa: SIM117
        with noting_departures() as departures, pytest.warns(UserWarning, match="has no effect while"):
            make_trainer(ON_HOST, **SHORT).fit(Layers())
    return departures


def test_hooks_around_the_whole_run_come_first(ranks):
    assert ranks(1).run(_fit_within_the_users_hooks) == [[]]


class WithInnerGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        with torch.enable_grad():
            ctx.save_for_backward(leaf := hidden.detach().requires_grad_(), result := leaf.sin())
        return result.detach()

    @staticmethod
    def backward(ctx, gradient):
        leaf, result = ctx.saved_tensors
        result.backward(gradient)
        return leaf.grad


class ReadsASavedLeafsGradient(Layers):
    def through(self, layer, hidden):
        return layer(hidden) + WithInnerGraph.apply(hidden)


class CheckpointsALeaf(Layers):
    def through(self, layer, hidden):
        return checkpoint(layer, hidden.detach().requires_grad_(), use_reentrant=True)


def _warns_of_a_lost_gradient(program):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(ON_HOST, max_steps=1, limit_val_batches=0).fit(program())
    return any("the attributes ['grad']" in str(each.message) for each in caught)


@pytest.mark.parametrize(("program", "warns"), [(ReadsASavedLeafsGradient, True), (CheckpointsALeaf, False)])
def test_a_function_that_saves_a_leaf_of_its_own_gets_a_warning(ranks, program, warns):
    assert ranks(1).run(_warns_of_a_lost_gradient, program) == [warns]


class RunsOut(Program):
    def __init__(self, request):
        super().__init__()
        self.head, self.request = nn.Linear(2, 50_000), request

    def error(self, inputs):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {self.request}.")


def _message(request, options):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        make_trainer(options, num_sanity_val_steps=0).fit(RunsOut(request))
    return caught.value.args


@pytest.mark.parametrize(
    ("request_", "options", "words"),
    [
        ("3.43 MiB", {}, f"this batch's logits, {3 * WIDTH} tokens by 50,000 classes"),
        (
            "2.00 GiB",
            {},
            'do not fit. Use activation checkpointing if it is off, `offload_activations="cpu"`, or a smaller batch',
        ),
        ("2.00 GiB", ON_HOST, "do not fit. Use activation checkpointing if it is off, or a smaller batch"),
    ],
)
def test_running_out_says_what_was_large_and_the_remedy(ranks, request_, options, words):
    ((message,),) = ranks(1).run(_message, request_, options)
    assert message.startswith("CUDA out of memory.") and words in message


@pytest.mark.parametrize(("sequences", "remedy"), [(1, "a shorter sequence"), (2, "a smaller batch")])
def test_a_smaller_batch_is_advised_only_if_there_is_one(sequences, remedy):
    message = explain("CUDA out of memory.", size_of({"input_ids": torch.zeros(sequences, 64)}), [], None, 10**9)
    assert [each for each in ("a shorter sequence", "a smaller batch") if each in message] == [remedy]
