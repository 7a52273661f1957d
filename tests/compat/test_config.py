"""A config's text, its keys, and what they become. No Trainer is needed for these."""

import codecs
import inspect
import json
import re
import time
from collections import UserDict, UserList
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import strategies

from lightning_zero3 import cli, compat, ops
from lightning_zero3.compat.config import keys, text
from lightning_zero3.compat.config.translation import Offloads, translate
from lightning_zero3.compat.loss_scale import Scaling

CLEAN = {
    "fp16": {"enabled": True, "loss_scale_window": 500},
    "gradient_clipping": 0.5,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.0001, "betas": [0.5, 0.75]}},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 500000000, "offload_param": {"device": "cpu"}},
}
TEXT = json.dumps(CLEAN, indent=2)
SAVED_AS = {
    "bom": codecs.BOM_UTF8 + TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 without a bom": TEXT.encode("utf-16-le"),
    "utf-16, big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "utf-32 without a bom": TEXT.encode("utf-32-be"),
    "comments": ("// Für 8 GPUs\n" + TEXT.replace("3,", "3, /* or 2 */ # ZeRO\r")).encode(),
    "comment keys": TEXT.replace("{", '{"_comment": "one", "_comment": "two",', 1).encode(),
    "trailing commas": re.sub(r"([^,{\[])\n(?= )", r"\1,\n", TEXT).encode(),
    "exponents": TEXT.replace("500000000", "5e8").replace("500", "5E+2").replace("0.0001", "1e-4").encode(),
    "quoted values": re.sub(r"(true|(?<= )[\d.]+)", r'"\1"', TEXT).encode(),
    "upper case": TEXT.upper().encode(),
    "python": TEXT.replace('"', "'").replace("true", "True").encode(),
}


def translated(config, **arguments):
    return translate(text.read(config), Offloads(**arguments))


def zero(**block):
    return {"zero_optimization": {"stage": 3} | block}


def optimizer(kind, **params):
    return {"optimizer": {"type": kind, "params": params}}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


def meaning(translation):
    settings = translation.clipping(None), translation.precision("32-true"), translation.scaling("16-true")
    return translation.options, translation.optimizer, translation.idle, *settings


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_config_means_the_same_however_it_is_saved(tmp_path, form):
    (file := tmp_path / "ds.json").write_bytes(SAVED_AS[form])
    assert meaning(translated(file)) == meaning(translated(CLEAN))


def test_any_mapping_and_sequence_will_do():
    assert text.read(UserDict(optimizer("Adam", betas=UserList([0, 0.5])))) == optimizer("Adam", betas=[0, 0.5])
    assert translated(optimizer("Adam", betas=UserList([0, 0.5]))).optimizer.arguments["betas"] == (0, 0.5)


