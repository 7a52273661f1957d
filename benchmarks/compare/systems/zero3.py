"""This strategy, as a user runs it: a model built in `configure_model`, and the user's own optimizer."""

import os
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.compare import workload
from benchmarks.compare.jobs import ROWS, Job
from benchmarks.compare.recorder import Recorder
from lightning_zero3 import Zero3Strategy


def train(job: Job, recorder: Recorder) -> None:
    workload.fit(LanguageModel(job, recorder), strategy_for(job))


def strategy_for(job: Job) -> Zero3Strategy | str:
    options = ROWS[job.row][1] | job.options
    return Zero3Strategy(**options) if options else "zero3_offload"


class LanguageModel(workload.LanguageModel):
    def setup(self, stage: str) -> None:
        self._began_s = time.time()

    def on_train_start(self) -> None:
        self.recorder.details = self.details
        with suppress(ImportError, AttributeError):  # Another version still runs, with its norms "not seen".
            self._listen_to_norms()

    def _listen_to_norms(self) -> None:
        """No public name gives the norm that clipping takes. Reading `p.grad` for one would fetch every gradient."""
        clipping = import_module("lightning_zero3.optim.clipping")
        if factor_for := getattr(clipping, "factor_for", None):  # Older versions return the norm instead.
            clipping.factor_for = lambda norm, limit: self.recorder.add_norm(norm) or factor_for(norm, limit)
            return
        clip = clipping.clip_by_norm

        def listening(*args: Any, **kwargs: Any) -> float:
            self.recorder.add_norm(norm := clip(*args, **kwargs))
            return norm

        clipping.clip_by_norm = listening

    def details(self) -> dict[str, Any]:
        kernels = Path(os.environ.get("TRITON_CACHE_DIR", Path.home() / ".triton" / "cache"))
        return {
            "memory_usage": self.trainer.strategy.memory_usage(),
            "config": ROWS[self.job.row][1] | self.job.options,
            "compiled": kernels.exists() and kernels.stat().st_mtime > self._began_s,
        }
