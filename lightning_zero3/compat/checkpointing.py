"""Stands in for `deepspeed.checkpointing`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.utils.checkpoint

__all__ = ["checkpoint"]


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, and call it again in backward instead of keeping its activations."""
    return torch.utils.checkpoint.checkpoint(partial(function, **kwargs), *args, use_reentrant=False)
