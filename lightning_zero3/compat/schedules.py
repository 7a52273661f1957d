"""The five learning-rate schedules that a DeepSpeed config can name.

Each is a function of one counter, which is -1 for the first step and is their whole state, under DeepSpeed's key.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

PerGroup = float | Sequence[float]

_ONE_CYCLE_BETA2 = 0.99  # DeepSpeed's OneCycle overwrites the optimizer's.


class _Schedule(LRScheduler):
    """Subclasses `LRScheduler` only so that Lightning accepts it. Its constructor is skipped: it would take a step."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer, self.last_batch_iteration = optimizer, last_batch_iteration
        if last_batch_iteration == -1:
            self._apply()

    def step(self, epoch: int | None = None) -> None:
        self.last_batch_iteration = self.last_batch_iteration + 1 if epoch is None else epoch
        self._apply()

    def get_lr(self) -> list[Any]:
        return self._rates(self.last_batch_iteration)

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "last_batch_iteration" not in state_dict:
            raise ValueError(f"The checkpoint's scheduler is not one of DeepSpeed's, such as {type(self).__name__}.")
        self.last_batch_iteration = state_dict["last_batch_iteration"]
        self._apply()  # The optimizer's state may not have been loaded.

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates(self.last_batch_iteration), strict=False):
            group["lr"] = rate

    def _rates(self, count: int) -> list[float]:
        raise NotImplementedError


class _Warmup:
    def __init__(self, steps: int, kind: str) -> None:
        if _require_positive("warmup_num_steps", steps) % 1:
            raise ValueError(f"`warmup_num_steps` must be a whole number of steps, not a share, but is {steps!r}.")
        if str(kind).lower() not in ("log", "linear"):
            raise ValueError(f"`warmup_type` must be 'log' or 'linear', but is {kind!r}.")
        self.steps, self._is_linear = max(2, steps), kind.lower() == "linear"

    def share(self, count: int) -> float:
        """Return the warm-up's progress, from 0 (for the first two steps) to 1."""
        count = max(count, 0)
        return min(1.0, count / self.steps if self._is_linear else math.log(count + 1, self.steps))


class WarmupLR(_Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._warmup = _Warmup(warmup_num_steps, warmup_type)
        self._lows = _per_group(optimizer, "warmup_min_lr", warmup_min_lr)
        self._highs = _per_group(optimizer, "warmup_max_lr", warmup_max_lr)
        super().__init__(optimizer, last_batch_iteration)

    def _rates(self, count: int) -> list[float]:
        return _between(self._lows, self._highs, self._share(count))

    def _share(self, count: int) -> float:
        return self._warmup.share(count)


class WarmupDecayLR(WarmupLR):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._total = _require_positive("total_num_steps", total_num_steps)
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type, last_batch_iteration)

    def _share(self, count: int) -> float:
        if count < self._warmup.steps:
            return self._warmup.share(count)
        return max(0, self._total - count) / max(1, self._total - self._warmup.steps)


