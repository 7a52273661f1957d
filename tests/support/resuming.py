"""A small model to save and resume, and the scripts that do so."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader

from tests.support.oracle import CROWDED, WIDTH, Program, make_trainer, see

FIXTURES = Path(__file__).parents[1] / "checkpoint" / "fixtures"


class Resumable(Program):
    """One batch an epoch, the same over all ranks however many there are."""

    def extend(self):
        self.norm, self.tied = torch.nn.LayerNorm(WIDTH).requires_grad_(False), torch.nn.Linear(WIDTH, 13)
        self.tied.weight = self.net[0].weight
        self.register_buffer("counts", torch.arange(3))

    def forward(self, inputs):
        return self.net(self.norm(inputs)) + self.tied(inputs)[:, :WIDTH]

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]

    def train_dataloader(self):
        return DataLoader(torch.linspace(-2, 2, 12 * WIDTH).sin().view(12, WIDTH), 12 // self.trainer.world_size)


def save_after_three_epochs(path, trainer):
    saver = ModelCheckpoint(path.parent, path.stem, enable_version_counter=False, every_n_epochs=3)
    trainer(max_epochs=3, callbacks=[saver], enable_checkpointing=True).fit(Resumable())


def save_after_fit(path, trainer):
    (chosen := trainer(max_epochs=3)).fit(Resumable())
    chosen.save_checkpoint(path)


def run_six_epochs(path, trainer):
    if path is not None:
        torch.manual_seed(99)  # Everything must come from the file.
    trainer(max_epochs=6).fit(Resumable(), ckpt_path=path)


def final(records):
    return [[(name, value) for name, value in records[0] if name.startswith("final")]]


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


class Subclassed(TorchCheckpointIO):
    pass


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


def refusal(path, strict=True, options=CROWDED):
    """The error of resuming from `path`, and whether the weights and the optimizer are as they were."""
    torch.manual_seed(0)
    model, trainer = Resumable(), make_trainer(options, max_epochs=4)
    model.strict_loading = strict
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(Exception) as caught:
        trainer.fit(model, ckpt_path=str(path).format(rank=trainer.global_rank))
    same = all(torch.equal(value.cpu(), before[name]) for name, value in model.state_dict().items())
    return caught.type, str(caught.value), same, not any(optimizer.state for optimizer in trainer.optimizers)


def edited(saved, folder, edit):
    checkpoint = torch.load(saved)
    edit(checkpoint["state_dict"], checkpoint["optimizer_states"][0])
    torch.save(checkpoint, folder / "edited.ckpt")
    return folder / "edited.ckpt"
