"""Set `lightning-zero3 plan` beside what benchmarks.compare measured on the same machine.

    lightning-zero3 report --measure --json > machine.json
    python -m benchmarks.plan_accuracy --machine machine.json build/records.jsonl

The exit status is 1 if a row's memory is off by more than 10%, or its step by more than 25%.
"""

import argparse
import io
import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.compare import report
from benchmarks.compare.jobs import ROWS, SIZES
from benchmarks.compare.report import Record
from lightning_zero3 import cli
from lightning_zero3.cli.documents import read_json
from lightning_zero3.cli.estimate.choices import LOSS_CHUNK_TOKENS
from lightning_zero3.cli.estimate.hardware import CONTEXT_BYTES, hardware_of
from lightning_zero3.cli.estimate.memory import CPU_PROCESS_BYTES, GPU_PROCESS_BYTES
from lightning_zero3.engine.options import read_size

_TOLERANCES = {"step": 0.25, "GPU": 0.10, "host": 0.10}
_DTYPES = ("state_dtype", "gradient_dtype")
_OFFLOADS = ("offload_parameters", "offload_optimizer")


def why_not_comparable(record: Record) -> str | None:
    options = ROWS[record["row"]][1] | record["options"]
    if record["status"] != "ok":
        return record["status"]
    if record["kind"] == "check":
        return "a check, which holds a reference as well"
    if record["kind"] != "timing" or SIZES[record["size"]].masked:
        return "only a causal model's steps of one size are planned"
    if record.get("optimizer") not in (None, "muon") or record.get("loss_chunk") not in (None, LOSS_CHUNK_TOKENS):
        return "`plan` has no flag for its optimizer or its chunks of the loss"
    if record.get("ranks"):
        return "several ranks"
    if not record["warm_up"]:
        return "its steps include the warm-up"
    if others := options.keys() - {*_OFFLOADS, *_DTYPES, "device_memory", "host_memory", "nvme_path"}:
        return f"`plan` has no flag for {', '.join(sorted(others))}"
    if len({options.get(name, "auto") for name in _OFFLOADS}) > 1:
        return "`plan` has one flag for both offloads"
    if any((phase.get("most_tokens") or phase["tokens"]) > record["tokens"] for phase in record["earlier"]):
        return "the planner still kept room for an earlier, larger batch"
    return None


def planned(record: Record, machine: Path) -> dict[str, Any]:
    """What the command prints for the record's work, given a config as a user would give it."""
    size, options = SIZES[record["size"]], ROWS[record["row"]][1] | record["options"]
    hardware = hardware_of(read_json(machine), str(machine))
    flags = {
        "machine": machine,
        "tokens": record["tokens"],
        "sequence": min(record.get("sequence") or size.sequence_tokens, record["tokens"]),
        "precision": record["precision"],
        "accumulate": record["accumulation"],
        "offload": options.get("offload_optimizer", "auto"),
        "device-memory": options.get("device_memory", "auto"),
        "nvme": (hardware.disk_bytes or "1TB") if "disk" in record["memory_usage"] else 0,
        "gpus": int("allocated_bytes" in record),
    }
    flags |= {name.replace("_", "-"): options[name] for name in _DTYPES if name in options}
    flags |= {"optimizer": record.get("optimizer") or "adamw", "base": "nf4" if record.get("nf4") else "none"}
    if rank := record.get("lora_rank"):  # Of a Llama: two matrices beside each of seven.
        keys = size.hidden * size.key_value_heads // size.heads
        sides = 9 * size.hidden + 2 * keys + 3 * size.intermediate
        flags["trainable"] = rank * sides / (size.hidden * (2 * size.hidden + 2 * keys + 3 * size.intermediate))
    if limit_bytes := record.get("card_limit_bytes"):  # That is all torch's, and CUDA's own memory comes on top.
        flags["gpu-memory"] = limit_bytes + CONTEXT_BYTES
    if record["held_bytes"]:
        flags["gpu-memory"] = flags.get("gpu-memory", hardware.gpu_bytes) - record["held_bytes"]
    if "host_memory" in options:  # That is a budget for the model, and the flag is all that the process may have.
        process_bytes = GPU_PROCESS_BYTES if flags["gpus"] else CPU_PROCESS_BYTES
        flags["host-memory"] = read_size("host_memory", options["host_memory"]) + process_bytes
    words = [f"--{name}={value}" for name, value in flags.items()] + ["--activation-checkpointing"] * size.checkpointing
    words += ["--chunked-loss"] * bool(record.get("loss_chunk"))
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as output:
        Path(folder, "config.json").write_text(json.dumps(size.config))
        if cli.main(["plan", folder, "--json", *words]) == 1:
            sys.exit(1)
    return json.loads(output.getvalue())


def pairs(record: Record, plan: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """Planned and measured, in seconds and GB."""
    memory, found = plan["memory"], {}
    if plan["step"]:
        found["step"] = plan["step"]["seconds"], statistics.median(record["step_s"])
    if "device" in memory:
        found["GPU"] = (memory["device"]["peak_bytes"] + record["held_bytes"]) / 1e9, record["allocated_bytes"] / 1e9
    return found | {"host": (memory["host"]["peak_bytes"] / 1e9, record["host_bytes"] / 1e9)}


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", nargs="+", type=Path, help="files of benchmarks.compare")
    parser.add_argument("--machine", required=True, type=Path, help="the saved output of `report --measure --json`")
    arguments = parser.parse_args(words)

    print("Each cell is planned / measured (error).\n")
    print(
        "| Row | Model, tokens, precision | Seconds a step | GPU GB allocated | Host GB | Verdict |\n"
        + "|---" * 6
        + "|"
    )
    notes, misses = [], []
    for record in report.read(arguments.records):
        if ROWS[record["row"]][0] != "zero3":
            continue
        row = record["row"] + f", {record.get('held_bytes', 0) / 1e9:.0f} GB held" * bool(record.get("held_bytes"))
        work = f"{record['size']}, {record['tokens']:,}, {record['precision']}"
        if reason := why_not_comparable(record):
            notes.append(f"Left out: {row}, {work}: {reason}.")
            continue
        plan = planned(record, arguments.machine)
        found, cells, missed = pairs(record, plan), [], []
        for name, tolerance in _TOLERANCES.items():
            ours, theirs = found.get(name, (0, 0))
            cells.append(f"{ours:.3g} / {theirs:.3g} ({ours / theirs - 1:+.1%})" if theirs else "")
            missed += [name] * (abs(ours - theirs) > tolerance * theirs)
        missed += ["no step was planned"] * (not plan["step"])
        misses.append(missed)
        print("|", " | ".join([row, work, *cells, f"missed: {', '.join(missed)}" if missed else "within"]), "|")
        if plan["step"] and plan["step"]["assumed_rates"]:
            notes.append(f"Assumed, not measured: {', '.join(plan['step']['assumed_rates'])}.")
    print("", *dict.fromkeys(notes if misses else [*notes, "No row could be compared."]), sep="\n")
    return 1 if any(misses) or not misses else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
