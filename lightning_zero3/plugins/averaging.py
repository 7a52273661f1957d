"""Shards the second model that `WeightAveraging` and `StochasticWeightAveraging` keep, like optimizer state.

Their arithmetic runs as it is, on sharded tensors. They only have to be kept from putting their copy on the GPU.
An average of 16-bit weights is kept in fp32, like their masters.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities import rank_zero_info

from lightning_zero3.checkpoint.pages import MappedPages
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.optim import unfused
from lightning_zero3.partition.partitioner import Partitioner
from lightning_zero3.partition.plane import HOST
from lightning_zero3.partition.tensor import ShardedTensor, become
from lightning_zero3.plugins.engine import Engine
from lightning_zero3.plugins.wrapping import running_within, setting

Averager = WeightAveraging | StochasticWeightAveraging


@contextmanager
def averages_off_the_device(trainer: Trainer, engine: Engine) -> Iterator[None]:
    """From before the callbacks' `setup` to the end of the run."""
    with ExitStack() as stack:
        for callback in _averagers(trainer):
            if isinstance(callback, WeightAveraging):
                stack.enter_context(running_within(callback, "setup", partial(_copying, callback, engine, stack)))
                stack.enter_context(running_within(callback, "_swap_models", partial(_showing_masters, engine)))
                stack.enter_context(running_within(callback, "on_load_checkpoint", MappedPages))
            else:  # It would move the copy to its `device` in mid-run.
                stack.enter_context(setting(callback, _device=None))
        yield


def shard_averages(trainer: Trainer, partitioner: Partitioner) -> None:
    """Call before the module is sharded, at which any other parameter becomes whole again. Collective."""
    team = partitioner.team
    for callback in _averagers(trainer):
        if (average := callback._average_model) is None:
            continue
        rank_zero_info(f"lightning-zero3 keeps {type(callback).__name__}'s average with the optimizer's state.")
        for name, parameter in average.named_parameters():
            values = parameter.detach().to(HOST, master_dtype(parameter.dtype), copy=True).contiguous()
            with team.attending:  # As the weights themselves, it starts from rank 0's values.
                team.meet(what := f"the average of {name}")
                team.broadcast(values.view(-1), what)
            if isinstance(parameter, ShardedTensor):
                parameter.zero3_binding = None
            become(parameter, unfused.shard(partitioner, values, what))
        average.to(partitioner.device)  # Only buffers move.


def _averagers(trainer: Trainer) -> list[Averager]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Averager)]  # type: ignore[attr-defined]


@contextmanager
def _copying(callback: WeightAveraging, engine: Engine, run: ExitStack) -> Iterator[None]:
    """It calls `configure_model` by itself, and warns that this will not be sharded."""
    with setting(callback, _device=HOST), engine.building(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*WeightAveraging doesn't support sharding")
        yield
    if (average := callback._average_model) is not None:
        run.enter_context(running_within(average, "update_parameters", partial(_showing_masters, engine)))


def _showing_masters(engine: Engine) -> AbstractContextManager[None]:
    """Or the swap of 16-bit values for each validation would wipe out the rest of the masters."""
    return unfused.showing_masters(engine.partitioner.bound if engine.partitioner else ())
