"""A job's own process. The fork server imports this module, so nothing that it imports may start CUDA."""

import faulthandler
import gc
import json
import logging
import os
import platform
import signal
import warnings
from contextlib import suppress
from dataclasses import replace
from importlib import import_module, metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.compare import package, ranks
from benchmarks.compare.jobs import Job
from benchmarks.compare.recorder import Recorder, leave
from benchmarks.compare.running import CANNOT_FORK


def main(job: Job, port: int, connection: Connection) -> None:
    def send(message: dict[str, Any]) -> None:
        connection.send(json.dumps(message))  # Not a pickle, which could make the runner import torch.

    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # The kernel's first choice when memory runs out.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    gc.freeze()  # Or the first full collection would copy the fork server's pages, in the middle of some step.
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.distributed"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("ignore", "You defined a `validation_step`")
    if job.device == "auto":
        job = replace(job, device="cuda" if torch.cuda.is_available() else "cpu")

    recorder = Recorder(job, send)
    try:
        if job.ranks > 1:
            ranks.join(job, port)
        send({"machine": _machine(job), "versions": _versions()})
    except (RuntimeError, AssertionError) as error:
        if "fork" in str(error) or "initializ" in str(error):
            leave(CANNOT_FORK)
        recorder.fail(error)
    try:
        if job.card_bytes:
            limit_card(job.card_bytes)
        if job.family == "zero3":
            if job.package:
                package.import_from(job.package)
            send({"package": package.describe()})
        import_module("benchmarks.compare." + ("check" if job.check else f"systems.{job.family}")).train(job, recorder)
    except Exception as error:
        recorder.fail(error)


def limit_card(nbytes: int) -> None:
    if not torch.cuda.is_available():
        raise ValueError("`--card` needs a GPU, and torch finds none.")
    total_bytes = torch.cuda.get_device_properties().total_memory
    if nbytes > total_bytes:
        raise ValueError(f"`--card` asks for {nbytes / 1e9:.1f} GB, but the GPU has {total_bytes / 1e9:.1f}.")
    torch.cuda.set_per_process_memory_fraction(nbytes / total_bytes)


def _machine(job: Job) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties() if job.device == "cuda" else None
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return {
        "gpu": gpu and gpu.name,
        "gpus": gpu and min(job.ranks, torch.cuda.device_count()),
        "gpu_bytes": gpu and gpu.total_memory,
        "cpu": names[0].partition(": ")[2] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "host_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }


def _versions() -> dict[str, str | None]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    for name in ("lightning", "transformers", "deepspeed", "lightning-zero3"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
