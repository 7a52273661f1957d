"""Changes to objects of Lightning's or the user's, which last as long as a block."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def setting(owner: object, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextmanager
def running_within(owner: object, method: str, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Have each call of one object's method run in a new `context()`."""
    own, was_set = getattr(owner, method), method in vars(owner)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context():
            return own(*args, **kwargs)

    setattr(owner, method, wrapper)
    try:
        yield
    finally:
        setattr(owner, method, own) if was_set else delattr(owner, method)
