"""`export --format hf` writes the folder that `save_pretrained` would, and it loads as the model that was trained."""

import json
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

from lightning_zero3.cli import main
from tests.support import fabric
from tests.support.files import room_for
from tests.support.hugging_face import ARCHITECTURES, SMALL, TEXT, VOCABULARY, text
from tests.support.oracle import CROWDED, Program, assert_equal, make_trainer

GROUPED = TEXT | {"num_key_value_heads": 1}
SETTINGS = {name: settings for name, (settings, _) in ARCHITECTURES.items() if " " not in name} | {
    "MixtralForCausalLM": GROUPED | {"num_local_experts": 11},  # Expert 10 sorts before expert 2.
    "Qwen3MoeForCausalLM": GROUPED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "LlavaForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": SMALL | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
    },
    "Mamba2ForCausalLM": TEXT | {"num_heads": 4, "head_dim": 8, "n_groups": 1},  # Its config has an infinity.
    "NomicBertModel": TEXT,  # Three matrices are saved as one.
}
LLAMA, NEOX, MIXTRAL = "LlamaForCausalLM", "GPTNeoXForCausalLM", "MixtralForCausalLM"
TOKENS = torch.arange(12).view(2, 6)


def built(name, **changes):
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**deepcopy(SETTINGS[name]) | changes))


def adapted(model, name="default", **settings):
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    return peft.get_peft_model(model, config, name)


def as_if_trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def save(folder, model, prefix="net.", more=None, **entries):
    """Write a checkpoint as DDP would, with the configs beside it."""
    torch.save({"state_dict": model.state_dict(prefix=prefix) | (more or {})} | entries, folder / "a.ckpt")
    save_configs(folder, model)


def save_configs(folder, model):
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    for config in getattr(model, "peft_config", {}).values():
        config.save_pretrained(folder)


def status_of(folder, *flags, output="out"):
    return main(["export", str(folder / "a.ckpt"), str(folder / output), "--format", "HF", *map(str, flags)])


def exported(folder, *flags, output="out"):
    assert status_of(folder, "--config", folder, *flags, output=output) == 0
    return folder / output


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(path).items()}


def loaded(folder):
    model_class = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_same_logits(model, trained, tolerance=1e-5):  # A merge rounds each weight once more.
    got, wanted = (each.eval()(input_ids=TOKENS).logits for each in (model, trained))
    torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_model_is_what_save_pretrained_writes(tmp_path, name):
    save(tmp_path, model := as_if_trained(built(name)))
    model.save_pretrained(theirs := tmp_path / "theirs")
    ours = exported(tmp_path)
    assert_equal(tensors_in(ours), tensors_in(theirs))
    assert {path.name for path in ours.iterdir()} == {path.name for path in theirs.iterdir()}
    assert loaded(ours).config.to_diff_dict() == loaded(theirs).config.to_diff_dict()


class FineTune(Program):
    def __init__(self, base, lora):
        super().__init__()
        self.base, self.lora, self.net = base, lora, None

    def configure_model(self):
        self.net = transformers.AutoModelForCausalLM.from_pretrained(self.base, dtype=torch.get_default_dtype())
        self.net = adapted(self.net, task_type="CAUSAL_LM") if self.lora else self.net

    def error(self, inputs):
        return self.net(**text(inputs)).loss


def train(folder, lora, options, precision):
    trainer = make_trainer(CROWDED | options, max_steps=3, limit_val_batches=0, precision=precision)
    trainer.fit(program := FineTune(folder / "base", lora))
    trainer.save_checkpoint(folder / "a.ckpt")
    return program.net.eval()(input_ids=TOKENS).logits.detach()


