"""DeepSpeed's loss scaling, behind the methods of `torch.amp.GradScaler` that Lightning calls.

torch's own class refuses fp16 gradients, and has neither hysteresis nor a minimum scale.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_zero3.tensor.sharded import ShardedTensor
from lightning_zero3.tensor.source import GradientBacking


@dataclass(frozen=True)
class Scaling:
    """The settings of loss scaling, named as in the config's `fp16` block."""

    loss_scale: float = 0.0  # Zero for a dynamic one.
    initial_scale_power: int = 16
    loss_scale_window: int = 1000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: float = 1.0


class LossScaler:
    def __init__(self, scaling: Scaling) -> None:
        self._scaling = scaling
        self._scale = scaling.loss_scale or 2.0**scaling.initial_scale_power
        self._hysteresis = scaling.hysteresis  # How many more overflows it takes to lower the scale.
        self._clean_steps = 0  # Since the last overflow or growth.
        # For each optimizer unscaled since the last update. Keyed by its groups, which its wrappers share.
        self._is_finite: dict[int, bool] = {}

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self._scale

    def unscale_(self, optimizer: Optimizer) -> None:
        """Unscale the gradients and note if they are finite. Sharded ones only get a pending factor. Collective."""
        if id(optimizer.param_groups) in self._is_finite:
            return
        backings, is_finite = [], True
        for grad in (parameter.grad for group in optimizer.param_groups for parameter in group["params"]):
            if isinstance(grad, ShardedTensor) and isinstance(backing := grad.zero3_source.backing, GradientBacking):
                backings.append(backing)
            elif grad is not None:
                is_finite &= bool(grad.detach().div_(self._scale).to_dense().isfinite().all())
        if backings:
            is_finite &= backings[0].unscale(backings, 1 / self._scale)
        self._is_finite[id(optimizer.param_groups)] = is_finite

    def step(self, optimizer: Optimizer, **kwargs: Any) -> Any:
        self.unscale_(optimizer)
        return optimizer.step(**kwargs) if self._is_finite[id(optimizer.param_groups)] else None

    def update(self) -> None:
        overflowed, self._is_finite = not all(self._is_finite.values()), {}
        self.count_step(overflowed)

    def count_step(self, overflowed: bool) -> None:
        scaling = self._scaling
        if scaling.loss_scale:
            return
        if not overflowed:
            grows = self._clean_steps >= scaling.loss_scale_window
            if grows or scaling.consecutive_hysteresis:
                self._hysteresis = scaling.hysteresis
            self._scale, self._clean_steps = (self._scale * 2, 1) if grows else (self._scale, self._clean_steps + 1)
            return
        self._clean_steps = 0
        if self._hysteresis > 1:
            self._hysteresis -= 1
        elif self._scale > scaling.min_loss_scale:
            self._scale = max(self._scale / 2, scaling.min_loss_scale)
        else:
            raise FloatingPointError(
                f"The gradients are not finite even at `min_loss_scale` ({scaling.min_loss_scale:g}), so the run has "
                'diverged or does not fit fp16. Lower the learning rate, or use `precision="bf16-true"`.'
            )

    def state_dict(self) -> dict[str, Any]:
        if self._scaling.loss_scale:
            return {}
        return _state(self._scale, self._scaling.loss_scale_window, self._clean_steps, self._hysteresis)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and not self._scaling.loss_scale:
            self._scale, self._clean_steps = state["scale"], state.get("clean_steps", state["_growth_tracker"])
            self._hysteresis = state.get("hysteresis", self._scaling.hysteresis)


def saved_state(scaler: Any) -> dict[str, Any]:
    """Convert DeepSpeed's saved `DynamicLossScaler` to our state dict."""
    window, since_overflow = scaler.scale_window, scaler.cur_iter - scaler.last_overflow_iter - 1
    clean_steps = since_overflow and (since_overflow - 1) % window + 1
    return _state(float(scaler.cur_scale), window, clean_steps, scaler.cur_hysteresis)


def _state(scale: float, window: int, clean_steps: int, hysteresis: int) -> dict[str, Any]:
    """Build a state dict that also has `GradScaler`'s keys, so that either scaler can load it."""
    torchs = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": window}
    ours = {"clean_steps": clean_steps, "hysteresis": hysteresis}
    return {"scale": scale, "_growth_tracker": min(clean_steps, window - 1), **torchs, **ours}
