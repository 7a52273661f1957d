"""The sharded form holds what the single file does, for us and for `torch.distributed.checkpoint`."""

import itertools
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_zero3 import Zero3Strategy
from lightning_zero3.checkpoint import files, reading
from lightning_zero3.checkpoint.sharded import pieces, writing
from lightning_zero3.checkpoint.sharded.boxes import boxes_of
from lightning_zero3.shards.reader import ShardReader
from lightning_zero3.tensor.layout import Span
from tests.support import fabric as under_fabric
from tests.support.commands import exported
from tests.support.oracle import (
    CROWDED,
    DDP,
    ON_DEVICE,
    STARVED,
    assert_equal,
    assert_matches_ddp,
    assert_same,
    make_trainer,
    observe,
    see,
)
from tests.support.resuming import (
    FIXTURES,
    Hooked,
    Resumable,
    Subclassed,
    assert_same_state,
    final,
    keep_the_best_and_the_last,
    refusal,
    run_six_epochs,
    save_after_fit,
    save_again,
    save_and_resume,
)
from tests.support.resuming import save_after_three_epochs as save_in_fit

FORM = {"state_dict_type": "sharded"}
SHARDED = CROWDED | FORM


@pytest.mark.parametrize("shape", [(), (5,), (3, 1, 4), (2, 3, 2, 2)])
def test_boxes_cover_any_span_in_any_order_of_dimensions(shape):
    for order in list(itertools.permutations(range(len(shape))))[::4]:
        tensor = torch.arange(torch.Size(shape).numel()).view(shape).permute(order)
        for span in itertools.starmap(Span, itertools.combinations(range(tensor.numel() + 1), 2)):
            boxes = list(boxes_of(span, tensor.shape, tensor.stride()))
            assert [n for box in boxes for n in range(*box.span)] == list(range(*span))
            assert len(boxes) <= max(1, 2 * len(shape) - 1)
            for box in boxes:
                inside = tensor[tuple(slice(n, n + size) for n, size in zip(box.offsets, box.sizes, strict=True))]
                assert sorted(inside.flatten().tolist()) == list(range(*box.span))


def lazily(main, trainer):
    """As for a large model: in several tiles, and read only when it is stored."""
    with patch.object(pieces, "_SMALL_BYTES", 40), patch.object(writing, "TILE_NUMEL", 50):
        main(trainer)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-true"])
def test_resuming_equals_an_unbroken_run_bit_for_bit(ranks, tmp_path, precision):
    run, path = partial(ranks(2).run, observe, options=SHARDED, precision=precision), tmp_path / "a.ckpt"
    run(partial(lazily, partial(save_in_fit, path)))
    resumed = run(partial(lazily, partial(run_six_epochs, path)))
    assert path.is_dir()
    assert_same(final(run(partial(run_six_epochs, None))), final(resumed), tolerance=0)


@pytest.mark.parametrize(
    ("save", "writer", "reader"),
    [(save_in_fit, (2, ON_DEVICE), (3, STARVED)), (save_after_fit, (3, {"fetch": "all_gather"}), (1, {}))],
)
def test_other_ranks_and_chunks_resume_without_the_option(ranks, tmp_path, save, writer, reader):
    ranks(writer[0]).run(observe, partial(save, tmp_path / "a.ckpt"), writer[1] | FORM)
    resumed = ranks(reader[0]).run(observe, partial(lazily, partial(run_six_epochs, tmp_path / "a.ckpt")), reader[1])
    assert_same(final(ranks(1).run(observe, partial(run_six_epochs, None), DDP)), final(resumed))


def save_both_forms(folder):
    class Saves(Resumable):
        def extend(self):
            super().extend()
            self.filter = nn.Parameter(torch.randn(5, 3, 4, 7).to(memory_format=torch.channels_last))

        def on_train_end(self):
            fetch = None if name == "sharded" else ShardReader.fetch  # Own shards only.
            with patch.object(ShardReader, "fetch", fetch):
                self.trainer.save_checkpoint(folder / name)

    for name in ("full", "sharded"):
        torch.manual_seed(0)
        make_trainer(CROWDED | {"state_dict_type": name}, precision="bf16-true").fit(Saves())


