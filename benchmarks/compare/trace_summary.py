"""Where one step's time went, as text, from the events of a Chrome trace. Their times are in microseconds."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_NAME_WIDTH = 80
_DIRECTIONS = {"HtoD": "to the GPU", "DtoH": "to the host", "DtoD": "within the GPU"}


class _Span(NamedTuple):
    name: str
    start_us: float
    end_us: float
    thread: int | None
    nbytes: float

    @property
    def us(self) -> float:
        return self.end_us - self.start_us


def summary(events: list[dict[str, Any]], top: int) -> str:
    """Each list names its `top` costliest entries."""
    spans = defaultdict(list)
    for event in events:
        if event.get("ph") == "X":
            end_us, nbytes = event["ts"] + event.get("dur", 0), event.get("args", {}).get("bytes", 0)
            spans[event.get("cat")].append(_Span(event["name"], event["ts"], end_us, event.get("tid"), nbytes))
    step = next((span for span in spans["user_annotation"] if span.name.startswith("ProfilerStep#")), None)
    if step is None:
        return "The trace has no step."

    def during_step(*categories: str) -> list[_Span]:
        return [part for category in categories for span in spans[category] if (part := _within(span, step))]

    kernels, copies = during_step("kernel"), during_step("gpu_memcpy")
    lines = [f"Step: {step.us / 1e3:.1f} ms, under the profiler"]
    if kernels or copies:
        for what, busy in {"kernels": kernels, "kernels or copies": kernels + copies}.items():
            lines.append(f"GPU busy with {what}: {_covered_us(busy) / 1e3:.1f} ms ({_covered_us(busy) / step.us:.0%})")
        lines += _copies(copies)

    ranges = [span for span in during_step("user_annotation") if span.name.startswith("zero3::")]
    on_host = during_step("cpu_op", "cuda_runtime", "cuda_driver")
    lists = {
        "GPU kernels": [(span.name, span.us) for span in kernels],
        "zero3:: ranges, on all threads": [(_without_chunk(span.name), span.us) for span in ranges],
        "Operators and CUDA calls on the host, less what they call": list(_own_times_us(on_host)),
    }
    return "\n".join(lines + [line for title, times in lists.items() for line in _costliest(title, times, top)])


def _within(span: _Span, step: _Span) -> _Span | None:
    """A copy that crosses the step's edge counts with that share of its bytes."""
    start_us, end_us = max(span.start_us, step.start_us), min(span.end_us, step.end_us)
    if end_us <= start_us:
        return None
    return span._replace(start_us=start_us, end_us=end_us, nbytes=span.nbytes * (end_us - start_us) / span.us)


def _covered_us(spans: list[_Span]) -> float:
    """Spans that overlap, as on two streams, count once."""
    covered_us, reached_us = 0.0, float("-inf")
    for span in sorted(spans, key=lambda span: span.start_us):
        covered_us += max(span.end_us - max(span.start_us, reached_us), 0)
        reached_us = max(reached_us, span.end_us)
    return covered_us


def _copies(copies: list[_Span]) -> Iterator[str]:
    for mark, direction in _DIRECTIONS.items():
        its = [copy for copy in copies if mark in copy.name]
        gb, busy_us = sum(copy.nbytes for copy in its) / 1e9, _covered_us(its)
        pageable = sum("Pageable" in copy.name for copy in its)
        line = f"Copies {direction}: {len(its):,}" + f" ({pageable:,} pageable)" * bool(pageable)
        yield line + (f", {gb:.2f} GB in {busy_us / 1e3:.1f} ms, {gb / busy_us * 1e6:.1f} GB/s" if its else "")


def _own_times_us(spans: list[_Span]) -> Iterator[tuple[str, float]]:
    threads = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start_us, -span.end_us)):
        threads[span.thread].append(span)
    for its in threads.values():
        own_us, callers = [span.us for span in its], []
        for index, span in enumerate(its):
            while callers and its[callers[-1]].end_us <= span.start_us:
                callers.pop()
            if callers:
                own_us[callers[-1]] -= min(span.end_us, its[callers[-1]].end_us) - span.start_us
            callers.append(index)
        yield from zip((span.name for span in its), own_us, strict=True)


def _without_chunk(name: str) -> str:
    """Drops a chunk's number and its first parameter, so that the ranges of one verb add up."""
    return re.sub(r"\b\d+\b", "#", re.sub(r" \(.*?\)", "", name))


def _costliest(title: str, times_us: Iterable[tuple[str, float]], top: int) -> list[str]:
    by_name = defaultdict(list)
    for name, us in times_us:
        by_name[name].append(us)
    if not by_name:
        return []
    longest = sorted(by_name.items(), key=lambda item: -sum(item[1]))[:top]
    lines = [f"{sum(each) / 1e3:9.2f} ms {len(each):6d} x {name[:_NAME_WIDTH]}" for name, each in longest]
    return [f"{title} ({sum(map(len, by_name.values())):,} in all):", *lines]
