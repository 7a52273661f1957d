"""`lightning-zero3 export` writes what the safetensors library and transformers read."""

import io
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import fsspec
import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging

from lightning_zero3.checkpoint import export, reading
from lightning_zero3.checkpoint.extension import KEY
from lightning_zero3.cli import main
from tests.support import fabric as under_fabric
from tests.support.commands import exported
from tests.support.files import MakesAFolder, is_mapped, resident_bytes, room_for
from tests.support.hugging_face import Transformer
from tests.support.oracle import CROWDED, assert_equal, block, make_trainer
from tests.support.resuming import FIXTURES, Resumable

OLD = FIXTURES / "version-1.ckpt"


def saved(folder, weights, **more):
    torch.save({"state_dict": weights} | more, folder / "a.ckpt")
    return folder / "a.ckpt"


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ([], torch.bfloat16),
        (["--dtype", "bf16"], torch.bfloat16),
        (["--dtype", "FP32"], torch.float32),
        (["--dtype=torch.float16"], torch.float16),
    ],
)
def test_another_dtype_comes_from_the_masters(tmp_path, flags, dtype):
    old = torch.load(OLD)
    wanted = old["state_dict"] | ({} if dtype == torch.bfloat16 else old["lightning_zero3"]["masters"])
    del wanted["tied.weight"]
    wanted = {name: value.to(dtype) if value.is_floating_point() else value for name, value in wanted.items()}
    assert_equal(exported(OLD, tmp_path, *flags), wanted)
    assert safetensors.torch.load_model(Resumable(), tmp_path / "model.safetensors") == (set(), [])


def test_an_edited_weight_wins_over_its_master(tmp_path):
    old = torch.load(OLD)
    wanted = old["lightning_zero3"]["masters"]["tied.bias"].clone()
    old["state_dict"]["tied.bias"][0] = wanted[0] = 7
    torch.save(old, tmp_path / "a.ckpt")
    assert_equal(exported(tmp_path / "a.ckpt", tmp_path, "--dtype", "float32")["tied.bias"], wanted)


def save_an_average(path):
    class Saves(Resumable):
        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(path)

    model = Saves().bfloat16()  # The average keeps the dtype that the model was built in.
    make_trainer({}, [EMAWeightAveraging(decay=0.1)], precision="bf16-true", limit_val_batches=0).fit(model)


def test_an_average_gets_nothing_from_the_masters_of_the_trained_weights(ranks, tmp_path):
    ranks(1).run(save_an_average, path := tmp_path / "a.ckpt")
    whole = torch.load(path)
    for flags, wanted in (([], whole["state_dict"]), (["--key", "current_model_state"], whole[KEY]["masters"])):
        got = exported(path, tmp_path, "--dtype", "fp32", *flags)
        assert_equal(got["net.0.weight"], wanted["net.0.weight"].float())


def export_from_fabric(launch, folder):
    fabric = launch()
    model, optimizer = fabric.setup(net := block(), under_fabric.adamw(net))
    under_fabric.train(fabric, model, optimizer)
    fabric.save(folder / "a.ckpt", {"model": model, "optimizer": optimizer, "step": torch.tensor(4)})
    masters = reading.load(folder / "a.ckpt", True)[KEY]["masters"]
    wanted = {name: masters[f"model.{name}"] for name in net.state_dict()}
    assert_equal(exported(folder / "a.ckpt", folder, "--dtype", "fp32"), wanted)


@pytest.mark.parametrize("form", ["full", "sharded"])
def test_a_fabric_checkpoint_with_its_masters(ranks, form):
    ranks(1).run(under_fabric.observe, export_from_fabric, {"state_dict_type": form}, precision="bf16-true")


def test_of_several_models_one_must_be_chosen(tmp_path, capsys):
    torch.save({"teacher": {"a": torch.ones(1)}, "student": {"b": torch.ones(2)}}, path := tmp_path / "a.ckpt")
    for flags in ([], ["--key", "pupil"]):
        assert main(["export", str(path), str(tmp_path), *flags]) == 1
        assert 'under "teacher", "student". Choose one of these with --key' in capsys.readouterr().err
    assert list(exported(path, tmp_path, "--key", "student")) == ["b"]


def test_any_geometry_and_dtype(tmp_path, capsys):
    base = torch.arange(24.0)
    weights = {
        "flags": torch.tensor([True, False, True]),
        "transposed": base.view(4, 6).T,
        "strided": base[1::2],
        "one of many": base[5::100],
        "expanded": base[:3].expand(2, 3),
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
        "also empty": torch.empty(0, 3),
        "sparse": torch.eye(3).to_sparse(),
        "é": base.double(),
    }
    got = exported(saved(tmp_path, weights | {"_extra_state": "text"}), tmp_path)
    assert_equal(got, {name: value.to_dense() for name, value in weights.items()})
    shown = capsys.readouterr()
    assert 'left out: "_extra_state"' in shown.err and "100%" in shown.err and "10 tensors" in shown.out


