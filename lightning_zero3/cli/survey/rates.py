"""Measures the rates that a step depends on, with the kernels and the kinds of memory that training uses."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from lightning_zero3.cli.survey import DTYPES, noting
from lightning_zero3.cli.survey.facts import Report
from lightning_zero3.ops import reference
from lightning_zero3.ops.kernels import KernelSet
from lightning_zero3.ops.master import Master
from lightning_zero3.ops.native import NativeKernels
from lightning_zero3.ops.rules import Adam
from lightning_zero3.storage import host, machine
from lightning_zero3.storage.tiers import TILE_NUMEL
from lightning_zero3.storage.volume import Volume

_TURNS_S = 0.15  # For each rate. Those of the host's memory, which others may share, get several times as long.
_MOST_BYTES = 1 << 30  # Of one measurement's data: several times the largest cache.
_LARGEST_SIDE = 8192
_DISK_BLOCK_BYTES = 64 << 20


def measure(report: Report) -> None:
    """Add rates to the `report`, and a problem for each that fails. The GPU, whose errors may stick, comes last."""
    rates, problems = report["rates"], report["problems"]
    with noting(problems, "measuring cpu_update"):
        rates["cpu_update"] = _cpu_update(report["host"]["update_threads"])
    if report["disk"]:
        with noting(problems, "measuring the disk"):
            rates["disk_write"], rates["disk_read"] = _disk(Path(report["disk"]["folder"]))

    gpus = report["gpus"]
    device, kind = (torch.device("cuda", gpus[0]["index"]), "gpu") if gpus else (torch.device("cpu"), "cpu")
    probes = {f"{kind}_copy": partial(_copy, device)}
    if gpus:
        probes |= {"to_gpu": partial(_link, device, False), "both_ways": partial(_link, device, True)}
    probes |= {f"{kind}_matmul_{dtype}": partial(_matmul, device, getattr(torch, dtype)) for dtype in DTYPES}
    for name, probe in probes.items():
        with noting(problems, f"measuring {name}"):
            rates[name] = probe()


def _once(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # All its streams.
    return time.perf_counter() - start


def _seconds(work: Callable[[], object], device: torch.device, patience: int = 1, rests: bool = False) -> float:
    """Return the median time of `work`, after one untimed run that loads kernels and waits for the data."""
    _once(work, device)
    turns: list[float] = []
    deadline = time.perf_counter() + patience * _TURNS_S
    while not turns or time.perf_counter() < deadline:
        turns.append(_once(work, device))
        if rests:
            time.sleep(min(turns[-1], _TURNS_S))
    return statistics.median(turns)


def _room_bytes(device: torch.device) -> int:
    free_bytes = machine.free_device_bytes(device) if device.type == "cuda" else machine.free_host_bytes()
    return min(_MOST_BYTES, free_bytes // 4)


def _mapped(numel: int, dtype: torch.dtype, value: float) -> Tensor:
    return host.map_memory(numel * dtype.itemsize).view(dtype).fill_(value)


def _cpu_update(threads: int) -> float:
    """Measure AdamW's parameters per second on the CPU, with the torch fallback if the C++ kernels are missing."""
    device = torch.device("cpu")
    numel = _room_bytes(device) // 14
    try:
        kernels: KernelSet = NativeKernels(threads)
    except Exception:  # The report names the cause already.
        kernels, numel = reference, min(numel, TILE_NUMEL)
    master = Master(_mapped(numel, torch.bfloat16, 0.5), _mapped(numel, torch.int16, 0))
    gradient, state = _mapped(numel, torch.bfloat16, 0.1), [_mapped(numel, torch.float32, 0.1) for _ in range(2)]
    step = Adam(1e-5, 0.9, 0.999, 1e-8, 0.1, decoupled=True).step(10)
    return numel / _seconds(partial(kernels.update, master, gradient, state, step), device, patience=6)


def _copy(device: torch.device) -> float:
    source = torch.ones(_room_bytes(device) // 8, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(partial(target.copy_, source), device)


def _link(device: torch.device, both_ways: bool) -> float:
    half_bytes = min(_room_bytes(device), _room_bytes(torch.device("cpu"))) // 8
    memory = _mapped(2 * half_bytes, torch.uint8, 1)
    with torch.cuda.device(device):
        host.lock(memory)  # If it cannot be locked, training's copies are as slow as these.
        on_host, on_device = memory.chunk(2), torch.ones(2 * half_bytes, dtype=torch.uint8, device=device).chunk(2)
        inward, outward = torch.cuda.Stream(device), torch.cuda.Stream(device)

        def work() -> None:
            with torch.cuda.stream(inward):
                on_device[0].copy_(on_host[0], non_blocking=True)
            if both_ways:
                with torch.cuda.stream(outward):
                    on_host[1].copy_(on_device[1], non_blocking=True)

        return half_bytes / _seconds(work, device, patience=2)


def _matmul(device: torch.device, dtype: torch.dtype) -> float:
    """Measure FLOP/s on the largest matrices that are quick: a dtype without hardware support can be 100x slower.

    Training leaves gaps between its matmuls, and so do we: without them a GPU sinks to its power limit.
    """
    side, best = 64, 0.0
    while True:
        left, right, result = (torch.randn(side, side, device=device).to(dtype) for _ in range(3))
        work = partial(torch.mm, left, right.T, out=result)
        seconds = min(_once(work, device) for _ in range(3))
        rate = 2 * side**3 / seconds
        # A turn can also be long because a thread waited for a core. Then its rate is far from a smaller one's.
        is_long_enough = seconds > _TURNS_S or (seconds > _TURNS_S / 30 and best / 2 < rate < best * 2)
        if is_long_enough or side == _LARGEST_SIDE or 8 * left.nbytes > _room_bytes(device):
            return 2 * side**3 / _seconds(work, device, rests=device.type == "cuda")
        side, best = 2 * side, max(best, rate)


def _disk(folder: Path) -> tuple[float, float]:
    """Measure the bytes per second written to and read from an unlinked file in `folder`."""
    volume = Volume([folder])
    if volume.buffered:
        raise OSError("The page cache cannot be bypassed there, so the disk's own rate cannot be measured.")
    block = host.map_memory(min(_DISK_BLOCK_BYTES, _MOST_BYTES))
    block.view(torch.int64).random_()  # Some disks compress.
    most_blocks = max(min(_MOST_BYTES, volume.free_bytes() // 2) // block.nbytes, 1)
    offsets: list[int] = []
    writing_s = reading_s = 0.0
    while len(offsets) < most_blocks and writing_s < 4 * _TURNS_S:
        offsets.append(volume.take(block.nbytes)[0])
        writing_s += _once(partial(volume.transfer, offsets[-1], block.data_ptr(), block.nbytes, True), block.device)
    read = 0
    while read < len(offsets) and reading_s < 4 * _TURNS_S:
        reading_s += _once(partial(volume.transfer, offsets[read], block.data_ptr(), block.nbytes, False), block.device)
        read += 1
    return len(offsets) * block.nbytes / writing_s, read * block.nbytes / reading_s
