"""Time our CPU AdamW beside `torch.optim.AdamW(fused=True)`, on the same number of threads.

    python benchmarks/cpu_adam.py
    python benchmarks/cpu_adam.py --deepspeed   # Our `DeepSpeedCPUAdam` beside the original, which must be installed.

The contenders take turns, so that a busy moment of the machine hits them alike.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch

from lightning_zero3.ops import DeepSpeedCPUAdam
from lightning_zero3.ops.compact import BLOCK_NUMEL
from lightning_zero3.ops.master import Master, encode
from lightning_zero3.ops.native import NativeKernels, instruction_sets
from lightning_zero3.ops.rules import Adam
from lightning_zero3.storage import machine


def contenders(numel: int, threads: int) -> dict[str, Callable[[], object]]:
    """All use torch's allocator, and the same gradient and moments."""
    parameter = torch.nn.Parameter(torch.randn(numel))
    parameter.grad = torch.randn(numel)
    optimizer = torch.optim.AdamW([parameter], fused=True)
    optimizer.step()
    moments = optimizer.state[parameter]["exp_avg"], optimizer.state[parameter]["exp_avg_sq"]
    step = Adam(1e-3, 0.9, 0.999, 1e-8, 0.01, decoupled=True).step(10)
    forms = {
        "fp32": (Master(parameter.detach()), parameter.grad),
        "split bf16": (Master(*encode(parameter.detach(), torch.bfloat16)), parameter.grad.bfloat16()),
    }
    in_8_bits = [torch.zeros(numel, dtype=dtype) for dtype in (torch.int8, torch.uint8)]
    runs: dict[str, Callable[[], object]] = {"torch fused, fp32": optimizer.step}
    ours = DeepSpeedCPUAdam([parameter], weight_decay=0.01)
    ours.state[parameter] = {"step": 1, "exp_avg": moments[0], "exp_avg_sq": moments[1]}
    runs["our DeepSpeedCPUAdam, fp32"] = ours.step
    for name in instruction_sets():
        kernels = NativeKernels(threads, name)
        for form, (master, grad) in forms.items():
            runs[f"ours {name}, {form}"] = partial(kernels.update, master, grad, moments, step)
        runs[f"ours {name}, split bf16, int8 state"] = partial(kernels.update, *forms["split bf16"], in_8_bits, step)
    return runs


def deepspeed_contenders(numel: int) -> dict[str, Callable[[], object]]:
    """Whole `step` calls, on one tensor as under ZeRO and on many as in a model. Both classes use the same memory."""
    weights, grads, *moments = torch.randn(numel), torch.randn(numel), torch.zeros(numel), torch.zeros(numel)
    classes = {"DeepSpeed's": import_module("deepspeed.ops.adam").DeepSpeedCPUAdam, "ours": DeepSpeedCPUAdam}
    runs: dict[str, Callable[[], object]] = {}
    for count in (1, 200):
        for owner, adam in classes.items():
            parameters = [torch.nn.Parameter(part) for part in weights.chunk(count)]
            optimizer = adam(parameters, weight_decay=0.01)
            parts = (tensor.chunk(count) for tensor in (grads, *moments))
            for parameter, grad, exp_avg, exp_avg_sq in zip(parameters, *parts, strict=True):
                parameter.grad = grad
                optimizer.state[parameter] = {"step": 0, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
            optimizer.step()
            runs[f"{owner} DeepSpeedCPUAdam, {count} tensor{'s' * (count > 1)}"] = optimizer.step
    return runs


def main() -> None:
    cpus = machine.own_cpus()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--numel", type=int, default=200_000_000)
    parser.add_argument("--threads", type=int, default=machine.fair_threads(cpus, [cpus], machine.cpu_quota()))
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--deepspeed", action="store_true", help="compare with DeepSpeed's CPU Adam instead")
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    numel = arguments.numel - arguments.numel % BLOCK_NUMEL
    runs = deepspeed_contenders(numel) if arguments.deepspeed else contenders(numel, arguments.threads)
    rates: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(arguments.repeats):
        for name, run in runs.items():
            time.sleep(0.05)  # OpenMP's threads spin for a while after their work.
            start = time.perf_counter()
            run()
            rates[name].append(numel / (time.perf_counter() - start) / 1e9)

    print(f"{numel:,} parameters, {arguments.threads} threads, torch {torch.__version__}\n")
    print("| kernel | G parameters/s, median (least to most) |\n|---|---|")
    for name, measured in rates.items():
        print(f"| {name} | {statistics.median(measured):.2f} ({min(measured):.2f} to {max(measured):.2f}) |")


if __name__ == "__main__":
    main()
