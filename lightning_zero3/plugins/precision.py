"""Lightning's precision plugins, with backward and clipping made to work on shards."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_zero3.compat.loss_scale import LossScaler
from lightning_zero3.engine.options import read_choice
from lightning_zero3.engine.run import Run
from lightning_zero3.optim import clipping


class Zero3Precision(Precision):
    """The precision plugin of `Zero3Strategy`, which makes one from `Trainer(precision=...)` by itself.

    Each name means what it means in Lightning, and the instance is also one of Lightning's class for that name.

    Args:
        precision: "32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed" or "16-true".
        scaler: For "16-mixed" only: a loss scaler to use instead of the default one.
    """

    def __new__(cls, precision: str = "32-true", *args: Any, **kwargs: Any) -> "Zero3Precision":
        return super().__new__(read_choice("precision", precision, _CLASSES) if cls is Zero3Precision else cls)

    def __init__(self, precision: str = "32-true", scaler: torch.amp.GradScaler | None = None) -> None:
        if type(self) not in _CLASSES.values():
            raise TypeError("`Zero3Precision` cannot be subclassed: it picks its class from the name of the precision.")
        name: Any = precision.strip().lower()
        if scaler is not None and name != "16-mixed":
            raise ValueError(f'Only "16-mixed" uses a loss scaler, but `scaler` was given with {precision!r}.')
        self.precision, self.scaler = name, scaler
        self._run: Run | None = None
        if isinstance(self, HalfPrecision):
            HalfPrecision.__init__(self, name)

    @override
    def backward(self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        with self._running().passes.backward():  # `on_after_backward` sees the reduction's result.
            super().backward(tensor, model, optimizer, *args, **kwargs)

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        clipping.start_clipping_by_norm(self._running().hooks, self._to_clip(optimizer), clip_val)

    @override
    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        clipping.clip_by_value(self._running().hooks, self._to_clip(optimizer), clip_val)

    @override
    def teardown(self) -> None:
        self._run = None

    def _to_clip(self, optimizer: Optimizer) -> Iterator[Tensor]:
        if isinstance(self.scaler, LossScaler):  # A DeepSpeed program does not know that its loss is scaled.
            self.scaler.unscale_(optimizer)
        return self.main_params(optimizer)

    def _running(self) -> Run:
        if self._run is None:
            raise RuntimeError('`Zero3Precision` only works inside a Trainer run with `strategy="zero3_offload"`.')
        return self._run


class _Half(Zero3Precision, HalfPrecision):
    pass


class _Double(Zero3Precision, DoublePrecision):
    pass


class _Mixed(Zero3Precision, MixedPrecision):
    # Lightning keeps a plugin's state under the name of its class. DDP's name lets the loss scale pass either way.

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if type(self).__qualname__ in checkpoint:
            checkpoint[MixedPrecision.__qualname__] = checkpoint.pop(type(self).__qualname__)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if MixedPrecision.__qualname__ in checkpoint:
            self.load_state_dict(checkpoint[MixedPrecision.__qualname__])


class _ScaledHalf(_Half, _Mixed):
    """16-bit weights with a loss scaler, as a DeepSpeed config asks for."""

    def __init__(self, precision: str, scaler: Any) -> None:
        HalfPrecision.__init__(self, precision)  # type: ignore[arg-type]
        self.scaler, self._run = scaler, None


_CLASSES: dict[str, type[Zero3Precision]] = {
    "32-true": Zero3Precision,
    "64-true": _Double,
    "bf16-mixed": _Mixed,
    "bf16-true": _Half,
    "16-mixed": _Mixed,
    "16-true": _Half,
}


def converted(plugin: Precision, device_type: str | None) -> Zero3Precision:
    """Return our plugin in the place of a stock one, made ready for the accelerator if that is known."""
    if not isinstance(plugin, Zero3Precision):
        if type(plugin) not in (Precision, DoublePrecision, HalfPrecision, MixedPrecision):
            raise TypeError(
                f"`Zero3Strategy` cannot use the precision plugin {type(plugin).__name__}, because it has to run "
                f"backward and clipping itself. Pass `Trainer(precision=...)` one of {', '.join(map(repr, _CLASSES))}."
            )
        # Given an accelerator object, Lightning builds its plugin, and the scaler in it, for CUDA regardless.
        for_this_device = device_type in (None, getattr(plugin, "device", None))
        plugin = Zero3Precision(plugin.precision, getattr(plugin, "scaler", None) if for_this_device else None)
    if type(plugin) is _Mixed and device_type is not None:
        MixedPrecision.__init__(plugin, plugin.precision, device_type, plugin.scaler)  # type: ignore[arg-type]
    return plugin


def with_scaler(precision: str, scaler: Any) -> Zero3Precision:
    is_scaled_half = scaler is not None and precision != "16-mixed"
    return _ScaledHalf(precision, scaler) if is_scaled_half else Zero3Precision(precision, scaler)


def connect(plugin: Precision, run: Run) -> None:
    assert isinstance(plugin, Zero3Precision)
    plugin._run = run
