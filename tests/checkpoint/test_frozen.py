"""`exclude_frozen_parameters` leaves out what was never trained, and resuming stays strict."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, OnExceptionCheckpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_zero3 import Zero3Strategy
from lightning_zero3.checkpoint import reading
from tests.support.hugging_face import Transformer
from tests.support.oracle import (
    CROWDED,
    DDP,
    ON_DEVICE,
    Program,
    assert_matches_ddp,
    assert_same,
    make_trainer,
    observe,
)
from tests.support.resuming import (
    FIXTURES,
    Resumable,
    assert_same_state,
    edited,
    final,
    refusal,
    save_again,
    save_and_resume,
)

EXCLUDING = CROWDED | {"exclude_frozen_parameters": True}


class Adapted(Transformer):
    def train_dataloader(self):
        return Resumable.train_dataloader(self)

    def on_train_epoch_end(self):
        if self.current_epoch == 1 and self.path is not None:
            self.trainer.save_checkpoint(self.path)


def adapt(save_to, resume_from, trainer):
    (model := Adapted("LlamaForCausalLM with LoRA")).path = save_to
    trainer(max_epochs=4, limit_val_batches=0).fit(model, ckpt_path=resume_from)


def test_lora_saves_its_adapters_alone_and_resumes(ranks, tmp_path):
    run, path = partial(ranks(2).run, observe), tmp_path / "a.ckpt"
    run(partial(adapt, path, None), EXCLUDING)
    names = list(torch.load(path, weights_only=True)["state_dict"])
    assert len(names) == 8 and all("lora_" in name for name in names)
    assert_same(final(run(partial(adapt, None, None), DDP)), final(run(partial(adapt, None, path), CROWDED)))


class Wrapped(Program):
    def extend(self):
        self.net[0] = checkpoint_wrapper(self.net[0].requires_grad_(False))


def _keys_after_resuming(path):
    torch.manual_seed(0)
    (trainer := make_trainer(EXCLUDING, max_steps=1)).fit(Wrapped())
    trainer.save_checkpoint(path)
    torch.manual_seed(0)
    (trainer := make_trainer(EXCLUDING, max_steps=2)).fit(Wrapped(), ckpt_path=path)
    return list(torch.load(path)["state_dict"]), trainer.global_step


def test_a_layer_in_torchs_checkpoint_wrapper_is_left_out_too(ranks, tmp_path):
    assert ranks(1).run(_keys_after_resuming, tmp_path / "a.ckpt") == [(["net.2.weight", "net.2.bias"], 2)]


class FreezesLater(Resumable):
    def on_train_epoch_end(self):
        self.net[2].requires_grad_(False)


def save_twice(path):
    for epochs, resumed in ((2, None), (3, path)):
        (built := FreezesLater()).net[2].requires_grad_(resumed is None)
        (trainer := make_trainer(EXCLUDING, max_epochs=epochs)).fit(built, ckpt_path=resumed)
        trainer.save_checkpoint(path)


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    ranks(2).run(save_twice, path := tmp_path_factory.mktemp("frozen") / "a.ckpt")
    return path


def test_what_was_trained_and_then_frozen_stays(saved):
    assert Resumable().state_dict().keys() - torch.load(saved)["state_dict"].keys() == {"norm.weight", "norm.bias"}


def save_a_moving_average(path):
    class Averages(Resumable):
        def extend(self):
            super().extend()
            self.norm.weight.data.normal_()

        def on_train_batch_end(self, *_):
            self.norm.bias.data.lerp_(self.net[2].bias.data, 1e-3)

    options = EXCLUDING | {"fetch": "all_gather", "state_dict_type": "sharded"}
    (trainer := make_trainer(options, precision="bf16-mixed")).fit(Averages())
    trainer.save_checkpoint(path)


def test_a_frozen_weight_that_was_written_stays(ranks, tmp_path):
    ranks(2).run(save_a_moving_average, tmp_path / "a.ckpt")
    assert list(reading.load(tmp_path / "a.ckpt", True)["lightning_zero3"]["frozen"]) == ["norm.weight"]


EDITS = {
    "the last element": lambda weight: weight.data.view(-1)[-1].add_(1),
    "through a view": lambda weight: weight.view(-1)[0].neg_(),
    "a change of order": lambda weight: weight.copy_(weight.flip(0)),
    "none": lambda weight: weight.copy_(weight.clone()),
}


def save_after_an_edit(edit, options, afterwards, path):
    class Edits(Program):
        def extend(self):
            self.tables = torch.nn.ModuleList(torch.nn.Embedding(30, 2).requires_grad_(False) for _ in range(2))

        def on_train_epoch_end(self):
            if not afterwards:
                self.edit_and_save()

        def edit_and_save(self):
            EDITS[edit](self.tables[1].weight)
            self.trainer.save_checkpoint(path)

    make_trainer(options | {"exclude_frozen_parameters": True}, max_epochs=1).fit(model := Edits())
    if afterwards:
        model.edit_and_save()


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("size", "options"), [(1, ON_DEVICE), (3, CROWDED)])
@pytest.mark.parametrize("afterwards", [False, True])
def test_any_edit_of_a_frozen_weight_is_saved(ranks, tmp_path, edit, size, options, afterwards):
    ranks(size).run(save_after_an_edit, edit, options, afterwards, path := tmp_path / "a.ckpt")
    saved = [name for name in torch.load(path)["state_dict"] if name.startswith("tables")]
    assert saved == ["tables.1.weight"] * (edit != "none")


def fail_alone(folder):
    class Fails(Program):
        def on_train_start(self):
            self.net[0].requires_grad_(False)

        def on_after_backward(self):
            assert (self.global_step, self.global_rank) != (2, 0)

    make_trainer(EXCLUDING, [OnExceptionCheckpoint(folder)], enable_checkpointing=True, default_root_dir=folder).fit(
        Fails()
    )


def test_rank_0_saves_after_it_has_failed_alone(ranks, tmp_path):
    ranks(2).outcomes(fail_alone, tmp_path)
    assert list(torch.load(tmp_path / "on_exception.ckpt")["state_dict"]) == ["net.2.weight", "net.2.bias"]


def resume_with_an_average(trainer):
    save_and_resume(Resumable, lambda **more: trainer(callbacks=[EMAWeightAveraging(decay=0.5)], **more))


def test_a_run_with_weight_averaging_resumes(ranks):
    assert_matches_ddp(ranks(1), resume_with_an_average, EXCLUDING)


def test_any_other_missing_key_is_refused(ranks, saved, tmp_path):
    for _, message, same, _ in ranks(2).run(refusal, edited(saved, tmp_path, lambda weights, _: weights.pop("counts"))):
        assert 'Missing key(s) in state_dict: "counts".' in message and same


def resume_on_another_base(path):
    (model := Resumable()).norm.weight.data.mul_(1.1)
    with pytest.raises(RuntimeError, match=r'was trained with: "norm.weight". No weight was loaded'):
        make_trainer({}).validate(model, ckpt_path=path, verbose=False)
    model.strict_loading = False
    with pytest.warns(UserWarning, match="norm.weight"):
        make_trainer({}).validate(model, ckpt_path=path, verbose=False)
    return model.net[2].weight.detach()


def test_another_base_is_refused_unless_loading_is_lenient(ranks, saved):
    (weight,) = ranks(1).run(resume_on_another_base, saved)
    assert torch.equal(weight, torch.load(saved)["state_dict"]["net.2.weight"])


def test_format_version_2_opens_without_frozen_weights(ranks, tmp_path):
    """The fixture was written by `save_after_fit` in bf16-true, and must never be written again."""
    ranks(1).run(save_again, FIXTURES / "version-2-frozen.ckpt", tmp_path / "a.ckpt", EXCLUDING)
    old = torch.load(FIXTURES / "version-2-frozen.ckpt", weights_only=True)
    assert old["lightning_zero3"]["version"] == 2 and "norm.weight" not in old["state_dict"]
    assert_same_state(old, torch.load(tmp_path / "a.ckpt"))


def test_the_option_is_a_yes_or_a_no():
    with pytest.raises(ValueError, match=r"`exclude_frozen_parameters` must be one of 'true', .*'false'"):
        Zero3Strategy(exclude_frozen_parameters="lora")


class Stateless(Resumable):
    """Nothing but the checkpoint shows that its last layer was once trained."""

    def on_train_epoch_start(self):
        self.net[2].requires_grad_(self.current_epoch == 0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def resume_and_save(path):
    for epochs, resumed in ((2, None), (3, path)):
        (trainer := make_trainer(EXCLUDING, max_epochs=epochs)).fit(Stateless(), ckpt_path=resumed)
        trainer.save_checkpoint(path)


def test_what_a_resumed_checkpoint_had_stays_in_the_next(ranks, tmp_path):
    ranks(1).run(resume_and_save, path := tmp_path / "a.ckpt")
    assert "net.2.weight" in torch.load(path)["state_dict"]


def _resume_with_the_last_row_off_by(error, path):
    for steps, ckpt_path in ((1, None), (2, path)):
        torch.manual_seed(0)
        (model := Program()).net[0].requires_grad_(False).weight[-1] = error * (steps - 1)
        (trainer := make_trainer(EXCLUDING, max_steps=steps)).fit(model, ckpt_path=ckpt_path)
        trainer.save_checkpoint(path)


def test_other_rows_at_the_end_of_a_frozen_weight_are_refused_but_noise_is_not(ranks, tmp_path):
    ranks(1).run(_resume_with_the_last_row_off_by, 1e-5, tmp_path / "a.ckpt")
    with pytest.raises(Exception, match=r"does not have the ones that it was trained with: .?net\.0\.weight"):
        ranks(1).run(_resume_with_the_last_row_off_by, 0.02, tmp_path / "b.ckpt")
