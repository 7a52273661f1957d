"""Print versions, kernels, GPUs, memory and limits, and measure the machine's rates."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from lightning_zero3.cli.survey import RATES, noting
from lightning_zero3.cli.survey.facts import Report, full_report
from lightning_zero3.cli.text import format_rate, format_rows, print_lines
from lightning_zero3.storage.sizes import format_bytes

_FALLBACK = "not available, so the optimizer uses slower torch operators"
_LIMITS = ("locked_bytes", "address_space_bytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--measure", action="store_true", help="also time matmuls, memory, PCIe and the update")
    parser.add_argument("--nvme", metavar="FOLDER", help="the disk tier's folder, to report and measure as well")
    parser.add_argument("--json", action="store_true", help="print JSON, which `plan --machine` reads")


def run(arguments: argparse.Namespace) -> None:
    report = full_report(None if arguments.nvme is None else Path(arguments.nvme).expanduser())
    if arguments.measure:
        with noting(report["problems"], "measuring"):
            from lightning_zero3.cli.survey.rates import measure

            measure(report)
    if arguments.json:
        print(json.dumps(report, indent=2))
        return
    print_lines([line for title, rows in _sections(report) if rows for line in (title, *format_rows(rows))])


def _sections(report: Report) -> Iterator[tuple[str, list[tuple[str, object]]]]:
    kernels, host, gpus, disk, limits = (report[key] for key in ("kernels", "host", "gpus", "disk", "limits"))
    yield "Versions", [(name, version or "not installed") for name, version in report["versions"].items()]
    on_cpu = f"C++, {kernels['cpu']}" if kernels["cpu"] else _FALLBACK
    yield "Kernels", [("CPU", on_cpu), ("GPU", "Triton" if kernels["gpu"] else _FALLBACK if gpus else "no GPU")]
    cards: list[tuple[str, object]] = [
        (str(gpu["index"]), f"{gpu['name']}, capability {gpu['capability']}, {_free_of(gpu)}") for gpu in gpus
    ]
    yield "GPUs", cards or [("none", "training runs on the CPU")]
    if host:
        quota = f", for {host['cpu_quota']:g} CPUs' worth of time" if host["cpu_quota"] else ""
        rows: list[tuple[str, object]] = [
            ("CPU", host["cpu"]),
            ("cores", f"{host['allowed_cpus']} of {host['cpus']} allowed{quota}"),
            ("update threads", host["update_threads"]),
            ("memory", f"{_free_of(host)}, within any cgroup's limit"),
        ]
        yield "Host", rows
    if disk:
        yield "Disk", [(disk["folder"], f"{format_bytes(disk['free_bytes'])} free")]
    locked, space = ("unlimited" if limits[key] is None else format_bytes(limits[key]) for key in _LIMITS)
    yield "Limits", [("locked memory", locked), ("address space", space), ("huge pages", limits["huge_pages"])]
    yield "Rates", [(RATES[name][0], format_rate(name, rate)) for name, rate in report["rates"].items()]
    yield "Problems", list(report["problems"].items())


def _free_of(memory: Report) -> str:
    return f"{format_bytes(memory['free_bytes'])} free of {format_bytes(memory['total_bytes'])}"
