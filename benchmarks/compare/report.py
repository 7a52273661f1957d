"""Markdown tables and a plot from any records. Ratios prefer a baseline from the same boot of the same machine."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.compare.jobs import ROWS, variations

Record = dict[str, Any]

_FOR_FLOOR = ("size", "tokens", "precision", "accumulation", "ranks", "tokens_by_step", "validate", "generate")
_FOR_FLOOR += ("lora_rank", "nf4", "loss_chunk", "sequence")
_FOR_TIMES = (*_FOR_FLOOR, "clip", "optimizer")
_FOR_LOSSES = (*_FOR_TIMES, "learning_rate")
_TIME_HEADS = {
    "timing": "Seconds a step, median (range)",
    "varying": "Seconds in all",
    "generation": "Seconds a token, median (range)",
}
_TIMING_HEADS = (
    *("Times the floor", "Times DDP", "Times plain", "Times Reflow's speed", "Host GB", "GPU GB, allocated / in use"),
    *("Start-up s", "Steps clipped", "Loss, first to last", "Largest loss gap"),
    *("Collectives a step", "GB sent a step", "Machine"),
)
_CHECK_HEADS = (
    *("Row", "Work", "Verdict", "Steps clipped", "Error", "Worst tensor", "Worst element", "Stale share"),
    *("Largest loss gap", "Control's error", "Free reference's error", "Machine"),
)


def read(paths: Iterable[Path]) -> list[Record]:
    """Merges files of records. A record that is in several counts once."""
    lines = dict.fromkeys(line for path in paths for line in path.read_text().splitlines() if line.strip())
    return sorted(map(json.loads, lines), key=lambda record: record["time"])


def markdown(records: list[Record], against: Sequence[str]) -> str:
    """Losses are compared with those of the first row in `against` that did the same steps."""
    machines = {boot: str(n) for n, boot in enumerate(dict.fromkeys(record["boot_id"] for record in records), 1)}
    timings, parts = [record for record in records if record["kind"] in _TIME_HEADS], []
    for work, group in _by_work(timings).items():
        rows = [(_timing_cells(record, timings, against), machines[record["boot_id"]]) for record in group]
        parts += [f"### {work}", _table(("Row", _TIME_HEADS[group[0]["kind"]], *_TIMING_HEADS), rows)]
    if checks := [record for record in records if record["kind"] == "check"]:
        rows = [(_check_cells(record), machines[record["boot_id"]]) for record in checks]
        parts += ["### Masters against torch's AdamW", _table(_CHECK_HEADS, rows)]
        parts.append("Errors are relative to the distance moved; the worst element's is in learning rates.")
    if any("†" in part for part in parts):
        parts.append("† The baseline ran on another machine.")
    parts.append("\n".join(f"- Machine {number}: {_machine(records, boot)}" for boot, number in machines.items()))
    return "\n\n".join(parts) + "\n"


def plot(records: list[Record], path: Path) -> None:
    from matplotlib.figure import Figure  # Only the plot needs it.

    groups = _by_work([record for record in records if record["kind"] == "timing"])
    heights = [len(group) + 2 for group in groups.values()] or [2]
    figure = Figure(figsize=(9, 0.3 * sum(heights) + 0.4), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    colours = {"zero3": "tab:blue", "plain": "tab:gray"}
    for panel, (work, group) in zip(panels, groups.items(), strict=False):
        bars = panel.barh(
            range(len(group)),
            [_seconds(record) if _ran(record) else 0 for record in group],
            color=[colours.get(ROWS[record["row"]][0], "tab:orange") for record in group],
            tick_label=_short_labels(group),
        )
        panel.bar_label(bars, [f"{_seconds(r):.3f}" if _ran(r) else r["status"] for r in group], padding=3)
        panel.set_title(work, loc="left", fontsize=10)
        panel.margins(x=0.12)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Seconds a step, median")
    figure.savefig(path, dpi=100)


def _by_work(records: list[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[_work(record)].append(record)
    return {work: sorted(group, key=lambda record: list(ROWS).index(record["row"])) for work, group in groups.items()}


def _work(record: Record) -> str:
    ranks = [f"on each of {record['ranks']} ranks"] if record.get("ranks") else []
    return ", ".join([_work_of_a_rank(record), *variations(record), *ranks])


def _work_of_a_rank(record: Record) -> str:
    if record["kind"] == "generation":
        return (
            f"{record['size']}, generating {record['generate']} tokens after {record['tokens']}, {record['precision']}"
        )
    batches = f"{record['accumulation']} batches of " if record["accumulation"] > 1 else ""
    steps = f"{record['steps']} steps of " if record["kind"] == "varying" else ""
    clipping = f"clipping at {record['clip']:g}" if record["clip"] else "no clipping"
    validation = f", validation every {record['validate']} steps" if record.get("validate") else ""
    return f"{record['size']}, {steps}{batches}{_tokens(record)} tokens, {record['precision']}, {clipping}{validation}"


def _tokens(phase: dict[str, Any]) -> str:
    if phase.get("generate"):
        return "generating"
    return f"{phase['tokens']:,}" + (f" to {phase['most_tokens']:,}" if phase.get("most_tokens") else "")


def _label(record: Record) -> str:
    notes = [record["label"]] if record.get("label") else []
    notes += [f"{name}={value}" for name, value in record["options"].items()]
    if record.get("card_limit_bytes"):
        notes.append(f"{record['card_limit_bytes'] / 1e9:g} GB card")
    if record["earlier"]:
        notes.append("after " + " and ".join(map(_tokens, record["earlier"])))
    if record.get("held_bytes"):
        notes.append(f"{_gb(record['held_bytes'])} GB held")
    if "package" in record and not record["package"]["native"]:
        notes.append("without the compiled kernels")
    return record["row"] + (f" ({', '.join(notes)})" if notes else "")


def _short_labels(group: list[Record]) -> list[str]:
    """With notes only where they tell two bars apart."""
    rows = [record["row"] for record in group]
    return [record["row"] if rows.count(record["row"]) == 1 else _label(record) for record in group]


def _timing_cells(record: Record, records: list[Record], against: Sequence[str]) -> list[str]:
    if not _ran(record):
        return [_label(record), _failure(record)]
    seconds = _seconds(record)
    floor = _baseline(record, records, "floor", _FOR_FLOOR)
    ddp, plain, reflow = (_baseline(record, records, row, _FOR_TIMES) for row in ("ddp", "plain", "deepspeed-reflow"))
    cells = [
        _label(record),
        _time(record),
        *(_ratio(record, baseline, lambda theirs: seconds / theirs) for baseline in (floor, ddp, plain)),
        _ratio(record, reflow, lambda theirs: theirs / seconds),
        _gb(record["host_bytes"]),
        f"{_gb(record['allocated_bytes'])} / {_gb(record['card_bytes'])}" if "card_bytes" in record else "",
    ]
    if record["kind"] == "generation":
        return cells
    losses, start_up_s = record["losses"], record["start_up_s"]
    return [
        *cells,
        "" if start_up_s is None else f"{start_up_s:.1f}" + (", with compiling" if record.get("compiled") else ""),
        _clipped(record),
        f"{losses[0]:.4f} to {losses[-1]:.4f}",
        _loss_gap(record, records, against),
        ", ".join(f"{count:g} on {backend}" for backend, count in record.get("collectives", {}).items()),
        f"{record['sent_bytes'] / 1e9:.2f}" if "sent_bytes" in record else "",
    ]


def _time(record: Record) -> str:
    if record["kind"] == "varying":
        return f"{_seconds(record):.2f}, all steps ran"
    times, digits = (record["token_s"], 4) if record["kind"] == "generation" else (record["step_s"], 3)
    return f"{_seconds(record):.{digits}f} ({min(times):.{digits}f} to {max(times):.{digits}f})"


def _check_cells(record: Record) -> list[str]:
    if not _ran(record):
        return [_label(record), _work(record), _failure(record)]
    check = record["check"]
    errors = [check["pinned"][name] for name in ("error", "tensor_error", "element_error", "stale_share")]
    errors += [max(_gaps(record, check["pinned"])), check["control"]["error"], check["free"]["error"]]
    verdict = "passed" if check["passed"] else "**FAILED**"
    return [_label(record), _work(record), verdict, _clipped(record), *(f"{error:.1e}" for error in errors)]


def _baseline(record: Record, records: list[Record], row: str, same: Sequence[str]) -> Record | None:
    """The latest run of `row` on the same work: on the same machine, and as the row is defined, if there is one."""

    def closeness(other: Record) -> tuple[bool, bool, str]:
        is_changed = other["options"] or other["held_bytes"] or other.get("card_limit_bytes")
        return other["boot_id"] == record["boot_id"], not is_changed, other["time"]

    found = [o for o in records if o["row"] == row and _ran(o) and all(o.get(key) == record.get(key) for key in same)]
    return max(found, key=closeness, default=None)


def _ratio(record: Record, baseline: Record | None, of: Callable[[float], float]) -> str:
    if baseline is None:
        return ""
    return f"{of(_seconds(baseline)):.2f}" + ("" if baseline["boot_id"] == record["boot_id"] else "†")


def _loss_gap(record: Record, records: list[Record], against: Sequence[str]) -> str:
    def history(of: Record) -> list[tuple[str, int, float | None]]:
        return [(_tokens(phase), phase["steps_in_all"], phase["clip"]) for phase in of["earlier"]]

    alike = [other for other in records if history(other) == history(record)]
    baseline = next(filter(None, (_baseline(record, alike, row, _FOR_LOSSES) for row in against)), None)
    if baseline is None or baseline is record or record["row"] == "floor":
        return ""
    gaps = _gaps(record, baseline)
    return f"{max(gaps):.4f} to {baseline['row']}, {len(gaps)} steps"


def _gaps(ours: Record, theirs: Record) -> list[float]:
    gaps = (abs(one - other) for one, other in zip(ours["losses"], theirs["losses"], strict=False))
    return [math.inf if math.isnan(gap) else gap for gap in gaps]  # `max` would pass over a NaN.


def _clipped(record: Record) -> str:
    if record["row"] == "floor":
        return ""
    if not record["clip"]:
        return "off"
    norms = record["norms"]
    return f"{sum(norm > record['clip'] for norm in norms)} of {len(norms)}" if norms else "not seen"


def _machine(records: list[Record], boot: str) -> str:
    record = next((r for r in reversed(records) if r["boot_id"] == boot and "machine" in r), None)
    if record is None:
        return f"boot {boot[:8]}"
    machine, versions = record["machine"], ", ".join(f"{k} {v}" for k, v in record["versions"].items() if v)
    host = f"{machine['cores']} cores of {machine['cpu']}, {_gb(machine['host_bytes'])} GB"
    count = max(r["machine"].get("gpus") or 1 for r in records if r["boot_id"] == boot and "machine" in r)
    gpus = f"{count} of {machine['gpu']}" if count > 1 else machine["gpu"] or "no GPU"
    return f"{gpus}; {host}; {versions}; boot {boot[:8]}"


def _table(heads: Sequence[str], rows: list[tuple[list[str], str]]) -> str:
    padded = [[*cells, *[""] * (len(heads) - len(cells) - 1), machine] for cells, machine in rows]
    columns = [(head, "---", *cells) for head, *cells in zip(heads, *padded, strict=True) if any(cells)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))


def _failure(record: Record) -> str:
    return f"**{record['status']}**: " + " ".join(record["error"].replace("|", "/").split())[:120]


def _ran(record: Record) -> bool:
    return record["status"] == "ok"


def _seconds(record: Record) -> float:
    if record["kind"] == "varying":
        return record["total_s"]
    return statistics.median(record["token_s" if record["kind"] == "generation" else "step_s"])


def _gb(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f}"
