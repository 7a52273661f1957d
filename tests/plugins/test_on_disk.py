"""With state or weights on disk, training gives the same numbers, and a disk that fails says so."""

import errno
import os
import tempfile
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_zero3.plugins import strategy
from lightning_zero3.storage.volume import Volume
from tests.support.cards import Card, RestlessCard
from tests.support.optimizers import OPTIMIZERS, fit
from tests.support.oracle import OFFLOADED, Program, assert_matches_ddp, assert_same, make_trainer, observe, see
from tests.support.planning import ALL_BYTES, Deep, HookTakesMore, TenSteps, assert_moved_both_ways, buffers, run

FOLDER = tempfile.gettempdir()
ON_DISK = {"offload_parameters": "nvme", "offload_optimizer": "nvme", "nvme_path": FOLDER, "chunk_size": 512}
NO_HOST = {"host_memory": 0}  # Then gradients are on disk too.


@pytest.mark.parametrize("name", ["one group fused and one not", "rmsprop", "adafactor"])
def test_any_optimizer_matches_ddp(ranks, name):
    settings = {"gradient_clip_val": 0.4, "accumulate_grad_batches": 2, "max_epochs": 1, "delays": True}
    assert_matches_ddp(ranks(2), partial(fit, OPTIMIZERS[name]), ON_DISK, ON_DISK | NO_HOST, **settings)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "bf16-mixed", "64-true"])
def test_any_mixture_of_tiers_gives_the_bits_of_the_host(ranks, precision):
    main, settings = partial(fit, OPTIMIZERS["adam with l2"]), {"precision": precision, "max_epochs": 1}
    wanted = ranks(1).run(observe, main, OFFLOADED, **settings)
    mixtures = [{}, NO_HOST, {"nvme_path": [FOLDER] * 2}]
    mixtures += [{name: tier} for name in OFFLOADED for tier in ("cpu", "none")]
    for mixture in mixtures:
        got = ranks(1).run(observe, main, ON_DISK | mixture, delays=True, **settings)
        assert_same(wanted, got, tolerance=1e-15 if precision == "64-true" else 0)  # torch's own loops round doubles.


class Resumes(Program):
    @classmethod
    def main(cls, trainer):
        (first := trainer(max_epochs=1)).fit(model := cls())
        see("after the run", model(torch.ones(6)))
        first.save_checkpoint(path := f"{first.default_root_dir}/saved.ckpt")
        trainer().fit(cls(), ckpt_path=path)


@pytest.mark.parametrize(("size", "nodes"), [(1, 1), (3, 1), (2, 2)])
def test_a_checkpoint_is_saved_from_disk_and_resumed_into_it(ranks, size, nodes):
    assert_matches_ddp(ranks(size, nodes), Resumes.main, ON_DISK, ON_DISK | {"offload_parameters": "auto"})


def _two_fits(first, second, **settings):
    """With no `second` options, one unbroken fit."""

    def main(trainer):
        (stopped := trainer(max_epochs=1 if second else 2)).fit(model := InOrder())
        if second:
            stopped.save_checkpoint(path := f"{stopped.default_root_dir}/saved.ckpt")
            make_trainer(second, **settings).fit(model := InOrder(), ckpt_path=path)
        see("weights", torch.cat([parameter.flatten() for parameter in model.parameters()]))

    return observe(main, first, **settings)[-1:]


class InOrder(Program):
    def train_dataloader(self):
        return DataLoader(torch.randn(18, 6, generator=torch.Generator().manual_seed(1)), 3)


@pytest.mark.parametrize("form", ["full", "sharded"])
def test_resuming_from_disk_to_disk_or_to_the_host_equals_an_unbroken_run(ranks, form):
    first = ON_DISK | {"state_dict_type": form}
    unbroken = ranks(2).run(_two_fits, first, None, precision="bf16-true")
    for second in (ON_DISK, OFFLOADED):
        assert_same(unbroken, ranks(2).run(_two_fits, first, second, precision="bf16-true"), tolerance=0)


TILES_BYTES = 34 << 16  # The least that staging takes of `host_memory`.


