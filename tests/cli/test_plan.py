"""`lightning-zero3 plan` reads what people type and save, and its advice holds."""

import json
import sys

import pytest
import torch

from benchmarks import plan_accuracy
from lightning_zero3.cli import main

CARD = ["--gpus=1", "--gpu-memory=24GB", "--host-memory=64GB"]
H100 = {
    "format": 1,
    "gpus": [{"total_bytes": 85_017_493_504, "free_bytes": 84_400_000_000}],
    "host": {"free_bytes": 131 * 10**9},
    "disk": None,
    "rates": {"cpu_update": 3.7e9},  # A slow host's, which is 1.5 times less than docs/performance.md gives.
}


def llama(hidden, intermediate, layers, key_value_heads):
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_key_value_heads": key_value_heads,
    }


SMALL, LARGE = llama(2048, 5632, 22, 4), llama(4096, 11008, 32, 32)


def saved(path, document, encoding="utf-8"):
    path.write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
    return path


@pytest.fixture
def plan(capsys):
    def run(*words):
        status = main(["plan", *map(str, words), "--json"])
        result = json.loads(capsys.readouterr().out)
        assert status == (0 if result["fits"] else 3)
        return result

    return run


@pytest.fixture
def refusal(capsys):
    def run(*words):
        assert main(["plan", *map(str, words)]) == 1
        output = capsys.readouterr()
        assert not output.out
        return output.err

    return run


@pytest.mark.parametrize(
    ("config", "flags", "seconds", "gpu_gb", "host_gb"),
    [  # Measured on an H100, as in docs/performance.md.
        (SMALL, "", 0.104, 25.1, 6.2),
        (SMALL, "--offload cpu", 0.647, 12.2, 17.1),
        (SMALL, "--tokens 16384 --precision bf16-mixed", 0.394, 63.1, 10.6),
        (LARGE, "--activation-checkpointing", 0.949, 80.8, 28.7),
        (LARGE, "--activation-checkpointing --offload cpu", 2.77, 10.2, 96.1),
        (LARGE, "--activation-checkpointing --tokens 16384", 2.17, 78.9, 30.4),
        (LARGE, "--activation-checkpointing --tokens 16384 --device-memory 12GB", 3.16, 22.4, 87.0),
    ],
)
def test_it_agrees_with_an_h100(plan, tmp_path, config, flags, seconds, gpu_gb, host_gb):
    saved(tmp_path / "config.json", config)
    result = plan(tmp_path, "--machine", saved(tmp_path / "h100.json", H100), *flags.split())
    assert result["step"]["seconds"] == pytest.approx(seconds, rel=0.25)
    assert result["memory"]["device"]["peak_bytes"] == pytest.approx(gpu_gb * 1e9, rel=0.1)
    assert result["memory"]["host"]["peak_bytes"] == pytest.approx(host_gb * 1e9, rel=0.1)
    assert "cpu_update" not in result["step"]["assumed_rates"] and "gpu_copy" in result["step"]["assumed_rates"]


@pytest.mark.parametrize(("seconds", "status", "verdict"), [(0.104, 0, "within"), (0.4, 1, "missed: step")])
def test_the_accuracy_table_flags_a_miss(capsys, tmp_path, seconds, status, verdict):
    record = {"row": "zero3_offload", "options": {}, "size": "1.1B", "precision": "bf16-true", "accumulation": 1}
    record |= {"kind": "timing", "tokens": 4096, "warm_up": 2, "clip": 0.01, "earlier": [], "time": "", "status": "ok"}
    record |= {"step_s": [seconds], "host_bytes": 6.2e9, "held_bytes": 0, "allocated_bytes": 25.1e9, "memory_usage": {}}
    (records := tmp_path / "records.jsonl").write_text(json.dumps(record))
    assert plan_accuracy.main([str(records), "--machine", str(saved(tmp_path / "h100.json", H100))]) == status
    assert f"| {verdict} |" in capsys.readouterr().out


