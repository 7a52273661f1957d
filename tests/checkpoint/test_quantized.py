"""A run on a quantized base resumes, with or without that base in the checkpoint, and its adapter can be exported."""

from functools import partial

import lightning as L
import pytest
import safetensors.torch
import torch

from lightning_zero3.cli import main
from tests.support.oracle import CROWDED, assert_equal, make_trainer
from tests.support.quantized import QLoRA, TorchaoNf4, save_base

EXCLUDING = CROWDED | {"exclude_frozen_parameters": True}
SHARDED = CROWDED | {"state_dict_type": "sharded"}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return [save_base(tmp_path_factory.mktemp("base"), seed) for seed in range(2)]


def fit(make, options, epochs, resume=None, save=None, other_base=False):
    L.seed_everything(0, verbose=False)
    torch.rand(int(other_base))
    trainer = make_trainer(options, max_epochs=epochs, limit_train_batches=2, limit_val_batches=0)
    trainer.callbacks.clear()
    trainer.fit(model := make(), ckpt_path=resume)
    if save is not None:
        trainer.save_checkpoint(save)
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao"])
def test_the_base_is_left_out_with_its_scales(ranks, bases, tmp_path, kind):
    make, path = TorchaoNf4 if kind == "torchao" else partial(QLoRA, bases[0], kind), tmp_path / "a.ckpt"
    trained = ranks(2).run(fit, make, EXCLUDING, 1, save=path)[0]
    assert torch.load(path, weights_only=True)["state_dict"].keys() == trained.keys()
    assert_equal(ranks(2).run(fit, make, EXCLUDING, 2, resume=path), ranks(2).run(fit, make, EXCLUDING, 2))


@pytest.mark.parametrize(("kind", "options"), [("nf4", CROWDED), ("fp4", SHARDED), ("int8", SHARDED)])
def test_a_saved_base_replaces_another_with_its_scales(ranks, bases, tmp_path, kind, options):
    own, other = (partial(QLoRA, base, kind) for base in bases)
    ranks(2).run(fit, own, options, 1, save=(path := tmp_path / "a.ckpt"))
    assert_equal(ranks(2).run(fit, other, options, 2, resume=path), ranks(2).run(fit, own, options, 2))


@pytest.mark.parametrize("options", [CROWDED, SHARDED])
def test_a_saved_wrapper_is_that_of_ddp_and_replaces_another(ranks, tmp_path, options):
    ranks(2).run(fit, TorchaoNf4, options, 1, save=(ours := tmp_path / "ours.ckpt"))
    ranks(2).run(fit, TorchaoNf4, None, 1, save=(theirs := tmp_path / "theirs.ckpt"))
    if "state_dict_type" not in options:
        assert_equal(*ranks(1).run(_dequantized, ours, theirs)[0])
    resumed = partial(ranks(2).run, fit, TorchaoNf4, options, 2, resume=ours)
    assert_equal(resumed(other_base=True), resumed())


def _dequantized(*paths):
    import torchao  # noqa: F401  # It tells `torch.load` that its classes are safe.

    saved = [torch.load(path, "cpu", weights_only=True)["state_dict"] for path in paths]
    return [weights["net.2.weight"].get_original_weight() for weights in saved]


def _losses_around_a_reload(make, path):
    trainer = make_trainer(CROWDED, max_epochs=1, limit_train_batches=2, limit_val_batches=1)
    trainer.fit(model := make())
    trainer.save_checkpoint(path)
    model.validation_step = lambda inputs: model.log("loss", model.error(inputs))
    return [trainer.validate(model, ckpt_path=saved, verbose=False) for saved in (None, path)]


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_model_that_has_run_takes_its_checkpoint(ranks, bases, tmp_path, kind):
    before, after = ranks(1).run(_losses_around_a_reload, partial(QLoRA, bases[0], kind), tmp_path / "a.ckpt")[0]
    assert before == after


def _refusal(make, path):
    with pytest.raises(RuntimeError, match="does not have the ones that it was trained with") as caught:
        fit(make, EXCLUDING, 2, resume=path)
    return str(caught.value)


def test_another_quantization_is_refused(ranks, bases, tmp_path):
    ranks(1).run(fit, partial(QLoRA, bases[0], "nf4"), EXCLUDING, 1, save=(path := tmp_path / "a.ckpt"))
    assert "q_proj" in ranks(1).run(_refusal, partial(QLoRA, bases[0], "fp4"), path)[0]


@pytest.mark.parametrize(("kind", "options"), [("nf4", EXCLUDING), ("nf4", CROWDED), ("int8", CROWDED)])
def test_export_gives_the_adapter_or_merges_it_into_the_unquantized_base(ranks, bases, tmp_path, capsys, kind, options):
    import peft
    import transformers

    trained = ranks(1).run(fit, partial(QLoRA, bases[0], kind), options, 1, save=(path := tmp_path / "a.ckpt"))[0]
    settings = {"r": 2, "target_modules": ["q_proj", "down_proj"], "base_model_name_or_path": str(bases[0])}
    peft.LoraConfig(**settings).save_pretrained(tmp_path)
    flags = ["--format", "hf", "--config", str(tmp_path)]
    assert main(["export", str(path), str(tmp_path / "adapter"), *flags]) == 0
    assert "Warning" not in "".join(capsys.readouterr())
    adapter = safetensors.torch.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert_equal(adapter, {name.removeprefix("net.").replace(".default", ""): p for name, p in trained.items()})

    assert main(["export", str(path), str(tmp_path / "merged"), *flags, "--merge-lora"]) == 0
    assert "trained on a quantized base" in "".join(capsys.readouterr())
    load = transformers.AutoModelForCausalLM.from_pretrained
    wanted = peft.PeftModel.from_pretrained(load(bases[0]), tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), wanted.state_dict())

    assert main(["export", str(path), str(tmp_path / "b"), *flags, "--merge-lora", "--base-model", str(bases[1])]) == 1
    assert "is not the base that the checkpoint was trained on" in capsys.readouterr().err
