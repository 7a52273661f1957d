"""TorchScript, control flow operators and the user's own threads."""

import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from tests.support.oracle import CROWDED, ON_DEVICE, WIDTH, Program, assert_matches_ddp, make_trainer, see
from tests.support.ranks import DEVICE
from tests.support.sharding import sharded

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
needs_new_cond = pytest.mark.skipif(torch.__version__ < "2.13", reason="its `cond` refuses tensor subclasses")


class ExportsEachEpoch(Program):
    def extend(self):
        self.net[1] = torch.jit.script(nn.Tanh())

    def on_train_epoch_end(self):
        example = torch.ones(2, WIDTH, device=self.device)
        if self.trainer.is_global_zero:
            scripted = torch.jit.script(self.net)
            for module in (torch.jit.trace(self.net, example), scripted, torch.jit.freeze(scripted.eval())):
                torch.jit.save(module, file := io.BytesIO())
                see("exported", torch.jit.load(io.BytesIO(file.getvalue()))(example))
            self.net.train()


class Branches(Program):
    def forward(self, inputs):
        return torch.cond(inputs.sum() > 0, lambda x: self.net(x), lambda x: -self.net(x), (inputs,))


class Serves(Program):
    def on_train_start(self):
        self.interval, self.stop, self.pool = sys.getswitchinterval(), threading.Event(), ThreadPoolExecutor(2)
        sys.setswitchinterval(1e-5)
        self.pool.submit(self.net, torch.ones(1, WIDTH, device=self.device)).result()
        self.served = [self.pool.submit(self.serve) for _ in range(2)]

    @torch.no_grad()
    def serve(self):
        while not self.stop.wait(1e-4):
            self.net(torch.ones(1, WIDTH, device=self.device))

    def on_train_end(self):
        self.stop.set()
        sys.setswitchinterval(self.interval)
        for future in self.served:
            future.result()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "program",
    [pytest.param(ExportsEachEpoch, marks=needs_torchscript), pytest.param(Branches, marks=needs_new_cond), Serves],
)
def test_program(ranks, size, program):
    assert_matches_ddp(ranks(size), program.main, CROWDED, ON_DEVICE)


def _fit_scripted():
    model = Program()
    model.net = torch.jit.script(model.net)
    make_trainer({}).fit(model)


@needs_torchscript
def test_scripted_weights_are_refused(ranks):
    with pytest.raises(Exception, match=r"net\.0\.weight belongs to a TorchScript module"):
        ranks(1).run(_fit_scripted)


def test_the_old_onnx_exporter_is_refused():
    with sharded(module := nn.Linear(2, 2)), pytest.raises(RuntimeError, match="Pass `dynamo=True`"):
        torch.onnx.export(module, (torch.ones(2, device=DEVICE),), io.BytesIO(), dynamo=False)
