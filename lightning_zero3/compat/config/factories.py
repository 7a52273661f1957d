"""The `optimizer` and `scheduler` blocks: which class each names, and its checked arguments."""

import inspect
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from lightning_zero3 import ops
from lightning_zero3.compat.config import values
from lightning_zero3.compat.config.text import shown
from lightning_zero3.compat.schedules import SCHEDULES

_LACKING = {"muon", "muadam", "muadamw", "musgd", "onebitadam", "zerooneadam", "onebitlamb"}
_NEED_CODE = {"LambdaLR", "MultiplicativeLR", "SequentialLR", "ChainedScheduler", "ReduceLROnPlateau"}
_OF_ONE_VARIANT = ("fp32_optimizer_states", "set_grad_none")
_RATES = ("warmup_max_lr", "cycle_max_lr", "lr_range_test_min_lr", "max_lr")
_TOTALS = ("total_num_steps", "total_steps", "T_max")


@dataclass(frozen=True)
class Factory:
    block: str
    made: type
    arguments: dict[str, Any]
    total: str | None = None  # The argument that takes the Trainer's estimate of all steps.
    auto: dict[str, Any] = field(default_factory=dict)  # The other arguments that are "auto", with their defaults.

    def with_total(self, steps: float) -> "Factory":
        if not 0 < steps < float("inf"):
            raise ValueError(
                f'`{self.block}.params.{self.total}` in the DeepSpeed config is "auto", but the Trainer cannot tell '
                "how many steps there will be. Give a number, or `Trainer(max_steps=...)`."
            )
        return replace(self, arguments=self.arguments | {str(self.total): int(steps)}, total=None)

    def overruling(self, optimizer: Optimizer) -> str | None:
        """Return the config key with which this scheduler would override the optimizer's rate, if there is one."""
        known, own = inspect.signature(self.made).parameters, [group["lr"] for group in optimizer.param_groups]
        for name in (name for name in _RATES if name in known):
            rate = self.arguments.get(name, known[name].default)
            if rate is not None and own not in (rate, [rate] * len(own)):
                return f"{self.block}.params.{name}"
        return None

    def build(self, first: Any) -> Any:
        try:
            return self.made(first, **self.arguments)
        except (TypeError, ValueError, RuntimeError, KeyError) as error:
            raise ValueError(f"`{self.block}.params` in the DeepSpeed config do not suit its type: {error}") from error


def optimizer_factory(kind: str, given: Mapping[str, Any], offloads: bool) -> tuple[Factory, list[str]]:
    """Choose the class that DeepSpeed would, so that its checkpoints fit. Also return the keys that have no effect."""
    name, arguments, idle = kind.lower(), dict(given), []
    if name in _LACKING:
        raise ValueError(
            f"`optimizer.type` in the DeepSpeed config is {shown(kind)}, which is not supported. Remove the block, and "
            "return an optimizer from `configure_optimizers`."
        )
    if "max_grad_norm" in arguments:
        raise ValueError("`optimizer.params.max_grad_norm` is not supported, as in DeepSpeed. Use `gradient_clipping`.")
    classes = _subclasses(torch.optim, Optimizer) | {"Lamb": ops.FusedLamb}
    classes |= {"Lion": ops.DeepSpeedCPULion, "Adagrad": ops.DeepSpeedCPUAdagrad} if offloads else {}
    made, fixed = _named("optimizer", kind, {"Lion": ops.FusedLion} | classes), {}
    if name in ("adam", "adamw"):
        decoupled = _switch(arguments, "adam_w_mode", True)
        if name == "adamw" and not decoupled:
            idle, decoupled = ["adam_w_mode"], True
        if _switch(arguments, "torch_adam", False):
            made = torch.optim.AdamW if decoupled else torch.optim.Adam
        elif offloads:
            made, fixed = ops.DeepSpeedCPUAdam, {"adamw_mode": decoupled}
        else:
            made, fixed = ops.FusedAdam, {"adam_w_mode": decoupled}
    idle += [key for key in _OF_ONE_VARIANT if key in arguments and key not in inspect.signature(made).parameters]
    checked = _checked("optimizer", made, {key: value for key, value in arguments.items() if key not in idle}, fixed)
    factory = Factory("optimizer", made, checked | fixed, auto=_auto(made, arguments, checked))
    factory.build([torch.zeros(1, 1, device="cpu", requires_grad=True)])  # To fail now, not after the model is built.
    return factory, [f"optimizer.params.{key}" for key in idle]


