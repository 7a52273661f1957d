"""DeepSpeed's functions, in programs that are written for DeepSpeed, beside plain ones under DDP."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

from lightning_zero3 import compat
from lightning_zero3.compat import checkpointing, zero
from tests.support.oracle import DDP, ON_DEVICE, STARVED, WIDTH, Program, assert_same, block, observe, see

SHORT = {"max_epochs": 1, "limit_val_batches": 0}


def change(layer, how):
    with torch.no_grad():
        layer.weight[:2].mul_(0.5)
        layer.weight.add_(layer.weight.mean())
    if how == "assign":
        layer.bias.data = layer.bias.data * 2 + 1


class Edited(Program):
    """Every rank makes the same edits: while the model is built, between steps, and after the run."""

    def edit(self, layer, how):
        change(layer, how)

    def configure_model(self):
        self.more = nn.Sequential(block(), block())
        self.edit(self.more[0][0], "assign")  # Sharded by now.
        self.edit(self.more[1][2], "assign")  # Not yet.

    def forward(self, inputs):
        return self.more(self.net(inputs))

    def on_train_batch_end(self, outputs, batch, index):
        self.edit(self.net[0], "assign" if index % 2 else "in place")

    @classmethod
    def main(cls, trainer):
        trainer().fit(model := cls())
        model.edit(model.net[2], "assign")
        see("after the run", model.net[2].bias)


class EditedByOneRank(Edited):
    def edit(self, layer, how):
        with zero.GatheredParameters(layer.parameters(), modifier_rank=1):
            if torch.distributed.get_rank() == 1:
                change(layer, how)


def test_one_rank_may_write_alone(ranks):
    wanted = ranks(2).run(observe, Edited.main, DDP, **SHORT)
    for options in (STARVED, ON_DEVICE):
        assert_same(wanted, ranks(2).run(observe, EditedByOneRank.main, options, **SHORT))


class Plain(Program):
    def configure_model(self):
        self.more = block()

    def forward(self, inputs):
        return self.more(self.net(inputs) * 2) @ self.net[2].weight[:, :WIDTH]


class ForDeepSpeed(Program):
    def configure_model(self):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            with zero.Init():
                self.more = block()
        zero.register_external_parameter(self, self.net[2].weight)

    def forward(self, inputs):
        hidden = checkpointing.checkpoint(lambda x, debug: self.more(self.net(x) * debug), inputs, debug=2)
        with zero.GatheredParameters(self.net[2].weight, modifier_rank=0, fwd_module=self):
            return hidden @ self.net[2].weight[:, :WIDTH]


def test_a_program_for_deepspeed_trains_as_a_plain_one(ranks):
    wanted = ranks(2).run(observe, Plain.main, DDP, **SHORT)
    assert_same(wanted, ranks(2).run(observe, ForDeepSpeed.main, STARVED, **SHORT))


def test_init_outside_the_strategy_says_that_it_shards_nothing():
    with pytest.warns(UserWarning, match="configure_model"), zero.Init(dtype=torch.bfloat16):
        layer = nn.Linear(2, 2)
    assert (layer.weight.dtype, torch.get_default_dtype()) == (torch.bfloat16, torch.float32)
    with pytest.warns(UserWarning, match="ignores module"):
        zero.Init(module=layer)
    with pytest.raises(ValueError, match="zero_quantized_weights"):
        zero.Init(zero_quantized_weights=True)


class EntersAlone(Program):
    def on_after_backward(self):
        with zero.GatheredParameters(self.net[0].weight, modifier_rank=0, enabled=self.global_rank == 0):
            pass


def test_a_rank_that_enters_alone_gets_an_error(ranks):
    outcomes = ranks(2).outcomes(observe, EntersAlone.main, {}, limit_s=60, **SHORT)
    assert "`GatheredParameters` of 1 parameter(s)" in outcomes[0][1]


class FullValues(Program):
    """Each value that is set needs more than 16 bits, and the step is simple enough to work out."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5, momentum=0.5)

    def on_before_optimizer_step(self, optimizer):
        bias = self.net[2].bias
        full = partial(torch.full, bias.shape)
        if self.global_step == 0:
            assert compat.safe_get_full_optimizer_state(bias, "momentum_buffer") is None
            return
        compat.safe_set_full_fp32_param(bias, full(1 + 2.0**-12))
        compat.safe_set_full_grad(bias, full(2.0**-3 + 2.0**-15))
        compat.safe_set_full_optimizer_state(bias, full(2.0**-2 + 2.0**-14), "momentum_buffer")
        see("grad", compat.safe_get_full_grad(bias).unique().item())

    def on_train_end(self):
        bias = self.net[2].bias
        see("momentum", compat.safe_get_full_optimizer_state(bias, "momentum_buffer").unique().item())
        see("master", compat.safe_get_full_fp32_param(bias).unique().item())
        with pytest.raises(ValueError, match="momentum_buffer"):
            compat.safe_get_full_optimizer_state(bias, "exp_avg")


@pytest.mark.parametrize(("size", "options"), [(1, STARVED), (2, ON_DEVICE)])
def test_full_values_are_fp32_behind_bf16(ranks, size, options):
    wanted = {"grad": 2**-3 + 2**-15, "momentum": 2**-2 + 2**-14, "master": 1 + 2**-12 - 2**-3 - 2**-15}
    for seen in ranks(size).run(observe, FullValues.main, options, precision="bf16-true", max_steps=2, **SHORT):
        assert {name: value for name, value in seen if name in wanted} == wanted
