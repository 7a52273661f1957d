"""What `lightning-zero3 report` finds out. Nothing is imported before it is probed, since anything may be broken."""

from collections.abc import Iterator
from contextlib import contextmanager

FORMAT = 1  # Of the report as JSON.
DTYPES = ("bfloat16", "float16", "float32", "float64")

# Each rate's label, its unit, and the divisor that converts a stored rate (per second) to that unit.
RATES = {
    **{f"gpu_matmul_{dtype}": (f"GPU matmul in {dtype}", "TFLOP/s", 1e12) for dtype in DTYPES},
    **{f"cpu_matmul_{dtype}": (f"CPU matmul in {dtype}", "GFLOP/s", 1e9) for dtype in DTYPES},
    "gpu_copy": ("GPU memory, read plus write", "GB/s", 1e9),
    "cpu_copy": ("host memory, read plus write", "GB/s", 1e9),
    "cpu_update": ("AdamW on the CPU", "G parameters/s", 1e9),
    "to_gpu": ("host to GPU", "GB/s", 1e9),
    "both_ways": ("host to GPU and back at once", "GB/s each way", 1e9),
    "disk_read": ("disk reads", "GB/s", 1e9),
    "disk_write": ("disk writes", "GB/s", 1e9),
    "between_gpus": ("GPU to GPU", "GB/s", 1e9),
    "between_nodes": ("each GPU to other nodes", "GB/s", 1e9),
    "gloo": ("each rank over gloo", "GB/s", 1e9),
}


@contextmanager
def noting(problems: dict[str, str], what: str) -> Iterator[None]:
    """Record an exception of the block in `problems` instead of raising it, so that the other probes still run."""
    try:
        yield
    except Exception as error:
        problems[what] = f"{type(error).__name__}: {' '.join(str(error).split())}"
