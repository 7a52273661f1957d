"""Versions, kernels, GPUs, memory and limits, as plain values. What cannot be read is None, with a problem noted."""

import math
import os
import platform
import resource
import shutil
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

from lightning_zero3.cli.survey import FORMAT, noting

Report = dict[str, Any]

_PACKAGES = ("lightning-zero3", "torch", "lightning", "pytorch-lightning", "triton", "transformers")


def machine_report(folder: Path | None) -> Report:
    """Report the host, GPUs and disk for a plan. It raises only if the disk tier's `folder` is unusable."""
    problems: dict[str, str] = {}
    report: Report = {"format": FORMAT, "host": None, "gpus": [], "disk": None, "rates": {}, "problems": problems}
    if folder is not None:
        if not folder.is_dir():
            raise ValueError(f"The disk tier needs a folder that exists, and {str(folder)!r} is not one.")
        report["disk"] = {"folder": str(folder.absolute()), "free_bytes": shutil.disk_usage(folder).free}
    with noting(problems, "host"):
        report["host"] = _host()
    with noting(problems, "CUDA"):
        for index in range(_count_gpus()):
            with noting(problems, f"GPU {index}"):
                report["gpus"].append(_gpu(index))
    return report


def full_report(folder: Path | None) -> Report:
    report = machine_report(folder)
    problems, kernels = report["problems"], dict[str, Any](cpu=None, gpu=None)
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for package in _PACKAGES:
        versions[package] = next((found.version for found in metadata.distributions(name=package)), None)
    with noting(problems, "torch"):
        import torch

        versions |= {"torch": str(torch.__version__), "cuda": torch.version.cuda}
        if report["gpus"] and torch.distributed.is_nccl_available():
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    with noting(problems, "CPU kernels"):
        kernels["cpu"] = _cpu_kernels()
    if report["gpus"]:
        with noting(problems, "GPU kernels"):
            kernels["gpu"] = _gpu_kernels(report["gpus"][0]["index"])
    return report | {"versions": versions, "kernels": kernels, "limits": _limits()}


def _host() -> dict[str, Any]:
    import psutil

    from lightning_zero3.shards.placement import update_threads
    from lightning_zero3.storage import machine

    cpus, quota = machine.own_cpus(), machine.cpu_quota()
    names = [line.partition(":")[2].strip() for line in _read("/proc/cpuinfo").splitlines() if "model name" in line]
    return {
        "cpu": names[0] if names else platform.machine(),
        "cpus": os.cpu_count(),
        "allowed_cpus": len(cpus),
        "cpu_quota": quota if math.isfinite(quota) else None,
        "update_threads": update_threads(cpus, [cpus]),
        "total_bytes": psutil.virtual_memory().total,
        "free_bytes": machine.free_host_bytes(),
    }


def _count_gpus() -> int:
    import torch

    with warnings.catch_warnings(record=True) as caught:  # torch only warns of a driver that is broken or too old.
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    if caught:
        raise RuntimeError(caught[0].message)
    if not torch.backends.cuda.is_built() and Path("/dev/nvidiactl").exists():
        raise RuntimeError("This machine has NVIDIA's driver, but its torch was built without CUDA.")
    return 0


def _gpu(index: int) -> dict[str, Any]:
    import torch

    card = torch.cuda.get_device_properties(index)
    free, total = torch.cuda.mem_get_info(index)
    capability = f"{card.major}.{card.minor}"
    return {"index": index, "name": card.name, "capability": capability, "total_bytes": total, "free_bytes": free}


def _cpu_kernels() -> str:
    """Return the instruction set in use, after running a kernel, since one that loads may still not work."""
    import torch

    from lightning_zero3.ops.native import NativeKernels

    kernels = NativeKernels(threads=1)
    kernels.accumulate(torch.zeros(64), torch.ones(64), 1.0, True)
    return kernels.instruction_set


def _gpu_kernels(index: int) -> str:
    import torch

    from lightning_zero3.ops.kernels import load_triton

    with torch.cuda.device(index):
        load_triton(torch.device("cuda", index))
        torch.cuda.synchronize()
    return "triton"


def _limits() -> dict[str, Any]:
    """Return the resource limits, with None for unlimited, and the setting for huge pages."""
    kinds = {"locked_bytes": resource.RLIMIT_MEMLOCK, "address_space_bytes": resource.RLIMIT_AS}
    soft = {name: resource.getrlimit(kind)[0] for name, kind in kinds.items()}
    huge_pages = _read("/sys/kernel/mm/transparent_hugepage/enabled").partition("[")[2].partition("]")[0]
    limits = {name: None if limit == resource.RLIM_INFINITY else limit for name, limit in soft.items()}
    return limits | {"huge_pages": huge_pages or "unknown"}


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