@pytest.mark.parametrize("count", ["6.7B", "6.7 b", "67e8", "6,700,000,000", "6_700M", "6.7 billion"])
def test_counts_and_sizes_are_read_as_typed(plan, count):
    result = plan(count, "--gpu-memory", "80 GiB", "--host-memory=1e12", "--tokens=4,096", "--trainable=0.5 %")
    assert result["model"]["parameters"] == 6_700_000_000
    assert result["model"]["trained"] == pytest.approx(33_500_000, rel=1e-4)
    assert result["memory"]["device"]["size_bytes"] == 80 * 2**30


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        ("3B --tokens 16384", "--activation-checkpointing"),
        ("7B --activation-checkpointing", "--nvme"),
        ("2B --activation-checkpointing --offload none", "--offload auto"),
        ("1B --tokens 500000 --sequence 500000", "--gpu-memory"),
        ("6B --activation-checkpointing", "--state-dtype bfloat16"),
        ("9B --activation-checkpointing --accumulate 8", "--state-dtype int8 --gradient-dtype bfloat16"),
        ("40B --tokens 8192", "--nvme"),
        ("70B --activation-checkpointing", "--trainable 1% --base nf4"),
        ("1B --tokens 32768 --chunked-loss --offload-activations none", "--offload-activations auto"),
    ],
)
def test_every_remedy_makes_it_fit(plan, work, expected):
    result = plan(*work.split(), *CARD)
    assert not result["fits"] and result["step"] is None
    assert any(expected in remedy for remedy in result["remedies"])
    assert all(plan(*work.split(), *CARD, *remedy.split())["fits"] for remedy in result["remedies"])


def test_activations_that_fill_the_host_are_part_of_the_remedy(plan):
    work = ["70B", "--gpu=4090", "--host-memory=64GB"]
    assert "--activation-checkpointing --trainable 1% --base nf4" in (remedies := plan(*work)["remedies"])
    assert all(plan(*work, *remedy.split())["fits"] for remedy in remedies)


def test_long_context_shows_its_logits_and_needs_no_larger_gpu(plan, tmp_path):
    saved(tmp_path / "config.json", llama(4096, 14336, 32, 8) | {"vocab_size": 128_256})
    work = [tmp_path, "--sequence=65536", "--gpus=2", "--gpu-memory=48GB", "--host-memory=256GB"]
    result = plan(*work, "--activation-checkpointing")
    assert result["memory"]["device"]["parts"]["logits"] == 3 * 4 * 65536 * 128_256
    assert result["remedies"] == ["--chunked-loss", "--gpu-memory 107GB"]
    assert plan(*work)["remedies"] == ["--activation-checkpointing --chunked-loss"]


def test_activations_go_to_the_host_only_as_far_as_they_do_not_fit(plan, tmp_path):
    saved(tmp_path / "config.json", llama(4096, 14336, 32, 8) | {"vocab_size": 128_256})
    work = [tmp_path, "--sequence=65536", "--host-memory=256GB", "--activation-checkpointing", "--chunked-loss"]

    def on_host(*flags):
        return plan(*work, *flags)["memory"]["host"]["parts"].get("activations", 0)

    assert on_host("--gpu=H100") == 0 < on_host("--gpu=5090") < 30 * 65536 * 4096 * 2
    assert on_host("--gpu=H100", "--offload-activations=CPU") == 30 * 65536 * 4096 * 2  # All layers' inputs but two.
    assert plan(*work, "--gpu=4090")["fits"] and not plan(*work, "--gpu=4090", "--offload-activations=none")["fits"]


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, "NF4"),
        ({"load_in_4bit": True}, None),
        ({"load_in_8bit": True}, "int8"),
        ({"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp", "q_proj"]}, None),
    ],
)
def test_a_quantized_base_has_the_bytes_that_bitsandbytes_gives_it(plan, tmp_path, settings, flag):
    import transformers

    config = transformers.AutoConfig.for_model(**llama(256, 1024, 3, 32), vocab_size=500)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(plain := tmp_path / "plain")
    quantizing = {"quantization_config": transformers.BitsAndBytesConfig(**settings), "dtype": "bfloat16"}
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, **quantizing)
    model.save_pretrained(packed := tmp_path / "packed")

    def weight_bytes(*words):
        return plan(*words, *CARD, "--offload=cpu")["memory"]["host"]["parts"]["weights"]

    assert weight_bytes(packed) == pytest.approx((packed / "model.safetensors").stat().st_size, rel=0.03)
    assert weight_bytes(packed, "--base=none", "--trainable=0.5%") == weight_bytes(plain, "--trainable=0.5%")
    assert flag is None or weight_bytes(plain, f"--base={flag}") == weight_bytes(packed)