@pytest.fixture(scope="module")
def both(ranks, tmp_path_factory):
    ranks(2).run(save_both_forms, folder := tmp_path_factory.mktemp("both"))
    return folder


def test_it_holds_what_the_single_file_does(both, tmp_path):
    full, sharded = torch.load(both / "full"), reading.load(both / "sharded", True)
    assert_same_state(full, sharded)
    assert sharded["loops"] == full["loops"] and sharded["state_dict"]._metadata == full["state_dict"]._metadata
    assert len(list((both / "sharded").glob("*.distcp"))) == 2
    with patch.object(pieces, "_SMALL_BYTES", 0):
        got = exported(both / "sharded", tmp_path, "--dtype", "fp32")
    assert_equal(got, exported(both / "full", tmp_path, "--dtype", "fp32"))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_reader_loads_it(both):
    full = torch.load(both / "full")
    moment = full["optimizer_states"][0]["state"][1]["exp_avg"]
    state = {
        "state_dict": {name: torch.zeros(value.shape, dtype=value.dtype) for name, value in full["state_dict"].items()},
        "optimizer_states.0.state.1.exp_avg": torch.zeros_like(moment),
    }
    dcp.load(state, checkpoint_id=both / "sharded", no_dist=True)
    assert_equal(state, {"state_dict": full["state_dict"], "optimizer_states.0.state.1.exp_avg": moment})


def save_under_fabric(launch, folder):
    model = (fabric := launch()).setup(nn.BatchNorm1d(4))
    model(torch.randn(3, 4, device=fabric.device))
    fabric.save(folder / "a.ckpt", {"model": model})
    wanted = {"model": {name: value.clone().cpu() for name, value in model.state_dict().items()}}
    by_torch = torch.utils._pytree.tree_map(torch.zeros_like, wanted)
    dcp.load(by_torch, checkpoint_id=folder / "a.ckpt", no_dist=True)
    assert_equal(by_torch, wanted)


def test_torchs_own_reader_finds_the_buffers_of_a_fabric_model(ranks):
    ranks(1).run(under_fabric.observe, save_under_fabric, FORM)


class Remembers(Resumable):
    bank = torch.linspace(1, 2, 20)

    def get_extra_state(self):
        return self.bank

    def set_extra_state(self, state):
        self.bank = state

    def on_train_epoch_start(self):
        see("bank", self.bank)


def resume_and_replace(trainer):
    for epochs, path in ((1, None), (3, "last")):
        saver = ModelCheckpoint(save_last=True)
        trainer(max_epochs=epochs, callbacks=[saver], enable_checkpointing=True).fit(Remembers(), ckpt_path=path)


def test_extra_state_outlives_its_checkpoint(ranks):
    assert_matches_ddp(ranks(1), partial(lazily, resume_and_replace), SHARDED)


def test_a_tensor_that_outlives_its_checkpoint_says_what_to_do(both, tmp_path):
    shutil.copytree(both / "sharded", path := tmp_path / "a.ckpt")
    with patch.object(pieces, "_SMALL_BYTES", 0):
        kept = reading.load(path, True)["state_dict"]["filter"]
    files.remove(path)
    with pytest.raises(RuntimeError, match=rf"{path}, which has been replaced or removed.*clone"):
        kept.sum()


def save_beside_a_note(path):
    (trainer := make_trainer(FORM, max_epochs=1)).fit(Resumable())
    trainer.save_checkpoint(path)
    (path / "config.json").write_text("{}")
    trainer.save_checkpoint(path, weights_only=True)


