"""Checkpoints that the real DeepSpeed wrote. See record_checkpoints.py."""

import os
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_zero3 import cli, compat, ops
from lightning_zero3.compat.checkpoint import assembly, folder, layout
from lightning_zero3.tensor.layout import Span
from tests.support.files import MakesAFolder
from tests.support.oracle import DDP, make_trainer
from tests.support.record_checkpoints import CASES, SETTINGS, STEPS, Model, config_of

FIXTURES = Path(__file__).parent / "fixtures"
FIRST_OF_STAGE_2, FIRST_OF_STAGE_3 = "mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"
SECOND_OPTIMIZER = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
pytestmark = pytest.mark.filterwarnings("ignore:.*times too small")


def unpack(case, tmp_path):
    zipfile.ZipFile(FIXTURES / f"{case}.zip").extractall(tmp_path)
    return tmp_path / "saved.ckpt", torch.load(tmp_path / "expected.pt")


def edit(file, change):
    content = folder._load(file, weights_only=True, is_zip=False)
    for key in {"loss_scaler", "param_slice_mappings"} & content.get("optimizer_state_dict", {}).keys():
        del content["optimizer_state_dict"][key]  # Their stand-ins cannot be pickled.
    change(content)
    torch.save(content, file)


class Watched(Model):
    def on_train_start(self):
        self.seen = {
            "saved": self.masters(),
            "step": self.global_step,
            "scaler": self.trainer.precision_plugin.state_dict(),
        }

    def on_train_end(self):
        counts = {int(state["step"]) for state in self.trainer.optimizers[0].state.values()}
        self.seen |= {"next": self.masters(), "counts": counts}

    def masters(self):
        return {name: compat.safe_get_full_fp32_param(value).cpu() for name, value in self.state_dict().items()}


def resume(path, case, adam=ops.DeepSpeedCPUAdam, model_class=Watched, **settings):
    model = model_class(adam)
    make_trainer({"config": config_of(case), "chunk_size": 256}, **SETTINGS | CASES[case][2] | settings).fit(
        model, ckpt_path=path
    )
    return model.seen


