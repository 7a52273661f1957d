"""A sharded parameter acts as the plain one would, fetches only to read, and never meets its missing storage."""

import copy
import gc
import os
import pickle
import weakref

import pytest
import torch
from torch import nn

from lightning_zero3.model.sharded_model import ShardedModel
from lightning_zero3.shards.reader import ShardReader
from lightning_zero3.storage.tiers import Tier
from lightning_zero3.tensor.sharded import ShardedTensor
from tests.support.ranks import DEVICE
from tests.support.sharding import sharded


@pytest.fixture
def pair():
    """A sharded weight, and a plain one with the same values."""
    layer = nn.Linear(6, 4)
    plain = copy.deepcopy(layer.weight).to(DEVICE).detach().requires_grad_()
    with sharded(layer):
        yield layer.weight, plain


@pytest.fixture
def fetches(monkeypatch):
    """Each fetch's buffer, and a weak reference to its copy."""
    log, real = [], ShardReader.fetch

    def fetch(reader, buffer, *args):
        transfer = real(reader, buffer, *args)
        log.append((buffer, weakref.ref(transfer.result.untyped_storage())))
        return transfer

    monkeypatch.setattr(ShardReader, "fetch", fetch)
    return log


VIEWS = [
    lambda w: w.T,
    lambda w: w[1:, ::2],
    lambda w: w.reshape(2, 12)[1],
    lambda w: w.unbind()[2],
    lambda w: w.chunk(2, 1)[1].unsqueeze(0),
    lambda w: w.diagonal(1),
    lambda w: w.data.t_(),
    lambda w: w.data.unsqueeze_(1),
    lambda w: w.detach().view(torch.int16)[1],
    lambda w: w.to(w.device).contiguous().flatten(),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_fetches_nothing_and_writes_through(pair, fetches, view, mode):
    with mode():
        ours, theirs = map(view, pair)
        assert (ours.shape, ours.stride(), ours.dtype, fetches) == (theirs.shape, theirs.stride(), theirs.dtype, [])
        assert torch.equal(ours, theirs)
        ours.mul_(2), theirs.mul_(2)
    assert torch.equal(*pair)


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w.tolist(),
        lambda w: w.numpy(force=True).tolist(),
        lambda w: f"{w[0, 0]:.3f} {w.detach()}",
        lambda w: repr(w.detach()),
        lambda w: pickle.loads(pickle.dumps(w)).tolist(),
        lambda w: (w.new_ones(2).tolist(), torch.zeros_like(w).shape, len(w), w.is_leaf, w.requires_grad, w.grad),
    ],
)
def test_reads_that_bypass_operators(pair, read):
    assert read(pair[0]) == read(pair[1])


def test_a_cast_is_a_copy(pair):
    ours, theirs = (weight.detach().half() for weight in pair)
    edited = pair[0].detach().double().zero_()
    assert isinstance(ours, ShardedTensor) and torch.equal(*pair) and not edited.any()
    pair[0].data.add_(1)
    assert torch.equal(ours, theirs)


def test_a_result_never_aliases_the_cache():
    layer = nn.Linear(3, 3)
    wanted = layer.weight.tolist()
    with sharded(layer, device_bytes=10**6), torch.inference_mode():
        for result in (nn.functional.dropout(layer.weight, training=False), layer.weight.clone(), layer.weight + 0):
            if not isinstance(result, ShardedTensor):
                result.zero_()
        assert layer.weight.clone().tolist() == wanted


def test_what_would_touch_the_missing_storage_raises(pair):
    weight, plain = pair
    with pytest.raises(RuntimeError, match=r"cannot share the memory of weight.*copy_"):
        plain.data = weight.data
    with pytest.raises(RuntimeError):
        torch.utils.dlpack.to_dlpack(weight.detach())
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy(force=True)[0] = 0
    with pytest.raises(RuntimeError, match="resize"):
        weight.data.resize_(2)


def test_a_forked_child_gets_an_error_instead_of_a_crash():
    with sharded(layer := nn.Linear(1000, 1000), device_bytes=10**8):
        layer.weight.sum()  # Now it is in the cache.
        if (child := os.fork()) == 0:
            try:
                layer.weight.tolist()
            except RuntimeError as error:
                os._exit(7 if "forked process" in str(error) else 1)
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_autograd_keeps_no_copy_and_autocast_fetches_the_high_buffer_alone(fetches):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    with sharded(model, precision="bf16-mixed"), torch.autocast(DEVICE.type, torch.bfloat16):
        loss = model(torch.ones(2, 8, device=DEVICE)).sum()
        assert len(fetches) == 8 and not any(copy() for _, copy in fetches)
        loss.backward()
        assert {buffer.dtype for buffer, _ in fetches} == {torch.bfloat16}


def test_a_write_invalidates_an_old_graph(pair):
    loss = pair[0].square().sum()
    with torch.no_grad():
        pair[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_cache_keeps_to_its_budget_and_prefetches_what_it_learned(fetches):
    layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(12))
    order, inputs = [5, 2, 9, 0, 11, 7, 3, 8], torch.ones(8, device=DEVICE)
    with sharded(layers, device_bytes=2048) as run:
        for _ in range(2):
            run.cache.shrink(0)
            with run.passes.forward(None, training=True):
                misses = 0
                for index in order:
                    fetches.clear()
                    layers[index](inputs)
                    misses += any(f"({index}.weight)" in buffer.name for buffer, _ in fetches)
                    assert 0 < run.cache.nbytes <= 2048
        assert misses == 1


def test_teardown_gives_the_same_objects_back_and_frees_the_shards():
    layer = nn.LSTM(3, 3)
    weight, wanted = layer.weight_ih_l0, layer.weight_ih_l0.tolist()
    with sharded(layer) as run:
        kept, ledger = layer.state_dict()["weight_ih_l0"], run.store.allocator.ledger
    assert layer.weight_ih_l0 is weight and type(weight) is nn.Parameter and vars(weight) == {}
    assert weight.tolist() == kept.tolist() == wanted
    del kept
    gc.collect()
    assert ledger.used[Tier.HOST].total() == 0


def test_a_model_too_large_to_copy_stays_sharded_and_usable(monkeypatch):
    monkeypatch.setattr(ShardedModel, "_has_room_for", lambda *_: False)
    layer = nn.Linear(3, 2)
    plain = copy.deepcopy(layer)
    with sharded(layer):
        pass
    assert isinstance(layer.weight, ShardedTensor)
    for model in (layer, plain):
        model(torch.ones(3)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert layer.weight.tolist() == plain.weight.tolist()
    assert layer.double().to(DEVICE).bias.tolist() == plain.bias.tolist()
