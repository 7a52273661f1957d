from pathlib import Path

import pytest
import torch

from lightning_zero3.storage import host
from tests.support.ranks import DEVICE, needs_gpu


def is_mapped(address):
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


def test_memory_is_zeroed_and_lives_as_long_as_its_last_view():
    view = host.map_memory(50_000_001)[-8:]
    address = view.data_ptr()
    assert is_mapped(address) and not view.any()
    del view
    assert not is_mapped(address)


def test_two_mappings_of_a_file_see_each_other():
    with host.open_nameless_file() as file:
        file.truncate(10)
        first, second = (host.map_memory(10, file.fileno()) for _ in range(2))
    first[3] = 7
    assert second[3] == 7


def test_small_requests_share_a_mapping_without_overlap():
    mapped = []
    arena = host.Arena(lambda nbytes: mapped.append(nbytes) or host.map_memory(nbytes))
    parts = [arena.take(nbytes).fill_(number) for number, nbytes in enumerate([1, 300, 10**6, 64])]
    assert len(mapped) == 2 and [set(part.tolist()) for part in parts] == [{0}, {1}, {2}, {3}]


@needs_gpu
def test_memory_that_cannot_be_locked_still_works_with_a_warning():
    memory = host.map_memory(1 << 20).fill_(3)
    assert host.lock(memory) and memory.is_pinned()
    with pytest.warns(UserWarning, match="could not be page-locked"):
        assert not host.lock(memory)  # Locking twice fails as a low limit does.
    assert torch.equal(memory.cuda() + 1, torch.full_like(memory, 4, device="cuda"))


@pytest.mark.parametrize("numel", [0, 5, 16, 37])
def test_fresh_memory_is_filled_whatever_the_last_tile_holds(monkeypatch, numel):
    monkeypatch.setattr(host, "_FILL_BYTES", 32)
    values, fresh = torch.arange(numel, dtype=torch.bfloat16), host.empty(numel, torch.bfloat16)
    host.fill(fresh, values.to(DEVICE))
    assert torch.equal(fresh, values)
