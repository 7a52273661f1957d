"""OpenMP's threads sleep between operators once there are more of them than cores, so a run must start none."""

import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.oracle import OFFLOADED, WIDTH, Program, make_trainer
from tests.support.ranks import ON_GPU


def _foreign_threads():
    """Those that are neither Python's nor our kernels'. OpenMP's have the name of the thread that made them."""
    pythons = {thread.native_id for thread in threading.enumerate()}
    tasks = (task for task in Path("/proc/self/task").iterdir() if int(task.name) not in pythons)
    return {task.name for task in tasks if (task / "comm").read_text() != "zero3-kernel\n"}


class WritesALargeWeight(Program):
    def extend(self):
        self.net.extend([nn.Linear(WIDTH, 1 << 15), nn.Linear(1 << 15, WIDTH)])

    def on_train_batch_end(self, *_):
        self.net[-1].weight.data.clamp_(-1, 1)
        self.threads = _foreign_threads()


def _threads_started(options):
    torch.set_num_threads(2)
    try:
        torch.ones(1 << 20).exp_()
        trainer, before = make_trainer(options, max_steps=2), _foreign_threads()
        trainer.fit(model := WritesALargeWeight())
        return len(model.threads - before)
    finally:
        torch.set_num_threads(1)


@pytest.mark.skipif(ON_GPU, reason="forward does not use OpenMP there")
@pytest.mark.parametrize("options", [OFFLOADED, {"offload_parameters": "none", "offload_optimizer": "none"}])
def test_training_on_the_cpu_starts_no_second_team(ranks, options):
    assert ranks(1).run(_threads_started, options) == [0]
