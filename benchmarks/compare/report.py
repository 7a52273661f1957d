"""Markdown tables and a plot from any records. Ratios prefer a baseline from the same boot of the same machine."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.compare.jobs import ROWS

Record = dict[str, Any]

_FOR_FLOOR = ("size", "tokens", "precision", "accumulation")
_FOR_TIMES = (*_FOR_FLOOR, "clip")
_FOR_LOSSES = (*_FOR_TIMES, "learning_rate")
_TIMING_HEADS = (
    *("Row", "Seconds a step, median (range)", "Times the floor", "Times plain", "Times Reflow's speed", "Start-up s"),
    *("Host GB", "GPU GB, allocated / in use", "Steps clipped", "Loss, first to last", "Largest loss gap", "Machine"),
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
    timings, parts = [record for record in records if record["kind"] == "timing"], []
    for work, group in _by_work(timings).items():
        rows = [(_timing_cells(record, timings, against), machines[record["boot_id"]]) for record in group]
        parts += [f"### {work}", _table(_TIMING_HEADS, rows)]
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
    batches = f"{record['accumulation']} batches of " if record["accumulation"] > 1 else ""
    clipping = f"clipping at {record['clip']:g}" if record["clip"] else "no clipping"
    return f"{record['size']}, {batches}{record['tokens']:,} tokens, {record['precision']}, {clipping}"


def _label(record: Record) -> str:
    notes = [f"{name}={value}" for name, value in record["options"].items()]
    if record["earlier"]:
        notes.append("after " + " and ".join(f"{phase['tokens']:,}" for phase in record["earlier"]))
    if record.get("held_bytes"):
        notes.append(f"{_gb(record['held_bytes'])} GB held")
    return record["row"] + (f" ({', '.join(notes)})" if notes else "")


def _short_labels(group: list[Record]) -> list[str]:
    """With notes only where they tell two bars apart."""
    rows = [record["row"] for record in group]
    return [record["row"] if rows.count(record["row"]) == 1 else _label(record) for record in group]


def _timing_cells(record: Record, records: list[Record], against: Sequence[str]) -> list[str]:
    if not _ran(record):
        return [_label(record), _failure(record)]
    seconds, losses, start_up_s = _seconds(record), record["losses"], record["start_up_s"]
    floor = _baseline(record, records, "floor", _FOR_FLOOR)
    reflow = _baseline(record, records, "deepspeed-reflow", _FOR_TIMES)
    return [
        _label(record),
        f"{seconds:.3f} ({min(record['step_s']):.3f} to {max(record['step_s']):.3f})",
        _ratio(record, floor, lambda theirs: seconds / theirs),
        _ratio(record, _baseline(record, records, "plain", _FOR_TIMES), lambda theirs: seconds / theirs),
        _ratio(record, reflow, lambda theirs: theirs / seconds),
        "" if start_up_s is None else f"{start_up_s:.1f}" + (", with compiling" if record.get("compiled") else ""),
        _gb(record["host_bytes"]),
        f"{_gb(record['allocated_bytes'])} / {_gb(record['card_bytes'])}" if "card_bytes" in record else "",
        _clipped(record),
        f"{losses[0]:.4f} to {losses[-1]:.4f}",
        _loss_gap(record, records, against),
    ]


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
        return other["boot_id"] == record["boot_id"], not (other["options"] or other["held_bytes"]), other["time"]

    found = [o for o in records if o["row"] == row and _ran(o) and all(o[key] == record[key] for key in same)]
    return max(found, key=closeness, default=None)


def _ratio(record: Record, baseline: Record | None, of: Callable[[float], float]) -> str:
    if baseline is None:
        return ""
    return f"{of(_seconds(baseline)):.2f}" + ("" if baseline["boot_id"] == record["boot_id"] else "†")


def _loss_gap(record: Record, records: list[Record], against: Sequence[str]) -> str:
    def history(of: Record) -> list[tuple[int, int, float | None]]:
        return [(phase["tokens"], phase["steps_in_all"], phase["clip"]) for phase in of["earlier"]]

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
    return f"{machine['gpu'] or 'no GPU'}; {host}; {versions}; boot {boot[:8]}"


def _table(heads: Sequence[str], rows: list[tuple[list[str], str]]) -> str:
    padded = [[*cells, *[""] * (len(heads) - len(cells) - 1), machine] for cells, machine in rows]
    columns = [(head, "---", *cells) for head, *cells in zip(heads, *padded, strict=True) if any(cells)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))


def _failure(record: Record) -> str:
    return f"**{record['status']}**: " + " ".join(record["error"].replace("|", "/").split())[:120]


def _ran(record: Record) -> bool:
    return record["status"] == "ok"


def _seconds(record: Record) -> float:
    return statistics.median(record["step_s"])


def _gb(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f}"
