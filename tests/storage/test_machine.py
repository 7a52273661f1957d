import math
import os

import pytest
import torch

from lightning_zero3.ops.native import NativeKernels
from lightning_zero3.storage import host, machine
from lightning_zero3.storage.worker import Worker


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(own, files):
        for name, text in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    return write


def test_an_ancestors_limits_bind_under_cgroups_2(cgroups):
    job = {"job/memory.max": 9000, "job/memory.current": 5000, "job/memory.stat": "anon 1\ninactive_file 700"}
    step = {"job/step/memory.max": "max", "job/step/memory.stat": "anon 1", "job/step/cpu.max": "max 100000"}
    cgroups("0::/job/step", job | step | {"job/cpu.max": "250000 100000"})
    assert (machine.free_host_bytes(), machine.cpu_quota()) == (4700, 2.5)


def test_limits_under_cgroups_1(cgroups):
    memory = {"memory/memory.limit_in_bytes": 800, "memory/memory.usage_in_bytes": 300, "memory/memory.stat": "rss 1"}
    cgroups("3:memory:/docker/a\n2:cpu,cpuacct:/", memory | {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 10})
    assert (machine.free_host_bytes(), machine.cpu_quota()) == (500, math.inf)


@pytest.mark.parametrize(
    ("cpus_by_rank", "quota", "threads"),
    [
        ([range(16)], math.inf, 16),
        ([range(18)] * 3, math.inf, 6),
        ([range(8), range(8, 16)], math.inf, 8),  # Bound by the scheduler.
        ([range(64)] * 2, 8.0, 4),  # A container that sees every core.
        ([range(2)] * 8, 0.5, 1),
    ],
)
def test_a_ranks_threads_are_its_share_of_the_cpus(cpus_by_rank, quota, threads):
    assert machine.fair_threads(cpus_by_rank[0], cpus_by_rank, quota) == threads


def test_the_cpus_near_a_card(tmp_path, monkeypatch):
    (tmp_path / "0000:1b:00.0").mkdir()
    (tmp_path / "0000:1b:00.0" / "local_cpulist").write_text("0-2,8,16-17\n")
    monkeypatch.setattr(machine, "PCI_DEVICES", tmp_path)
    assert machine.read_cpu_list("0000:1b:00.0") == {0, 1, 2, 8, 16, 17} and not machine.read_cpu_list("0000:00:00.0")


LEFT, RIGHT, BOTH = {0, 1}, {2, 3}, {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("allowed", "near", "chosen"),
    [
        ([BOTH] * 3, [LEFT, RIGHT, RIGHT], [LEFT, RIGHT, RIGHT]),
        ([BOTH], [LEFT], [BOTH]),  # One GPU would leave a socket idle.
        ([LEFT, RIGHT], [RIGHT, LEFT], [LEFT, RIGHT]),  # The scheduler's binding stands.
        ([BOTH] * 2, [set(), set()], [BOTH] * 2),
    ],
)
def test_ranks_follow_their_gpus_if_together_they_use_the_whole_machine(allowed, near, chosen):
    assert machine.follow_devices(allowed, near) == chosen


def test_threads_stay_on_the_cpus_that_they_were_given():
    everywhere, one = machine.own_cpus(), {min(machine.own_cpus())}
    before = set(os.listdir("/proc/self/task"))
    with machine.running_on(one):
        kernels = NativeKernels(threads=3)
    (worker := Worker("test", torch.device("cpu"), one)).submit(lambda: None).result()
    (toucher := host.PageToucher(one, threads=1)).touch(host.map_memory(5_000_000))
    threads = set(os.listdir("/proc/self/task")) - before
    assert [os.sched_getaffinity(int(thread)) for thread in threads] == [one] * 4 and machine.own_cpus() == everywhere
    del kernels
    worker.close(wait=True)
    toucher.close()
