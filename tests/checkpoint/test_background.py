"""With `AsyncCheckpointIO`, a checkpoint is the state at the call, and a failure is neither lost nor loses work."""

import errno
import threading
from functools import partial
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from lightning_zero3.checkpoint import files, reading
from lightning_zero3.storage import machine
from tests.support.oracle import CROWDED, DDP, assert_same, make_trainer, observe
from tests.support.resuming import Resumable, assert_same_state, keep_the_best_and_the_last

pytestmark = pytest.mark.parametrize("form", ["full", "sharded"])


def save_and_train_on(path, options, in_background):
    trained, create, history = threading.Event(), files.creating, []

    class Saves(Resumable):
        def on_train_epoch_end(self):
            history.append(self.current_epoch)
            self.counts += 1
            if self.current_epoch == 1:
                self.trainer.save_checkpoint(path)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["history"] = history

        def on_train_end(self):
            assert path.exists() != in_background
            self.trainer.strategy.barrier()
            trained.set()

    def create_late(path):
        assert not in_background or trained.wait(60)
        return create(path)

    torch.manual_seed(0)
    with patch.object(files, "creating", create_late):
        plugins = AsyncCheckpointIO() if in_background else None
        make_trainer(options, max_epochs=4, precision="bf16-true", plugins=plugins).fit(Saves())


def test_training_goes_on_and_changes_nothing_in_the_checkpoint(ranks, tmp_path, form):
    ranks(2).run(save_and_train_on, tmp_path / "now", CROWDED, False)
    ranks(2).run(save_and_train_on, tmp_path / "later", CROWDED | {"state_dict_type": form}, True)
    later = reading.load(tmp_path / "later", True)
    assert_same_state(torch.load(tmp_path / "now"), later)
    assert later["history"] == [0, 1]


def fail_the_second_save(folder, form, epochs):
    create = files.creating

    class Counts(Resumable):
        def on_save_checkpoint(self, checkpoint):
            if self.current_epoch == 1:
                self.trainer.strategy._checkpoints.files.finish_saving()  # The first is to succeed.
            if self.current_epoch == 1 and self.global_rank == (form == "sharded"):
                creating.side_effect = OSError(errno.ENOSPC, "No space left on device")

    saver = ModelCheckpoint(folder, "{epoch}")
    trainer = make_trainer(
        {"state_dict_type": form}, [saver], max_epochs=epochs, plugins=AsyncCheckpointIO(), enable_checkpointing=True
    )
    with patch.object(files, "creating", side_effect=create) as creating, pytest.raises(OSError) as caught:
        trainer.fit(Counts())
    return caught.value.errno, str(caught.value)


@pytest.mark.parametrize("epochs", [2, 4], ids=["at the end", "at the next save"])
def test_a_failure_is_raised_on_every_rank_and_the_older_checkpoint_stays(ranks, tmp_path, form, epochs):
    for number, message in ranks(2).run(fail_the_second_save, tmp_path, form, epochs):
        assert number == errno.ENOSPC and "epoch=1.ckpt: No space left" in message
    assert [path.name for path in tmp_path.iterdir()] == ["epoch=0.ckpt"]
    assert reading.load(tmp_path / "epoch=0.ckpt", True)["global_step"] == 1


def in_the_background(trainer):
    keep_the_best_and_the_last(True, lambda **settings: trainer(plugins=AsyncCheckpointIO(), **settings))


def test_top_k_best_and_last(ranks, form):
    wanted = ranks(1).run(observe, partial(keep_the_best_and_the_last, True), DDP)
    assert_same(wanted, ranks(1).run(observe, in_the_background, CROWDED | {"state_dict_type": form}))


def save_without_room(path, form):
    class Saves(Resumable):
        def on_train_end(self):
            with patch.object(machine, "free_host_bytes", lambda: 100), pytest.warns(UserWarning, match="no room"):
                self.trainer.save_checkpoint(path)
            self.found = path.exists()

    make_trainer({"state_dict_type": form}, plugins=AsyncCheckpointIO()).fit(model := Saves())
    return model.found


def test_without_room_for_a_snapshot_training_waits(ranks, tmp_path, form):
    assert ranks(1).run(save_without_room, tmp_path / "a.ckpt", form) == [True]
