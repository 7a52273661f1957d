import math

import pytest

from lightning_zero3.storage import machine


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