@pytest.mark.parametrize("name", [LLAMA, NEOX, MIXTRAL, "Qwen3MoeForCausalLM"])
@pytest.mark.parametrize(
    ("lora", "options"),
    [(False, {"state_dict_type": "sharded"}), (True, {}), (True, {"exclude_frozen_parameters": True})],
    ids=["whole", "lora", "lora without its base"],
)
def test_a_trained_model_gives_its_logits(ranks, tmp_path, capsys, name, lora, options):
    (base := built(name)).save_pretrained(tmp_path / "base", max_shard_size="20KB")
    wanted = ranks(2).run(train, tmp_path, lora, options, "32-true")[0]
    assert status_of(tmp_path, *["--merge-lora"] * lora) == 0
    models = [loaded(tmp_path / "out")]
    if lora:
        assert status_of(tmp_path, output="adapter") == 0
        models.append(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    assert (base.eval()(TOKENS).logits - wanted).abs().max() > 1e-3 and "warning" not in capsys.readouterr().err
    for model in models:
        torch.testing.assert_close(model(input_ids=TOKENS).logits, wanted, rtol=0, atol=1e-5)


class Distilling(Program):
    def extend(self):
        self.net, self.teacher = built(LLAMA), built(NEOX).requires_grad_(False)
        self.net.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
        self.net.generation_config.eos_token_id = [1, 2]
        self.teacher.config.callback = print  # JSON cannot hold it.

    error = FineTune.error


def _distil(folder):
    (trainer := make_trainer({}, max_steps=1, limit_val_batches=0)).fit(Distilling())
    trainer.save_checkpoint(folder / "a.ckpt")


def test_a_checkpoint_has_each_models_configs_as_they_were_edited(ranks, tmp_path, capsys):
    ranks(1).run(_distil, tmp_path)
    assert torch.load(tmp_path / "a.ckpt", weights_only=True)["lightning_zero3"]["version"] == 1
    assert status_of(tmp_path) == 1 and '"net", "teacher". Choose one' in capsys.readouterr().err
    assert status_of(tmp_path, "--strip-prefix", "teacher") == 1 and "Give --config" in capsys.readouterr().err
    assert status_of(tmp_path, "--strip-prefix", "net") == 0
    model = loaded(tmp_path / "out")
    assert (model.config.vocab_size, model.generation_config.eos_token_id) == (VOCABULARY + 3, [1, 2])


def _save_with_fabric(path, launch, _):
    (fabric := launch()).save(path, {"student": fabric.setup(built(NEOX))})


def test_so_has_one_of_fabrics(ranks, tmp_path):
    ranks(1).run(fabric.observe, partial(_save_with_fabric, tmp_path / "a.ckpt"), {})
    assert status_of(tmp_path) == 0 and type(loaded(tmp_path / "out")).__name__ == NEOX


def test_a_base_is_rounded_as_the_run_rounded_it(ranks, tmp_path):
    (base := built(LLAMA)).save_pretrained(tmp_path / "base")
    ranks(1).run(train, tmp_path, True, {"exclude_frozen_parameters": True}, "bf16-true")
    assert status_of(tmp_path, "--merge-lora") == 0 and loaded(tmp_path / "out").dtype == torch.bfloat16
    assert status_of(tmp_path, "--merge-lora", "--dtype", "fp32") == 0
    merged = loaded(tmp_path / "out").model.layers[1].mlp.up_proj.weight
    masters = torch.load(tmp_path / "a.ckpt")["lightning_zero3"]["masters"]
    a, b = (masters[f"net.base_model.model.model.layers.1.mlp.up_proj.lora_{x}.default.weight"] for x in "AB")
    wanted = base.model.layers[1].mlp.up_proj.weight.bfloat16().double() + 5 / 2 * b.double() @ a.double()
    torch.testing.assert_close(merged.double(), wanted, rtol=0, atol=1e-7)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (LLAMA, {"use_dora": True}),
        (LLAMA, {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"v_proj": 1}, "name": "mine"}),
        (LLAMA, {"target_modules": ["embed_tokens"]}),  # Tied to the head, which must not change with it.
        (LLAMA, {"modules_to_save": ["lm_head", "norm"]}),
        (LLAMA, {"trainable_token_indices": [1, 5]}),
        (NEOX, {"bias": "all", "lora_bias": True}),
        ("GPT2LMHeadModel", {"fan_in_fan_out": True}),
        (MIXTRAL, {"target_modules": ["w1", "w2", "w3"]}),
    ],
    ids=str,
)
def test_every_kind_of_lora(tmp_path, name, settings):
    save(tmp_path, model := as_if_trained(adapted(built(name), **settings)))
    assert_same_logits(loaded(exported(tmp_path, "--merge-lora")), model)
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = exported(tmp_path, output="adapter"), tmp_path / "theirs" / settings.get("name", "")
    assert_equal(tensors_in(ours), tensors_in(theirs))
    assert peft.PeftConfig.from_pretrained(ours) == peft.PeftConfig.from_pretrained(theirs)


