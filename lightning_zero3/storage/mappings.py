"""Tells which tensors lie in a privately mapped file, as those of safetensors and of `torch.load(mmap=True)` do."""

from pathlib import Path

import torch
from torch import Tensor


def file_mappings() -> list[range]:
    """Return the addresses of each such mapping that this process has now."""
    lines = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    return [
        range(*(int(address, 16) for address in addresses.split(b"-")))
        for addresses, rights, _, _, inode, *_ in lines
        if rights == b"rw-p" and inode != b"0"
    ]


def is_in_file(tensor: Tensor) -> bool:
    """Whether an ordinary tensor's memory is the page cache's, which the ranks share and the system can take back."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.untyped_storage().resizable():
        return False
    return any(tensor.data_ptr() in mapping for mapping in file_mappings())