def test_a_quantized_base_cannot_be_trained_and_an_unknown_one_is_reported(plan, tmp_path, capsys):
    assert main(["plan", "7B", "--base=nf4", "--trainable=1", *CARD]) == 1
    assert "An nf4 base cannot be trained" in capsys.readouterr().err
    saved(tmp_path / "config.json", SMALL | {"quantization_config": {"quant_method": "gptq"}})
    assert any("'gptq', is not bitsandbytes'" in text for text in plan(tmp_path, *CARD)["assumptions"])


def test_a_config_whose_layers_differ(plan, tmp_path):
    import transformers

    transformers.AutoConfig.for_model("gemma4_text").save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    assert plan(tmp_path, "--gpu=H100", "--host-memory=256GB")["model"]["parameters"] == model.num_parameters()


def test_muon_has_one_moment_for_the_layers_and_pays_for_newton_schulz(plan, tmp_path):
    saved(tmp_path / "config.json", SMALL)
    muon, adamw = (plan(tmp_path, "--gpu=H100", "--host-memory=64GB", f"--optimizer={n}") for n in ("Muon", "adamw"))
    others = 2 * 32000 * 2048 + 45 * 2048
    wanted = 4 * (muon["model"]["parameters"] + others)
    assert muon["memory"]["device"]["parts"]["optimizer state"] == pytest.approx(wanted, rel=1e-4)
    assert muon["step"]["seconds"] > adamw["step"]["seconds"] + 0.03


@pytest.mark.parametrize(
    ("typed", "name", "gib"),
    [
        ("rtx3090", "RTX 3090", 24),
        ("NVIDIA GeForce RTX 4090", "RTX 4090", 24),
        ("5090", "RTX 5090", 32),
        ("RTX A6000", "A6000", 48),
        ("l40s 48GB", "L40S", 45),
        ("a100", "A100", 80),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB", 40),
        ("NVIDIA H100 80GB HBM3", "H100", 80),
        ("h200", "H200", 141),
    ],
)
def test_a_gpu_is_named_as_people_name_it(plan, typed, name, gib):
    result = plan("1B", "--gpu", typed, "--host-memory=64GB")
    assert result["gpu"] == name and result["memory"]["device"]["size_bytes"] == pytest.approx(gib * 2**30, rel=0.02)
    assert sum("data sheet" in text for text in result["assumptions"]) == 1


def test_a_named_gpu_takes_the_place_of_the_measured_one(plan, tmp_path):
    machine = saved(tmp_path / "h100.json", H100 | {"rates": {"gpu_matmul_bfloat16": 750e12, "cpu_update": 3.7e9}})
    work = ["1B", "--machine", machine, "--tokens=8192", "--activation-checkpointing"]
    measured, named, slower = (plan(*work, *flags)["step"] for flags in ([], ["--gpu=H100"], ["--gpu=4090"]))
    assert named["seconds"] == pytest.approx(measured["seconds"]) and slower["seconds"] > 3 * named["seconds"]
    assert "gpu_matmul_bfloat16" in slower["assumed_rates"] and "cpu_update" not in slower["assumed_rates"]


@pytest.mark.parametrize("flags", ["--gradient-dtype BF16", "--state-dtype torch.int8 --optimizer sgd"])
def test_a_dtype_without_effect_is_reported(plan, flags):
    result = plan("1B", *CARD, *flags.split())
    assert result["memory"] == plan("1B", *CARD, *flags.split()[2:])["memory"]
    assert any(f"{flags.split()[0]} has no effect" in text for text in result["assumptions"])


@pytest.mark.parametrize("flags", ["", "--offload nvme", "--gpus 4", "--gpus 2 --nodes 2", "--gpus 4 --offload nvme"])
def test_every_byte_is_in_one_place(plan, flags):
    result = plan("10B", *CARD, "--nvme=1TB", "--activation-checkpointing", "--accumulate=2", *flags.split())
    counts = {"device": result["gpus"] * result["nodes"], "host": result["nodes"], "disk": result["nodes"]}
    for use, cost in {"weights": 2, "masters": 2, "gradients": 4, "optimizer state": 8}.items():
        total = sum(tier["parts"].get(use, 0) * counts[name] for name, tier in result["memory"].items())
        assert total == pytest.approx(cost * 10e9)
    assert all(tier["peak_bytes"] <= tier["size_bytes"] for tier in result["memory"].values())


