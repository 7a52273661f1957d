"""A checkpoint is one ordinary Lightning file."""

import io
import zipfile
from functools import partial

import fsspec
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision, TorchCheckpointIO

from lightning_zero3.checkpoint import archive, files
from lightning_zero3.checkpoint.writer.direct import DirectFile
from lightning_zero3.tensor.sharded import on_host
from tests.support.oracle import CROWDED, DDP, ON_DEVICE, STARVED, assert_same, make_trainer, observe
from tests.support.ranks import DEVICE
from tests.support.resuming import FIXTURES, Resumable, final, run_six_epochs, save_after_fit, save_after_three_epochs


@pytest.mark.parametrize("save", [save_after_three_epochs, save_after_fit])
@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed", "16-true"])
def test_resuming_equals_an_unbroken_run_bit_for_bit(ranks, tmp_path, precision, save):
    run, path = partial(ranks(2).run, observe, options=CROWDED, precision=precision), tmp_path / "a.ckpt"
    run(partial(save, path))
    assert_same(final(run(partial(run_six_epochs, None))), final(run(partial(run_six_epochs, path))), tolerance=0)


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        ((2, CROWDED), (2, DDP)),
        ((2, DDP), (1, STARVED)),
        ((2, ON_DEVICE), (3, {})),
        ((3, {"fetch": "all_gather"}), (1, ON_DEVICE)),
    ],
)
def test_any_strategy_and_number_of_ranks_resumes(ranks, tmp_path, writer, reader):
    path = tmp_path / "a.ckpt"
    ranks(writer[0]).run(observe, partial(save_after_three_epochs, path), writer[1])
    resumed = ranks(reader[0]).run(observe, partial(run_six_epochs, path), reader[1])
    assert_same(final(ranks(1).run(observe, partial(run_six_epochs, None), DDP)), final(resumed))


def test_two_nodes_save_after_fit(ranks, tmp_path):
    ranks(4, nodes=2).run(observe, partial(save_after_fit, tmp_path / "a.ckpt"), CROWDED)
    resumed = ranks(1).run(observe, partial(run_six_epochs, tmp_path / "a.ckpt"), DDP)
    assert_same(final(ranks(1).run(observe, partial(run_six_epochs, None), DDP)), final(resumed))


class OwnWriter(TorchCheckpointIO):
    pass


@pytest.mark.parametrize("plugins", [None, OwnWriter()], ids=["ours", "another CheckpointIO"])
def test_the_file_is_ddps_and_needs_nothing_of_ours(ranks, tmp_path, plugins):
    for name, options in (("ddp", DDP), ("ours", CROWDED)):
        ranks(2).run(observe, partial(save_after_fit, tmp_path / name), options, plugins=plugins)
    ddp, ours = (torch.load(tmp_path / name, "cpu", weights_only=True) for name in ("ddp", "ours"))
    assert ours.keys() == ddp.keys() and ours["state_dict"]._metadata == ddp["state_dict"]._metadata
    torch.testing.assert_close(ours["state_dict"], ddp["state_dict"])
    torch.testing.assert_close(ours["optimizer_states"][0]["state"], ddp["optimizer_states"][0]["state"])
    assert b"lightning_zero3" not in (tmp_path / "ours").read_bytes()
    loaded = Resumable.load_from_checkpoint(tmp_path / "ours")
    torch.testing.assert_close(loaded.state_dict(), ddp["state_dict"])


def _scale_after_resuming(path, writer, reader):
    def plugin(scale):
        return MixedPrecision("16-mixed", DEVICE.type, torch.amp.GradScaler(DEVICE.type, init_scale=scale))

    (trainer := make_trainer(writer, plugins=plugin(8))).fit(Resumable())
    trainer.save_checkpoint(path)
    (trainer := make_trainer(reader, plugins=plugin(1024), max_epochs=3)).fit(Resumable(), ckpt_path=path)
    return trainer.scaler.get_scale()


@pytest.mark.parametrize(("writer", "reader"), [({}, DDP), (DDP, {})])
def test_the_loss_scale_passes_to_and_from_ddp(ranks, tmp_path, writer, reader):
    assert ranks(1).run(_scale_after_resuming, tmp_path / "a.ckpt", writer, reader) == [8]


