"""Muon is fused, alone or inside a wrapper, and each matrix is orthogonalised once in the whole job."""

import tempfile
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn, optim

from lightning_zero3 import torch_private
from lightning_zero3.optim.fused import FusedStep
from lightning_zero3.optim.offload import OffloadOptimizer
from tests.support.cards import RestlessCard, planning_on
from tests.support.optimizers import OnMasters
from tests.support.oracle import (
    CROWDED,
    DDP,
    ON_DEVICE,
    STARVED,
    WIDTH,
    Program,
    assert_matches_ddp,
    assert_same,
    observe,
    see,
)

ON_DISK = {"offload_parameters": "nvme", "offload_optimizer": "nvme", "nvme_path": tempfile.gettempdir()}
SHORT = {"max_epochs": 1, "limit_val_batches": 0}
MUON = partial(optim.Muon, lr=0.02, weight_decay=0.1)
# Newton-Schulz runs in bf16, so a difference in the last bit of its input can change an update by a few percent.
# In float64 none gets that far.
EXACT = {"precision": "64-true", "tolerance": 1e-9}


class Beside(optim.Optimizer):
    """Muon for the matrices and AdamW for the rest, as people wrap them. It also edits between the two."""

    def __init__(self, parameters):
        parameters = list(parameters)
        self.parts = [
            MUON([p for p in parameters if p.ndim == 2]),
            optim.AdamW([p for p in parameters if p.ndim != 2], 0.02, eps=1e-2),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure):
        loss = self.parts[0].step(closure)
        with torch.no_grad():
            self.param_groups[1]["params"][0].grad.add_(self.param_groups[0]["params"][0].mean())
        self.parts[1].step()
        return loss

    def state_dict(self):
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, saved):
        for part, own in zip(self.parts, saved["parts"], strict=True):
            part.load_state_dict(own)
        self.param_groups = [group for part in self.parts for group in part.param_groups]