class WarmupCosineLR(_Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self._warmup = _Warmup(warmup_num_steps, warmup_type)
        self._total = _require_positive("total_num_steps", total_num_steps)
        self._first, self._last = warmup_min_ratio, cos_min_ratio
        self._peaks = _per_group(optimizer, "lr", None)
        super().__init__(optimizer, last_batch_iteration)

    def _rates(self, count: int) -> list[float]:
        if count < self._warmup.steps:
            least, share = self._first if count >= 0 else 0.0, self._warmup.share(count)
        else:
            progress = min(1, (count + 1 - self._warmup.steps) / max(1, self._total - self._warmup.steps))
            least, share = self._last, (1 + math.cos(math.pi * progress)) / 2
        return _between([peak * least for peak in self._peaks], self._peaks, share)


class OneCycle(_Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        self._up = _require_positive("cycle_first_step_size", cycle_first_step_size)
        self._down = self._up if cycle_second_step_size is None else cycle_second_step_size
        if self._down < 0:
            raise ValueError(f"`cycle_second_step_size` must not be negative, but is {self._down!r}.")
        self._stairs_up = cycle_first_stair_count
        self._stairs_down = self._stairs_up if cycle_second_stair_count is None else cycle_second_stair_count
        self._lows = _per_group(optimizer, "cycle_min_lr", cycle_min_lr)
        self._highs = _per_group(optimizer, "cycle_max_lr", cycle_max_lr)
        self._low_betas = _per_group(optimizer, "cycle_min_mom", cycle_min_mom)
        self._high_betas = _per_group(optimizer, "cycle_max_mom", cycle_max_mom)
        self._decay_steps, self._rate_decay, self._beta_decay = decay_step_size, decay_lr_rate, decay_mom_rate
        self._cycles_betas = cycle_momentum and "betas" in optimizer.defaults
        super().__init__(optimizer, last_batch_iteration)

    def _apply(self) -> None:
        super()._apply()
        if self._cycles_betas:
            for group, beta1 in zip(self.optimizer.param_groups, self._betas(self.last_batch_iteration), strict=False):
                group["betas"] = beta1, _ONE_CYCLE_BETA2

    def _rates(self, count: int) -> list[float]:
        lows = [low / (1 + self._rate_decay * self._decayed(count)) for low in self._lows]
        return _between(lows, self._highs, self._height(count))

    def _betas(self, count: int) -> list[float]:
        if count < 0:  # DeepSpeed starts at the low end, and jumps to the high one after a step.
            return self._low_betas
        highs = [high * (1 + self._beta_decay * self._decayed(count)) for high in self._high_betas]
        return _between(highs, self._low_betas, self._height(count))

    def _height(self, count: int) -> float:
        """Return how far the rate is from its low (0) to its peak (1) within the cycle."""
        if (left := self._up + self._down - (count + 1)) <= 0:
            return 0.0
        steps, length, stairs = (
            (count + 1, self._up, self._stairs_up) if count < self._up else (left, self._down, self._stairs_down)
        )
        return steps * stairs // length / stairs if stairs > 0 else steps / length

    def _decayed(self, count: int) -> float:
        """Return the steps since the cycle ended, in units of `decay_step_size`."""
        return max(0, count + 1 - self._up - self._down) / self._decay_steps if self._decay_steps else 0.0


class LRRangeTest(_Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        self._lows = _per_group(optimizer, "lr_range_test_min_lr", lr_range_test_min_lr)
        self._length = _require_positive("lr_range_test_step_size", lr_range_test_step_size)
        self._growth, self._has_stairs = lr_range_test_step_rate, lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def _rates(self, count: int) -> list[float]:
        intervals = (count + 1) // self._length if self._has_stairs else (count + 1) / self._length
        return [low * (1 + self._growth * intervals) for low in self._lows]


SCHEDULES: tuple[type[LRScheduler], ...] = (WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle, LRRangeTest)


def _per_group(optimizer: Optimizer, name: str, value: PerGroup | None) -> list[float]:
    """Return a value for each group. None means its own rate, kept as `initial_lr` in case the optimizer is reused."""
    groups = optimizer.param_groups
    if value is None:
        return [float(group.setdefault("initial_lr", group["lr"])) for group in groups]
    if isinstance(value, Sequence) and len(value) != len(groups):
        raise ValueError(f"`{name}` must be a number, or one for each of the {len(groups)} groups, but is {value!r}.")
    return list(value) if isinstance(value, Sequence) else [value] * len(groups)


def _between(starts: Sequence[float], ends: Sequence[float], share: float) -> list[float]:
    return [start + (end - start) * share for start, end in zip(starts, ends, strict=True)]


def _require_positive(name: str, value: int) -> int:
    if not value > 0:
        raise ValueError(f"`{name}` must be positive, but is {value!r}.")
    return value