def test_shards_replace_the_old_weights_and_other_files_stay(tmp_path):
    save(tmp_path, model := built(LLAMA, vocab_size=20_000, tie_word_embeddings=False))
    (exported(tmp_path) / "tokenizer.json").write_text("{}")
    out = exported(tmp_path, "--max-shard-size", "1.5 MB", "--dtype", "fp32")
    shards = sorted(path.name for path in out.glob("*.safetensors"))
    assert shards == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert_equal(loaded(out).state_dict(), model.state_dict())
    assert loaded(exported(tmp_path, "--dtype", "bf16")).dtype == torch.bfloat16
    names = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert {path.name for path in out.iterdir()} == names


def test_the_checkpoint_decides_the_class_and_the_prefix(tmp_path, capsys):
    model = built("BertForSequenceClassification", architectures=["BertForMaskedLM"])
    save(tmp_path, model, "a.b._orig_mod.", {"metric.total": torch.ones(1)})
    assert_same_logits(loaded(exported(tmp_path)), model)
    warnings = capsys.readouterr().err
    assert 'left out: "metric.total"' in warnings and 'names "BertForMaskedLM", but' in warnings


def test_of_two_models_one_must_be_chosen(tmp_path, capsys):
    save(tmp_path, student := built(LLAMA), "student.", built(LLAMA).state_dict(prefix="teacher."))
    assert status_of(tmp_path, "--config", tmp_path) == 1
    assert 'under "student", "teacher". Choose one with --strip-prefix' in capsys.readouterr().err
    assert_same_logits(loaded(exported(tmp_path, "--strip-prefix", "student")), student, 0)


@pytest.mark.parametrize("name", [LLAMA, "T5ForConditionalGeneration"])
def test_weights_that_training_untied_stay_apart(tmp_path, name):
    model = built(name)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(VOCABULARY, 16))
    save(tmp_path, model)
    outputs = [each.eval()(TOKENS, labels=TOKENS).logits for each in (loaded(exported(tmp_path)), model)]
    assert_equal(*outputs)


@pytest.mark.parametrize("where", [".", "base", "out", None])
def test_the_generation_config_is_found_or_its_lack_reported(tmp_path, capsys, where):
    built(LLAMA).config.save_pretrained(tmp_path / "base")
    save(tmp_path, built(LLAMA))
    (tmp_path / "generation_config.json").unlink()
    if where:
        transformers.GenerationConfig(eos_token_id=[3, 4]).save_pretrained(tmp_path / where)
    assert status_of(tmp_path, "--config", tmp_path / "config.json", "--base-model", tmp_path / "base") == 0
    assert loaded(tmp_path / "out").generation_config.eos_token_id == (where and [3, 4])
    warnings = capsys.readouterr().err
    assert ("No generation_config.json" in warnings) == (not where) and "No weight is taken from" in warnings


@pytest.mark.parametrize("name", [LLAMA, "LlamaModel", "LlamaForSequenceClassification"])
def test_a_checkpoint_with_the_adapter_alone(tmp_path, capsys, name):
    built(LLAMA).save_pretrained(tmp_path / "base")
    base, task = getattr(transformers, name).from_pretrained(tmp_path / "base"), "SEQ_CLS" if "Seq" in name else None
    save_configs(tmp_path, model := as_if_trained(adapted(base, task_type=task)).eval())
    trained = {f"net.{name}": p.detach() for name, p in model.named_parameters() if p.requires_grad}
    torch.save({"state_dict": trained}, tmp_path / "a.ckpt")
    base = type(base).from_pretrained(tmp_path / "base")
    for result in (
        loaded(exported(tmp_path, "--merge-lora")),
        peft.PeftModel.from_pretrained(base, exported(tmp_path, output="b")),
    ):
        torch.testing.assert_close(result(input_ids=TOKENS)[0], model(input_ids=TOKENS)[0], rtol=0, atol=1e-5)
    assert "nothing shows that this base" in capsys.readouterr().err


