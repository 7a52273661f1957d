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
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from benchmarks.compare.generation import generate
from benchmarks.compare.jobs import Job, Phase, bytes_of
from benchmarks.compare.ranks import traffic
from benchmarks.compare.tracing import Trace

_TRACED_TOKENS = 4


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

    def step_begins(self, model: nn.Module) -> None:
        """Runs any phases of generation that are due. Does not return once the last phase is over."""
        done = len(self._starts)
        self._starts.append(_Start(self._on_gpu))
        if done == 0 and self._index == 0:
            self._starts[0].wait()  # The GPU may still be initialising weights.
            self._setup_s = time.perf_counter() - self._fit_began_s
        if done < self.phase.warm_up:
            self._read_device_peaks()
        if done == self.phase.warm_up:
            self._traffic = traffic(self._job)
        extra = done - self.phase.warm_up - self.phase.steps
        if extra == 0:
            self._send(self._record())
        if extra >= 0 and self._job.trace and self._job.rank == 0:
            self._trace(extra)
        if extra == self._job.traced_steps:
            self._next_phase(model)

    def add_loss(self, loss: Tensor) -> None:
        self._losses.append(loss.detach())

    def add_norm(self, norm: Tensor | float) -> None:
        """The gradients' norm before clipping, as the system took it for its own use."""
        self._norms.append(norm)

    def add_validation_loss(self, loss: Tensor) -> None:
        self._validation_losses.append(loss.detach())

    def fail(self, exception: BaseException) -> NoReturn:
        traceback.print_exception(exception)
        step = len(self._starts)
        where = "in `generate`" if self.phase.generate else f"in step {step}" if step else "before the first step"
        failure = {
            "status": "out of memory" if _is_out_of_memory(exception) else "failed",
            "error": f"{where}, {type(exception).__name__}: {exception}",
            "failed_step": step,  # Of its phase, from 1, warm-up included.
            "host_clock_s": self._host_clock_s(),
        }
        with suppress(Exception):  # The failure may have left the GPU or the system in no state to answer.
            failure |= {} if self._job.check else self._memory()
        self._send(failure)
        leave(1)

    @property
    def validates_after_step(self) -> bool:
        phase, timed = self.phase, len(self._starts) - self.phase.warm_up
        return phase.validate is not None and 0 < timed <= phase.steps and timed % phase.validate == 0

    @property
    def phase(self) -> Phase:
        return self._job.phases[self._index]

    def _forget_phase(self) -> None:
        self._starts: list[_Start] = []
        self._losses: list[Tensor] = []
        self._validation_losses: list[Tensor] = []
        self._norms: list[Tensor | float] = []
        self._peaks: dict[str, int] = {}
        self._traffic = Counter[str]()  # At the start of the timed steps.

    def _next_phase(self, model: nn.Module) -> None:
        self._index += 1
        if self._index == len(self._job.phases):
            if self._job.rank:  # Rank 0 may still need this one, which the runner ends.
                threading.Event().wait()
            leave(0)
        self._forget_phase()
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._hold()
        if self.phase.generate:
            self._generate(model)
            self._next_phase(model)
        else:
            self.step_begins(model)

    def _generate(self, model: nn.Module) -> None:
        job, phase = self._job, self.phase
        if phase.warm_up:
            generate(job, phase, model, phase.warm_up)
        token_s, tokens = zip(*(generate(job, phase, model, phase.generate) for _ in range(phase.steps)), strict=True)
        self._send({"status": "ok", "token_s": token_s, "generated": tokens[0], **self._memory()})
        if job.trace and job.rank == 0:
            trace = Trace(job, self._index)
            generate(job, phase, model, 1)
            trace.begin()
            generate(job, phase, model, _TRACED_TOKENS)
            trace.end()

    def _hold(self) -> None:
        amount = self.phase.hold
        if amount is None:
            return
        if str(amount).endswith("%"):
            torch.cuda.empty_cache()
            nbytes = int(torch.cuda.mem_get_info()[0] * float(amount[:-1]) / 100)
        else:
            nbytes = bytes_of(amount)
        self._held.append(torch.empty(nbytes, dtype=torch.uint8, device=self._job.device))

    def _read_device_peaks(self) -> None:
        if not self._on_gpu:
            return
        free, total = torch.cuda.mem_get_info()
        given_back = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        now = {"allocated_bytes": torch.cuda.max_memory_allocated(), "card_bytes": total - free + given_back}
        self._peaks = {name: max(nbytes, self._peaks.get(name, 0)) for name, nbytes in now.items()}

    def _record(self) -> dict[str, Any]:
        traffic_by_step = self._traffic_by_step()  # First, so that both readings fall at the same point of a step.
        self._starts[-1].wait()
        seconds = [start.seconds_to(end) for start, end in pairwise(self._starts)]
        losses, batches = [float(loss) for loss in self._losses], self._job.accumulation
        return {
            "status": "ok",
            "warm_up_s": seconds[: self.phase.warm_up],
            "step_s": seconds[self.phase.warm_up :],
            "total_s": sum(seconds[self.phase.warm_up :]),
            "host_clock_s": self._host_clock_s(),
            "start_up_s": self._setup_s + seconds[0] if self._index == 0 else None,
            "losses": [statistics.fmean(losses[at : at + batches]) for at in range(0, len(losses), batches)],
            "norms": [float(norm) for norm in self._norms],
            "validation_losses": [float(loss) for loss in self._validation_losses],
            **traffic_by_step,
            **self._memory(),
        }

    def _traffic_by_step(self) -> dict[str, Any]:
        counts = {name: count / self.phase.steps for name, count in (traffic(self._job) - self._traffic).items()}
        sent = {"sent_bytes": counts.pop("bytes")} if "bytes" in counts else {}
        return {"collectives": counts, **sent} if counts else {}

    def _host_clock_s(self) -> list[float]:
        return [end.host_s - start.host_s for start, end in pairwise(self._starts)]

    def _memory(self) -> dict[str, Any]:
        self._read_device_peaks()
        return {
            "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "held_bytes": sum(tensor.nbytes for tensor in self._held),
            **self._peaks,
            **self.details(),
        }

    def _trace(self, extra: int) -> None:
        if extra == 0:
            self._open_trace = Trace(self._job, self._index)
        elif extra < self._job.traced_steps:
            self._open_trace.begin()
        else:
            self._open_trace.end()


def _is_out_of_memory(exception: BaseException | None) -> bool:
    """By the text too: CUDA's libraries and torch's allocator for the host raise a plain `RuntimeError`."""
    if exception is None:
        return False
    says_so = any(words in str(exception) for words in ("out of memory", "ALLOC_FAILED", "can't allocate memory"))
    return (
        says_so or isinstance(exception, torch.OutOfMemoryError | MemoryError) or _is_out_of_memory(exception.__cause__)
    )


def leave(status: int) -> NoReturn:
    """At once: an orderly teardown of a large model can take longer than its steps."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
