"""What programs ask of DDP's wrapper, and of a Trainer after `fit`."""

import copy
import pickle

import pytest
from lightning.pytorch.callbacks import Callback
from torch import nn

from tests.support.oracle import CROWDED, WIDTH, Program, assert_matches_ddp, make_trainer, see


class GivesHints(Program):
    def extend(self):
        self.net.insert(0, nn.BatchNorm1d(WIDTH))

    def on_train_start(self):
        wrapper = self.trainer.model
        wrapper._set_static_graph()
        wrapper.broadcast_buffers = False
        see("group", (wrapper.process_group.size(), wrapper.require_backward_grad_sync, wrapper.module is self))


def test_hints_are_accepted(ranks):
    assert_matches_ddp(ranks(2), GivesHints.main, CROWDED, find_unused=False)


def _call(name):
    class Calls(Program):
        def on_train_start(self):
            with pytest.raises(NotImplementedError, match=f"`{name}` needs `DistributedDataParallel`"):
                getattr(self.trainer.model, name)(None)
            refused.append(name)

    refused = []
    make_trainer({}, max_steps=1).fit(Calls())
    return refused


@pytest.mark.parametrize("name", ["register_comm_hook", "join", "_register_fused_optim"])
def test_what_needs_ddps_reducer_is_refused_by_name(ranks, name):
    assert ranks(1).run(_call, name) == [[name]]


class KeepsItsTrainer(Callback):
    def on_fit_start(self, trainer, module):
        self.trainer = trainer


def _copy_callbacks(trainer):
    (made := trainer(callbacks=[KeepsItsTrainer()])).fit(Program())
    for copied in (copy.deepcopy(made.callbacks), pickle.loads(pickle.dumps(made.callbacks))):
        see("weight", copied[0].trainer.lightning_module.net[0].weight)


@pytest.mark.parametrize("size", [1, 2])
def test_callbacks_that_refer_to_their_trainer_can_be_copied(ranks, size):
    assert_matches_ddp(ranks(size), _copy_callbacks, CROWDED | {"exclude_frozen_parameters": True})


class TakesItsClosureByKeyword(Program):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        step = optimizer.step
        optimizer.step = lambda *, closure: step(closure=closure)
        return optimizer


def test_a_custom_step_gets_its_closure_by_keyword(ranks):
    assert_matches_ddp(ranks(1), TakesItsClosureByKeyword.main)
