"""A misspelt argument of ours gets the nearest right one in its error, from Python and from LightningCLI."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, TypeVar

from lightning.pytorch.cli import LightningArgumentParser

from lightning_zero3.plugins.options import did_you_mean

F = TypeVar("F", bound=Callable[..., None])

# What jsonargparse 4.54 says of a key in a file, and of a flag.
_REFUSAL = re.compile(r"Option '([^'\n]+)' is not accepted|[Uu]nrecognized arguments: --([\w-]+)")
_HINT = "Did you mean "


def naming_the_nearest(constructor: F) -> F:
    names = list(inspect.signature(constructor).parameters)[1:]
    _explain_in_the_cli(constructor.__qualname__.partition(".")[0], names)

    @wraps(constructor)
    def construct(self: object, *args: Any, **kwargs: Any) -> None:
        for key in kwargs.keys() - names:
            raise TypeError(f"`{type(self).__name__}` has no argument {key!r}.{did_you_mean(key, names)}")
        constructor(self, *args, **kwargs)

    return construct  # type: ignore[return-value]


def _explain_in_the_cli(class_name: str, names: list[str]) -> None:
    """The parser refuses the key before we are called, and has no hook. So its errors about our class are extended."""
    report = LightningArgumentParser.error

    @wraps(report)
    def error(parser: LightningArgumentParser, message: str, *args: Any, **kwargs: Any) -> NoReturn:
        refusal = _REFUSAL.search(message)
        if refusal and class_name in message and _HINT not in message:
            message += did_you_mean(refusal[1] or refusal[2], names).replace(" ", "\n", 1)
        report(parser, message, *args, **kwargs)

    LightningArgumentParser.error = error  # type: ignore[assignment, method-assign]
