"""Where one step's time went, in a page of text, from the events of a Chrome trace. Their times are in microseconds."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

_TOP = 12
_NAME_WIDTH = 130


class _Span(NamedTuple):
    name: str
    start_us: float
    end_us: float


def summary(events: list[dict[str, Any]]) -> str:
    spans = defaultdict(list)
    for event in events:
        if event.get("ph") == "X":
            spans[event.get("cat")].append(_Span(event["name"], event["ts"], event["ts"] + event.get("dur", 0)))
    step = next((span for span in spans["user_annotation"] if span.name.startswith("ProfilerStep#")), None)
    if step is None:
        return "The trace has no step."

    def during_step(*categories: str) -> list[_Span]:
        return [
            _Span(span.name, max(span.start_us, step.start_us), min(span.end_us, step.end_us))
            for category in categories
            for span in spans[category]
            if span.start_us < step.end_us and span.end_us > step.start_us
        ]

    kernels, copies = during_step("kernel"), during_step("gpu_memcpy", "gpu_memset")
    ranges = [span for span in during_step("user_annotation") if span.name.startswith("zero3::")]
    step_ms = _covered_ms([step])
    lines = [f"Step: {step_ms:.1f} ms, under the profiler"]
    for what, busy in {"kernels": kernels, "copies": copies, "either": kernels + copies}.items() if kernels else ():
        lines.append(f"GPU busy with {what}: {_covered_ms(busy):.1f} ms ({_covered_ms(busy) / step_ms:.0%})")
    lines += _top("GPU kernels", kernels)
    lines += _top("GPU copies", copies)
    lines += _top("zero3:: ranges, on all threads", (span._replace(name=_without_chunk(span.name)) for span in ranges))
    lines += _top("CUDA calls", during_step("cuda_runtime", "cuda_driver"))
    lines += _top("Operators on the host, with those that they call", during_step("cpu_op"))
    return "\n".join(lines)


def _covered_ms(spans: list[_Span]) -> float:
    """Spans that overlap, as on two streams, count once."""
    covered_us, reached_us = 0.0, float("-inf")
    for span in sorted(spans, key=lambda span: span.start_us):
        covered_us += max(span.end_us - max(span.start_us, reached_us), 0)
        reached_us = max(reached_us, span.end_us)
    return covered_us / 1e3


def _without_chunk(name: str) -> str:
    """Drops a chunk's number and its first parameter, so that the ranges of one verb add up."""
    return re.sub(r"\d+", "#", re.sub(r" \(.*?\)", "", name))


def _top(title: str, spans: Iterable[_Span]) -> list[str]:
    times_ms = defaultdict(list)
    for span in spans:
        times_ms[span.name].append((span.end_us - span.start_us) / 1e3)
    if not times_ms:
        return []
    longest = sorted(times_ms.items(), key=lambda item: -sum(item[1]))[:_TOP]
    lines = [f"{sum(each):10.2f} ms {len(each):6d} x {name[:_NAME_WIDTH]}" for name, each in longest]
    return [f"{title} ({sum(map(len, times_ms.values())):,} in all):", *lines]
