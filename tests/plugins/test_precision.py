"""Each of Lightning's precision names keeps its meaning."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision

from lightning_zero3 import Zero3Precision, Zero3Strategy
from tests.support.oracle import CROWDED, ON_DEVICE, Program, assert_matches_ddp, see
from tests.support.ranks import DEVICE


class ShowsDtypes(Program):
    def extend(self):
        self.norm = torch.nn.LayerNorm(6)
        self.register_buffer("offset", torch.zeros(6))

    def forward(self, inputs):
        outputs = self.net(self.norm(inputs) + self.offset)
        see("dtypes", [tensor.dtype for tensor in (inputs, outputs, self.offset, self.net[0].weight)])
        return outputs

    def on_after_backward(self):
        see("gradient", self.net[0].weight.grad.dtype)

    @classmethod
    def main(cls, trainer):
        (chosen := trainer(max_epochs=1)).fit(model := cls())
        chosen.validate(model, verbose=False)  # In inference mode, on NCCL.


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    # In 16 bits, DDP rounds ties the other way, or has 16-bit moments and no master. test_optimizers.py is exact.
    [("32-true", 1e-5), ("64-true", 1e-12), ("bf16-mixed", 1e-2), ("bf16-true", 2e-2), ("16-true", 1e-2)],
)
@pytest.mark.parametrize("size", [1, 2])
def test_precision_matches_ddp(ranks, size, precision, tolerance):
    assert_matches_ddp(ranks(size), ShowsDtypes.main, CROWDED, ON_DEVICE, precision=precision, tolerance=tolerance)


class Overflows(Program):
    fused = False

    def training_step(self, inputs, index):
        see("scale", self.trainer.scaler.get_scale())
        return self.error(inputs) * (1e8 if (index, self.global_rank) == (1, 0) else 1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02, eps=1e-2, fused=self.fused)


def fit_with_scaler(fused, trainer):
    scaler, model = torch.amp.GradScaler(DEVICE.type, init_scale=256, growth_interval=2), Overflows()
    model.fused = fused
    trainer(plugins=MixedPrecision("16-mixed", DEVICE.type, scaler), gradient_clip_val=None if fused else 0.3).fit(
        model
    )


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_the_loss_scale_grows_and_backs_off_as_under_ddp(ranks, size, fused):
    (seen, *_) = assert_matches_ddp(ranks(size), partial(fit_with_scaler, fused), CROWDED, tolerance=1e-3)
    assert [value for name, value in seen if name == "scale"][:5] == [256, 256, 128, 128, 256]


@pytest.mark.parametrize(
    ("precision", "stock"),
    [("32-true", Precision), ("64-true", DoublePrecision), ("bf16-mixed", MixedPrecision), ("16-true", HalfPrecision)],
)
def test_the_trainers_precision_becomes_ours(precision, stock):
    for settings in ({"precision": precision}, {"plugins": Zero3Precision(precision)}):
        plugin = L.Trainer(strategy="zero3_offload", accelerator=CPUAccelerator(), **settings).precision_plugin
        assert isinstance(plugin, Zero3Precision) and isinstance(plugin, stock) and plugin.precision == precision
        assert getattr(plugin, "device", "cpu") == "cpu"


def test_a_precision_plugin_that_we_do_not_know_is_refused():
    class Custom(Precision):
        pass

    with pytest.raises(TypeError, match=r"cannot use the precision plugin Custom.*bf16-mixed"):
        L.Trainer(strategy=Zero3Strategy(), accelerator="cpu", plugins=Custom())
    with pytest.raises(ValueError, match="Did you mean 'bf16-mixed'"):
        Zero3Precision("bf16-mix")