def _state_on_resuming(path):
    class Stops(Resumable):
        def on_train_start(self):
            self.trainer.save_checkpoint(path.with_name("again.ckpt"))

    make_trainer({}, precision="bf16-true", max_epochs=4).fit(Stops(), ckpt_path=path)


def test_format_version_1_opens_whole(ranks, tmp_path):
    """The fixture was written by `save_after_fit` in bf16-true, and must never be written again."""
    (path := tmp_path / "old.ckpt").write_bytes((FIXTURES / "version-1.ckpt").read_bytes())
    ranks(1).run(_state_on_resuming, path)
    old, again = (torch.load(tmp_path / name, weights_only=True) for name in ("old.ckpt", "again.ckpt"))
    assert len(old["lightning_zero3"]["masters"]) == 5
    for part in (
        lambda checkpoint: checkpoint["state_dict"],
        lambda checkpoint: checkpoint["optimizer_states"][0]["state"],
        lambda checkpoint: checkpoint["lightning_zero3"]["masters"],
    ):
        torch.testing.assert_close(part(again), part(old), rtol=0, atol=0)


def test_a_newer_format_is_refused(ranks, tmp_path):
    checkpoint = torch.load(FIXTURES / "version-1.ckpt")
    checkpoint["lightning_zero3"]["version"] = 999
    torch.save(checkpoint, tmp_path / "new.ckpt")
    ((_, failure),) = ranks(1).outcomes(_state_on_resuming, tmp_path / "new.ckpt")
    assert "version 999" in failure and "Upgrade" in failure


@pytest.mark.parametrize("mmap", [False, True])
def test_the_archive_holds_what_torch_save_would(tmp_path, mmap):
    base = torch.arange(24.0)
    plain = {
        "transposed": base.view(4, 6).T,
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(3),
        "flags": torch.tensor([True, False]),
        "bf16": base.bfloat16(),
        "fp8": base.to(torch.float8_e4m3fn),
    }
    sharded = {name: on_host(value, DEVICE, name) for name, value in plain.items()}
    extras = {"slice": sharded["bf16"][3:9], "tied": sharded["transposed"].detach(), "text": "é"}
    with (tmp_path / "a").open("wb") as file:
        archive.Contents([plain, sharded, extras]).write(file)

    first, second, others = torch.load(tmp_path / "a", weights_only=True, mmap=mmap)
    for name, value in plain.items():
        for loaded in (first[name], second[name]):
            assert (loaded.dtype, loaded.stride(), loaded.tolist()) == (value.dtype, value.stride(), value.tolist())
            assert loaded.data_ptr() % 64 == 0
    assert others["tied"].data_ptr() == second["transposed"].data_ptr()
    assert (others["slice"].tolist(), others["text"]) == (base[3:9].tolist(), "é")
    assert zipfile.ZipFile(tmp_path / "a").testzip() is None


def test_a_failed_save_leaves_the_old_file(tmp_path):
    (path := tmp_path / "a.ckpt").write_text("old")
    with pytest.raises(OSError, match="disk full"), files.replacing(path) as file:
        file.write(b"half")
        raise OSError("disk full")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_url_is_written_through_fsspec():
    with files.replacing("memory://folder/a.ckpt") as file:
        archive.Contents({"value": on_host(torch.ones(3), DEVICE, "value")}).write(file)
    assert torch.load(io.BytesIO(fsspec.filesystem("memory").cat("folder/a.ckpt")))["value"].tolist() == [1, 1, 1]


def test_a_zip_can_end_past_four_gibibytes(tmp_path):
    with (tmp_path / "a").open("xb", buffering=0) as opened, DirectFile(opened.fileno()) as file:
        file._position = 5 << 30  # As if earlier records had filled what stays a hole.
        archive.Contents({"last": torch.arange(5)}).write(file)
        file.finish()
    with zipfile.ZipFile(tmp_path / "a") as written:
        assert written.testzip() is None and written.read("archive/data/0") == torch.arange(5).numpy().tobytes()
