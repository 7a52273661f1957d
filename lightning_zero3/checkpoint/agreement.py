"""Raises one rank's I/O error on every rank, so that the ranks stay in step if the error is caught."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

Exchange = Callable[
    [str, Any], list[Any]
]  # Like `World.exchange`: takes a label and this rank's value, and returns every rank's value.

SAVING = "the saving of a checkpoint"
_KINDS = (FileNotFoundError, OSError, pickle.UnpicklingError, ValueError, TypeError, KeyError, MemoryError)


def alone(what: str, value: Any) -> list[Any]:
    """The `Exchange` of a process that has no peers."""
    return [value]


@contextmanager
def failing_together(exchange: Exchange, what: str) -> Iterator[None]:
    """If the block raises on any rank, raise the same kind of error on all. Collective, at the end of the block."""
    try:
        yield
    except Exception as error:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        number = error.errno if isinstance(error, OSError) else None
        with suppress(RuntimeError, TimeoutError):  # If the others are gone too, this error is still the one to show.
            exchange(what, (kind, number, str(error).removeprefix(f"[Errno {number}] ")))
        raise
    for rank, failure in enumerate(exchange(what, None)):
        if failure is not None:
            kind, number, cause = failure
            message = f"Rank {rank} failed in {what}: {cause}"
            raise OSError(number, message) if number else kind(message)