def test_what_the_clean_config_means():
    options, made, idle, *settings = meaning(translated(CLEAN))
    assert (options, idle) == (("cpu", "none", None), ("zero_optimization.reduce_bucket_size",))
    assert (made.made, made.arguments) == (ops.FusedAdam, {"lr": 1e-4, "betas": (0.5, 0.75), "adam_w_mode": True})
    assert settings == [0.5, "16-true", Scaling(loss_scale_window=500)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"{" + b" " * 1_000_000 + b"}", "over 1 MB"),
        (b'{"timers":' + b"[" * 32 + b"]" * 32 + b"}", "more than 32 deep"),
        (b"[" * 999_999, "more than 32 deep"),
        (b"", "empty"),
        (b'{"dump_state": True, "gradient_clipping": 1\n}', "'dump_state' has the value"),
        (b"[1]", "must be a dictionary"),
        (b'{"fp16": {"enabled": true}', "cannot be read"),
        (b'{"fp16": {} /* open', "cannot be read"),
        (b'{"fp16": {}, "FP16": {}}', "'FP16' is given twice"),
        ("// Für\n{}".encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_at_once(tmp_path, content, message):
    (file := tmp_path / "ds.json").write_bytes(content)
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        text.read(file)
    assert time.process_time() - start < 1


def test_the_limits_hold_for_dictionaries_too():
    looped, wide = {}, [0]
    looped["timers"] = looped
    for _ in range(30):
        wide = [wide, wide]
    for config, message in ((looped, "32 deep"), ({"timers": wide}, "1 MB"), ({"timers": "x" * 10**6}, "1 MB")):
        with pytest.raises(ValueError, match=message):
            text.read(config)
    assert text.read(json.loads('{"timers":' + "[" * 31 + "]" * 31 + "}"))


NVME = {"device": "nvme", "nvme_path": "/a"}


@pytest.mark.parametrize(
    ("config", "options", "idle"),
    [
        ({}, ("auto", "auto", None), ""),
        (zero(), ("none", "none", None), ""),
        ({"zero_optimization": True}, ("none", "none", None), ""),
        (zero(stage=2, cpu_offload=True), ("none", "cpu", None), ""),
        (zero(cpu_offload_param=True, cpu_offload=False), ("cpu", "none", None), ""),
        (zero(stage=2, offload_param={"device": "cpu"}), ("none", "none", None), "offload_param.device"),
        (zero(stage=0, cpu_offload=True), ("none", "none", None), "cpu_offload"),
        (zero(offload_param=NVME, offload_optimizer=NVME), ("nvme", "nvme", ["/a"]), ""),
        (zero(offload_param=NVME, offload_optimizer=NVME | {"nvme_path": "/b"}), ("nvme", "nvme", ["/a", "/b"]), ""),
        (zero(offload_param=NVME | {"device": "cpu"}), ("cpu", "none", None), "offload_param.nvme_path"),
        (zero(offload_optimizer={"device": "cpu", "ratio": 0.3}), ("none", "auto", None), ""),
        (zero(offload_optimizer={"device": "cpu", "ratio": 0}), ("none", "none", None), ""),
        (zero(offload_optimizer=None, zero_quantized_weights=False), ("none", "none", None), "zero_quantized_weights"),
    ],
)
def test_offloads(config, options, idle):
    translation = translated(config)
    assert (translation.options, translation.idle) == (options, (f"zero_optimization.{idle}",) if idle else ())


def test_the_strategys_own_arguments_fill_what_the_config_leaves_out():
    config = zero(offload_param={"device": "cpu"})
    assert translated(config, offload_optimizer="nvme", nvme_path="/b").options == ("cpu", "nvme", "/b")
    with pytest.raises(ValueError, match=r"offload_param\.device.*offload_parameters='none'"):
        translated(config, offload_parameters="none")


OFFLOADING = zero(cpu_offload=True)


@pytest.mark.parametrize(
    ("config", "made", "arguments"),
    [
        (optimizer("Adam", lr="auto", betas="auto"), ops.FusedAdam, {"adam_w_mode": True}),
        (optimizer("adam", adam_w_mode=False) | OFFLOADING, ops.DeepSpeedCPUAdam, {"adamw_mode": False}),
        (optimizer("AdamW", adam_w_mode=False), ops.FusedAdam, {"adam_w_mode": True}),
        (optimizer("Adam", torch_adam=True, betas=[0, 0.5]), torch.optim.AdamW, {"betas": (0.0, 0.5)}),
        (optimizer("Adagrad"), torch.optim.Adagrad, {}),
        (optimizer("Adagrad") | OFFLOADING, ops.DeepSpeedCPUAdagrad, {}),
        (optimizer("Lion"), ops.FusedLion, {}),
        (optimizer("Lion") | OFFLOADING, ops.DeepSpeedCPULion, {}),
        (optimizer("LAMB", max_coeff=2), ops.FusedLamb, {"max_coeff": 2}),
        (
            optimizer("sgd", lr=1, momentum=0.5, nesterov="true"),
            torch.optim.SGD,
            {"lr": 1, "momentum": 0.5, "nesterov": True},
        ),
    ],
)
def test_optimizers(config, made, arguments):
    factory = translated(config | zero(**config.get("zero_optimization", {}))).optimizer
    assert (factory.made, factory.arguments) == (made, arguments)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradient_cliping": 1}, "'gradient_cliping'. Did you mean `gradient_clipping`"),
        ({"stage": 3}, "Its place is `zero_optimization.stage`"),
        (zero(offload_params={}), "Did you mean `offload_param`"),
        ({"aio": {"blocksize": 1}}, "'aio.blocksize'"),
        ({"\x1b[2J": 1}, r"'\x1b[2j'"),
        (zero(stage=4), "zero_optimization.stage"),
        (zero(offload_param="cpu"), "`zero_optimization.offload_param` in the DeepSpeed config must be a block"),
        (zero(offload_param={"device": "gpu"}), "offload_param.device"),
        (zero(cpu_offload=True, offload_optimizer=NVME), "cpu_offload` and"),
        ({"gradient_accumulation_steps": 1.5}, "gradient_accumulation_steps"),
        ({"gradient_clipping": "0,5"}, "gradient_clipping"),
        ({"gradient_clipping": float("nan")}, "gradient_clipping"),
        ({"fp16": {"enabled": True}, "bfloat16": {"enabled": True}}, "both true"),
        ({"fp16": {"enabled": "yes please"}}, "fp16.enabled"),
        (zero(zenflow={}), "zenflow"),
        (zero(zero_quantized_gradients=True), "zero_quantized_gradients"),
        ({"bf16": {"bf16_optimizer_states": True}}, "bf16_optimizer_states"),
        ({"amp": {"enabled": True}}, "`amp`"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
        ({"gradient_allreduce_op": "SUM"}, "gradient_allreduce_op"),
        (optimizer("OneBitAdam"), "optimizer.type"),
        (optimizer("AdamX"), "Did you mean"),
        ({"optimizer": {"params": {"lr": 1}}}, "`optimizer.type` is missing"),
        (optimizer("Adam", weight_decai=1), "Did you mean `weight_decay`"),
        (optimizer("Adam", max_grad_norm=1), "gradient_clipping"),
        (optimizer("Adam", amsgrad=True), "AMSGrad"),
        (optimizer("Adam", lr="fast"), "optimizer.params.lr"),
        (optimizer("Adam", betas=0.9), "optimizer.params.betas"),
        (scheduler("WarmupDecayLR"), "scheduler.params.total_num_steps"),
        (scheduler("WarmupLR", total_num_steps=5), "'scheduler.params.total_num_steps'"),
        (scheduler("ReduceLROnPlateau"), "scheduler.type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_key(config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        translated(config)


def test_a_rate_that_is_left_to_the_class_is_reported():
    (notice,) = translated(optimizer("AdamW", lr=None)).notices(None)
    assert "`optimizer.params.lr`" in notice and "0.001" in notice


def test_features_that_are_switched_off_have_no_effect():
    config = {"amp": {"enabled": False, "opt_level": "O1"}, "pipeline": {"stages": 1}, "gradient_allreduce_op": "mean"}
    assert translated(config).idle == tuple(config)


@pytest.mark.parametrize(
    ("fp16", "bf16", "trainers", "result"),
    [
        (True, None, "32-true", "16-true"),
        (True, False, "16-mixed", "16-true"),
        (False, True, "bf16-mixed", "bf16-true"),
        ("auto", "auto", "bf16-mixed", "bf16-mixed"),
        (False, False, "64-true", "64-true"),
        (True, None, "bf16-true", "fp16.enabled"),
        (None, False, "bf16-true", "bf16.enabled"),
        (None, True, "64-true", "bf16.enabled"),
    ],
)
def test_precision(fp16, bf16, trainers, result):
    translation = translated({"fp16": {"enabled": fp16}, "bf16": {"enabled": bf16}})
    if result.endswith("enabled"):
        with pytest.raises(ValueError, match=f"{result}.*{trainers}"):
            translation.precision(trainers)
    else:
        assert translation.precision(trainers) == result


def test_the_batch_sizes_imply_the_accumulation():
    translation = translated({"train_batch_size": 48, "train_micro_batch_size_per_gpu": 4})
    assert (translation.accumulation(1, world_size=2), translation.accumulation(3, world_size=4)) == (6, 3)
    for trainers, size in ((2, 2), (1, 5)):
        with pytest.raises(ValueError, match="train_batch_size"):
            translation.accumulation(trainers, size)
    assert translated({"train_batch_size": 48}).idle == ("train_batch_size",)


def test_convert_prints_yaml_and_notes(tmp_path, capsys):
    (file := tmp_path / "ds.json").write_text(TEXT)
    assert cli.main(["convert", str(file)]) == 0
    printed = capsys.readouterr()
    trainer = yaml.safe_load(printed.out)["trainer"]
    assert (trainer["precision"], trainer["gradient_clip_val"]) == ("16-true", 0.5)
    assert trainer["strategy"]["init_args"]["offload_parameters"] == "cpu" and "reduce_bucket_size" in printed.err
    assert cli.main(["convert", str(file), str(file)]) == 1 and file.read_text() == TEXT


def test_the_strategy_has_lightnings_arguments_and_defaults():
    theirs, ours = (inspect.signature(each.DeepSpeedStrategy).parameters for each in (strategies, compat))
    assert list(ours) == list(theirs)
    assert [name for name in theirs if ours[name].default != theirs[name].default] == []


def test_the_manual_has_every_key_and_argument():
    manual = (Path(__file__).parents[2] / "docs" / "deepspeed.md").read_text()
    in_tables = set(re.findall(r"\w+", " ".join(re.findall(r"^\|(.*?)\|", manual, re.MULTILINE))))
    names = {key.split(".")[-1].removeprefix("stage3_") for key in keys.all_names()}
    names |= set(inspect.signature(compat.DeepSpeedStrategy).parameters)
    assert names - {name.removeprefix("stage3_") for name in in_tables} == set()
