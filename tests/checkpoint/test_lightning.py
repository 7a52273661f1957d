"""Lightning's checkpoint features do under us what they do under DDP."""

import os
import pickle
import signal
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from tests.support.hugging_face import Transformer
from tests.support.oracle import CROWDED, DDP, STARVED, assert_matches_ddp, assert_same, observe, see
from tests.support.resuming import (
    Hooked,
    Resumable,
    Subclassed,
    assert_same_state,
    final,
    keep_the_best_and_the_last,
    run_six_epochs,
    save_after_fit,
    save_again,
    save_and_resume,
)


@pytest.mark.parametrize(("size", "save_last"), [(2, True), (1, "link")])
def test_top_k_best_last_and_weights_only(ranks, size, save_last):
    wanted = assert_matches_ddp(ranks(size), partial(keep_the_best_and_the_last, save_last), CROWDED)
    assert ("files", ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt", "weights.ckpt"]) in wanted[0]


def test_the_hooks_may_add_and_edit(ranks):
    assert_matches_ddp(ranks(2), partial(save_and_resume, Hooked), CROWDED)


class Pickles(CheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        weights = checkpoint["state_dict"]
        see("plain", {type(value) for value in weights.values()})
        see("tied", weights["tied.weight"].data_ptr() == weights["net.0.weight"].data_ptr())
        Path(path).write_bytes(pickle.dumps(checkpoint))

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return pickle.loads(Path(path).read_bytes())

    def remove_checkpoint(self, path):
        os.remove(path)


def in_the_background():
    return AsyncCheckpointIO(Subclassed())


@pytest.mark.parametrize("plugin", [Pickles, AsyncCheckpointIO, in_the_background])
def test_another_checkpoint_io(ranks, plugin):
    assert_matches_ddp(ranks(2), partial(save_and_resume, Resumable, plugin=plugin), CROWDED)


def test_a_url(ranks):
    assert_matches_ddp(ranks(1), partial(save_and_resume, Resumable, name="memory://{}/a.ckpt"), CROWDED)


class WithAPath(Resumable):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["folder"] = Path("data")


def load_with_each_trust(trainer):
    for weights_only in (None, True, False):
        try:
            save_and_resume(WithAPath, trainer, weights_only=weights_only)
        except pickle.UnpicklingError:
            see("refused", weights_only)


def test_weights_only_means_what_it_does_in_lightning(ranks):
    wanted = assert_matches_ddp(ranks(1), load_with_each_trust, CROWDED)
    assert [value for name, value in wanted[0] if name == "refused"] == [None, True]


def test_another_chunk_size_and_number_of_ranks_in_bf16(ranks, tmp_path):
    ranks(2).run(observe, partial(save_after_fit, tmp_path / "a.ckpt"), STARVED, precision="bf16-true")
    ranks(3).run(save_again, tmp_path / "a.ckpt", tmp_path / "b.ckpt", {"chunk_size": 700})
    assert_same_state(*(torch.load(tmp_path / name) for name in ("a.ckpt", "b.ckpt")))


class Signalled(Resumable):
    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 2 and self.global_rank == 1:  # In the middle of a step, and on one rank only.
            signal.raise_signal(signal.SIGUSR1)


def requeue_and_resume(trainer):
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    job = {"JOB_ID": 7, "JOB_NAME": "a", "NTASKS": size, "NTASKS_PER_NODE": size, "PROCID": rank, "LOCALID": rank}
    with (
        patch.dict(os.environ, {f"SLURM_{name}": str(value) for name, value in (job | {"NODEID": 0}).items()}),
        patch("lightning.pytorch.trainer.connectors.signal_connector.call") as scontrol,
    ):
        first = trainer(max_epochs=5, plugins=[SLURMEnvironment(), AsyncCheckpointIO()])
        scontrol.side_effect = lambda _: Path(first.default_root_dir, "hpc_ckpt_1.ckpt").stat() and 0  # It is whole.
        first.fit(Signalled())
        assert [call.args[0] for call in scontrol.call_args_list] == [["scontrol", "requeue", "7"]] * (rank == 0)
        assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
        (chosen := trainer(max_epochs=6, plugins=SLURMEnvironment())).fit(Resumable())
        assert Path(chosen.ckpt_path).name == "hpc_ckpt_1.ckpt" and torch.load(chosen.ckpt_path)["global_step"] == 3


def test_a_slurm_requeue_saves_between_batches_and_resumes(ranks):
    wanted = final(ranks(2).run(observe, partial(run_six_epochs, None), DDP))
    (got,) = final(ranks(2).run(observe, requeue_and_resume, CROWDED))
    assert_same(wanted, [got[-len(wanted[0]) :]])


class Publishes(Transformer):
    def on_train_end(self):
        folder = self.trainer.default_root_dir
        if self.global_rank == 0:
            self.net.save_pretrained(folder)
            with torch.random.fork_rng():
                loaded = type(self.net).from_pretrained(folder)
            see("tied", loaded.lm_head.weight is loaded.model.embed_tokens.weight)
            for name, value in loaded.state_dict().items():
                see(name, value)
        self.trainer.strategy.barrier()


def publish(trainer):
    trainer(max_steps=2, limit_val_batches=0).fit(Publishes("LlamaForCausalLM"))


def test_save_pretrained_on_rank_0_alone(ranks):
    wanted = assert_matches_ddp(ranks(2), publish, CROWDED, CROWDED | {"fetch": "all_gather"})
    assert ("tied", True) in wanted[0]
