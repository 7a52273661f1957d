"""The time of a step. Pure.

A step is forward, backward and the launch of the update. With a GPU, each takes as long as the slowest of the things
that run side by side in it, and the first forward also waits for the offloaded part of the last update. On the CPU
accelerator they share the cores, so they add up.

The constants come from traces and timings of benchmarks.compare on one H100. Its kernels multiplied at 740 to 780
TFLOP/s and moved 3.0 TB/s.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lightning_zero3.cli.estimate.activations import layer_bytes, loss_bytes
from lightning_zero3.cli.estimate.choices import PRECISIONS
from lightning_zero3.cli.estimate.hardware import Hardware
from lightning_zero3.cli.estimate.memory import Memory, packed_bytes
from lightning_zero3.cli.estimate.shape import Shape
from lightning_zero3.cli.estimate.training import Training
from lightning_zero3.optim.late import CAUTION
from lightning_zero3.storage.tiers import Role, Tier

ASSUMED_RATES = {
    # Measured on the H100 and its 16 cores.
    "gpu_matmul_bfloat16": 750e12,
    "gpu_copy": 3.0e12,
    "to_gpu": 40e9,
    "both_ways": 26e9,
    "cpu_update": 4.9e9,
    "disk_read": 1.6e9,
    "disk_write": 1.5e9,
    # On paper.
    "gpu_matmul_float16": 750e12,
    "gpu_matmul_float32": 50e12,
    "gpu_matmul_float64": 55e12,
    "between_gpus": 300e9,
    "between_nodes": 50e9,
    "gloo": 2e9,
}

# Causal attention runs at this share of the matmul rate, as if its sequence were up to half as long again. So it
# gets half the rate at 2,048 tokens, where it ran at 320 to 400 TFLOP/s. The share fits steps at 65,536 and 131,072.
_ATTENTION_SHARE, _ATTENTION_EXTRA_TOKENS = 0.75, 1024
# The other kernels take as long as moving a layer's activations this many times: 14 times in all at 1.1B, and 21 at
# 6.7B, whose forward runs twice.
_FORWARD_MOVES, _BACKWARD_MOVES = 6.0, 8.5
_ADAPTER_MOVES = 9.0  # Of each matrix's result, by count, in each pass: PEFT makes, scales and adds another as large.
_LOSS_MOVES = 2.0  # By count: six passes over fp32 logits, of which the loss keeps three.
# Python's seconds for each sharded tensor. With all 201 sharded on the GPU, the 1.1B step at 4,096 tokens took
# 0.149 s on a fast host and 0.196 s on a slow one. These add up to the middle, in about their proportions.
_FORWARD_PYTHON_S, _BACKWARD_PYTHON_S, _LAUNCH_PYTHON_S = 0.26e-3, 0.44e-3, 0.15e-3
_RESIDENT_PYTHON_SHARE = 0.5  # For a resident one, at most: with those, compute bounds that step.
# More for one that is offloaded, in each pass and in its update. With all on the host, that step took 0.26 to 0.29 s
# when it had no update to wait for.
_OFFLOAD_PYTHON_S = 0.2e-3
_BYTES_OF_A_MEASURED_UPDATE = 26  # `cpu_update` is AdamW on a split master: 14 bytes read and 12 written.
# Of the kernel's bandwidth alone, beside Python and the GPU's copies: at 6.7B and 13B, updates and their fetches moved
# 106 to 123 GB/s, where the kernel alone moved 143.
_HOST_SHARE = 0.75
_NEWTON_SCHULZ_STEPS = 5


class Phase(NamedTuple):
    seconds: float  # In a whole step.
    bound_by: str


@dataclass(frozen=True)
class Timing:
    phases: dict[str, Phase]
    assumed_rates: dict[str, float]  # Those that were needed, and had not been measured.

    @property
    def seconds(self) -> float:
        return sum(phase.seconds for phase in self.phases.values())


class _Clock:
    """Turns amounts into seconds, and notes each rate that it has to assume."""

    def __init__(self, hardware: Hardware) -> None:
        of_the_card = hardware.card.rates if hardware.card else {}
        self._measured = {name: rate for name, rate in hardware.rates.items() if name not in of_the_card}
        self._defaults = ASSUMED_RATES | of_the_card
        self.assumed: dict[str, float] = {}

    def __call__(self, amount: float, rate: str) -> float:
        if amount <= 0:
            return 0.0
        return amount / (self._measured.get(rate) or self.assumed.setdefault(rate, self._defaults[rate]))


def timing_of(shape: Shape, training: Training, hardware: Hardware, memory: Memory) -> Timing | None:
    """Estimate a step's time. Return None on a CPU that has not been measured: CPUs differ too much to assume."""
    device, clock = "gpu" if hardware.gpus else "cpu", _Clock(hardware)
    matmul, copy = f"{device}_matmul_{PRECISIONS[training.precision][1]}", f"{device}_copy"
    if not {matmul, copy} <= hardware.rates.keys() | ASSUMED_RATES.keys():
        return None
    costs = training.parameter_bytes(True, hardware.ranks)
    update_bytes = 2 * costs.total() - costs[Role.GRADIENTS]  # All is read, and all but the gradient is written.
    resident_numel = (memory.trained_numel - memory.offloaded_numel) / hardware.ranks

    # An adapter puts two matrices beside each frozen one.
    adapters = 2 * shape.layers * len(shape.layer_matrices) * (training.trainable < 1)
    trained = adapters or len(shape.numels)
    fetched_share = memory.fetched_bytes / memory.read_bytes
    fetches_s = len(shape.numels) * fetched_share * _OFFLOAD_PYTHON_S
    python_share = 1 - (1 - _RESIDENT_PYTHON_SHARE) * (1 - fetched_share)
    tensors, launches = (len(shape.numels) + adapters) * python_share, trained * python_share
    recomputing_s = tensors * _FORWARD_PYTHON_S * training.checkpointing
    forward_s, backward_s = _compute_seconds(shape, training, clock, matmul, copy)
    taking_s = clock(memory.trained_numel * (2 * training.dtype.itemsize + costs[Role.GRADIENTS]), copy)
    forward = {"compute": forward_s, "Python": tensors * _FORWARD_PYTHON_S + fetches_s}
    backward = {"compute": backward_s + taking_s, "Python": tensors * _BACKWARD_PYTHON_S + recomputing_s + fetches_s}
    launch = {"compute": clock(resident_numel * update_bytes, copy), "Python": launches * _LAUNCH_PYTHON_S}
    fetching, offloading = _traffic_seconds(training, hardware, memory, clock)

    def phase(parts: Mapping[str, float], times: int = 1) -> Phase:
        seconds = max(parts.values()) if hardware.gpus else sum(parts.values())
        return Phase(seconds * times, max(parts, key=parts.__getitem__))

    one_forward, one_backward = phase(forward | fetching), phase(backward | offloading)
    update = phase(_update_seconds(training, hardware, memory, clock, one_backward.seconds))
    update_s = update.seconds + trained * memory.offloaded_numel / memory.trained_numel * _OFFLOAD_PYTHON_S
    waiting_s = max(update_s - one_forward.seconds, 0) if hardware.gpus else update_s
    if training.optimizer == "muon":  # It runs on the device, and nothing overlaps it.
        launch["compute"] += _muon_seconds(shape, training, hardware, memory, clock, device)
        waiting_s = update_s if update.bound_by == "the disk" else 0
    phases = {
        "forward": phase(forward | fetching, training.accumulate),
        "backward": phase(backward | offloading, training.accumulate),
        "optimizer step": phase(launch),
        "waiting for the update": update._replace(seconds=waiting_s),
    }
    return Timing({name: each for name, each in phases.items() if each.seconds}, clock.assumed)