def _train_and_merge(folder, options):
    (trainer := make_trainer(options, max_steps=3, limit_val_batches=0)).fit(program := FineTune(folder / "base", True))
    program.net.merge_adapter()
    trainer.save_checkpoint(folder / "a.ckpt")
    return program.net.eval()(input_ids=TOKENS).logits.detach()


@pytest.mark.parametrize("options", [{}, {"exclude_frozen_parameters": True}], ids=str)
def test_an_adapter_that_was_merged_already_counts_once(ranks, tmp_path, options):
    built(LLAMA).save_pretrained(tmp_path / "base")
    (wanted,) = ranks(1).run(_train_and_merge, tmp_path, options)
    assert status_of(tmp_path, "--merge-lora") == 0
    torch.testing.assert_close(loaded(tmp_path / "out")(input_ids=TOKENS).logits, wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize("init", ["pissa_niter_4", "OLoRA"])
def test_a_base_that_the_adapters_start_rewrote_must_be_in_the_checkpoint(tmp_path, capsys, init):
    built(LLAMA).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    save(tmp_path, model := as_if_trained(adapted(base, init_lora_weights=init)))
    assert_same_logits(loaded(exported(tmp_path, "--merge-lora")), model)
    trained = {f"net.{name}": p.detach() for name, p in model.named_parameters() if p.requires_grad}
    torch.save({"state_dict": trained}, tmp_path / "a.ckpt")
    assert status_of(tmp_path, "--config", tmp_path, "--merge-lora", output="b") == 1
    assert f"`init_lora_weights='{init}'` has changed the base" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("configs", "cause"),
    [
        ([peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)], "only LoRA"),
        ([peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)], "only LoRA"),
        ([peft.IA3Config()], "only LoRA"),
        ([peft.LoraConfig(), peft.LoraConfig()], '"default", "reference". Only one'),
    ],
)
def test_other_adapters_are_refused_at_once(tmp_path, capsys, configs, cause):
    model = peft.get_peft_model(built(LLAMA), configs[0])
    for config in configs[1:]:
        model.add_adapter("reference", config)
    save(tmp_path, model)
    assert status_of(tmp_path, "--config", tmp_path / "config.json") == 1 and cause in capsys.readouterr().err


