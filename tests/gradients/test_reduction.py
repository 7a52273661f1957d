"""16-bit gradients cross between the ranks in 16 bits, and lose nothing by that."""

from unittest.mock import patch

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_zero3.distributed.transport import Transport
from tests.support.gradients import NUMEL, gradient_of
from tests.support.oracle import ON_DEVICE, STARVED, make_trainer


class Linear(L.LightningModule):
    """Each use has a backward of its own, so the weight's gradient comes that many times, and before the other's."""

    def __init__(self, uses):
        super().__init__()
        self.uses, self.weight, self.other = uses, nn.Parameter(torch.zeros(NUMEL)), nn.Parameter(torch.zeros(NUMEL))

    def training_step(self, batch):
        def add_use(loss, use):
            return loss + (self.weight * gradient_of(self.global_rank, use, self.dtype).to(self.device)).sum()

        loss = self.other.sum()
        for use in range(self.uses):
            loss = checkpoint(add_use, loss, use, use_reentrant=True)
        return loss

    def on_after_backward(self):
        self.average = self.weight.grad.zero3_source.backing.read(torch.float32, torch.device("cpu")).clone()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def _average_and_bytes_sent(options, precision, uses):
    sent = []

    def start_sum(transport, bucket, shard, real=Transport.start_sum):
        sent.append(bucket.nbytes)
        return real(transport, bucket, shard)

    class CountsFromHere(L.Callback):
        on_train_start = staticmethod(lambda *_: sent.clear())

    with patch.object(Transport, "start_sum", start_sum):
        make_trainer(options, [CountsFromHere()], precision=precision, max_steps=1).fit(
            model := Linear(uses), [torch.zeros(1)]
        )
    return model.average, sum(sent)


@pytest.mark.parametrize("options", [STARVED, ON_DEVICE | {"chunk_size": "1MB"}], ids=["offloaded", "on the device"])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("16-true", torch.float16)])
@pytest.mark.parametrize(("size", "uses"), [(2, 1), (3, 1), (3, 3)])
def test_the_average_is_that_of_fp32(ranks, size, uses, precision, dtype, options):
    want = sum(gradient_of(rank, use, dtype).double() for rank in range(size) for use in range(uses)) / size
    for average, nbytes in ranks(size).run(_average_and_bytes_sent, options, precision, uses):
        torch.testing.assert_close(average.double(), want, rtol=1e-6, atol=2e-6)
        assert uses > 1 or nbytes == 2 * NUMEL * dtype.itemsize
