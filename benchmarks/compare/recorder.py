"""Measures a job from inside its process, sends a record as each phase ends, and then ends the process.

A step's time runs from its start to the next step's start. On a GPU a start is an event on the compute stream, so it
falls when the host has reached the step and the GPU has computed all before it. A host that runs ahead gains nothing
by that. An update left running behind a step is paid for by the next, whose forward waits for it, so n timed steps
hold n updates. Nothing is synchronised or read back among the timed steps.
"""

import os
import resource
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from benchmarks.compare.jobs import Job, Phase
from lightning_zero3.engine.options import read_size


class _Start:
    def __init__(self, on_gpu: bool) -> None:
        self.host_s = time.perf_counter()
        self.event = torch.cuda.Event(enable_timing=True) if on_gpu else None
        if self.event is not None:
            self.event.record()

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def seconds_to(self, later: "_Start") -> float:
        return later.host_s - self.host_s if self.event is None else self.event.elapsed_time(later.event) / 1e3


class Recorder:
    def __init__(self, job: Job, send: Callable[[dict[str, Any]], None]) -> None:
        self.details: Callable[[], dict[str, Any]] = dict  # What the system adds to each record.
        self._job, self._send, self._on_gpu = job, send, job.device == "cuda"
        self._index = 0
        self._held: list[Tensor] = []
        self._fit_began_s = self._setup_s = 0.0
        self._forget_phase()

    def fit_begins(self) -> None:
        self._hold()
        self._fit_began_s = time.perf_counter()

    def step_begins(self) -> None:
        """Does not return once the last phase is over."""
        done = len(self._starts)
        self._starts.append(_Start(self._on_gpu))
        if done == 0 and self._index == 0:
            self._starts[0].wait()  # The GPU may still be initialising weights.
            self._setup_s = time.perf_counter() - self._fit_began_s
        if done < self.phase.warm_up:
            self._read_device_peaks()
        extra = done - self.phase.warm_up - self.phase.steps
        if extra == 0:
            self._send(self._record())
        if extra >= 0 and self._job.trace:
            self._trace(extra)
        if extra == self._job.traced_steps:
            self._next_phase()

    def add_loss(self, loss: Tensor) -> None:
        self._losses.append(loss.detach())

    def add_norm(self, norm: Tensor | float) -> None:
        """The gradients' norm before clipping, as the system took it for its own use."""
        self._norms.append(norm)

    def fail(self, exception: BaseException) -> NoReturn:
        traceback.print_exception(exception)
        where = f"in step {len(self._starts)}" if self._starts else "before the first step"
        self._send({"status": "failed", "error": f"{where}, {type(exception).__name__}: {exception}"})
        leave(1)

    @property
    def phase(self) -> Phase:
        return self._job.phases[self._index]

    def _forget_phase(self) -> None:
        self._starts: list[_Start] = []
        self._losses: list[Tensor] = []
        self._norms: list[Tensor | float] = []
        self._peaks: dict[str, int] = {}

    def _next_phase(self) -> None:
        self._index += 1
        if self._index == len(self._job.phases):
            leave(0)
        self._forget_phase()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._hold()
        self.step_begins()

    def _hold(self) -> None:
        amount = self.phase.hold
        if amount is None:
            return
        if str(amount).endswith("%"):
            torch.cuda.empty_cache()
            nbytes = int(torch.cuda.mem_get_info()[0] * float(amount[:-1]) / 100)
        else:
            nbytes = read_size("hold", amount)
        self._held.append(torch.empty(nbytes, dtype=torch.uint8, device=self._job.device))

    def _read_device_peaks(self) -> None:
        if not self._on_gpu:
            return
        free, total = torch.cuda.mem_get_info()
        given_back = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        now = {"allocated_bytes": torch.cuda.max_memory_allocated(), "card_bytes": total - free + given_back}
        self._peaks = {name: max(nbytes, self._peaks.get(name, 0)) for name, nbytes in now.items()}

    def _record(self) -> dict[str, Any]:
        self._starts[-1].wait()
        self._read_device_peaks()
        seconds = [start.seconds_to(end) for start, end in pairwise(self._starts)]
        losses, batches = [float(loss) for loss in self._losses], self._job.accumulation
        return {
            "status": "ok",
            "warm_up_s": seconds[: self.phase.warm_up],
            "step_s": seconds[self.phase.warm_up :],
            "host_clock_s": [end.host_s - start.host_s for start, end in pairwise(self._starts)],
            "start_up_s": self._setup_s + seconds[0] if self._index == 0 else None,
            "losses": [statistics.fmean(losses[at : at + batches]) for at in range(0, len(losses), batches)],
            "norms": [float(norm) for norm in self._norms],
            "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "held_bytes": sum(tensor.nbytes for tensor in self._held),
            **self._peaks,
            **self.details(),
        }

    def _trace(self, extra: int) -> None:
        job = self._job
        if extra == 0:
            self._profiler = torch.profiler.profile(
                activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu],
                schedule=torch.profiler.schedule(wait=0, warmup=1, active=1),
                # Updates run on threads of their own, whose ranges are otherwise left out.
                experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True),
            )
            self._profiler.start()
        elif extra < job.traced_steps:
            self._profiler.step()
        else:
            self._profiler.stop()
            path = Path(job.trace, f"{job.row}-{job.size}-{self.phase.tokens}-{os.getpid()}-{self._index}.json.gz")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._profiler.export_chrome_trace(str(path))


def leave(status: int) -> NoReturn:
    """At once: an orderly teardown of a large model can take longer than its steps."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