def assert_resumed(seen, expected, tolerance=1e-6):
    """The default allows for a few roundings of weights of about 1. A step moves them by about 0.03."""
    assert (seen["step"], seen["counts"]) == (STEPS, {STEPS + 1})
    torch.testing.assert_close(seen["saved"], expected["saved"], rtol=0, atol=0, check_dtype=False)
    torch.testing.assert_close(seen["next"], expected["next"], rtol=0, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("case", [case for case in CASES if not CASES[case][2]])
def test_a_run_resumes_with_deepspeeds_weights_and_takes_its_next_step(ranks, tmp_path, case, size):
    path, expected = unpack(case, tmp_path)
    seen = ranks(size).run(resume, path, case)[-1]
    if "stage1" in case:  # DeepSpeed's converter leaves frozen weights out there.
        module = folder._load(path / "checkpoint" / FIRST_OF_STAGE_2, True, False)["module"]
        expected = {key: {n: v for n, v in module.items() if "frozen" in n} | part for key, part in expected.items()}
    assert_resumed(seen, expected)


@pytest.mark.parametrize(("case", "epsilon"), [("stage3-2ranks-bf16", 2**-8), ("stage2-1rank-fp16", 2**-11)])
def test_a_16_bit_run_resumes_with_its_masters_and_its_scale(ranks, tmp_path, case, epsilon):
    """Another machine's kernels may round a 16-bit gradient a few times more or less, and a step is 0.03."""
    path, expected = unpack(case, tmp_path)
    weights = assembly.load(path, None)["state_dict"]
    assert {name: weights[name].dtype for name in weights} == {name: v.dtype for name, v in expected["saved"].items()}
    seen = ranks(2).run(resume, path, case)[0]
    assert_resumed(seen, expected, tolerance=4 * epsilon * 0.03)
    assert (seen["scaler"].get("scale"), seen["scaler"].get("clean_steps")) == (
        (128, 3) if "fp16" in case else (None, None)
    )


def test_moments_from_a_run_with_accumulation_are_scaled_to_our_gradients(ranks, tmp_path):
    """DeepSpeed's gradients were half of ours, so with twice its `eps` the steps are the same."""
    path, expected = unpack(case := "stage3-1rank-accumulating", tmp_path)
    with pytest.warns(UserWarning, match="accumulate_grad_batches=2"):
        assembly.load(path, None)
    assert_resumed(ranks(1).run(resume, path, case, model_class=WithDoubledEps)[0], expected)


@pytest.mark.parametrize("factors", [{"momentum_buffer": 2}, {"momentum_buffer": 1, "square_avg": 4, "grad_avg": 2}])
def test_so_is_the_state_of_sgd_and_rmsprop(tmp_path, factors):
    path, _ = unpack("stage3-1rank-accumulating", tmp_path)

    def fill(content):
        for state in content["optimizer_state_dict"]["optimizer_state_dict"]["state"].values():
            del state["exp_avg_sq"]
            state |= dict.fromkeys(factors, torch.ones_like(state.pop("exp_avg")))

    edit(next(path.glob("checkpoint/*optim_states.pt")), fill)
    state = assembly.load(path, None)["optimizer_states"][0]["state"][0]
    assert {key: state[key].unique().item() for key in factors} == factors


class WithDoubledEps(Watched):
    def on_train_start(self):
        super().on_train_start()
        for group in self.trainer.optimizers[0].param_groups:
            group["eps"] *= 2


def test_torchs_adamw_can_take_over(ranks, tmp_path):
    path, expected = unpack("stage3-2ranks", tmp_path)
    assert_resumed(ranks(1).run(resume, path, "stage3-2ranks", torch.optim.AdamW)[0], expected)


class BuiltLate(Watched):
    def configure_model(self):
        for name, child in Model(self.adam).named_children():
            setattr(self, name, child)

    def validation_step(self, batch):
        self.seen = self.masters()


def validate(path):
    model = BuiltLate(None)
    make_trainer({"chunk_size": 64}).validate(model, range(2), ckpt_path=path, verbose=False)
    return model.seen


def test_a_model_that_is_sharded_as_it_is_built_can_be_validated(ranks, tmp_path):
    path, expected = unpack("stage3-1rank", tmp_path)
    torch.testing.assert_close(ranks(2).run(validate, path)[1], dict(expected["saved"]), rtol=0, atol=0)


class OnlyTrainable(Watched):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
        return optimizer


def resume_under_ddp(path):
    make_trainer(DDP, **SETTINGS).fit(model := OnlyTrainable(torch.optim.AdamW), ckpt_path=path)
    return model.seen


@pytest.mark.parametrize("case", ["stage2-2ranks", "stage3-2ranks"])
def test_a_converted_file_is_an_ordinary_checkpoint(ranks, tmp_path, case):
    """The first has its parameters in round-robin order, and some of the same shape."""
    (path, expected), file = unpack(case, tmp_path), tmp_path / "converted.ckpt"
    assert cli.main(["convert", str(path), str(file)]) == 0
    weights = torch.load(file, weights_only=True)["state_dict"]
    torch.testing.assert_close(weights, dict(expected["saved"]), rtol=0, atol=0)
    assert weights["head.weight"].data_ptr() == weights["embedding.weight"].data_ptr()
    assert_resumed(ranks(1).run(resume_under_ddp, file)[0], expected)
    assert_resumed(ranks(2).run(resume, file, case)[0], expected)
    assert cli.main(["convert", str(path / "checkpoint"), str(file), "--weights-only", "--quiet"]) == 0
    assert "optimizer_states" not in torch.load(file)


def test_export_points_to_convert(tmp_path, capsys):
    path, _ = unpack("stage2-1rank", tmp_path)
    assert cli.main(["export", str(path), str(tmp_path / "a.safetensors")]) == 1
    assert "`lightning-zero3 convert` first" in capsys.readouterr().err


def resume_and_save(path, case, saver):
    resume(path, case, callbacks=[saver], enable_checkpointing=True)


@pytest.mark.parametrize("monitor", [None, "step"])
def test_the_folders_that_were_last_and_best_are_not_written_to(ranks, tmp_path, monitor):
    path = unpack("stage2-1rank", tmp_path)[0].rename(tmp_path / "last.ckpt")
    best = str(shutil.copytree(path, tmp_path / "best.ckpt"))
    saver = ModelCheckpoint(tmp_path, "best", monitor, save_last=True, mode="max")

    def point_here(content):
        state = next(iter(content["callbacks"].values())) | {"dirpath": str(tmp_path), "last_model_path": str(path)}
        state |= {"best_model_path": best, "kth_best_model_path": best, "best_k_models": {best: torch.tensor(1.0)}}
        content["callbacks"] = {saver.state_key: state}

    edit(path / "checkpoint" / FIRST_OF_STAGE_2, point_here)
    ranks(1).run(resume_and_save, path, "stage2-1rank", saver)
    assert (tmp_path / "best-v1.ckpt").is_file() and not os.path.exists(best)
    assert path.is_dir() and torch.load(tmp_path / "last-v1.ckpt")["global_step"] == STEPS + 1


def test_state_that_was_on_nvme_is_read_from_its_raw_files(tmp_path):
    path, expected = unpack("stage3-2ranks", tmp_path)
    swapped = path / "checkpoint" / "offloaded_tensors" / "rank01"
    swapped.mkdir(parents=True)

    def swap_out(content):
        flats = content["optimizer_state_dict"]["fp32_flat_groups"]
        (swapped / "0_5.tensor.swp").write_bytes(flats[0].detach().numpy().tobytes() + bytes(100))
        flats[0] = torch.empty(0)
        flats[0].ds_id = "0_5"

    edit(path / "checkpoint" / SECOND_OPTIMIZER, swap_out)
    assert torch.equal(
        assembly.load(path, None)["state_dict"]["embedding.weight"], expected["saved"]["embedding.weight"]
    )
    shutil.rmtree(swapped)
    with pytest.raises(ValueError, match=r"0_5\.tensor\.swp', of rank 1, is missing"):
        assembly.load(path, None)


def flip_a_bit(file):
    with zipfile.ZipFile(file) as archive:
        values = archive.read(max(archive.infolist(), key=lambda item: item.file_size * ("/data/" in item.filename)))
    file.write_bytes(file.read_bytes().replace(values, bytes([values[0] ^ 1]) + values[1:]))


def older_step(content):
    content["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["step"] -= 1


def changing(name, **changes):
    return lambda files: edit(files / name, lambda content: content.update(changes))


DAMAGES = {
    f"lacks {SECOND_OPTIMIZER}, the file of rank 1": lambda files: (files / SECOND_OPTIMIZER).unlink(),
    f"lacks {FIRST_OF_STAGE_3}, the file of rank 0": lambda files: (files / FIRST_OF_STAGE_3).unlink(),
    "tensor or pipeline parallelism": lambda files: (files / "mp_rank_01_model_states.pt").touch(),
    "with pipeline parallelism": lambda files: (files / "layer_01-model_states.pt").touch(),
    "with expert parallelism": lambda files: (files / "layer_0_expert_1_mp_rank_00_model_states.pt").touch(),
    "mp_world_size is 2": changing(FIRST_OF_STAGE_3, mp_world_size=2),
    "stage 0": changing(FIRST_OF_STAGE_3, param_shapes=None),
    "from a run on 2 ranks, and another on 1": changing(FIRST_OF_STAGE_3, dp_world_size=1),
    "different steps": lambda files: edit(files / SECOND_OPTIMIZER, older_step),
    "truncated or corrupt: Bad CRC": lambda files: flip_a_bit(files / SECOND_OPTIMIZER),
    "truncated or corrupt": lambda files: os.truncate(files / SECOND_OPTIMIZER, 900),
    "names the folder '../..'": lambda files: (files.parent / "latest").write_text("../.."),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, capsys, message):
    path, _ = unpack("stage3-2ranks", tmp_path)
    DAMAGES[message](path / "checkpoint")
    assert cli.main(["convert", str(path), str(tmp_path / "out.ckpt")]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out.ckpt").exists()


def failure_of_resuming(path, model_class):
    try:
        resume(path, "stage3-2ranks", model_class=model_class)
    except (FileNotFoundError, ValueError) as error:
        return str(error)


class OneGroup(Watched):
    def configure_optimizers(self):
        return self.adam(self.parameters())


class WithoutBiases(Watched):
    def configure_optimizers(self):
        return self.adam([parameter for parameter in self.parameters() if parameter.ndim == 2])


def test_every_rank_hears_why_a_run_cannot_resume(ranks, tmp_path):
    path, _ = unpack("stage3-2ranks", tmp_path)
    assert all("groups [0, 1]" in error for error in ranks(2).run(failure_of_resuming, path, OneGroup))
    assert all('"first.bias"' in error for error in ranks(2).run(failure_of_resuming, path, WithoutBiases))
    (path / "checkpoint" / SECOND_OPTIMIZER).unlink()
    assert all(SECOND_OPTIMIZER in error for error in ranks(2).run(failure_of_resuming, path, Watched))


def test_a_checkpoints_code_runs_only_if_it_is_trusted(tmp_path, capsys):
    path, _ = unpack("stage2-2ranks", tmp_path)
    changing(FIRST_OF_STAGE_2, hyper_parameters=MakesAFolder(tmp_path / "ran"))(path / "checkpoint")
    command = ["convert", str(path), str(tmp_path / "out.ckpt")]
    with pytest.raises(pickle.UnpicklingError, match=r"mkdir.*weights_only=False"):
        assembly.load(path, None)
    assert cli.main(command) == 1 and "--trust-checkpoint" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    assert cli.main([*command, "--trust-checkpoint"]) == 0 and (tmp_path / "ran").exists()


def test_names_from_before_lightning_2_1_lose_their_prefix(tmp_path):
    path, expected = unpack("stage2-1rank", tmp_path)

    def prefixed(names):
        return {f"_forward_module.{name}": value for name, value in names.items()}

    def make_old(content):
        content.update(module=prefixed(content["module"]), buffer_names=["_forward_module.gain"])
        content["param_shapes"] = [prefixed(shapes) for shapes in content["param_shapes"]]

    edit(path / "checkpoint" / FIRST_OF_STAGE_2, make_old)
    weights = {name: value.clone() for name, value in assembly.load(path, None)["state_dict"].items()}
    torch.testing.assert_close(weights, dict(expected["saved"]), rtol=0, atol=0)


def test_parameters_smaller_than_the_number_of_ranks():
    parts = list(layout.cut_one_by_one([1, 0, 5], [3] * 4))
    assert parts == [[(0, Span(0, 1))], [], [(0, Span(1, 3)), (1, Span(1, 3)), (2, Span(1, 2))]]
    assert list(layout.cut_as_one([3], [0], [2, 1, 0])) == [[(0, Span(0, 2)), (1, Span(0, 1))]]
    assert layout.before_round_robin(list("adgbecf"), 3) == list("abcdefg")