def test_a_base_of_torchaos(tmp_path, capsys):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    built(LLAMA).save_pretrained(tmp_path / "base")
    model = as_if_trained(adapted(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")))
    quantized = deepcopy(model)
    quantize_(quantized, Int8WeightOnlyConfig(), lambda _, name: name.endswith("base_layer"))
    save(tmp_path, quantized)
    assert_same_logits(loaded(exported(tmp_path, "--merge-lora", "--trust-checkpoint")), model)
    assert main(["export", str(tmp_path / "a.ckpt"), str(tmp_path / "a.safetensors"), "--trust-checkpoint"]) == 1
    assert "are tensor subclasses" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantized_gpt2_whose_matrices_lie_the_other_way(tmp_path, bits):
    (base := built("GPT2LMHeadModel")).save_pretrained(tmp_path / "base")
    settings = {"quantization_config": transformers.BitsAndBytesConfig(**{bits: True}), "device_map": {"": "cpu"}}
    save(tmp_path, model := as_if_trained(adapted(type(base).from_pretrained(tmp_path / "base", **settings))))
    model.save_pretrained(tmp_path / "theirs")
    assert_equal(tensors_in(exported(tmp_path, output="adapter")), tensors_in(tmp_path / "theirs"))
    wanted = peft.PeftModel.from_pretrained(base, tmp_path / "theirs")
    assert_same_logits(loaded(exported(tmp_path, "--merge-lora")), wanted)


@pytest.mark.parametrize("is_changed", [False, True])
def test_an_adapter_on_a_base_that_the_program_changed_gets_a_warning(tmp_path, capsys, is_changed):
    built(LLAMA).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if is_changed:
        base = as_if_trained(adapted(base, target_modules=["up_proj"])).merge_and_unload()
    save(tmp_path, adapted(base))
    exported(tmp_path)
    assert ('has other values in "model.layers.1.mlp.up_proj.weight".' in capsys.readouterr().err) == is_changed


def test_the_generation_config_of_the_model_that_was_there_is_not_kept_in_silence(ranks, tmp_path, capsys):
    built(LLAMA).save_pretrained(tmp_path / "base")
    ranks(1).run(train, tmp_path, False, {}, "32-true")
    assert status_of(tmp_path) == status_of(tmp_path) == 0 and "warning" not in capsys.readouterr().err
    transformers.GenerationConfig(eos_token_id=[3, 4]).save_pretrained(tmp_path / "out")
    assert status_of(tmp_path) == 0 and "generation_config.json stays as it is" in capsys.readouterr().err


def test_a_head_that_the_config_does_not_describe_is_refused(tmp_path, capsys):
    (model := built(LLAMA)).lm_head = torch.nn.Linear(16, VOCABULARY)
    save(tmp_path, model)
    assert status_of(tmp_path, "--config", tmp_path) == 1 and 'also has "lm_head.bias"' in capsys.readouterr().err
    assert type(loaded(exported(tmp_path, "--strip-prefix", "net.model"))) is transformers.LlamaModel
    save(tmp_path, built("BertForSequenceClassification", num_labels=1))
    built("BertForSequenceClassification").config.save_pretrained(tmp_path)
    assert status_of(tmp_path, "--config", tmp_path) == 1 and "is [1, 16], not [2, 16]" in capsys.readouterr().err


def test_unusual_settings_are_kept(tmp_path):
    labels = {"CD player": 1100, "an_implementation": 1}
    save(
        tmp_path,
        built(
            LLAMA,
            label2id=labels,
            id2label={n: label for label, n in labels.items()},
            attn_implementation="eager",
            output_attentions=True,
        ),
    )
    config = json.loads((exported(tmp_path) / "config.json").read_text())
    assert config["label2id"] == labels and config["output_attentions"]


def test_configs_are_read_as_people_save_them_and_run_no_code(tmp_path):
    save(tmp_path, model := as_if_trained(adapted(built(LLAMA))))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config"}, "attn_implementation": "someone/kernel"}
    for name, more in {"config": own, "adapter_config": {"peft_type": "lora"}}.items():
        settings = json.loads((tmp_path / f"{name}.json").read_text()) | more
        (tmp_path / f"my {name}").write_text(json.dumps(settings, indent=1), "utf-16", newline="\r\n")
    flags = ["--config", tmp_path / "my config", "--config", tmp_path / "my adapter_config", "--merge-lora"]
    assert status_of(tmp_path, *flags) == 0 and not (tmp_path / "ran").exists()
    assert_same_logits(loaded(tmp_path / "out"), model)


def test_an_adapter_that_is_not_all_that_was_trained_gets_a_warning(tmp_path, capsys):
    model = adapted(built(LLAMA), target_modules=["embed_tokens", "q_proj"])
    model.get_base_model().model.norm.requires_grad_()
    optimizer = torch.optim.AdamW(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    save(tmp_path, model, optimizer_states=[optimizer.state_dict()])
    exported(tmp_path)
    assert "--merge-lora keeps them" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("lora", "file", "changes", "flags", "cause"),
    [
        (False, "config", {"num_hidden_layers": 3}, [], 'lacks "model.layers.2.'),
        (False, "config", {"num_hidden_layers": 1}, [], 'also has "model.layers.1.'),
        (False, "config", {"intermediate_size": 8}, [], "is [24, 16], not [8, 16]"),
        (False, "config", {"model_type": "gpt2"}, [], 'has no gpt2 model. Its names start with "net"'),
        (False, "config", {"model_type": "own"}, [], "never run"),
        (False, "config", {"num_hidden_layers": 10**9}, [], "the limit is 1,000"),
        (False, "config", None, [], "has no config.json and no adapter_config.json"),
        (False, "config", {}, ["--merge-lora"], "has no LoRA adapter"),
        (False, "config", {}, ["--max-shard-size", "5"], "with its unit"),
        (False, "config", {}, ["--format", "safetensors"], "--config needs --format hf"),
        (True, "config", None, [], "config.json is needed"),
        (True, "adapter_config", None, [], "Give --config its adapter_config.json"),
        (True, "adapter_config", {"r": 3}, [], "is [2, 16], not [3, 16]"),
        (True, "adapter_config", {"target_modules": ["q_proj"]}, [], "also has"),
        (True, "adapter_config", {"peft_type": "IA3"}, [], "only LoRA"),
        (True, "adapter_config", {"megatron_config": {"a": 1}}, [], "would import a module"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, capsys, lora, file, changes, flags, cause):
    save(tmp_path, adapted(built(LLAMA)) if lora else built(LLAMA))
    if changes is None:
        (tmp_path / f"{file}.json").unlink()
    else:
        (path := tmp_path / f"{file}.json").write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert status_of(tmp_path, "--config", tmp_path, *flags) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_failure_says_why_and_leaves_the_old_folder(ranks, tmp_path, capsys):
    built(LLAMA).save_pretrained(base := tmp_path / "base")
    ranks(1).run(train, tmp_path, True, {"exclude_frozen_parameters": True}, "32-true")
    assert status_of(tmp_path, "--merge-lora") == 0
    out = tmp_path / "out"
    before = {path: path.read_bytes() for path in out.iterdir()}
    built(LLAMA).save_pretrained(tmp_path / "other")
    built(LLAMA, num_hidden_layers=1).save_pretrained(tmp_path / "shallow")
    built(LLAMA).save_pretrained(tmp_path / "cut")
    (tmp_path / "cut/model.safetensors").write_bytes((base / "model.safetensors").read_bytes()[:-1])
    for flags, room, cause in [
        (["--merge-lora", "--base-model", tmp_path / "other"], None, "has other values"),
        (["--merge-lora", "--base-model", tmp_path / "shallow"], None, 'it lacks "model.layers.1.'),
        (["--merge-lora", "--base-model", tmp_path / "cut"], None, "truncated or corrupt"),
        (["--merge-lora", "--base-model", tmp_path / "absent"], None, "does not exist"),
        (["--merge-lora", "--base-model", out], None, "is the base model"),
        (["--merge-lora", "--config", out], None, "is the base model, or --config's"),
        (["--merge-lora"], 5000, "Could not write"),
        ([], None, "cannot share a folder"),
    ]:
        with room_for(room):
            assert status_of(tmp_path, *flags) == 1
        assert cause in capsys.readouterr().err and {path: path.read_bytes() for path in out.iterdir()} == before
    assert status_of(tmp_path, "--base-model", tmp_path / "other", output="adapter") == 0
    assert "may not suit its base" in capsys.readouterr().err
    moved = base.rename(tmp_path / "moved")
    assert status_of(tmp_path, "--merge-lora", "--base-model", moved, output="b") == 0
    assert_equal(tensors_in(tmp_path / "b"), tensors_in(out))


MEASURE = """
import sys
from pathlib import Path
import peft, transformers.models.mixtral.modeling_mixtral
from lightning_zero3.cli import main
from lightning_zero3.cli.huggingface import exporting
peak = lambda: 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
before = peak()
assert main(sys.argv[1:]) == 0
print(peak() - before)
"""


def test_memory_is_bounded_by_a_layer(tmp_path):
    model = built(MIXTRAL, hidden_size=128, intermediate_size=1024, num_local_experts=4, num_hidden_layers=48)
    model.save_pretrained(tmp_path / "base")
    model = adapted(model, target_modules=["w1", "w2", "w3"])
    frozen = {f"net.{name}": p.flatten() for name, p in model.named_parameters() if not p.requires_grad}
    shapes = {f"net.{name}": list(p.shape) for name, p in model.named_parameters()}
    notes = {name: {"shape": shapes[name], "sample": p[len(p) // 2 :][:8].tolist()} for name, p in frozen.items()}
    weights = {name: value for name, value in model.state_dict(prefix="net.").items() if name not in notes}
    torch.save({"state_dict": weights, "lightning_zero3": {"version": 2, "frozen": notes}}, tmp_path / "a.ckpt")
    save_configs(tmp_path, model)
    flags = ["--format=hf", "--merge-lora", "--quiet", "--config", tmp_path, "--base-model", tmp_path / "base"]
    command = [sys.executable, "-c", MEASURE, "export", tmp_path / "a.ckpt", tmp_path / "out", *flags]
    growth = int(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert growth < (tmp_path / "out/model.safetensors").stat().st_size / 2