@pytest.mark.parametrize("prefix", ["model", "model."])
def test_a_prefix_is_whole_names(tmp_path, capsys, prefix):
    weights = {name: torch.randn(2) for name in ("model.model.a", "models.b")}
    got = exported(saved(tmp_path, {"head": weights["model.model.a"]} | weights), tmp_path, "--strip-prefix", prefix)
    assert_equal(got, {"model.a": weights["model.model.a"], "models.b": weights["models.b"]})
    assert 'keep their names: "head", "models.b"' in capsys.readouterr().err


def train_and_export(folder, options):
    import transformers

    trainer = make_trainer(options, max_steps=2, limit_val_batches=0, precision="bf16-true")
    trainer.fit(model := Transformer("LlamaForCausalLM"))
    trainer.save_checkpoint(folder / "a.ckpt")
    if trainer.is_global_zero:
        model.net.config.save_pretrained(folder)
        exported(folder / "a.ckpt", folder, "--strip-prefix", "net", "--quiet")
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, output_loading_info=True
        )
        assert_equal(loaded.state_dict(), model.net.state_dict())
        return any(report.values()), loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("form", ["full", "sharded"])
def test_transformers_loads_a_tied_model(ranks, tmp_path, form):
    assert ranks(2).run(train_and_export, tmp_path, CROWDED | {"state_dict_type": form})[0] == (False, True)


def test_the_files_code_runs_only_if_it_is_trusted(tmp_path, capsys):
    path = saved(tmp_path, {"a": torch.ones(1)}, hyper_parameters=MakesAFolder(tmp_path / "ran"))
    assert main(["export", str(path), str(tmp_path)]) == 1
    assert "--trust-checkpoint" in capsys.readouterr().err and list(tmp_path.iterdir()) == [path]
    assert list(exported(path, tmp_path, "--trust-checkpoint")) == ["a"] and (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("checkpoint", "flags", "room", "cause"),
    [
        ("a.ckpt", ["--strip-prefix", "modle"], None, 'They start with "model", "a"'),
        ("a.ckpt", ["--strip-prefix", "model"], None, "'model.a' and 'a' would have the same name"),
        ("a.ckpt", ["--dtype", "fp16"], None, "a has values too large"),
        ("a.ckpt", [], 2000, "Could not write"),
        ("b.ckpt", [], None, "not found"),
        ("out", [], None, "is the checkpoint itself"),
    ],
)
def test_a_failure_says_why_and_leaves_the_old_output(tmp_path, capsys, checkpoint, flags, room, cause):
    path = saved(tmp_path, {"model.a": torch.ones(1000), "a": torch.tensor([1e6])})
    (output := tmp_path / "out").write_text("old")
    with room_for(room):
        assert main(["export", str(tmp_path / checkpoint), str(output), *flags]) == 1
    assert cause in capsys.readouterr().err and output.read_text() == "old"
    assert set(tmp_path.iterdir()) == {path, output}


def test_urls():
    (memory := fsspec.filesystem("memory")).pipe("export/a.ckpt", OLD.read_bytes())
    assert main(["export", "memory://export/a.ckpt", "memory://export/out/"]) == 0
    got = safetensors.torch.load(memory.cat("export/out/model.safetensors"))
    assert_equal(got["tied.bias"], torch.load(OLD)["state_dict"]["tied.bias"])


@pytest.mark.skipif(not os.access("/proc/self/pagemap", os.R_OK), reason="needs the kernel's page table")
def test_only_one_tensor_is_in_memory_at_a_time(tmp_path):
    path, resident = saved(tmp_path, {str(number): torch.ones(1 << 19) for number in range(16)}), []
    plan = export.plan(reading.load(path, True), torch.bfloat16, "")
    export.write(plan, io.BytesIO(), lambda _: resident.append(resident_bytes(path)))
    assert len(resident) == 16 and max(resident) < path.stat().st_size / 4


def test_no_entry_is_copied_out_of_the_file(tmp_path):
    path = saved(tmp_path, {"a": torch.ones(1)}, optimizer={"state": {0: torch.ones(9)}})
    with patch.object(export, "plan", wraps=export.plan) as plan:
        exported(path, tmp_path)
    assert is_mapped(plan.call_args.args[0]["optimizer"]["state"][0], path)


def test_python_runs_the_package_as_the_command():
    command = [sys.executable, "-m", "lightning_zero3", "export", "a", "b", "--dtype", "int8"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 2 and "lightning-zero3 export: error: argument --dtype" in result.stderr
