"""With accumulation, the ranks reduce once a step if each has room for sums of its own."""

from collections import Counter
from unittest.mock import patch

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_zero3.distributed.channel import ControlChannel
from lightning_zero3.distributed.transport import Transport
from lightning_zero3.gradients.local import LocalSums
from tests.support.gradients import NUMEL, gradient_of
from tests.support.oracle import ON_DEVICE, Program, assert_matches_ddp, block, make_trainer, see

BATCHES = 4
ROOMY = ON_DEVICE | {"device_memory": "1MB"}
_counts = Counter()


class Linear(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(NUMEL))

    def on_train_batch_start(self, batch, index):
        if index % BATCHES == 0:
            _counts.clear()

    def training_step(self, batch, index):
        return BATCHES * (self.weight * gradient_of(self.global_rank, index % BATCHES).to(self.device)).sum()

    def on_before_optimizer_step(self, optimizer):
        self.average = self.weight.grad.zero3_source.backing.read(torch.float32, torch.device("cpu")).clone()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def _average_and_bytes_sent(options):
    def start_sum(transport, bucket, shard, real=Transport.start_sum):
        _counts["bytes"] += bucket.nbytes
        return real(transport, bucket, shard)

    with patch.object(Transport, "start_sum", start_sum):
        trainer = make_trainer(options, precision="bf16-true", accumulate_grad_batches=BATCHES, max_steps=2)
        trainer.fit(model := Linear(), DataLoader(range(4 * BATCHES)))
    return model.average, _counts["bytes"]


@pytest.mark.parametrize(
    ("options", "bytes_each", "tolerance"),
    [
        (ROOMY, 4, 2e-6),
        (ROOMY | {"gradient_dtype": "bfloat16"}, 2, 0.2),
        ({"device_memory": 6000}, 2 * BATCHES, 2e-6),  # The weights fit, and the sums do not.
    ],
)
def test_what_crosses_in_a_step(ranks, options, bytes_each, tolerance):
    want = sum(gradient_of(rank, batch).double() for rank in range(2) for batch in range(BATCHES)) / 2
    for average, nbytes in ranks(2).run(_average_and_bytes_sent, options):
        torch.testing.assert_close(average.double(), want, rtol=1e-6, atol=tolerance)
        assert nbytes == NUMEL * bytes_each


class UsesGradientsInMidWindow(Program):
    """As under DDP, each rank finds its own sum, and may change it alone."""

    def extend(self):
        self.rare = block()

    def training_step(self, inputs, index):
        return self.error(inputs + self.rare(inputs) if index % 3 == self.global_rank else inputs)

    def on_train_batch_end(self, outputs, batch, index):
        if index == 1:
            see("own sum", self.net[0].weight.grad)
            self.net[0].bias.grad.mul_(self.global_rank)
            self.net[2].weight.grad = None
            self.kept = self.net[2].bias.grad

    def on_before_optimizer_step(self, optimizer):
        if (kept := vars(self).pop("kept", None)) is not None:
            see("kept, and averaged since", kept)
            kept.mul_(0.1)


def test_a_gradient_in_mid_window_is_the_ranks_own(ranks):
    assert_matches_ddp(ranks(2), UsesGradientsInMidWindow.main, ROOMY, accumulate_grad_batches=3, gradient_clip_val=0.3)


class LosesItsRoom(Program):
    @classmethod
    def main(cls, trainer):
        def would_fit(local, *_):
            local.offload()
            return (module.trainer.fit_loop.batch_idx, module.global_rank) != (1, 1)

        module = cls()
        with patch.object(LocalSums, "would_fit", would_fit):
            trainer().fit(module)


def test_one_rank_without_room_makes_all_reduce(ranks):
    assert_matches_ddp(ranks(2), LosesItsRoom.main, ROOMY, accumulate_grad_batches=4)


class Counts(Program):
    def extend(self):
        self.register_buffer("unused", torch.zeros(1))

    def on_train_batch_start(self, *_):
        _counts.clear()

    def on_train_batch_end(self, *_):
        self.counted = dict(_counts)


def _exchanges_in_the_last_step():
    def tell_all(channel, what, *args, real=ControlChannel._tell_all):
        _counts[what] += 1
        return real(channel, what, *args)

    with patch.object(ControlChannel, "_tell_all", tell_all):
        make_trainer(ROOMY, gradient_clip_val=1, max_steps=4).fit(model := Counts())
    return model.counted


def test_a_step_of_a_model_that_fits_takes_eight_exchanges(ranks):
    for counts in ranks(2).run(_exchanges_in_the_last_step):
        assert sum(counts.values()) <= 8, counts