def test_the_text_gives_the_verdict_and_what_is_assumed(capsys):
    assert main(["plan", "1B", *CARD]) == 0
    text = capsys.readouterr().out
    assert text.startswith("1B fits on 1 GPU.") and "A step takes" in text and "750 TFLOP/s" in text
    assert main(["plan", "7B", *CARD, "--activation-checkpointing"]) == 3
    assert "too little" in (text := capsys.readouterr().out) and "\n  --trainable 1%\n" in text


def test_a_cpu_that_was_not_measured_gets_no_step_time(plan):
    result = plan("100M", "--gpus=0", "--host-memory=64GB")
    assert result["fits"] and result["step"] is None and "--measure" in result["assumptions"][-1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"])
def test_files_are_read_as_people_save_them(plan, tmp_path, encoding):
    def planned(encoding):
        saved(tmp_path / "config.json", llama(256, 512, 2, 4), encoding)
        return plan(tmp_path, "--machine", saved(tmp_path / "h100.json", H100, encoding))

    assert planned(encoding) == planned("utf-8")


def test_a_file_in_another_encoding_is_refused(refusal, tmp_path):
    (tmp_path / "machine.json").write_text('{"gpu": "Für"}', "cp1252")
    assert "'utf-8' codec can't decode byte 0xfc" in refusal("1B", "--machine", tmp_path / "machine.json")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("7", "such as 6.7B"),
        ("1e30", "10,000,000,000,000"),
        ("./absent", "does not exist"),
        ("1B --gpu-memory 80", "with its unit"),
        ("1B --tokens 8 --sequence 512", "at least --sequence"),
        ("1B --gpu 4", "the number of cards with --gpus"),
        ("1B --gpu H100-PCIe", "knows RTX 3090"),
        ("1B --gpu H100 --gpus 0", "for GPUs"),
        ("1B --gradient-dtype bfloat16 --precision 32", "is for --precision bf16-true"),
        ("1B --trainable 5", "0.5%"),
        ("1B --trainable 1e-30", "nothing"),
        ("1B --offload nvme", "needs a disk"),
        ("1B --offload cpu --nvme 1TB", "no effect"),
        ("1B --gpus 0 --device-memory 1GB", "for GPUs"),
        ("1B --nvme ./absent", "folder that exists"),
        ("1B --machine absent.json --nvme .", "takes a size"),
    ],
)
def test_bad_flags_are_refused(refusal, words, cause):
    assert cause in refusal(*words.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Versions\n", "is not JSON"),
        ("[]", "holds a list"),
        ("{}", "has no 'format'"),
        (" " * 10_000_001, "10 MB"),
        (json.dumps(H100 | {"format": 2}), "format is 2"),
        (json.dumps(H100 | {"rates": {"to_gpu": float("nan")}}), "to_gpu is nan"),
        (json.dumps(H100 | {"host": None}), "--host-memory"),
    ],
    ids=range(7),
)
def test_a_bad_machine_is_refused(refusal, tmp_path, text, cause):
    (tmp_path / "machine.json").write_text(text)
    assert cause in refusal("1B", "--machine", tmp_path / "machine.json")


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"model_type": "resnet"}, "not a transformer of text"), (llama(64, 64, 10**9, 4), "the limit is 1,000")],
)
def test_a_config_that_cannot_be_planned_is_refused(refusal, tmp_path, config, cause):
    assert cause in refusal(saved(tmp_path / "config.json", config))


def test_a_models_own_code_is_never_run(plan, refusal, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    saved(tmp_path / "config.json", own | {"model_type": "own"})
    assert "never run" in refusal(tmp_path)
    saved(tmp_path / "config.json", own | llama(64, 64, 1, 4) | {"attn_implementation": "someone/kernel"})
    assert plan(tmp_path, *CARD)["fits"] and not (tmp_path / "ran").exists()


def test_only_the_config_is_asked_of_the_hub(plan, tmp_path, monkeypatch):
    files = {("someone/model", "config.json"): saved(tmp_path / "config.json", SMALL)}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key, **_: files[key])
    assert plan("someone/model", *CARD)["model"]["parameters"] == 1_100_048_384  # TinyLlama's.


def test_a_count_needs_no_transformers(plan, refusal, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert plan("1B", *CARD)["fits"] and "pip install transformers" in refusal(tmp_path)
