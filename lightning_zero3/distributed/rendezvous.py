"""The key-value store through which the ranks found each other. It lives in rank 0, which may be gone or frozen."""

import threading
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from lightning_zero3.torch_private import collectives

_PATIENCE_S = 1.0


class Rendezvous:
    """A request to a frozen store never returns, so each runs on a thread that can be left behind."""

    def __init__(self) -> None:
        self._left_behind: threading.Thread | None = None

    def get(self, key: str) -> str | None:
        """Return None if the key is not set, or the store does not answer."""
        return self._ask(lambda store: store.get(key).decode() if store.check([key]) else None)

    def set(self, key: str, value: str) -> None:
        self._ask(lambda store: store.set(key, value), insist=True)

    def set_once(self, key: str, value: str) -> None:
        self._ask(lambda store: store.compare_set(key, "", value).decode(), insist=True)

    def _ask(self, request: Callable[[dist.Store], str | None], insist: bool = False) -> str | None:
        if not insist and self._left_behind is not None and self._left_behind.is_alive():
            return None
        answers: list[str | None] = []

        def run() -> None:
            with suppress(RuntimeError, ValueError):  # The store, or the default group, has ended.
                answers.append(request(collectives.rendezvous_store()))

        thread = threading.Thread(target=run, name="zero3-rendezvous", daemon=True)
        thread.start()
        thread.join(_PATIENCE_S)
        if thread.is_alive():
            self._left_behind = thread
        return answers[0] if answers else None
