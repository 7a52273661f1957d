"""Profiles one step, prints a short summary, and writes the trace and a longer summary."""

import gzip
import json
import os
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from benchmarks.compare import trace_summary
from benchmarks.compare.jobs import Job

_PRINTED, _WRITTEN = 5, 25  # Entries in each list of a summary.


class Trace:
    """The profiler settles from construction to `begin`, and records from there to `end`."""

    def __init__(self, job: Job, index: int) -> None:
        self._job, self._index = job, index
        self._profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (job.device == "cuda")],
            schedule=torch.profiler.schedule(wait=0, warmup=1, active=1),
            # Updates run on threads of their own, whose ranges are otherwise left out.
            experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True),
        )
        self._profiler.start()

    def begin(self) -> None:
        self._wait_for_compute()
        self._profiler.step()

    def end(self) -> None:
        self._wait_for_compute()
        self._profiler.stop()
        job, phase = self._job, self._job.phases[self._index]
        path = Path(job.trace, f"{job.row}-{job.size}-{phase.tokens}-{os.getpid()}-{self._index}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._profiler.export_chrome_trace(str(path))
        trace, packed = path.read_bytes(), path.with_suffix(".json.gz")
        packed.write_bytes(gzip.compress(trace, compresslevel=1))  # torch's own level takes several times as long.
        path.unlink()
        events = json.loads(trace.decode(errors="replace"), strict=False)["traceEvents"]
        heading = f"== {job.title(self._index)} ({packed.name})"
        print(heading, trace_summary.summary(events, _PRINTED), sep="\n", flush=True)
        with (path.parent / "summaries.txt").open("a") as file:
            print(heading, trace_summary.summary(events, _WRITTEN), "", sep="\n", file=file)

    def _wait_for_compute(self) -> None:
        """So that the step's range on the host spans its kernels, and none of the step before."""
        if self._job.device == "cuda":
            torch.cuda.current_stream().synchronize()
