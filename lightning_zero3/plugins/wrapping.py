"""Context managers that patch an attribute or method of an object for the length of a block."""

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
def overriding(owner: object, method: str, function: Callable[..., Any]) -> Iterator[None]:
    """Replace an object's method for the block. Unlike `setting`, it leaves no bound method for a copy to share."""
    own, was_set = getattr(owner, method), method in vars(owner)
    setattr(owner, method, function)
    try:
        yield
    finally:
        setattr(owner, method, own) if was_set else delattr(owner, method)


def running_within(
    owner: object, method: str, context: Callable[[], AbstractContextManager[Any]]
) -> AbstractContextManager[None]:
    """Have each call of one object's method run in a new `context()`."""
    own = getattr(owner, method)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context():
            return own(*args, **kwargs)

    return overriding(owner, method, wrapper)
