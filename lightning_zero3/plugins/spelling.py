"""Names the nearest right argument in the error for a misspelt one."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from lightning_zero3.engine.options import did_you_mean

F = TypeVar("F", bound=Callable[..., None])

_NOT_NEEDED = """find_unused_parameters static_graph gradient_as_bucket_view bucket_cap_mb auto_wrap_policy
    use_orig_params limit_all_gathers forward_prefetch backward_prefetch"""
_HINTS = {  # For the arguments of Lightning's other strategies, whose nearest spelling would mislead.
    **dict.fromkeys(_NOT_NEEDED.split(), " It is not needed here: remove it."),
    **dict.fromkeys(("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper"), " Gradients are reduced by the strategy."),
    "cpu_offload": " Use `offload_parameters` and `offload_optimizer`.",
    "stage": " Everything is sharded, as in stage 3: remove it.",
}


def naming_the_nearest(constructor: F) -> F:
    names = list(inspect.signature(constructor).parameters)[1:]

    @wraps(constructor)
    def construct(self: object, *args: Any, **kwargs: Any) -> None:
        for key in kwargs.keys() - names:
            hint = _HINTS.get(key) or did_you_mean(key, names)
            raise TypeError(f"`{type(self).__name__}` has no argument {key!r}.{hint}")
        constructor(self, *args, **kwargs)

    return construct  # type: ignore[return-value]
