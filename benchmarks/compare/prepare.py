"""Compiles the ops that the DeepSpeed rows load, side by side, into torch's cache of extensions."""

import multiprocessing
import time
from importlib import import_module

_BUILDERS = {  # From where the optimizers take them, so that the flags, and with them the cached builds, are the same.
    "deepspeed.ops.adam.cpu_adam": "CPUAdamBuilder",
    "deepspeed.runtime.reflow.reflow_cpu_adam": "ReflowCPUAdamBuilder",
}


def compile_ops() -> bool:
    processes = [multiprocessing.get_context("spawn").Process(target=_compile, args=op) for op in _BUILDERS.items()]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return not any(process.exitcode for process in processes)


def _compile(module: str, builder: str) -> None:
    began_s = time.monotonic()
    library = getattr(import_module(module), builder)().load()
    print(f"{library.__file__} is ready after {time.monotonic() - began_s:.0f} s", flush=True)
