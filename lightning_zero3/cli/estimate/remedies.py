"""Finds sets of flags that would make a model fit. Each is checked by planning with it. Pure."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lightning_zero3.cli.estimate.hardware import Hardware
from lightning_zero3.cli.estimate.memory import memory_of
from lightning_zero3.cli.estimate.shape import Shape
from lightning_zero3.cli.estimate.training import Training
from lightning_zero3.storage.tiers import Tier

Change = tuple[str, dict[str, Any]]  # A flag, and the fields that it sets.

_GB = 10**9
_MOST_GB = 1 << 19
_MOST_GPU_GB = 300  # About the largest card that is sold.


def remedies_for(shape: Shape, training: Training, hardware: Hardware) -> list[str]:
    """Return the changes that make the model fit, single ones first, and those that need a larger GPU last."""
    singles = list(_changes(shape, training, hardware))
    is_one_enough = any(memory_of(shape, replace(training, **new), hardware).fits for _, new in _leaner(training))
    if is_one_enough:
        several = []
    elif memory_of(shape, training, hardware).shortages.get(Tier.DEVICE):
        several = _beginning_with_the_gpu(shape, training, hardware)
    else:  # Activations that leave the GPU take the host's memory, so checkpointing may make other changes enough.
        kinds, more = set(map(_kind, singles)), _changes(shape, replace(training, checkpointing=True), hardware)
        several = [f"--activation-checkpointing {flags}" for flags in more if _kind(flags) not in kinds]
    return sorted(dict.fromkeys(singles + several), key=lambda flags: "--gpu-memory" in flags)


def _kind(flags: str) -> str:
    return re.sub(r"\d+", "", flags)


def _beginning_with_the_gpu(shape: Shape, training: Training, hardware: Hardware) -> list[str]:
    """Return remedies that first make every change that spares the GPU's memory, and then one more if need be."""

    def shortage(training: Training) -> int:
        return memory_of(shape, training, hardware).shortages.get(Tier.DEVICE, 0)

    flags, changes = [], [*_leaner(training), *_smaller_batches(training)[-1:]]
    for _ in range(2):  # A change can help only once another has moved the peak: the loss's, after checkpointing.
        for flag, fields in changes:
            if shortage(changed := replace(training, **fields)) < shortage(training):
                training = changed
                flags.append(flag)
    if shortage(training) and not any(_changes(shape, training, hardware)):
        gb = _least_gb(shape, training, replace(hardware, host_bytes=_MOST_GB * _GB), "gpu_bytes", _MOST_GPU_GB)
        if gb is None:
            return []
        hardware = replace(hardware, gpu_bytes=gb * _GB)
        flags.append(f"--gpu-memory {gb}GB")
    if memory_of(shape, training, hardware).fits:
        return [" ".join(flags)]
    return [" ".join([*flags, more]) for more in _changes(shape, training, hardware)]


def _leaner(training: Training) -> list[Change]:
    """Return the changes that can spare the GPU's memory, with those that keep the numbers first."""
    changes: list[Change] = [
        ("--offload auto", {"offload": "auto"}),
        ("--device-memory auto", {"device_memory": None}),
        ("--offload-activations auto", {"offload_activations": training.offload_activations.replace("none", "auto")}),
        ("--activation-checkpointing", {"checkpointing": True}),
        ("--chunked-loss", {"chunked_loss": True}),
        ("--precision bf16-true", {"precision": "bf16-true"}),
    ]
    return [(flag, fields) for flag, fields in changes if replace(training, **fields) != training]


def _smaller_dtypes(training: Training) -> list[list[Change]]:
    """Return the changes to the moments and those to the sums, each from the mildest on."""
    moments: list[Change] = [(f"--state-dtype {name}", {"state_dtype": name}) for name in ("bfloat16", "int8")]
    if training.precision != "bf16-true":
        return [moments]
    flag, fields = "--gradient-dtype bfloat16", {"gradient_dtype": "bfloat16"}
    return [[*moments, (f"{moments[-1][0]} {flag}", moments[-1][1] | fields)], [(flag, fields)]]


def _smaller_batches(training: Training) -> list[Change]:
    """Return batch sizes of a half, a quarter and so on, in whole sequences."""
    sequences = -(-training.tokens // training.sequence)
    counts = [(sequences >> halvings) * training.sequence for halvings in range(1, sequences.bit_length())]
    return [(f"--tokens {tokens}", {"tokens": tokens}) for tokens in counts]


def _changes(shape: Shape, training: Training, hardware: Hardware) -> Iterator[str]:
    """Yield the smallest change of each kind that makes the model fit."""
    adapters: list[Change] = [("--trainable 1%", {"trainable": 0.01})] * (training.trainable > 0.01)
    flag, fields = adapters[0] if adapters else ("", {})
    adapters.append((f"{flag} --base nf4".strip(), fields | {"base": "nf4"}))
    leaner = [[each] for each in _leaner(training)]
    for choices in (*leaner, *_smaller_dtypes(training), _smaller_batches(training), adapters):
        yield from [flag for flag, new in choices if memory_of(shape, replace(training, **new), hardware).fits][:1]
    if training.offload in ("auto", "nvme"):
        yield from _with_a_disk(shape, training, hardware)
    if gb := _least_gb(shape, training, hardware, "host_bytes"):
        yield f"--host-memory {gb}GB"
    if hardware.gpus and (gb := _least_gb(shape, training, hardware, "gpu_bytes", _MOST_GPU_GB)):
        yield f"--gpu-memory {gb}GB"
    for name, counts in (("gpus", (2, 4, 8) if hardware.gpus else ()), ("nodes", (2, 4, 8, 16, 32, 64))):
        more: list[Change] = [(f"--{name} {n}", {name: n}) for n in counts if n > getattr(hardware, name)]
        yield from [flag for flag, new in more if memory_of(shape, training, replace(hardware, **new)).fits][:1]


def _with_a_disk(shape: Shape, training: Training, hardware: Hardware) -> Iterator[str]:
    """Yield the smallest disk that makes the model fit, with more host memory if the processes need that."""
    if disk_gb := _least_gb(shape, training, hardware, "disk_bytes"):
        yield f"--nvme {disk_gb}GB"
    elif host_gb := _least_gb(shape, training, replace(hardware, disk_bytes=_MOST_GB * _GB), "host_bytes"):
        disk_gb = _least_gb(shape, training, replace(hardware, host_bytes=host_gb * _GB), "disk_bytes")
        yield f"--host-memory {host_gb}GB --nvme {disk_gb}GB"


def _least_gb(shape: Shape, training: Training, hardware: Hardware, name: str, most_gb: int = _MOST_GB) -> int | None:
    def is_enough(gb: int) -> bool:
        size: dict[str, Any] = {name: gb * _GB}
        return memory_of(shape, training, replace(hardware, **size)).fits

    return 1 + bisect_left(range(1, most_gb), True, key=is_enough) if is_enough(most_gb) else None
