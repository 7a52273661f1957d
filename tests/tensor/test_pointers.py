"""An address tells weights apart for good, and leads to their values for a while."""

import ctypes
from unittest.mock import patch

import psutil
import pytest
import torch
from torch import nn

from lightning_zero3.storage import machine
from lightning_zero3.tensor import pointers
from tests.support.oracle import CROWDED, ON_DEVICE, Program, assert_matches_ddp, see
from tests.support.ranks import ON_GPU
from tests.support.sharding import sharded

needs_host_memory = pytest.mark.skipif(ON_GPU, reason="reads through the pointer")


class KnowsWeightsByAddress(Program):
    def extend(self):
        self.more = nn.ParameterList(torch.ones(4) for _ in range(40))
        self.tied = self.more[0]

    def addresses(self):
        weights = [weight for _, weight in self.named_parameters(remove_duplicate=False)]
        assert all(p.data_ptr() == p.detach().data_ptr() == p.untyped_storage().data_ptr() for p in weights)
        assert all(p.data[1:].data_ptr() - p.data_ptr() == p.stride(0) * p.itemsize for p in weights)
        return [p.data_ptr() for p in weights]

    def on_train_start(self):
        self.first = self.addresses()

    def training_step(self, inputs, index):
        see("addresses", (len(set(self.addresses())), self.addresses() == self.first))
        return self.error(inputs)


@pytest.mark.parametrize("size", [1, 2])
def test_addresses_are_distinct_and_last(ranks, size):
    offloaded = CROWDED | {"offload_parameters": "cpu"}
    assert_matches_ddp(ranks(size), KnowsWeightsByAddress.main, offloaded, ON_DEVICE)


def _through(pointer):
    return ctypes.c_float.from_address(pointer).value


@needs_host_memory
def test_all_pointers_of_a_pass_are_good_at_once_and_show_the_latest_values():
    module = nn.ParameterList(torch.full((3,), float(number)) for number in range(40))
    with sharded(module) as run, run.passes.forward((), training=False):
        module[5].data_ptr()
        module[5].data.neg_()
        addresses = [weight.detach().data_ptr() for weight in module]
        assert list(map(_through, addresses)) == [number * (-1 if number == 5 else 1) for number in range(40)]


@needs_host_memory
def test_copies_do_not_pile_up_and_give_their_pages_back():
    module, process = nn.ParameterList([torch.ones(1 << 23)]), psutil.Process()
    with sharded(module):
        for _ in range(3):
            module[0].data.add_(1).data_ptr()
        assert len(pointers._kept) == 1
        before = process.memory_info().rss
        pointers.release_copies()
        assert before - process.memory_info().rss > 0.9 * module[0].nbytes


@needs_host_memory
def test_a_copy_that_the_host_has_no_room_for_is_refused_with_the_way_out():
    module = nn.ParameterList([torch.ones(1 << 21)])
    with sharded(module):
        with patch.object(machine, "free_host_bytes", lambda: 1 << 23), pytest.raises(MemoryError, match="--format hf"):
            module[0].data_ptr()
        assert _through(module[0].data_ptr()) == 1


def test_a_device_without_pages_keeps_few_copies_and_every_identity():
    module = nn.ParameterList(torch.full((3,), float(number)) for number in range(40))
    with patch.multiple(pointers, _has_pages=lambda _: False, _MOST_KEPT_BYTES=0), sharded(module):
        first, again = ([weight.data_ptr() for weight in module] for _ in range(2))
        assert first == again and len({*first, *again}) == 40 and len(pointers._kept) == 16
        assert all(start + 12 <= end for start, end in zip(sorted(first), sorted(first)[1:], strict=False))
        assert ON_GPU or _through(module[7].data[1:].data_ptr()) == 7
