"""The stand-ins for DeepSpeed's optimizers, without the strategy. The fixtures are from the real ones."""

import inspect
import pickle
import sys
from copy import deepcopy
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_zero3 import ops
from tests.support.ranks import DEVICE
from tests.support.record_optimizers import OPTIMIZERS, STEPS, run_optimizer

FIXTURES = Path(__file__).parents[1] / "compat" / "fixtures"
# A step rounds a few times, by 6e-8 each, and the errors of 100 steps add up like a random walk.
ROUNDING = 3e-6


def stepped(optimizer, parameters, steps=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(parameter)
        optimizer.step()
    return parameters


def parameter(*shape, dtype=torch.float32):
    return nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE, dtype))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_hundred_steps_are_deepspeeds(name):
    recorded = torch.load(FIXTURES / f"{name}.pt")
    for options, wanted in zip(OPTIMIZERS[name][2], recorded["cases"], strict=True):
        for theirs, ours in zip(wanted, run_optimizer(getattr(ops, name), options, DEVICE), strict=True):
            assert ours.keys() == theirs.keys()
            # DeepSpeed's FusedAdam and FusedLion count in a group's last parameter alone.
            assert ours.pop("step") == STEPS == max(state["step"] for state in wanted)
            for key, value in ours.items():
                limit = ROUNDING * float(theirs[key].abs().max())
                torch.testing.assert_close(value, theirs[key], rtol=0, atol=limit, msg=f"{options} {key}: {{}}".format)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_arguments_are_deepspeeds(name):
    recorded = torch.load(FIXTURES / f"{name}.pt")
    first, *others = inspect.signature(getattr(ops, name)).parameters.values()
    assert (first.name, [(item.name, item.default) for item in others]) == (recorded["first"], recorded["defaults"])
    assert len(getattr(ops, name)(**{first.name: [parameter(2)]}).param_groups) == 1


