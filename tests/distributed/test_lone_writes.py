"""A rank may write weights alone, as under DDP."""

import time
import warnings
from pathlib import Path

import pytest
import torch

from lightning_zero3.checkpoint import reading
from tests.support.oracle import CROWDED, ON_DEVICE, WIDTH, Program, assert_matches_ddp, make_trainer, see


class SamplesWithOtherWeights(Program):
    writer = 0

    def on_train_epoch_end(self):
        if self.global_rank == self.writer:
            trained = {name: value.clone() for name, value in self.state_dict().items()}
            self.load_state_dict({name: value / 2 for name, value in trained.items()})
            self.meanwhile()
            self.load_state_dict(trained)
        else:
            self.meanwhile()

    def meanwhile(self):
        see("sample", self(torch.ones(WIDTH, device=self.device)))


class AnotherRankWrites(SamplesWithOtherWeights):
    writer = 1


class OthersWaitInABarrier(SamplesWithOtherWeights):
    def meanwhile(self):
        torch.distributed.barrier()
        super().meanwhile()


class SavesMeanwhile(SamplesWithOtherWeights):
    def meanwhile(self):
        self.trainer.save_checkpoint(path := Path(self.trainer.default_root_dir, "a.ckpt"))
        see("saved", reading.load(path, True)["state_dict"]["net.0.weight"])
        self.trainer.strategy.barrier()


class BroadcastsALoneWrite(Program):
    def on_train_epoch_start(self):
        if self.global_rank == 1:
            self.net[0].bias.data.fill_(0.1)
        torch.distributed.broadcast(self.net[0].bias.data, 1)


@pytest.mark.parametrize(
    "program", [SamplesWithOtherWeights, AnotherRankWrites, OthersWaitInABarrier, SavesMeanwhile, BroadcastsALoneWrite]
)
def test_program(ranks, program):
    assert_matches_ddp(ranks(3), program.main, CROWDED, ON_DEVICE | {"state_dict_type": "sharded"})


def _copies_after_a_slow_rank():
    class AllWrite(Program):
        def extend(self):
            self.more = torch.nn.ParameterList(torch.ones(2) for _ in range(30))

        def on_train_start(self):
            for index, weight in enumerate(self.more):
                time.sleep(1.5 if (index, self.global_rank) == (0, 1) else 0.1 * (index < 8 and self.global_rank == 0))
                weight.data.add_(1)
            counts.append(len(self.trainer.strategy._engine.run.store.lone_writes.copies))

    counts = []
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The ranks wrote")
        make_trainer({}, max_steps=1).fit(model := AllWrite())
    assert all(weight.tolist() == [2, 2] for weight in model.more)
    return counts[0]


def test_a_slow_rank_catches_up_and_the_ranks_write_together_again(ranks):
    assert all(0 < count < 10 for count in ranks(2).run(_copies_after_a_slow_rank))


def _write_alone_for_good():
    class Writes(Program):
        def on_train_start(self):
            self.net[0].bias.requires_grad_(False)
            self.net[2].bias.requires_grad_(False)
            self.before = self.net[2].bias.tolist()
            self.net[2 * self.global_rank].bias.data.fill_(7)

    with pytest.warns(match="The ranks wrote different values to net.0.bias"):
        make_trainer(CROWDED, max_steps=1).fit(model := Writes())
    return set(model.net[0].bias.tolist()), model.net[2].bias.tolist() == model.before


def test_what_is_left_at_the_step_takes_rank_0s_values_with_a_warning(ranks):
    assert ranks(2).run(_write_alone_for_good) == [({7}, True)] * 2