def scheduler_factory(kind: str, given: Mapping[str, Any]) -> Factory:
    torchs = _subclasses(lr_scheduler, lr_scheduler.LRScheduler)
    made = _named("scheduler", kind, torchs | {schedule.__name__: schedule for schedule in SCHEDULES})
    if made.__name__ in _NEED_CODE:
        raise ValueError(
            f"`scheduler.type` in the DeepSpeed config is {made.__name__}, which needs more than a config can give. "
            "Return it from `configure_optimizers`."
        )
    known = inspect.signature(made).parameters
    total = next((name for name in _TOTALS if name in known and values.is_auto(given.get(name.lower()))), None)
    arguments = _checked("scheduler", made, given, supplied=[total] if total else [])
    if "warmup_max_lr" in given and "warmup_max_lr" not in arguments:
        arguments["warmup_max_lr"] = None  # Each group's own rate.
    return Factory("scheduler", made, arguments, total, _auto(made, given, {*arguments, total}))


def _auto(made: type, given: Mapping[str, Any], settled: Container[str | None]) -> dict[str, Any]:
    known = inspect.signature(made).parameters.values()
    return {p.name: p.default for p in known if p.name not in settled and values.is_auto(given.get(p.name.lower()))}


def _subclasses(module: object, base: type) -> dict[str, Any]:
    classes = {name: item for name, item in vars(module).items() if isinstance(item, type) and name[0] != "_"}
    return {name: item for name, item in classes.items() if issubclass(item, base) and item is not base}


def _named(block: str, kind: str, classes: Mapping[str, type]) -> type:
    for name, made in classes.items():
        if name.lower() == kind.lower():
            return made
    raise ValueError(
        f"`{block}.type` in the DeepSpeed config is unknown: {shown(kind)}.{values.suggestion(kind, classes)}"
    )


def _switch(arguments: dict[str, Any], name: str, default: bool) -> bool:
    value = arguments.pop(name, None)
    return default if value is None or values.is_auto(value) else values.truth(f"optimizer.params.{name}", value)


def _checked(block: str, made: type, given: Mapping[str, Any], supplied: Iterable[str]) -> dict[str, Any]:
    """Validate a block's `params`. Drop those that are "auto" or null, so that they take their defaults."""
    known = {name.lower(): parameter for name, parameter in list(inspect.signature(made).parameters.items())[1:]}
    arguments = {}
    for name, value in given.items():
        if name not in known or name == "adamw_mode":
            hint = values.suggestion(name, [*known.keys() - {"adamw_mode"}, "adam_w_mode", "torch_adam"])
            raise ValueError(f"The DeepSpeed config has the unknown key {shown(f'{block}.params.{name}')}.{hint}")
        if value is not None and not values.is_auto(value):
            arguments[known[name].name] = _argument(f"{block}.params.{name}", value, known[name])
    for parameter in known.values():
        if parameter.default is parameter.empty and parameter.name not in (*arguments, *supplied):
            raise ValueError(f"`{block}.params.{parameter.name}` in the DeepSpeed config needs a value.")
    return arguments


def _argument(key: str, value: Any, parameter: inspect.Parameter) -> Any:
    if isinstance(parameter.default, bool) or "bool" in str(parameter.annotation):
        return values.truth(key, value)
    if isinstance(parameter.default, str) or "str" in str(parameter.annotation):
        return values.text(key, value).lower()
    numbers = values.plain(value)
    if not all(map(values.is_number, numbers if isinstance(numbers, list) else [numbers])):
        raise values.wrong(key, "a number, or a list of them", value)
    if not isinstance(parameter.default, tuple):
        return numbers
    if not isinstance(numbers, list) or len(numbers) != len(parameter.default):
        raise values.wrong(key, f"a list of {len(parameter.default)} numbers", value)
    return tuple(map(float, numbers))