def _muon_seconds(
    shape: Shape, training: Training, hardware: Hardware, memory: Memory, clock: _Clock, device: str
) -> float:
    """Return the seconds of Newton-Schulz, which is next to nothing for adapters, and of the copies around it."""
    sides = [sorted((shape.hidden, numel // shape.hidden)) for numel in shape.layer_matrices]
    flops = shape.layers * _NEWTON_SCHULZ_STEPS * sum(4 * short**2 * long + 2 * short**3 for short, long in sides)
    matmul = f"{device}_matmul_{'bfloat16' if hardware.gpus else PRECISIONS[training.precision][1]}"
    costs = training.parameter_bytes(True, hardware.ranks)
    copied_bytes = memory.offloaded_numel * (2 * costs.total() - costs[Role.GRADIENTS]) * bool(hardware.gpus)
    return (clock(flops * (training.trainable == 1), matmul) + clock(copied_bytes, "to_gpu")) / hardware.ranks


def _compute_seconds(shape: Shape, training: Training, clock: _Clock, matmul: str, copy: str) -> tuple[float, float]:
    """Return the compute seconds of one batch's forward and of its backward."""
    tokens, layer_tokens, matrices = training.tokens, training.tokens * shape.layers, shape.layer_matrices
    layers_s = clock(2 * layer_tokens * sum(matrices), matmul)
    head_s = clock(2 * tokens * shape.hidden * shape.logits, matmul)
    attended_tokens = training.sequence + min(_ATTENTION_EXTRA_TOKENS, training.sequence / 2)
    attention_s = clock(2 * layer_tokens * attended_tokens * shape.query_width / _ATTENTION_SHARE, matmul)
    move_s = clock(layer_tokens * layer_bytes(shape, training), copy)
    loss_s = clock(tokens * loss_bytes(shape, training) * _LOSS_MOVES, copy)
    unpacking_s = 0.0  # Each product first writes its matrix out in full.
    if training.base:
        unpacking_bytes = packed_bytes(shape, training) + training.compute_dtype.itemsize
        unpacking_s = clock(shape.linear_numel * unpacking_bytes, copy)
    result_bytes = layer_tokens * sum(shape.result_widths) * training.compute_dtype.itemsize
    adapters_s = clock(_ADAPTER_MOVES * result_bytes * (training.trainable < 1), copy)
    stack_s = layers_s + attention_s + _FORWARD_MOVES * move_s + unpacking_s + adapters_s
    # Backward multiplies once for the inputs, and again for the weights that are trained. Attention's has five
    # products to forward's two. Recomputation stops before a layer's last matrix, whose result is not kept.
    backward_s = (layers_s + head_s) * (1 + training.trainable) + 2.5 * attention_s + _BACKWARD_MOVES * move_s
    recomputing_s = stack_s - layers_s * matrices[-1] / sum(matrices) if training.checkpointing else 0
    recomputing_s += (head_s + loss_s / 2) * training.chunked_loss
    return stack_s + head_s + loss_s / 2, backward_s + unpacking_s + adapters_s + recomputing_s + loss_s / 2


def _traffic_seconds(
    training: Training, hardware: Hardware, memory: Memory, clock: _Clock
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the seconds that each link is busy in one forward, and in one backward."""
    ranks, on_disk = hardware.ranks, memory.buffers[Tier.DISK]
    missed_bytes = memory.fetched_bytes - memory.cache_bytes
    gathers = ranks > 1 and not memory.shares_weights
    fetched_bytes = 0 if training.offload == "none" else missed_bytes / (ranks if gathers else 1)
    leaving_numel = memory.trained_numel * memory.offloaded_gradient_share
    leaving_bytes = leaving_numel * training.dtype.itemsize / ranks
    reading_s = clock(on_disk[Role.WEIGHTS] * missed_bytes / max(memory.fetched_bytes, 1), "disk_read")
    adding_s = clock(on_disk[Role.GRADIENTS], "disk_write")
    adding_s += clock(on_disk[Role.GRADIENTS] * (1 - 1 / training.accumulate), "disk_read")
    forward, backward = {"the disk": reading_s}, {"the disk": reading_s + adding_s}
    if hardware.gpus:
        sent_bytes = memory.offloaded_activation_bytes
        forward["PCIe"] = clock(max(fetched_bytes, sent_bytes), "both_ways" if sent_bytes else "to_gpu")
        coming_bytes = fetched_bytes + sent_bytes
        backward["PCIe"] = clock(max(coming_bytes, leaving_bytes), "both_ways" if leaving_bytes else "to_gpu")
    if ranks * training.accumulate > 1:  # A sum passes through a tile, and is read and written.
        sum_bytes = training.parameter_bytes(True, ranks)[Role.GRADIENTS]
        summed_bytes = leaving_numel / hardware.nodes * 2 * (training.dtype.itemsize + sum_bytes)
        backward["host memory"] = _host_seconds(summed_bytes, clock)
    if ranks > 1:
        link = "gloo" if not hardware.gpus else "between_nodes" if hardware.nodes > 1 else "between_gpus"
        gathered_bytes, reduced_bytes = missed_bytes * gathers, memory.trained_numel * training.dtype.itemsize
        forward["the network"] = clock(gathered_bytes * (1 - 1 / ranks), link)
        backward["the network"] = clock((gathered_bytes + reduced_bytes) * (1 - 1 / ranks), link)
    return forward, backward


def _update_seconds(
    training: Training, hardware: Hardware, memory: Memory, clock: _Clock, backward_s: float
) -> dict[str, float]:
    """Return the seconds that host memory, disk and links each need to deliver the updated weights to forward."""
    costs = training.parameter_bytes(True, hardware.ranks)
    numel = (memory.offloaded_numel - memory.streamed_numel) / hardware.nodes
    written, weight = costs.total() - costs[Role.GRADIENTS], training.read_dtype(True).itemsize
    host_s = _host_seconds(numel * (costs.total() + written), clock)
    on_disk = memory.buffers[Tier.DISK]
    stored_bytes = on_disk.total() - on_disk[Role.GRADIENTS] - on_disk[Role.WEIGHTS] * (1 - training.trainable)
    disk_s = clock(stored_bytes + on_disk[Role.GRADIENTS], "disk_read") + clock(stored_bytes, "disk_write")
    parts = {"host memory": host_s, "the disk": disk_s}
    shares = memory.shares_weights
    if shares and hardware.nodes > 1:
        new_bytes = memory.trained_numel * costs[Role.WEIGHTS] / hardware.node_ranks
        parts["the network"] = clock(new_bytes * (1 - 1 / hardware.nodes), "gloo")
    if not hardware.gpus or training.offload == "none":
        return parts

    # Late state has from the start of backward until each chunk's next gradient, and the offloaded ones' come first.
    late_s = CAUTION * _host_seconds(numel * (costs[Role.GRADIENTS] + 2 * costs[Role.STATE]), clock)
    late_share = min(backward_s * memory.offloaded_numel / memory.trained_numel / late_s, 1) if late_s else 0
    new_bytes = (memory.trained_numel if shares else numel) * weight
    moved_bytes = numel * (costs.total() + written - late_share * costs[Role.STATE])
    streamed_bytes = memory.streamed_numel * training.state_itemsize  # Each way.
    host_s = _host_seconds(moved_bytes + new_bytes * hardware.node_ranks + 2 * streamed_bytes, clock)
    return parts | {"host memory": host_s, "PCIe": clock(new_bytes, "to_gpu") + clock(streamed_bytes, "both_ways")}


def _host_seconds(nbytes: float, clock: _Clock) -> float:
    return clock(nbytes / _BYTES_OF_A_MEASURED_UPDATE, "cpu_update") / _HOST_SHARE
