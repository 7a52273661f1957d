"""Writes a stored zip without ever seeking, with each record's checksum computed on several threads.

`zipfile` would compute it on the thread that also copies the bytes, and the two together are slower than a fast disk.
As in the files of `torch.save`, a record's checksum and size follow its bytes.
"""

import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import IO

from lightning_zero3.checkpoint.writer.pool import Pool

_ALIGNMENT_BYTES = 64  # As `torch.save`: mapped tensors then start on a cache line.
_SIZES_FOLLOW = 1 << 3  # Among a zip record's flags.
_CHECKSUM_THREADS = 4
_PART_BYTES = 2 << 20
_POLYNOMIAL = 0xEDB88320  # CRC-32's. The highest bit of such a number is the coefficient of x^0.


def write(file: IO[bytes], records: Mapping[str, Iterable[memoryview]]) -> list[int]:
    """Write each record from its tiles of bytes, which are taken in order. Return the offsets of their first bytes."""
    infos, offsets = [zipfile.ZipInfo(name) for name in records], []
    with Pool(_CHECKSUM_THREADS, "zero3-checksum") as pool:
        for info, tiles in zip(infos, records.values(), strict=True):
            info.header_offset, info.flag_bits, info.CRC = file.tell(), _SIZES_FOLLOW, 0
            padding = -(file.tell() + len(info.FileHeader(zip64=True)) + 4) % _ALIGNMENT_BYTES
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)  # An extra field that readers skip.
            file.write(info.FileHeader(zip64=True))
            offsets.append(file.tell())
            for tile in tiles:
                info.CRC = _write_tile(file, tile, info.CRC, pool)
            info.file_size = info.compress_size = file.tell() - offsets[-1]
            file.write(struct.pack("<4sLQQ", b"PK\x07\x08", info.CRC, info.compress_size, info.file_size))
    with zipfile.ZipFile(file, "w") as directory:
        directory.filelist.extend(infos)
    return offsets


def _write_tile(file: IO[bytes], tile: memoryview, checksum: int, pool: Pool) -> int:
    """Write `tile`, and return the record's `checksum` with it included."""
    if len(tile) < _PART_BYTES:
        file.write(tile)
        return zlib.crc32(tile, checksum)
    parts = [tile[start : start + _PART_BYTES] for start in range(0, len(tile), _PART_BYTES)]
    jobs = [pool.submit(zlib.crc32, part) for part in parts]
    file.write(tile)
    for part, job in zip(parts, jobs, strict=True):  # crc(a + b) = crc(a) * x^(the bits of b) + crc(b)
        checksum = _product(checksum, _power_of_x(8 * len(part))) ^ job.result()
    return checksum


def _product(first: int, second: int) -> int:
    """Multiply two polynomials over GF(2), modulo CRC-32's."""
    result = 0
    for bit in reversed(range(32)):
        result ^= second * (first >> bit & 1)
        second = second >> 1 ^ _POLYNOMIAL * (second & 1)
    return result


@lru_cache(1024)
def _power_of_x(exponent: int) -> int:
    if exponent < 32:
        return 1 << 31 - exponent
    return _product(_power_of_x(exponent // 2), _power_of_x(exponent - exponent // 2))
