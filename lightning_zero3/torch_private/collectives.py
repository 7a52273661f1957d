"""The private side of `torch.distributed`."""

import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def wait_for(work: Any) -> None:
    """Wait for the boxed handle that a `c10d` operator returns."""
    if (unboxed := dist.Work.unbox(work)) is not None:  # NCCL gives none to a synchronous call.
        unboxed.wait()


def launched(group: dist.ProcessGroup) -> int:
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def process_groups() -> list[dist.ProcessGroup]:
    """All that this process is a member of."""
    return list(dist.distributed_c10d._world.pg_map)


def all_gather_each(group: dist.ProcessGroup, results: list[Tensor], shards: list[Tensor]) -> Any:
    """Start several all-gathers as one collective, and return its handle."""
    return group.allgather_into_tensor_coalesced(results, shards)


def rendezvous_store() -> dist.Store:
    """The key-value store through which the ranks found each other."""
    return dist.distributed_c10d._get_default_store()


@contextmanager
def default_group_timing_out(timeout: timedelta) -> Iterator[None]:
    """Give the default group's gloo backend, if it has one for the CPU, this timeout for the block."""
    if not dist.is_initialized() or "cpu:gloo" not in dist.get_backend_config():
        yield
        return
    backend = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
    gloo: Any = getattr(backend, "wrapped_pg", backend)  # `TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps it.
    own = gloo.options._timeout
    gloo._set_default_timeout(timeout)
    try:
        yield
    finally:
        gloo._set_default_timeout(own)


@contextmanager
def after_each_wait(is_watched: Callable[[dist.ProcessGroup], bool], then: Callable[[], None]) -> Iterator[None]:
    """Call `then` whenever Python has waited for a collective on a watched group, or has launched a synchronous one."""
    pending: weakref.WeakSet[dist.Work] = weakref.WeakSet()

    def launching(launch: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(launch)
        def watched(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            work = launch(group, *args, **kwargs)
            if is_watched(group):
                then() if work is None else pending.add(work)
            return work

        return watched

    def wait(work: dist.Work, *args: Any, real: Callable[..., bool] = dist.Work.wait, **kwargs: Any) -> bool:
        result = real(work, *args, **kwargs)
        if work in pending:
            then()
        return result

    methods = {name: getattr(dist.ProcessGroup, name) for name in vars(dist.ProcessGroup)}
    changes: dict[tuple[type, str], Any] = {
        (dist.ProcessGroup, name): launching(method)
        for name, method in methods.items()
        if re.search(r"-> \S*Work\b", method.__doc__ or "")  # Their names change from version to version.
    }
    changes[dist.Work, "wait"] = wait
    originals = {(owner, name): vars(owner)[name] for owner, name in changes}
    for (owner, name), method in changes.items():
        setattr(owner, name, method)
    try:
        yield
    finally:
        for (owner, name), method in originals.items():
            setattr(owner, name, method)
