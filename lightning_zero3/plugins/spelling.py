"""Names the nearest right argument in the error for a misspelt one."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from lightning_zero3.engine.options import did_you_mean

F = TypeVar("F", bound=Callable[..., None])


def naming_the_nearest(constructor: F) -> F:
    names = list(inspect.signature(constructor).parameters)[1:]

    @wraps(constructor)
    def construct(self: object, *args: Any, **kwargs: Any) -> None:
        for key in kwargs.keys() - names:
            raise TypeError(f"`{type(self).__name__}` has no argument {key!r}.{did_you_mean(key, names)}")
        constructor(self, *args, **kwargs)

    return construct  # type: ignore[return-value]
