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
from lightning_zero3.engine.engine import Engine
from lightning_zero3.ops.master import master_dtype
from lightning_zero3.optim import unfused
from lightning_zero3.plugins.lightning_private import around_swaps, averaged_model, averaging_on
from lightning_zero3.plugins.wrapping import running_within
from lightning_zero3.shards.store import ShardStore
from lightning_zero3.storage.tiers import HOST
from lightning_zero3.tensor.sharded import ShardedTensor, become

Averager = WeightAveraging | StochasticWeightAveraging


@contextmanager
def averages_off_the_device(trainer: Trainer, engine: Engine) -> Iterator[None]:
    """Keep the averages off the device, from before the callbacks' `setup` to the end of the run."""
    with ExitStack() as stack:
        for callback in _averagers(trainer):
            if isinstance(callback, WeightAveraging):
                copying = partial(_copying, callback, engine, trainer.default_root_dir, stack)
                stack.enter_context(running_within(callback, "setup", copying))
                stack.enter_context(around_swaps(callback, partial(_showing_masters, engine)))
                stack.enter_context(running_within(callback, "on_load_checkpoint", MappedPages))
            else:  # It would move the copy to its `device` in mid-run.
                stack.enter_context(averaging_on(callback, None))
        yield


def shard_averages(trainer: Trainer, store: ShardStore) -> None:
    """Shard each averaged model. Call it before the module is sharded, which unshards all others. Collective."""
    world = store.world
    for callback in _averagers(trainer):
        if (average := averaged_model(callback)) is None:
            continue
        rank_zero_info(f"lightning-zero3 keeps {type(callback).__name__}'s average with the optimizer's state.")
        for name, parameter in average.named_parameters():
            values = parameter.detach().to(HOST, master_dtype(parameter.dtype), copy=True).contiguous()
            with world.channel.lock:  # As the weights themselves, it starts from rank 0's values.
                world.exchange(what := f"the average of {name}")
                world.channel.broadcast(values.view(-1), what)
            if isinstance(parameter, ShardedTensor):
                parameter.zero3_binding = None
            become(parameter, unfused.shard(store, values, what))
        average.to(store.device)  # Only the module's buffers move.


def _averagers(trainer: Trainer) -> list[Averager]:
    return [callback for callback in trainer.callbacks if isinstance(callback, Averager)]  # type: ignore[attr-defined]


@contextmanager
def _copying(callback: WeightAveraging, engine: Engine, root_folder: str, run: ExitStack) -> Iterator[None]:
    """Shard the model as the callback builds it: it calls `configure_model` by itself."""
    with averaging_on(callback, HOST), engine.building(root_folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*WeightAveraging doesn't support sharding")
        yield
    if (average := averaged_model(callback)) is not None:
        run.enter_context(running_within(average, "update_parameters", partial(_showing_masters, engine)))


def _showing_masters(engine: Engine) -> AbstractContextManager[None]:
    """Make parameters read and write as fp32 masters. Swapping 16-bit values to validate would lose the low bits."""
    return unfused.showing_masters(engine.run.model.bound if engine.run else ())
