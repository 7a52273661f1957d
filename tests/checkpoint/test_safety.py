"""A full disk or a kill loses no checkpoint and piles up no temporary files, and a mapped file takes no memory."""

import errno
import os

import pytest
import torch

from benchmarks import checkpoint_kills
from lightning_zero3.checkpoint import files, reading
from lightning_zero3.checkpoint.pages import MappedPages
from tests.support.files import is_mapped, resident_bytes, room_for
from tests.support.oracle import CROWDED, make_trainer
from tests.support.resuming import Resumable


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def save_on_a_full_disk(path, options, full_rank):
    class Saves(Resumable):
        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(path)
            before = contents(path.parent)
            self.trainer.strategy.barrier()
            for nbytes in (0, 100, 2000, 4000):
                with pytest.raises(OSError, match=f"Could not write {path}") as caught:  # noqa: SIM117
                    with room_for(nbytes if self.global_rank == full_rank else None):
                        self.trainer.save_checkpoint(path)
                assert caught.value.errno == errno.EFBIG and contents(path.parent) == before
                self.trainer.strategy.barrier()

    (trainer := make_trainer(options)).fit(Saves())
    return trainer.global_step


@pytest.mark.parametrize(
    ("options", "full_rank"),
    [
        (CROWDED | {"fetch": "all_gather"}, 0),
        ({"state_dict_type": "sharded"}, 0),
        (CROWDED | {"state_dict_type": "sharded"}, 1),
    ],
)
def test_a_full_disk_is_an_error_on_every_rank_and_training_can_go_on(ranks, tmp_path, options, full_rank):
    assert ranks(2).run(save_on_a_full_disk, tmp_path / "a.ckpt", options, full_rank) == [2, 2]
    assert reading.load(tmp_path / "a.ckpt", True)["global_step"] == 2


@pytest.mark.parametrize("flags", [[], ["--ranks", "2", "--zero3", "state_dict_type=sharded"]])
def test_a_whole_checkpoint_resumes_after_each_kill(tmp_path, flags):
    settings = checkpoint_kills.parser().parse_args(["--kills", "2", "--width", "256", "--seed", "1", *flags])
    checkpoint_kills.kill_and_resume(settings, tmp_path)  # It checks each resumption.
    assert reading.load(tmp_path / "last.ckpt", True)["global_step"] >= 3


def test_only_abandoned_temporary_folders_are_deleted(tmp_path):
    with files.temporary_in(tmp_path) as live:
        live.write_text("half")
        killed = live.parent.with_name(live.parent.name + "0")
        recent, old = tmp_path / ".zero3-draft-elsewhere-1", tmp_path / ".zero3-draft-elsewhere-2"
        for temporary in (killed, recent, old):
            temporary.mkdir()
            (temporary / "lock").touch()
        for path in (old, old / "lock", live.parent, *live.parent.iterdir()):
            os.utime(path, (0, 0))
        with files.replacing(tmp_path / "a.ckpt") as file:
            file.write(b"new")
        assert set(tmp_path.iterdir()) == {live.parent, recent, tmp_path / "a.ckpt"}


def test_the_weights_beside_an_average_stay_in_the_file_and_extra_state_does_not(tmp_path):
    weights = {"a": torch.ones(9), "b._extra_state": [torch.ones(9)]}
    torch.save({"state_dict": weights, "current_model_state": weights}, path := tmp_path / "a.ckpt")
    for loaded in reading.load(path, True).values():
        assert is_mapped(loaded["a"], path) and not is_mapped(loaded["b._extra_state"][0], path)


@pytest.mark.skipif(not os.access("/proc/self/pagemap", os.R_OK), reason="needs the kernel's page table")
def test_pages_that_were_read_are_given_back_and_edits_are_kept(tmp_path):
    values, path = torch.arange(2.0**21), tmp_path / "a.ckpt"
    torch.save({"state_dict": {"copied": values, "lazy": values + 1}}, path)
    copied, lazy = reading.load(path, True)["state_dict"].values()
    copied[5000] = values[5000] = -1
    with MappedPages() as pages:
        first = torch.empty_like(values).copy_(copied)
    total = pages.lazily(lazy).max()
    assert resident_bytes(path) < values.nbytes / 100
    assert torch.equal(first, values) and torch.equal(copied, values) and total == 2**21
