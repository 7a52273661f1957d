"""Makes transformers' `from_pretrained` hold no more than the weight that it is loading."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from torch import nn


@contextmanager
def loading_one_at_a_time() -> Iterator[None]:
    """It would load ahead on threads, and with a `device_map` first allocate the whole model's size on the GPU."""

    def skip_warm_up(*_: object) -> None:
        loader = sys.modules.get("transformers.modeling_utils")
        if getattr(loader, "caching_allocator_warmup", _do_nothing) is not _do_nothing:
            changes.enter_context(patch.object(loader, "caching_allocator_warmup", _do_nothing))

    # The library may be imported within the block. It makes an empty model before it loads anything.
    with (
        _environment_default("HF_DEACTIVATE_ASYNC_LOAD", "1"),
        ExitStack() as changes,
        nn.modules.module.register_module_parameter_registration_hook(skip_warm_up),
    ):
        yield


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
