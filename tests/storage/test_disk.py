"""Arrays on disk act as arrays in memory do, at any offset, by either queue, on one folder or several."""

import errno
import gc
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lightning_zero3.ops.files import PlainQueue
from lightning_zero3.storage import machine, volume
from lightning_zero3.storage.disk import Disk
from lightning_zero3.storage.staging import copy
from tests.support.ranks import DEVICE


@pytest.fixture(params=["direct", "direct, three folders", "refused O_DIRECT", "no native queue"])
def disk(request, tmp_path, monkeypatch):
    folders = [tmp_path / name for name in ("abc" if "three" in request.param else "a")]
    for folder in folders:
        folder.mkdir()
    monkeypatch.setattr(volume, "STRIPE_BYTES", 1 << 16)
    if request.param == "no native queue":
        monkeypatch.setattr(volume, "open_queue", lambda _: PlainQueue())
    if request.param == "refused O_DIRECT":
        real = volume.fcntl.fcntl

        def refusing(file, command, flags=0):
            if flags & os.O_DIRECT:
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(file, command, flags)

        monkeypatch.setattr(volume.fcntl, "fcntl", refusing)
    disk = Disk(folders, DEVICE, machine.own_cpus(), host_bytes=0)
    assert request.param.startswith("direct") or disk.volume.buffered == folders
    yield disk
    disk.close(wait=True)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def read(extent, dtype=None, device="cpu"):
    copy(values := torch.empty(len(extent), dtype=dtype or extent.dtype, device=device), extent)
    return values.cpu()


def test_random_reads_and_writes_match_a_tensor(disk):
    rng, arrays = random.Random(0), []
    for _ in range(150):
        if len(arrays) < 3 or rng.random() < 0.1:
            numel, dtype = rng.choice([1, 64, 1025, 150_000]), rng.choice([torch.bfloat16, torch.float32, torch.int16])
            arrays = [*arrays[-3:], (disk.zeros(numel, dtype), torch.zeros(numel, dtype=dtype))]
        extent, tensor = rng.choice(arrays)
        part, device = slice(*sorted(rng.choices(range(len(tensor) + 1), k=2))), rng.choice(["cpu", DEVICE])
        values = torch.randint(200, (len(tensor[part]),)).to(device, rng.choice([tensor.dtype, torch.float64]))
        copy(extent[part], values)
        tensor[part] = values.cpu()
        assert torch.equal(read(extent, torch.float64, device), tensor.double())
        assert torch.equal(read(extent[part]), tensor[part])
    assert disk.volume._size < 5_000_000  # Freed room was used again.


def test_writers_may_share_a_block(disk):
    extent, values = disk.zeros(64 * 200, torch.float32), torch.arange(64 * 200.0)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: copy(extent[at : at + 64], values[at : at + 64]), range(0, len(values), 64)))
    copy(wider := disk.zeros(len(values), torch.float64), extent)
    assert torch.equal(read(wider), values.double())


def test_signals_do_not_cut_a_transfer_short(disk):
    extent, values, done = disk.zeros(1 << 21, torch.float32), torch.randn(1 << 21), threading.Event()

    def pester():
        while not done.wait(1e-4):
            os.kill(os.getpid(), signal.SIGWINCH)

    before = signal.signal(signal.SIGWINCH, lambda *_: None)
    (thread := threading.Thread(target=pester)).start()
    copy(extent, values)
    got = read(extent)
    done.set()
    thread.join()
    signal.signal(signal.SIGWINCH, before)
    assert torch.equal(got, values)


def test_a_file_that_was_cut_short_is_an_error_not_zeros(disk):
    extent = disk.zeros(100_000, torch.float32)
    for file in disk.volume._files:
        file.truncate(8192)
    with pytest.raises(OSError, match=r"The disk tier could not read in '.*/a'.*Input/output error"):
        read(extent)


def test_more_than_the_disk_holds_is_refused_and_nothing_is_kept(disk, monkeypatch):
    def full(descriptor, start, nbytes):
        os.ftruncate(descriptor, start + 4096)
        raise OSError(errno.ENOSPC, "No space left on device")

    before = os.fstat(disk.volume._files[0].fileno()).st_size
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match=r"could not reserve .* No space left on device. Free some space"):
        disk.zeros(10**7, torch.float32)
    assert os.fstat(disk.volume._files[0].fileno()).st_size == before


def test_the_files_close_with_the_last_array(tmp_path):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    disk = Disk([tmp_path], torch.device("cpu"), machine.own_cpus(), host_bytes=0)
    extent = disk.zeros(5, torch.float32).copy_(torch.ones(5))
    disk.close(wait=True)
    del disk
    assert read(extent).tolist() == [1] * 5 and len(os.listdir("/proc/self/fd")) == before + 1
    del extent
    assert len(os.listdir("/proc/self/fd")) == before


def test_a_killed_process_leaves_nothing(tmp_path):
    script = (
        "import os, sys, pathlib; from lightning_zero3.storage.volume import Volume;"
        "volume = Volume([pathlib.Path(sys.argv[1])]); volume.reserve(10**7); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == -9
    assert not list(tmp_path.iterdir())
