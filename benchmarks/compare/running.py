"""Runs each job in processes of its own, and appends a record for each of its phases, however they end."""

import json
import multiprocessing
import os
import signal
import socket
import statistics
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare.jobs import Job

CANNOT_FORK = 75  # The exit status of a process whose parent had started CUDA.
# With torch, Lightning and transformers, but not `lightning_zero3`, of which each job may run another copy.
_PRELOADED = ["benchmarks.compare.process", "benchmarks.compare.systems.plain"]
_LEAST_FREE_BYTES = 300e6  # With less, and no swap, a machine can thrash for minutes before its kernel kills anything.
_POLL_S = 0.1


class Runner:
    def __init__(self, records: Path) -> None:
        self._records = records
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # An import may then ask for a GPU without starting CUDA.
        self._context: Any = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_PRELOADED)

    def run(self, job: Job) -> bool:
        """Whether all of the job ran, and passed its check if it is one."""
        known = {"boot_id": Path("/proc/sys/kernel/random/boot_id").read_text().strip()}
        done, passed, failure = 0, True, None
        for message in self._messages(job):
            if "status" not in message:
                known |= message
            elif message["status"] == "ok":
                self._write(job, done, known | message)
                done, passed = done + 1, passed and message.get("check", {}).get("passed", True)
            else:
                failure = failure or message
        for index in range(done, len(job.phases)):
            self._write(job, index, known | (failure or {"status": "failed", "error": "it ended early"}))
            failure = {"status": "not run", "error": "an earlier phase did not end"}
        return passed and failure is None

    def _messages(self, job: Job) -> Iterator[dict[str, Any]]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        processes: dict[Connection, BaseProcess] = {}
        try:
            for rank in range(job.ranks):
                receiver, sender = self._context.Pipe(duplex=False)
                process = self._context.Process(target=_enter, args=(replace(job, rank=rank), port, sender))
                process.start()
                sender.close()
                processes[receiver] = process
            process = yield from _watch(processes, job.timeout_s)
        finally:
            for each in processes.values():
                each.kill()
            for each in processes.values():
                each.join()  # Its memory must be free before the next job starts.
        if process.exitcode == CANNOT_FORK and self._context.get_start_method() != "spawn":
            print("An import started CUDA in the fork server, so each row will import for itself.", flush=True)
            self._context = multiprocessing.get_context("spawn")
            yield from self._messages(job)
        elif process.exitcode:
            hint = ", as when host memory runs out" if process.exitcode == -signal.SIGKILL else ""
            yield {"status": "failed", "error": f"the process ended with status {process.exitcode}{hint}"}

    def _write(self, job: Job, index: int, result: dict[str, Any]) -> None:
        record = job.describe(index) | result
        record["time"] = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._records.parent.mkdir(parents=True, exist_ok=True)
        with self._records.open("a") as file:
            file.write(json.dumps(record) + "\n")
        print(f"{record['time']} {job.title(index)}: {_outcome(record)}", flush=True)


def _outcome(record: dict[str, Any]) -> str:
    if record["status"] != "ok":
        return f"{record['status']}: {' '.join(record['error'].split())[:300]}"
    if check := record.get("check"):
        return f"{'passed' if check['passed'] else 'FAILED'}, with an error of {check['pinned']['error']:.1e}"
    if record["kind"] == "generation":
        parts = [f"{statistics.median(record['token_s']):.4f} s a token"]
    elif record["kind"] == "varying":
        parts = [f"all {record['steps']} steps ran, in {record['total_s']:.2f} s"]
    else:
        seconds = record["step_s"]
        parts = [f"{statistics.median(seconds):.3f} s a step ({min(seconds):.3f} to {max(seconds):.3f})"]
    if record.get("start_up_s"):
        parts.append(f"start-up {record['start_up_s']:.1f} s")
    if "allocated_bytes" in record:
        parts.append(f"GPU {record['allocated_bytes'] / 1e9:.1f} GB")
    parts.append(f"host {record['host_bytes'] / 1e9:.1f} GB")
    parts += [f"{count:g} collectives on {name}" for name, count in record.get("collectives", {}).items()]
    if "sent_bytes" in record:
        parts.append(f"{record['sent_bytes'] / 1e9:.2f} GB sent")
    if "package" in record and not record["package"]["native"]:
        parts.append("WITHOUT the compiled kernels")
    return ", ".join(parts)


def _watch(processes: dict[Connection, BaseProcess], timeout_s: float) -> Generator[dict[str, Any], None, BaseProcess]:
    """Yield rank 0's messages and any rank's failure. Return the first process to end, or else rank 0's."""
    deadline_s, first = time.monotonic() + timeout_s, next(iter(processes.values()))
    while True:
        if ready := wait(list(processes), _POLL_S):
            receiver = min(ready, key=list(processes).index)
            try:
                message = json.loads(receiver.recv())
            except EOFError:
                processes[receiver].join(max(deadline_s - time.monotonic(), 1))
                return processes[receiver]
            if processes[receiver] is first or "error" in message:
                yield message
        elif ended := [process for pipe, process in processes.items() if not (process.is_alive() or pipe.poll())]:
            return ended[0]
        elif psutil.virtual_memory().available < _LEAST_FREE_BYTES:
            yield {"status": "out of memory", "error": "host memory ran out"}
            return first
        elif time.monotonic() > deadline_s:
            for process in processes.values():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGUSR1)  # It prints where its threads are.
                process.join(_POLL_S)
            yield {"status": "timed out", "error": f"after {timeout_s:g} s"}
            return first


def _enter(job: Job, port: int, connection: Connection) -> None:
    from benchmarks.compare import process  # Here, to keep torch out of the runner.

    process.main(job, port, connection)