def alone(parameters, **settings):
    first, *others = (p for p in parameters if p.ndim == 2)
    groups = [{"params": [first], "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}, {"params": others}]
    return MUON(groups, **settings)


class Matrices(Program):
    """Tall and wide ones, one that is transposed in memory, and one that only some steps use."""

    def __init__(self, make):
        super().__init__()
        self.make = make

    def extend(self):
        self.net = nn.Sequential(nn.Linear(WIDTH, 37), nn.Tanh(), nn.Linear(37, 11), nn.Tanh(), nn.Linear(11, WIDTH))
        self.net[2].weight.data = self.net[2].weight.data.t().contiguous().t()
        self.sometimes = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, inputs):
        return self.net(self.sometimes(inputs) if self.global_step % 2 else inputs)

    def configure_optimizers(self):
        return self.make(self.parameters())

    def on_train_batch_end(self, *_):
        if self.trainer.accumulate_grad_batches == 1:
            see("gradient", self.net[0].weight.grad)

    def on_train_end(self):
        for optimizer in getattr(self.trainer.optimizers[0], "parts", self.trainer.optimizers):
            for state in optimizer.state.values():
                for key in sorted(state):
                    see(key, state[key])


def fit(make, trainer):
    trainer().fit(Matrices(make))


def resume(make, trainer):
    (first := trainer()).fit(Matrices(make))
    first.save_checkpoint(path := f"{first.default_root_dir}/a.ckpt")
    trainer(max_epochs=2).fit(Matrices(make), ckpt_path=path)


@pytest.mark.parametrize("make", [alone, Beside])
@pytest.mark.parametrize("size", [1, 3])
def test_it_trains_and_resumes_as_under_ddp(ranks, make, size):
    settings = SHORT | EXACT | {"gradient_clip_val": 0.3, "delays": True}
    assert_matches_ddp(ranks(size), partial(resume, make), {}, ON_DEVICE, STARVED, ON_DISK, **settings)


def test_on_two_nodes_with_accumulation_and_clipping_by_value(ranks):
    settings = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value", "accumulate_grad_batches": 2}
    assert_matches_ddp(ranks(2, 2), partial(fit, Beside), CROWDED, **settings | SHORT | EXACT)


def _with_a_restless_planner(trainer):
    with planning_on(RestlessCard(40_000)):
        fit(Beside, trainer)


@pytest.mark.parametrize("size", [1, 2])
def test_while_the_planner_moves_its_buffers(ranks, size):
    assert_matches_ddp(ranks(size), _with_a_restless_planner, {"chunk_size": 1024}, **EXACT)


def _counts(make):
    with (
        patch.object(torch_private, "orthogonalise", side_effect=torch_private.orthogonalise) as orthogonalise,
        patch.object(FusedStep, "step", autospec=True, side_effect=FusedStep.step) as step,
    ):
        observe(partial(fit, make), CROWDED, max_steps=2, limit_val_batches=0)
    return orthogonalise.call_count, step.call_count


@pytest.mark.parametrize(("make", "fused_steps"), [(alone, 2), (Beside, 4)])
def test_each_matrix_is_orthogonalised_on_one_rank(ranks, make, fused_steps):
    assert ranks(3).run(_counts, make) == [(3, fused_steps), (2, fused_steps), (2, fused_steps)]


def _only(kind, seen):
    return [[(name, value) for name, value in rank if name.startswith(kind)] for rank in seen]


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_the_fast_kernels_take_the_step_of_torch_on_masters(ranks, precision):
    settings = {"precision": precision, "max_steps": 1, "limit_val_batches": 0}
    make = partial(alone, momentum=0.5)  # Halving is exact, so both round the same direction to bf16.
    wanted = ranks(1).run(observe, partial(fit, partial(OnMasters, make)), DDP, **settings)
    got = ranks(1).run(observe, partial(fit, make), {}, **settings)
    assert_same(_only("final", wanted), _only("final", got), tolerance=1e-6)


def test_compact_momentum_stays_close_and_does_not_depend_on_the_tier(ranks):
    run = partial(ranks(2).run, observe, partial(fit, alone), **SHORT)
    compact = run({"state_dtype": "int8"})
    assert_same(compact, run(ON_DISK | {"state_dtype": "int8", "chunk_size": 256}), tolerance=0)
    assert_same(_only("loss", run(DDP)), _only("loss", compact), tolerance=5e-3)  # Momentum has 4 bits of mantissa.


class AssignsBetween(Beside):
    def step(self, closure):
        loss, bias = self.parts[0].step(closure), self.param_groups[1]["params"][0]
        bias.grad = halved = bias.grad / 2
        self.parts[1].step()
        see("halved", halved)
        return loss


def _fit_showing_masters_anew(make, trainer):
    with patch.object(OffloadOptimizer, "_may_keep_showing_masters", return_value=False):
        fit(make, trainer)


@pytest.mark.parametrize("make", [Beside, AssignsBetween])
@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_keeping_masters_shown_across_an_inner_step_changes_no_bit(ranks, make, precision):
    settings = SHORT | {"precision": precision, "gradient_clip_val": 0.3}
    fits = _fit_showing_masters_anew, fit
    assert_same(*(ranks(1).run(observe, partial(each, make), ON_DEVICE, **settings) for each in fits), tolerance=0)


class CompilesItsParts(Beside):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.parts[1].step = torch.compile(self.parts[1].step, backend="eager")


def test_an_inner_step_may_be_compiled(ranks):
    run = partial(ranks(1).run, observe, precision="64-true", **SHORT)
    assert_same(run(partial(fit, Beside), DDP), run(partial(fit, CompilesItsParts), CROWDED), tolerance=1e-9)


class MakesOneEachTime(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            optim.SGD([parameter], 0.1, momentum=0.5).step()
        return loss


def test_only_a_few_inner_optimizers_are_fused(ranks):
    assert_matches_ddp(ranks(1), partial(fit, MakesOneEachTime), CROWDED, **SHORT)
    assert ranks(1).run(_counts, MakesOneEachTime) == [(0, 4)]
