"""Options are read as people type them, or refused with the cause."""

import pickle
from datetime import timedelta

import lightning as L
import pytest
from lightning.pytorch.accelerators import CPUAccelerator, MPSAccelerator

from lightning_zero3 import Zero3Strategy
from lightning_zero3.engine.options import read_size, read_timeout


@pytest.mark.parametrize("size", [40 * 10**9, 4e10, "4e10", "4E+10", "40GB", " 40 gb ", "40G", "0.04TB", "40_000 MB"])
def test_a_size_in_any_spelling(size):
    assert read_size("size", size) == 40 * 10**9


def test_binary_units_and_zero():
    assert [read_size("size", size) for size in ("1.5GiB", "64Mi", 0, "0GB")] == [3 << 29, 64 << 20, 0, 0]


def test_choices_ignore_case_and_spaces():
    typed = Zero3Strategy(offload_parameters=" CPU", offload_optimizer="None", fetch="All_Gather", host_memory="Auto")
    assert (
        typed._engine.options
        == Zero3Strategy(offload_parameters="cpu", offload_optimizer="none", fetch="all_gather")._engine.options
    )


@pytest.mark.parametrize("name", ["device_memory", "host_memory"])
def test_a_budget_that_lacks_its_unit_gets_a_warning(name, recwarn):
    for value in (0, "24B", "24GB", 10**9):
        Zero3Strategy(**{name: value})
    assert not recwarn
    with pytest.warns(match=f'`{name}` counts bytes.*"24GB"'):
        Zero3Strategy(**{name: 24})


def test_a_timeout_in_seconds():
    assert read_timeout(90) == read_timeout(timedelta(minutes=1.5))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"offload_parameter": "cpu"}, TypeError, "offload_parameter"),
        ({"offload_parameters": "cpus"}, ValueError, "`offload_parameters` must be one of.*Did you mean 'cpu'"),
        ({"offload_optimizer": True}, ValueError, "`offload_optimizer` must be one of 'auto', 'none', 'cpu'"),
        ({"fetch": "allgather"}, ValueError, "Did you mean 'all_gather'"),
        ({"fetch": "shared", "offload_parameters": "none"}, ValueError, "keeps them on the devices"),
        ({"update_route": "stream"}, ValueError, "Did you mean 'streamed'"),
        ({"update_route": "cpu", "offload_optimizer": "none"}, ValueError, "is for state in host memory"),
        ({"device_memory": "40 gigs"}, ValueError, "`device_memory` must be a number of bytes"),
        ({"device_memory": "1,5GB"}, ValueError, "`device_memory` must be a number of bytes"),
        ({"device_memory": -1}, ValueError, "`device_memory` must be"),
        ({"device_memory": True}, ValueError, "`device_memory` must be"),
        ({"host_memory": float("nan")}, ValueError, "`host_memory` must be"),
        ({"host_memory": "1e999999999"}, ValueError, "`host_memory` must be"),
        ({"host_memory": 0.8}, ValueError, "counts bytes"),
        ({"chunk_size": 0}, ValueError, "`chunk_size` must be positive"),
        ({"timeout": 0}, ValueError, "`timeout` must be a positive"),
        ({"timeout": 1e20}, ValueError, "`timeout` must be.*up to 100 years"),
        ({"timeout": timedelta.max}, ValueError, "`timeout` must be"),
        ({"offload_optimizer": "GPU"}, ValueError, "Did you mean 'none'"),
        ({"find_unused_parameters": True}, TypeError, "not needed here"),
        ({"timeout": "soon"}, ValueError, "`timeout` must be a positive"),
        ({"nvme_path": "s3://bucket"}, ValueError, "needs a local folder"),
        ({"nvme_path": []}, ValueError, "needs a local folder"),
        ({"nvme_path": "/mnt", "offload_parameters": "cpu", "offload_optimizer": "cpu"}, ValueError, "no effect"),
        ({"offload_parameters": "nvme", "fetch": "shared"}, ValueError, "they are on disk"),
        ({"offload_optimizer": "nvme", "update_route": "streamed"}, ValueError, "not streamed"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        Zero3Strategy(**options)


def test_the_disk_strategy_has_everything_on_disk():
    named = L.Trainer(strategy="zero3_offload_nvme").strategy
    assert named._engine.options == Zero3Strategy(offload_parameters="nvme", offload_optimizer=" NVMe")._engine.options


def test_another_accelerator_is_refused():
    class Other(MPSAccelerator):
        is_available = staticmethod(lambda: True)
        parse_devices = staticmethod(CPUAccelerator.parse_devices)
        get_parallel_devices = staticmethod(CPUAccelerator.get_parallel_devices)

    with pytest.raises(ValueError, match="runs on CUDA and on the CPU, not with Other"):
        L.Trainer(strategy="zero3_offload", accelerator=Other(), devices=1)


def test_a_trainer_can_be_pickled():
    trainer = pickle.loads(pickle.dumps(L.Trainer(strategy="zero3", accelerator="cpu", precision="bf16-true")))
    assert isinstance(trainer.strategy, Zero3Strategy) and trainer.precision == "bf16-true"
