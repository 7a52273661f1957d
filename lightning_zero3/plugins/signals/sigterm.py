"""Has the ranks agree on SIGTERM after each training batch, in the place of Lightning's two broadcasts.

One of those is inside the signal's handler, where it blocks a rank for which the others may wait in another collective.
The other is before each batch. It does not notice a rank that has failed, and swallows gloo's timeout.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from lightning_zero3.distributed.world import World
from lightning_zero3.plugins.lightning_private import (
    around_what_follows_a_batch,
    handling_sigterm_by,
    note_sigterm,
    without_sigterm_broadcasts,
)


@contextmanager
def agreeing_on_sigterm(trainer: Trainer, join_world: Callable[[], World]) -> Iterator[None]:
    """Enter it before Lightning registers its handlers."""

    def handle(number: int, _: object) -> None:
        logging.getLogger(Trainer.__module__).info("Rank %d has received SIGTERM.", trainer.global_rank)
        if not trainer.received_sigterm and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(number)
        note_sigterm(trainer)

    @contextmanager
    def agreeing() -> Iterator[None]:
        if any(join_world().exchange("the end of a training batch", trainer.received_sigterm)):
            note_sigterm(trainer)
        yield

    with (
        handling_sigterm_by(trainer, handle),
        without_sigterm_broadcasts(trainer),
        around_what_follows_a_batch(trainer, agreeing),
    ):
        yield