def spilling(host_bytes, size=1):
    working_bytes = 0 if torch.cuda.is_available() else 4 * 1024
    return {"nvme_path": FOLDER, "host_memory": int((host_bytes + size * (TILES_BYTES + working_bytes)) / 0.9)}


def test_auto_puts_on_disk_only_what_overflows(ranks):
    usage = run(ranks(1), Deep, 60_000, spilling(90_000))[0][-1]
    assert buffers(usage, "device") > 30_000 and 85_000 < buffers(usage, "host") <= 90_000
    assert set(usage["disk"]) == {"optimizer state"} and sum(buffers(usage, tier) for tier in usage) == ALL_BYTES
    assert not run(ranks(1), Deep, 60_000, spilling(10**6))[0][-1]["disk"]


@pytest.mark.parametrize("size", [1, 2])
def test_the_device_gives_back_to_disk_when_the_host_is_full(ranks, size):
    usages, _, failures = run(ranks(size), HookTakesMore, 100_000, spilling(50_000, size), Card)
    assert failures and buffers(usages[3], "disk") > buffers(usages[2], "disk")


def test_buffers_may_move_among_three_tiers_at_any_moment(ranks):
    usages, *_ = run(ranks(1), TenSteps, 200_000, spilling(30_000), RestlessCard, accumulate_grad_batches=2)
    assert_moved_both_ways(usages, "device", "host", "disk")


def _folder_told(root, variable):
    told = []
    with patch.object(strategy, "rank_zero_info", told.append), patch.dict(os.environ, ZERO3_NVME_PATH=variable):
        options = {"offload_parameters": "nvme", "offload_optimizer": "nvme"}
        make_trainer(options, default_root_dir=root, max_steps=1).fit(Program())
    return told[0]


def test_without_a_path_the_variable_decides_and_then_the_root_folder(ranks, tmp_path):
    (disk := tmp_path / "my disk").mkdir()
    assert f"is in {disk}" in ranks(1).run(_folder_told, tmp_path / "root", str(disk))[0]
    assert f"is in {tmp_path / 'root'}" in ranks(1).run(_folder_told, tmp_path / "root", "")[0]


class NeverStarts(Program):
    def on_sanity_check_start(self):
        raise AssertionError("Training has started.")


def _fit_on(folders, free_bytes=None):
    options = ON_DISK | {"nvme_path": folders[torch.distributed.get_rank()]}
    with patch.object(Volume, "free_bytes", lambda _: free_bytes or 10**9):
        make_trainer(options).fit(NeverStarts())


@pytest.mark.parametrize(
    ("folder", "free_bytes", "cause"),
    [
        ("/no/such/folder", None, "could not open a file in '/no/such/folder': No such file or directory. Create"),
        ("/proc", None, "could not open a file in '/proc'"),
        (FOLDER, 3000, "on disk (2.0 kB of weights"),
    ],
)
def test_a_disk_that_cannot_serve_is_refused_on_every_rank_before_training(ranks, folder, free_bytes, cause):
    assert all(cause in failure for _, failure in ranks(2).outcomes(_fit_on, [FOLDER, folder], free_bytes))


class FailingQueue:
    def __init__(self, real, fails_writes):
        self.real, self.fails_writes = real, fails_writes

    def transfer(self, segments, is_write):
        return errno.EIO if is_write == self.fails_writes else self.real.transfer(segments, is_write)


class LosesItsDisk(Program):
    fails_writes = True

    def on_before_optimizer_step(self, _):
        if self.global_step == 2 and self.global_rank == self.trainer.world_size - 1:
            volume = self.trainer.strategy._engine.run.store.allocator.disk.volume
            volume._queue = FailingQueue(volume._queue, self.fails_writes)

    def on_before_backward(self, loss):
        assert self.global_step <= 2, "A forward pass has used weights whose update failed."


class CannotRead(LosesItsDisk):
    fails_writes = False


@pytest.mark.parametrize(("size", "program"), [(1, LosesItsDisk), (1, CannotRead), (2, LosesItsDisk)])
def test_an_error_in_mid_run_stops_every_rank_with_its_cause(ranks, size, program):
    for _, failure in ranks(size).outcomes(observe, program.main, ON_DISK, limit_s=60):
        assert "The disk tier could not" in failure.splitlines()[-1] and "Input/output error" in failure