def test_lamb_follows_its_formula():
    (ours,) = weights = [parameter(40, dtype=torch.float64)]
    weight, moment, squares = ours.detach().clone(), 0, 0
    optimizer = ops.FusedLamb(weights, 0.1, betas=(0.5, 0.75), eps=0.01, weight_decay=0.2)
    for count in range(1, 5):
        stepped(optimizer, weights, 1, seed=count)
        moment, squares = 0.5 * moment + 0.5 * ours.grad, 0.75 * squares + 0.25 * ours.grad**2
        direction = moment / (squares.sqrt() + 0.01) + 0.2 * weight
        weight -= 0.1 * (1 - 0.75**count) ** 0.5 / (1 - 0.5**count) * weight.norm() / direction.norm() * direction
    torch.testing.assert_close(ours.detach(), weight, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_order_in_memory_does_not_matter(name):
    plain, transposed = parameter(5, 7), nn.Parameter(parameter(5, 7).detach().t().contiguous().t())
    for each in (plain, transposed):
        stepped(getattr(ops, name)([each], lr=0.1), [each])
    assert torch.equal(plain, transposed) and not torch.equal(plain, parameter(5, 7))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_keep_fp32_state_through_a_checkpoint(dtype):
    half = parameter(33, dtype=dtype)
    full = nn.Parameter(half.detach().float())
    optimizer, reference = ops.DeepSpeedCPUAdam([half], 0.1), ops.DeepSpeedCPUAdam([full], 0.1)
    full.grad = stepped(optimizer, [half], 1)[0].grad.float()
    reference.step()
    resumed = ops.DeepSpeedCPUAdam([half])
    resumed.load_state_dict(deepcopy(optimizer.state_dict()))
    assert torch.equal(half, full.to(dtype))
    torch.testing.assert_close(resumed.state[half], reference.state[full], rtol=0, atol=0)
    for lean in (ops.DeepSpeedCPUAdam([half], fp32_optimizer_states=False), ops.FusedAdam([half])):
        assert lean.state[stepped(lean, [half])[0]]["exp_avg"].dtype == dtype


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_copy_or_a_loaded_state_goes_on_alike(name):
    (weight,) = weights = [parameter(9)]
    optimizer = getattr(ops, name)(weights, lr=0.1, weight_decay=0.1)
    stepped(optimizer, weights)
    copy, loaded = pickle.loads(pickle.dumps(optimizer)), getattr(ops, name)([nn.Parameter(weight.detach().clone())])
    loaded.load_state_dict(deepcopy(optimizer.state_dict()))
    results = [stepped(each, each.param_groups[0]["params"], seed=1)[0] for each in (optimizer, copy, loaded)]
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_tensors_that_are_updated_together_get_what_they_would_alone():
    """Sizes on either side of a thread's block. The last two share memory, so they must take turns."""
    for overlapping in (0, 1):
        results = []
        for together in (True, False):
            weights = [parameter(numel) for numel in (0, 1, 2**16, 2**17 + 3)]
            weights += [nn.Parameter(weights[-1].data[5:])] * overlapping
            optimizers = [ops.FusedAdam(part, weight_decay=1) for part in ([weights] if together else zip(weights))]
            for weight in weights:
                weight.grad = weight.detach().cos()
            for optimizer in optimizers:
                optimizer.step()
            results.append(weights)
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_adam_takes_over_from_torchs():
    theirs, ours = parameter(9), parameter(9)
    torchs = torch.optim.AdamW([theirs], 0.1, betas=(0.5, 0.75))
    ours.data.copy_(stepped(torchs, [theirs])[0])
    optimizer = ops.FusedAdam([ours])
    optimizer.load_state_dict(deepcopy(torchs.state_dict()))
    torch.testing.assert_close(stepped(optimizer, [ours], seed=1), stepped(torchs, [theirs], seed=1))


def test_a_loaded_group_that_counted_in_its_last_parameter_counts_in_all():
    weights = [parameter(2), parameter(3)]
    stepped(optimizer := ops.FusedAdam(weights), weights)
    saved = deepcopy(optimizer.state_dict())
    saved["state"][0]["step"] = 0
    optimizer.load_state_dict(saved)
    assert [optimizer.state[weight]["step"] for weight in weights] == [3, 3]


def test_adagrad_updates_only_the_rows_of_a_sparse_gradient():
    ours, theirs = parameter(6, 3), parameter(6, 3)
    for weight, optimizer in ((ours, ops.DeepSpeedCPUAdagrad([ours])), (theirs, torch.optim.Adagrad([theirs]))):
        for rows in ([1, 4, 1], [4, 5]):
            optimizer.zero_grad()
            nn.functional.embedding(torch.tensor(rows, device=DEVICE), weight, sparse=True).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert torch.equal(ours[0], parameter(6, 3)[0])


def test_zero_grad_and_the_version_counter():
    (weight,) = weights = [parameter(3)]
    loss, optimizer = weight.square().sum(), ops.FusedAdam(weights, set_grad_none=False)
    stepped(optimizer, weights)
    optimizer.zero_grad()
    assert weight.grad.tolist() == [0, 0, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        *((name, {"amsgrad": True}, "AMSGrad") for name in ("DeepSpeedCPUAdam", "FusedAdam", "FusedLamb")),
        ("FusedLamb", {"max_grad_norm": 1.0}, "gradient_clip_val"),
        ("FusedLion", {"betas": (0.9, 1.0)}, "betas"),
        ("DeepSpeedCPUAdagrad", {"lr": -1}, "lr"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, options, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        getattr(ops, name)([parameter(2)], **options)


def test_another_optimizers_state_is_refused():
    weights = [parameter(2)]
    stepped(lion := ops.FusedLion(weights), weights)
    with pytest.raises(ValueError, match="exp_avg_sq"):
        ops.FusedAdam(weights).load_state_dict(lion.state_dict())


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))

    def training_step(self, batch):
        return self.weight.sum()

    def train_dataloader(self):
        return range(2)


@pytest.mark.parametrize("name", ["DeepSpeedCPUAdam", "FusedLion"])
def test_lightning_cli_builds_them(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    arguments = ["fit", "--optimizer", f"lightning_zero3.ops.{name}", "--optimizer.lr=0.25", "--trainer.max_epochs=1"]
    cli = LightningCLI(
        Line, args=arguments, trainer_defaults=quiet, save_config_callback=None, seed_everything_default=False
    )
    assert cli.model.weight.tolist() == pytest.approx([0.5] * 3, abs=1e-6)  # Either steps by the rate, twice.
