"""A rank that reads alone gets the present values of the tensor that it asked for, whatever the others are doing."""

import time
from unittest.mock import patch

import pytest
import torch

from lightning_zero3.distributed import channel
from lightning_zero3.optim.fused import FusedStep
from tests.support.oracle import ON_DEVICE, STARVED, Program, assert_matches_ddp, common_folder, make_trainer, see


def _moments(optimizer):
    return [state["exp_avg"] for state in optimizer.state.values()]


class ReadsWhileOthersLag(Program):
    """The other node has agreed on the step, but has neither made the state nor queued an update."""

    @classmethod
    def main(cls, trainer):
        def agree_then_lag(*args, agree=FusedStep._agree):
            agreed = agree(*args)
            time.sleep(0.5 * (torch.distributed.get_rank() >= 2))
            return agreed

        with patch.object(FusedStep, "_agree", agree_then_lag), patch.object(channel, "_PATIENCE_S", 0):
            trainer(max_steps=2).fit(cls())

    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            see("moment", _moments(self.optimizers().optimizer)[-1])
            see("weight", self.net[0].weight)


class ReadsAnEarlierTrainersState(Program):
    earlier = ()

    @classmethod
    def main(cls, trainer):
        (first := trainer(max_steps=1)).fit(cls())
        second = cls()
        second.earlier = _moments(first.optimizers[0])
        with patch.object(channel, "_PATIENCE_S", 0):
            trainer(max_steps=2).fit(second)

    def on_train_batch_end(self, *_):
        if self.earlier:
            if self.global_rank == 0:
                see("earlier", self.earlier[0])
                see("present", _moments(self.optimizers().optimizer)[0])
            self.wait()

    def wait(self):
        self.trainer.strategy.barrier()


class OthersWaitElsewhere(ReadsAnEarlierTrainersState):
    def wait(self):
        torch.distributed.barrier()


@pytest.mark.parametrize("program", [ReadsWhileOthersLag, ReadsAnEarlierTrainersState, OthersWaitElsewhere])
def test_across_nodes(ranks, program):
    assert_matches_ddp(ranks(4, nodes=2), program.main, STARVED | {"fetch": "all_gather"})


def _bytes_received_in_a_save():
    received = []

    def counting(output, *args, collective=torch.distributed.all_to_all_single, **keywords):
        received.append(output.nbytes)
        return collective(output, *args, **keywords)

    class Saves(Program):
        def on_train_end(self):
            with common_folder() as folder, patch.object(torch.distributed, "all_to_all_single", counting):
                self.trainer.save_checkpoint(f"{folder}/a.ckpt")

    make_trainer(ON_DEVICE, max_steps=1).fit(Saves())
    return sum(received)


def test_a_full_save_sends_shards_to_the_writer_alone(ranks):
    moment_bytes = 2 * sum(parameter.nbytes for parameter in Program().parameters())  # Weights may be in the cache.
    writer, *others = ranks(3).run(_bytes_received_in_a_save)
    assert writer >= moment_bytes and others == [0, 0]
