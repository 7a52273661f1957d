"""A full disk, what a file holds of memory, and a pickle that must not run."""

import os
import resource
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def room_for(nbytes):
    """Writes past this size fail in the kernel, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limits[0] if nbytes is None else nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def resident_bytes(path):
    mappings = Path("/proc/self/smaps").read_text().split(str(path))[1:]
    return sum(1024 * int(mapping.split("Rss:")[1].split()[0]) for mapping in mappings)


def is_mapped(tensor, path):
    lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(path)))
    return any(tensor.data_ptr() in range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
