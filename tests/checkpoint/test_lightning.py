"""Lightning's checkpoint features do under us what they do under DDP."""

import os
import pickle
import signal
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from tests.checkpoint.test_checkpoints import Resumable, final, run_six_epochs, save_after_fit
from tests.oracle import CROWDED, DDP, STARVED, assert_matches_ddp, assert_same, make_trainer, observe, see
from tests.plugins.test_hugging_face import Transformer


class Scored(Resumable):
    def on_validation_epoch_end(self):
        self.log("score", [5.0, 2, 1, 4, 3][self.current_epoch])


def keep_the_best_and_the_last(save_last, trainer):
    def saver(**more):
        return ModelCheckpoint(filename="{epoch}", monitor="score", save_top_k=2, save_last=save_last, **more)

    weights = ModelCheckpoint(filename="weights", save_weights_only=True)
    (chosen := trainer(max_epochs=4, callbacks=[saver(), weights], enable_checkpointing=True)).fit(Scored())
    see("files", sorted(path.name for path in Path(weights.dirpath).iterdir()))
    for path in ("best", weights.best_model_path):
        chosen.validate(Scored(), ckpt_path=path, verbose=False)
    with pytest.raises(KeyError, match="contains only the model"):
        trainer(max_epochs=5).fit(Scored(), ckpt_path=weights.best_model_path)
    trainer(max_epochs=5, callbacks=[saver()], enable_checkpointing=True).fit(Scored(), ckpt_path="last")


@pytest.mark.parametrize(("size", "save_last"), [(2, True), (1, "link")])
def test_top_k_best_last_and_weights_only(ranks, size, save_last):
    wanted = assert_matches_ddp(ranks(size), partial(keep_the_best_and_the_last, save_last), CROWDED)
    assert ("files", ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt", "weights.ckpt"]) in wanted[0]


class Hooked(Resumable):
    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        checkpoint["ours"] = {"whole": self.net[2].weight.detach(), "row": self.net[2].weight.data[1], "text": "é"}
        weights["renamed"] = weights.pop("net.2.bias") * 2
        if self.global_rank == 0:
            checkpoint["rank 0's"] = self.net[0].bias.detach()

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["net.2.bias"] = checkpoint["state_dict"].pop("renamed")
        checkpoint["state_dict"]["tied.bias"].mul_(0.5)
        for name, value in (*checkpoint["ours"].items(), ("rank 0's", checkpoint["rank 0's"])):
            see(name, value)
            see("type", type(value))


def save_and_resume(model, trainer, name="{}/a.ckpt", plugin=lambda: None, **loading):
    (chosen := trainer(plugins=plugin())).fit(model())
    chosen.save_checkpoint(path := name.format(chosen.default_root_dir))
    chosen.strategy.checkpoint_io.teardown()  # DDP's way to wait for a save in the background.
    chosen.strategy.barrier()
    trainer(max_epochs=4, plugins=plugin()).fit(model(), ckpt_path=path, **loading)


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


class Subclassed(TorchCheckpointIO):
    pass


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


def save_again(path, again, options):
    class Saves(Resumable):
        def on_train_start(self):
            self.trainer.save_checkpoint(again)

    torch.manual_seed(0)
    make_trainer(options, precision="bf16-true", max_epochs=4).fit(Saves(), ckpt_path=path)


def assert_same_state(first, second):
    def state(whole):
        return whole["state_dict"], whole["optimizer_states"][0]["state"], whole["lightning_zero3"]["masters"]

    torch.testing.assert_close(state(first), state(second), rtol=0, atol=0)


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
