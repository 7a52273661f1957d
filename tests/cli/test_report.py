"""`lightning-zero3 report` says what is there and what is broken, and one failure loses nothing else."""

import json
import subprocess
import sys
import warnings
from types import SimpleNamespace

import psutil
import pytest
import torch

from lightning_zero3.cli import main
from lightning_zero3.cli.survey import rates
from lightning_zero3.ops.native import instruction_sets


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(rates, "_TURNS_S", 0.005)
    monkeypatch.setattr(rates, "_MOST_BYTES", 1 << 22)


def reported(capsys, *flags):
    assert main(["report", "--json", *map(str, flags)]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_describes_this_machine(capsys):
    report = reported(capsys)
    assert report["versions"]["torch"] == torch.__version__
    assert report["kernels"]["cpu"] == instruction_sets()[0]
    assert len(report["gpus"]) == torch.cuda.device_count()
    assert 0 < report["host"]["free_bytes"] < report["host"]["total_bytes"] == psutil.virtual_memory().total
    assert report["rates"] == report["problems"] == {}


def test_a_saved_measurement_is_all_that_a_plan_needs(capsys, tmp_path):
    report = reported(capsys, "--measure", "--nvme", tmp_path)
    assert {"disk_read", "disk_write"} <= report["rates"].keys() or "page cache" in str(report["problems"])
    assert not list(tmp_path.iterdir())
    (tmp_path / "machine.json").write_text(json.dumps(report))
    assert main(["plan", "20M", "--tokens=64", "--json", "--machine", str(tmp_path / "machine.json")]) == 0
    assert json.loads(capsys.readouterr().out)["step"]["assumed_rates"] == {}


@pytest.mark.parametrize("stall_s", [lambda side: 0, lambda side: 0.016, lambda side: 0.016 * (side > 64)])
def test_a_stalled_thread_is_not_taken_for_a_slow_matmul(monkeypatch, stall_s):
    now = SimpleNamespace(seconds=0.0)

    def multiply(left, right, out):
        now.seconds += 2 * len(left) ** 3 / 1e10 + stall_s(len(left))

    monkeypatch.setattr(torch, "mm", multiply)
    monkeypatch.setattr(rates, "time", SimpleNamespace(perf_counter=lambda: now.seconds))
    monkeypatch.setattr(rates, "_TURNS_S", 0.15)
    monkeypatch.setattr(rates, "_MOST_BYTES", 1 << 30)
    assert rates._matmul(torch.device("cpu"), torch.float32) == pytest.approx(1e10, rel=0.4)


def test_it_works_without_the_native_extension(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning_zero3._native", None)
    assert main(["report", "--measure"]) == 0
    text = capsys.readouterr().out
    assert "CPU  not available" in text and "lightning_zero3._native" in text and "AdamW on the CPU" in text


def test_it_gives_the_reason_why_cuda_is_not_available(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old", stacklevel=1))
    report = reported(capsys)
    assert "too old" in report["problems"]["CUDA"] and report["kernels"]["cpu"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="Needs a GPU that is listed but cannot be used.")
def test_a_gpu_that_fails_loses_only_its_own_results(capsys, monkeypatch):
    card = SimpleNamespace(name="Card\x1b[2J", major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: [card][index])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (79e9, 80e9))
    report = reported(capsys, "--measure")
    assert list(report["rates"]) == ["cpu_update"] and len(report["gpus"]) == 1
    assert {"GPU 1", "GPU kernels", "measuring to_gpu", "measuring gpu_matmul_float64"} <= report["problems"].keys()
    assert main(["report"]) == 0
    assert r"Card\x1b[2J, capability 9.0, 79.0 GB free of 80.0 GB" in capsys.readouterr().out


def test_it_works_without_torch():
    code = "import sys; sys.modules['torch'] = None; from lightning_zero3.cli import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", code, "report", "--measure"], capture_output=True, text=True)
    assert result.returncode == 0 and "import of torch halted" in result.stdout.partition("Problems")[2]
