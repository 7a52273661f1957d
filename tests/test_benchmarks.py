"""benchmarks/compare, at the tiny size on the CPU. One command makes all the records, since importing is slow."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.compare import __main__ as command_line
from benchmarks.compare import check, report, workload
from benchmarks.compare.jobs import CLIP, Job, Phase
from benchmarks.compare.systems import plain

ROOT = Path(__file__).parents[1]
TINY = "--size tiny --device cpu --warm-up 1 --steps 2 --learning-rate 1e-3"
SAME_NUMBERS = ["plain", "zero3_offload", "fsdp2"]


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
    commands = [
        f"run {TINY} --rows zero3-cpu --tokens 16 8 --zero3 chunk_size=nonsense",
        f"run {TINY} --rows zero3-12GB --tokens 16,steps=100000 --timeout 0.5",
        f"run {TINY} --rows floor reference {' '.join(SAME_NUMBERS)} --precision 32-true --accumulation 2"
        " --tokens 16 8,clip=off,hold=1MB",
        f"run {TINY} --rows route-gpu --tokens 16 --trace {folder}",
        f"check {TINY} --rows zero3-cpu --tokens 16",
    ]
    words = f"-m benchmarks.compare --records {folder}/records.jsonl {' + '.join(commands)}".split()
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *words], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and len(result.stdout.splitlines()) >= 16, result.stderr
    return folder


@pytest.fixture
def records(folder):
    return report.read([folder / "records.jsonl"])


def of(records, row, kind="timing"):
    return [record for record in records if (record["row"], record["kind"]) == (row, kind)]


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


@pytest.mark.parametrize("slip", ["run --tokens 3000", "run --tokens 16,stepz=1", "check --rows fsdp2"])
def test_a_slip_in_a_later_command_stops_all_before_any_runs(slip, tmp_path):
    with pytest.raises(SystemExit):
        command_line.main(f"--records {tmp_path}/records.jsonl run {TINY} + {slip}".split())
    assert not list(tmp_path.iterdir())