def test_another_file_in_a_checkpoint_stays_and_stops_no_save(ranks, tmp_path):
    ranks(1).run(save_beside_a_note, path := tmp_path / "a.ckpt")
    assert "optimizer_states" not in reading.load(path, True) and (path / "config.json").read_text() == "{}"


def flip(file):
    piece = next(piece for some in pieces.listed_in(str(file.parent)) for piece in some if piece.file == file.name)
    content = bytearray(file.read_bytes())
    content[piece.offset] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("damage", [flip, lambda file: file.unlink(), lambda file: file.write_bytes(b"short")])
def test_a_damaged_shard_is_refused_on_every_rank(ranks, both, tmp_path, damage):
    shutil.copytree(both / "sharded", path := tmp_path / "a.ckpt")
    damage(file := next(path.glob("__1_*")))
    for kind, message, same, _ in ranks(2).run(refusal, path):
        assert kind is RuntimeError and f"{path} is truncated or corrupt: its file {file.name}" in message and same


def test_the_index_alone_is_refused(both):
    with pytest.raises(ValueError, match="Give the path of its folder"):
        reading.load(both / "sharded" / "zero3.pt", True)


@pytest.mark.parametrize(
    ("size", "main"),
    [
        (1, partial(keep_the_best_and_the_last, "link")),
        (2, partial(save_and_resume, Hooked)),
        (1, partial(save_and_resume, Resumable, name="memory://{}/a.ckpt")),
    ],
    ids=["top-k with a link", "hooks", "URL"],
)
def test_lightnings_features(ranks, size, main):
    assert_matches_ddp(ranks(size), main, SHARDED)


def change_forms(path, can_exchange):
    with patch.object(files, "_exchange", files._exchange if can_exchange else lambda *_: False):
        for steps, form in enumerate(("full", "sharded", "sharded", "full"), start=1):
            (trainer := make_trainer({"state_dict_type": form}, max_steps=steps, max_epochs=9)).fit(Resumable())
            trainer.save_checkpoint(path)
            assert reading.load(path, True)["global_step"] == steps
            assert len(list(path.parent.rglob("*"))) == {"full": 1, "sharded": 4}[form]
    with pytest.raises(IsADirectoryError, match="other files than a checkpoint's"):
        trainer.save_checkpoint(path.parent)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_either_form_replaces_either_and_no_other_folder(ranks, tmp_path, can_exchange):
    ranks(1).run(change_forms, tmp_path / "a.ckpt", can_exchange)
    assert torch.load(tmp_path / "a.ckpt")["global_step"] == 4


def fit_with_a_plugin():
    with pytest.raises(ValueError) as caught:
        make_trainer(FORM, plugins=Subclassed()).fit(Resumable())
    return str(caught.value)


def test_bad_settings_are_refused(ranks):
    assert "cannot use the `CheckpointIO` Subclassed" in ranks(1).run(fit_with_a_plugin)[0]
    with pytest.raises(ValueError, match="Did you mean 'sharded'"):
        Zero3Strategy(state_dict_type="shard")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_format_version_2_opens_sharded(ranks, tmp_path):
    """The fixture was written by `save_after_fit` on two ranks in bf16-true, and must never be written again."""
    ranks(1).run(save_again, FIXTURES / "version-2-sharded.ckpt", tmp_path / "a.ckpt", {})
    again = torch.load(tmp_path / "a.ckpt")
    state = {
        "state_dict": again["state_dict"],
        "lightning_zero3": {"masters": again["lightning_zero3"]["masters"]},
        "optimizer_states.0.state.0.exp_avg": again["optimizer_states"][0]["state"][0]["exp_avg"],
    }
    by_torch = torch.utils._pytree.tree_map(torch.zeros_like, state)
    dcp.load(by_torch, checkpoint_id=FIXTURES / "version-2-sharded.ckpt", no_dist=True)
    assert_equal(state, by_torch)
    assert again["global_step"] == 3 and len(state["lightning_zero3"]["masters"]) == 5
