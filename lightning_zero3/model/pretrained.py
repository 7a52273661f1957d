"""Makes transformers' `from_pretrained` hold only the weight that it is loading, in one order on all ranks."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn

_MAKE_MISSING = "_move_missing_keys_from_meta_to_device"


@contextmanager
def loading_one_at_a_time() -> Iterator[None]:
    """It would load ahead on threads, and with a `device_map` first allocate the whole model's size on the GPU."""

    def adapt_loader(*_: object) -> None:
        loader = sys.modules.get("transformers.modeling_utils")
        if getattr(loader, "caching_allocator_warmup", _do_nothing) is not _do_nothing:
            changes.enter_context(patch.object(loader, "caching_allocator_warmup", _do_nothing))
        model_class = getattr(loader, "PreTrainedModel", None)
        if (make := getattr(model_class, _MAKE_MISSING, None)) and make.__module__ != __name__:
            changes.enter_context(patch.object(model_class, _MAKE_MISSING, _in_order(make)))

    # The library may be imported within the block. It makes an empty model before it loads anything.
    with (
        _environment_default("HF_DEACTIVATE_ASYNC_LOAD", "1"),
        ExitStack() as changes,
        nn.modules.module.register_module_parameter_registration_hook(adapt_loader),
    ):
        yield


def _in_order(make_missing: Callable[..., None]) -> Callable[..., None]:
    """It goes through a set of the names that the files lack, and each process has its own order of strings."""

    def make(model: nn.Module, missing_keys: set[str], *args: Any, **kwargs: Any) -> None:
        for keys in [{key} for key in sorted(missing_keys)] or [missing_keys]:  # It also makes the buffers.
            make_missing(model, keys, *args, **kwargs)

    return make


def _do_nothing(*_: object, **__: object) -> None:
    pass


@contextmanager
def _environment_default(name: str, value: str) -> Iterator[None]:
    was_set = name in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)
