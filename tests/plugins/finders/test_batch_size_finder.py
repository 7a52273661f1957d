"""The batch-size finder works on one device, wherever in a step the memory runs out."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from tests.support.cards import RestlessCard, planning_on
from tests.support.oracle import CROWDED, DDP, OFFLOADED, WIDTH, Program, assert_same, observe, see
from tests.support.ranks import needs_gpu

MOST_ROWS = 11


class Limited(Program):
    def __init__(self, where, batch_size=2):
        super().__init__()
        self.where, self.batch_size = where, batch_size

    def run_out(self, where):
        if where == self.where and self.batch_size > MOST_ROWS:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def forward(self, inputs):
        hidden = self.net[0](inputs)
        self.run_out("forward")
        if hidden.requires_grad:  # By then the last layer has handed its gradients on.
            hidden.register_hook(lambda _: self.run_out("backward"))
        return self.net[1:](hidden)

    def on_before_optimizer_step(self, optimizer):
        self.run_out("step")

    def validation_step(self, inputs):
        self.error(inputs)

    def train_dataloader(self):
        data = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(1))
        return DataLoader(data, self.batch_size, shuffle=True)


def _tune(where, trainer):
    model, trainer = Limited(where), trainer(max_epochs=1)
    assert Tuner(trainer).scale_batch_size(model, mode="binsearch", margin=0) == MOST_ROWS
    trainer.fit(model)


def _with_the_callback(where, trainer):
    trainer(max_epochs=1, callbacks=[BatchSizeFinder("binsearch", margin=0)]).fit(Limited(where))


def _fresh(trainer):
    trainer(max_epochs=1).fit(Limited(None, MOST_ROWS))


def _with_the_planner(*arguments):
    with planning_on(RestlessCard(30_000)):
        return observe(*arguments)


@pytest.mark.parametrize(
    ("where", "main", "run", "options"),
    [
        ("forward", _tune, observe, CROWDED),
        ("backward", _with_the_callback, observe, OFFLOADED),
        ("backward", _tune, _with_the_planner, {"chunk_size": 256}),
        ("step", _with_the_callback, _with_the_planner, {"chunk_size": 256}),
    ],
)
def test_the_fit_that_follows_is_ddps_at_the_size_found(ranks, where, main, run, options):
    assert_same(ranks(1).run(observe, _fresh, DDP), ranks(1).run(run, partial(main, where), options))


def _refused(trainer):
    with pytest.raises(ValueError, match="not supported with distributed strategies"):
        Tuner(trainer()).scale_batch_size(Limited(None))


def test_several_ranks_and_ddp_are_still_refused(ranks):
    ranks(2).run(observe, _refused, {})
    ranks(1).run(observe, _refused, DDP)


class Hungry(Limited):
    """1.3 GB of training state, and 42 MB of activations a row."""

    def extend(self):
        self.wide = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(20)))

    def training_step(self, inputs, index):
        hidden = inputs[:, :1, None].expand(-1, 256, 2048)
        for layer in self.wide:
            hidden = layer(hidden).tanh()
        return hidden.square().mean()


def _on_a_small_card(trainer):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.2e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        model, trainer = Hungry(None), trainer(max_steps=4, limit_val_batches=0)
        see("size", Tuner(trainer).scale_batch_size(model))
        model.state_dict = dict  # The oracle would send all of it between processes.
        trainer.fit(model)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_gpu
def test_with_torchs_allocator_the_size_is_what_activations_allow(ranks):
    (seen,) = ranks(1).run(observe, _on_a_small_card, {})
    assert dict(seen)["size"] == 16 and [name for name, _ in seen].count("loss") == 4
