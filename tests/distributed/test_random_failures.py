"""A rank is killed or frozen at a random moment: the other names the cause, and the last checkpoint resumes."""

import os
import random
import signal
import threading
import time

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from tests.support.oracle import ON_DEVICE, WIDTH, Program, block, make_trainer
from tests.support.ranks import ON_GPU, Ranks

TIMEOUT_S, SAVE_EVERY = 4, 5
OPTIONS = ON_DEVICE | {"timeout": TIMEOUT_S}


class Deep(Program):
    def extend(self):
        self.net = nn.Sequential(*(block() for _ in range(8)), nn.Linear(WIDTH, WIDTH))

    def forward(self, inputs):
        for layer in self.net:
            inputs = inputs + layer(inputs)
            assert inputs.numel() == len(inputs.tolist()) * WIDTH  # The host waits for the device, outside our code.
        return inputs


class IsStruck(Deep):
    def __init__(self, seed, blow):
        super().__init__()
        self.rng, self.blow = random.Random(seed), blow

    def on_train_batch_start(self, *_):
        if self.global_step == SAVE_EVERY + 1 and self.rng.randrange(2) == self.global_rank:
            threading.Timer(self.rng.uniform(0, 0.5), os.kill, (os.getpid(), self.blow)).start()


def _train_until_struck(folder, seed, blow):
    make_trainer(ON_DEVICE, max_steps=1).fit(Deep())  # What is slow the first time must not meet the short timeout.
    saving = ModelCheckpoint(folder, "last", every_n_train_steps=SAVE_EVERY, enable_version_counter=False)
    trainer = make_trainer(OPTIONS, [saving], enable_checkpointing=True, max_epochs=-1, limit_val_batches=0)
    trainer.fit(IsStruck(seed, blow))


def _resume(path):
    saved = torch.load(path, weights_only=True)["global_step"]
    trainer = make_trainer(ON_DEVICE, max_epochs=-1, max_steps=saved + 2, limit_val_batches=0)
    trainer.fit(model := Deep(), ckpt_path=path)
    return trainer.global_step - saved, all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("seed", range(10 if ON_GPU else 1))
@pytest.mark.parametrize(
    ("blow", "cause"),
    [(signal.SIGKILL, "has ended"), (signal.SIGSTOP, "the `timeout`")],
    ids=["killed", "frozen"],
)
def test_the_other_rank_names_the_cause_and_the_checkpoint_resumes(ranks, tmp_path, seed, blow, cause):
    victim, pool = random.Random(seed).randrange(2), Ranks(2)
    pool.run(time.time)
    _, failure = pool.outcomes(_train_until_struck, tmp_path, seed, blow, only=1 - victim, limit_s=60)[1 - victim]
    assert cause in failure.strip().splitlines()[-1], failure
    assert ranks(2).run(_resume, tmp_path / "last.ckpt") == [(2, True)] * 2
