"""The benchmarks, at tiny sizes on the CPU. One command makes all the records, since importing is slow."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lightning_zero3
from benchmarks import plan_accuracy
from benchmarks.compare import __main__ as command_line
from benchmarks.compare import check, optimizers, package, process, report, trace_summary, workload
from benchmarks.compare.jobs import CLIP, SIZES, Job, Phase, bytes_of
from benchmarks.compare.phases import read_phase
from benchmarks.compare.systems import plain

ROOT = Path(__file__).parents[1]
TINY = "--size tiny --device cpu --warm-up 1 --steps 2 --learning-rate 1e-3"
SAME_NUMBERS = ["plain", "ddp", "zero3_offload", "fsdp2"]
VARIED = {
    "muon": "--size neox-tiny --optimizer muon",
    "adapters": "--size moe-tiny --optimizer handwritten --lora 2 --loss-chunk 5 --sequence 8",
    "qlora": "--optimizer handwritten --lora 2 --nf4",
}


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads make tiny operators far slower."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    copy = folder / "old" / "lightning_zero3"
    shutil.copytree(Path(lightning_zero3.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    commands = [
        f"run {TINY} --rows zero3-cpu --tokens 16 8 --zero3 chunk_size=nonsense",
        f"run {TINY} --rows zero3-12GB --tokens 16,steps=100000 --timeout 0.5",
        f"run {TINY} --rows floor reference {' '.join(SAME_NUMBERS)} --precision 32-true --accumulation 2"
        " --tokens 16 8,clip=off,hold=1MB",
        f"run {TINY} --rows route-gpu --tokens 16 --trace {folder}",
        f"check {TINY} --rows zero3-cpu --tokens 16",
        f"run {TINY} --label bert --size bert-tiny --rows ddp zero3_offload --tokens 64 --precision bf16-mixed"
        " --clip off",
        f"run {TINY} --label phases --rows reference ddp zero3-cpu --precision 32-true --accumulation 2"
        " --tokens 16 generate=6 8-64,steps=5,validate=2 16,hold=1000000TB 16",
        f"run {TINY} --rows zero3_offload --tokens 16 --package {copy.parent}",
        f"run {TINY} --label ranks --ranks 2 --rows ddp zero3 fsdp2-gpu --precision 32-true --tokens 16",
        *(
            f"run {TINY} --label {label} --rows ddp zero3-cpu --precision 32-true --tokens 16 {flags}"
            for label, flags in VARIED.items()
        ),
    ]
    words = f"-m benchmarks.compare --records {folder}/records.jsonl {' + '.join(commands)}".split()
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *words], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and len(result.stdout.splitlines()) >= 16, result.stderr
    (folder / "printed.txt").write_text(result.stdout)
    return folder


@pytest.fixture
def records(folder):
    return report.read([folder / "records.jsonl"])


def of(records, row, kind="timing", label=None):
    return [record for record in records if (record["row"], record["kind"], record["label"]) == (row, kind, label)]


def table_rows(text):
    rows = []
    for table in (part for part in text.split("\n\n") if part.startswith("|")):
        heads, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        rows += [dict(zip(heads, cells, strict=True)) for cells in lines]
    return rows


@pytest.mark.parametrize("row", SAME_NUMBERS)
def test_every_system_does_the_same_work(records, row):
    for ours, theirs in zip(of(records, row), of(records, "reference"), strict=True):
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5)  # fp32 sums, in another order.
        assert ours["norms"] == pytest.approx(theirs["norms"], rel=1e-4)
        assert ours["losses"][-1] < ours["losses"][0]


@pytest.mark.parametrize("row", ["zero3", "fsdp2-gpu"])
def test_several_ranks_do_the_same_work_and_count_their_traffic(records, row):
    (ours,), (ddp,) = (of(records, each, label="ranks") for each in (row, "ddp"))
    assert ours["losses"] == pytest.approx(ddp["losses"], rel=1e-5)
    assert ours["norms"] == pytest.approx(ddp["norms"], rel=1e-4)
    job = Job("ddp", "tiny", (), "32-true", 1, 1e-3, "cpu", 60)
    assert ours["sent_bytes"] > 2 * sum(parameter.nbytes for parameter in workload.build(job).parameters())
    assert ours["collectives"]["gloo"] > ddp["collectives"]["gloo"] > 0
    assert "on each of 2 ranks" in report.markdown([ours, ddp], ["ddp"])


@pytest.mark.parametrize("label", VARIED)
def test_other_models_and_optimizers_do_the_same_work_as_under_ddp(records, label):
    (ours,), (ddp,) = (of(records, row, label=label) for row in ("zero3-cpu", "ddp"))
    assert ours["losses"] == pytest.approx(ddp["losses"], rel=1e-4) and ours["losses"][-1] < ours["losses"][0]
    assert f"0.01, {ours['optimizer']}" in report.markdown([ours, ddp], ["ddp"])


def test_the_handwritten_adamw_is_torchs():
    settings = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-3, "weight_decay": 0.1}
    weights = [torch.linspace(-1, 1, 7, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    for weight, name in zip(weights, ("handwritten", "adamw"), strict=True):
        optimizer = optimizers.adamw_class(name)([weight], **settings)
        for _ in range(4):
            optimizer.step(lambda weight=weight: weight.exp().sum().backward())
    torch.testing.assert_close(*weights)


def test_each_phase_has_its_own_record(records):
    first, second = of(records, "zero3_offload")
    for record in first, second:
        assert [len(record[key]) for key in ("warm_up_s", "step_s", "losses")] == [1, 2, 3]
        assert record["memory_usage"].keys() == {"device", "host"}
    assert len(first["norms"]) == 3 and min(first["norms"]) > first["clip"]
    assert first["start_up_s"] > first["warm_up_s"][0]
    assert (second["tokens"], second["clip"], second["norms"], second["held_bytes"]) == (8, None, [], 10**6)


def test_a_failure_and_a_timeout_are_shown_as_such(records):
    failed, not_run = of(records, "zero3-cpu")
    assert (failed["status"], not_run["status"]) == ("failed", "not run") and "nonsense" in failed["error"]
    assert [record["status"] for record in of(records, "zero3-12GB")] == ["timed out"]
    text = report.markdown(records, ["reference"])
    assert "| zero3-cpu (chunk_size=nonsense) | **failed**" in text and "| zero3-12GB | **timed out**" in text


def test_the_trace_holds_one_step(folder):
    (path,) = folder.glob("route-gpu-*.json.gz")
    names = [event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]]
    assert names.count("aten::cross_entropy_loss") == 1


def test_a_trace_is_summarised_on_the_screen_and_in_a_file(folder):
    for name in ("printed.txt", "summaries.txt"):
        text = (folder / name).read_text()
        assert "== route-gpu, tiny, 16 tokens" in text and "Operators and CUDA calls on the host" in text


def test_a_summary_counts_overlaps_once_and_only_within_the_step():
    spans = [
        ("user_annotation", "ProfilerStep#1", 0, 100, {}),
        ("kernel", "gemm", -10, 30, {}),
        ("kernel", "gemm", 20, 40, {}),
        ("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 30, 50, {"bytes": 8e8}),
        ("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", 90, 110, {"bytes": 2e8}),
        ("cpu_op", "aten::item", 10, 60, {}),
        ("cuda_runtime", "cudaStreamSynchronize", 15, 55, {}),
        ("user_annotation", "zero3::fetch chunk 1 (a.weight)", 0, 2, {}),
        ("user_annotation", "zero3::fetch chunk 2 (b.weight)", 2, 5, {}),
    ]
    events = [
        {"ph": "X", "cat": category, "name": name, "ts": 1e3 * start_ms, "dur": 1e3 * (end_ms - start_ms), "args": args}
        for category, name, start_ms, end_ms, args in spans
    ]
    assert {" ".join(line.split()) for line in trace_summary.summary(events, top=5).splitlines()} >= {
        "GPU busy with kernels: 40.0 ms (40%)",
        "GPU busy with kernels or copies: 60.0 ms (60%)",
        "Copies to the GPU: 1, 0.80 GB in 20.0 ms, 40.0 GB/s",
        "Copies to the host: 1 (1 pageable), 0.10 GB in 10.0 ms, 10.0 GB/s",
        "5.00 ms 2 x zero3::fetch chunk #",
        "40.00 ms 1 x cudaStreamSynchronize",
        "10.00 ms 1 x aten::item",
    }


def test_bert_trains_as_under_ddp(records):
    (ours,), (theirs,) = (of(records, row, label="bert") for row in ("zero3_offload", "ddp"))
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-3)  # A weight may round to another bf16.
    assert ours["losses"][-1] < ours["losses"][0] and ours["norms"] == theirs["norms"] == []
    assert float(table_rows(report.markdown([ours, theirs], ["ddp"]))[1]["Times DDP"]) > 0


@pytest.mark.parametrize("row", ["ddp", "zero3-cpu"])
def test_generation_gives_the_tokens_of_plain_torch(records, row):
    (ours,), (theirs,) = (of(records, each, "generation", "phases") for each in (row, "reference"))
    assert ours["generated"] == theirs["generated"] and len(ours["generated"]) == 6
    assert len(ours["token_s"]) == 1


@pytest.mark.parametrize("row", ["ddp", "zero3-cpu"])
def test_varying_batches_and_validation_are_the_same_for_every_row(records, row):
    (ours,), (theirs,) = (of(records, each, "varying", "phases") for each in (row, "reference"))
    assert ours["tokens_by_step"] == theirs["tokens_by_step"] and len(set(ours["tokens_by_step"])) > 1
    assert len(ours["validation_losses"]) == 4  # Two batches, after the second timed step and the fourth.
    for key in ("losses", "validation_losses"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-5)  # fp32 sums, in another order.


def test_varying_batches_span_their_range_in_whole_sequences():
    phase = read_phase("512-16384,steps=60,validate=10", SIZES["6.7B"], {"warm_up": 0, "clip": CLIP})
    tokens = Job("floor", "6.7B", (phase,), "bf16-true", 1, 1e-5, "cpu", 60).tokens_by_step(phase)
    assert len(tokens) == 60 and 512 <= min(tokens) < 2048 and max(tokens) == 16384
    assert all(count < 2048 or count % 2048 == 0 for count in tokens)


@pytest.mark.parametrize("row", ["reference", "ddp", "zero3-cpu"])
def test_running_out_of_memory_keeps_the_earlier_phases(records, row):
    statuses = [record["status"] for record in records if (record["row"], record["label"]) == (row, "phases")]
    assert statuses == ["ok", "ok", "ok", "out of memory", "not run"]


def test_a_row_runs_another_copy_of_the_package(folder, records):
    (record,) = of(records, "zero3_offload", label="old")
    assert (record["status"], record["package"]["folder"]) == ("ok", str((folder / "old").resolve()))
    assert "| zero3_offload (old" in report.markdown(records, ["reference"])


def test_a_library_that_is_there_but_does_not_load_is_not_recorded(tmp_path, monkeypatch):
    assert Path(package.describe()["native"]).is_file()
    (broken := tmp_path / "broken_copy").mkdir()
    (broken / "__init__.py").touch()
    (broken / "_native.so").write_bytes(b"built for another machine")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(package, "NAME", broken.name)
    assert package.describe()["native"] is None


def test_the_card_is_limited_to_its_share_of_the_gpu(monkeypatch):
    shares = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=80 * 10**9))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", shares.append)
    process.limit_card(bytes_of("24GB"))
    with pytest.raises(ValueError, match=r"the GPU has 80\.0"):
        process.limit_card(bytes_of("96GB"))
    assert shares == [0.3]


def test_plans_are_compared_only_with_work_that_they_describe(records):
    steady = of(records, "zero3-cpu", label="phases")[0]
    others = [
        steady | {"optimizer": "handwritten"},
        steady | {"size": "bert-tiny"},
        *(of(records, "zero3-cpu", kind, "phases")[0] for kind in ("generation", "varying")),
    ]
    assert plan_accuracy.why_not_comparable(steady) is None
    assert all(map(plan_accuracy.why_not_comparable, others))


def test_the_small_step_is_timed_beside_ddp():
    words = ["-m", "benchmarks.small_step", "--turns=2", "--steps=2", "--warm-up=1"]
    result = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "times DDP's step" in result.stdout, result.stderr


def test_our_masters_pass_the_check(records):
    assert [(r["clip"], r["check"]["passed"]) for r in of(records, "zero3-cpu", "check")] == [
        (CLIP, True),
        (None, True),
    ]


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize("fault", [None, "stale weights", {"weight_decay": 0}, {"betas": (0.9, 0.95)}, {"eps": 1e-7}])
def test_a_wrong_update_fails_the_check(fault):
    job = Job("route-cpu", "tiny", (Phase(16, 1, 2, CLIP),), "bf16-true", 1, 1e-4, "cpu", 60, check=True)
    model, weights_by_step = workload.build_on_device(job), []
    settings = workload.adamw_settings(job) | (fault if isinstance(fault, dict) else {})
    optimizer = plain.MasterAdamW(model.parameters(), settings)
    for batches in workload.steps(job)[:-1]:
        weights_by_step.append([parameter.detach().clone() for parameter in model.parameters()])
        plain.backward(job, model, batches, optimizer.take_gradients)
        optimizer.step(CLIP)
        if fault == "stale weights":
            with torch.no_grad():
                next(model.parameters()).copy_(weights_by_step[0][0])
    assert check.judge(job, optimizer.masters, weights_by_step)["passed"] == (fault is None)


def test_merged_records_give_ratios_and_tell_machines_apart(records, tmp_path, capsys):
    def timed(row, seconds, **changes):
        return json.dumps(of(records, "zero3_offload")[0] | {"row": row, "step_s": [seconds] * 2} | changes)

    ours = timed("zero3_offload", 3.0)
    (tmp_path / "a").write_text("\n".join([timed("floor", 2.0), ours]))
    others = [timed("floor", 1.0, boot_id="other"), timed("deepspeed-reflow", 12.0, boot_id="other", losses=[0.0])]
    (tmp_path / "b").write_text("\n".join([*others, ours]))
    assert command_line.main(["report", f"{tmp_path}/a", f"{tmp_path}/b", "--against", "deepspeed-reflow"]) == 0

    (row,) = [row for row in table_rows(capsys.readouterr().out) if row["Row"] == "zero3_offload"]
    assert (row["Times the floor"], row["Times Reflow's speed"], row["Steps clipped"]) == ("1.50", "4.00†", "3 of 3")
    assert row["Largest loss gap"].startswith(f"{json.loads(ours)['losses'][0]:.4f} to deepspeed-reflow")


@pytest.mark.parametrize(
    "slip",
    [
        "run --tokens 3000",
        "run --tokens 16,stepz=1",
        "run --tokens 4096-512",
        "run --tokens generate=64",
        "run --size bert-tiny --tokens 16 generate=64",
        "run --card much",
        "run --card 24GB --device cpu",
        "run --package benchmarks",
        "run --optimizer muon --rows fsdp2",
        "run --sequence 3000",
        "run --size bert-tiny --tokens 16 --loss-chunk 4",
        "check --rows fsdp2",
    ],
)
def test_a_slip_in_a_later_command_stops_all_before_any_runs(slip, tmp_path):
    with pytest.raises(SystemExit):
        command_line.main(f"--records {tmp_path}/records.jsonl run {TINY} + {slip}".split())
    assert not list(tmp_path.iterdir())


def test_loading_is_measured(tmp_path):
    flags = f"--size tiny --precision 32-true --folder {tmp_path} --zero3 host_memory=10kB nvme_path={tmp_path}"
    words = [sys.executable, "-m", "benchmarks.loading", *flags.split()]
    result = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "'disk': {'weights'" in result.stdout, result.stderr
