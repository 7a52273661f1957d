"""What we know of optimizers: which run fused, how to read their groups, and which steps begin with the closure.

A subclass counts if it overrides nothing that a step runs, or only `step` itself. torch has no Lion, so those of two
libraries are known by name, for as long as their groups have no option that we do not know. DeepSpeed's classes have
the groups and attributes of ours in `ops`, so the same functions read both.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from torch import Tensor
from torch.optim import Muon, Optimizer

from lightning_zero3 import torch_private
from lightning_zero3.ops import optimizers, rules
from lightning_zero3.ops.rules import Hyperparameters

Group = dict[str, Any]

_BESIDE_STEP = {"add_param_group", "load_state_dict", "state_dict", "zero_grad"}
# The modules of steps and wrappers that call the closure before they look at a tensor.
_CLOSURE_FIRST = re.compile(r"torch\.optim\.\w+|torch\.utils\._contextlib|bitsandbytes\.optim\.optimizer")
_LION_OPTIONS = {"lr", "betas", "weight_decay", "maximize", "foreach", "differentiable", "max_lr_snapshot"}
_MUON_OPTIONS = {"lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"}


@dataclass(frozen=True)
class Recipe:
    read: Callable[[Any, Group], Hyperparameters | None]  # None for a group whose options no kernel covers.
    counts_steps: type | None = Tensor  # The type of the state's "step", if it has one.
    torch_step: CodeType | None = None  # If the known class is torch's, whose step can be taken over from within.
    is_overridden: bool = False  # Whether a subclass has a `step` of its own, which may or may not call that.


def recipe_for(optimizer: Optimizer) -> Recipe | None:
    classes = type(optimizer).__mro__
    for depth, known in enumerate(classes):
        if recipe := _RECIPES.get(f"{known.__module__}.{known.__qualname__}"):
            overridden = set().union(*(_overridden(subclass, known) for subclass in classes[:depth]))
            if torch_private.collects_by_group(known) and overridden <= {"step"}:
                code = inspect.unwrap(known.step).__code__  # type: ignore[attr-defined]
                return replace(recipe, torch_step=code, is_overridden=bool(overridden))
            return None if overridden else recipe
    return None


def calls_closure_first(step: Callable[..., Any]) -> bool:
    """Whether a step, and each wrapper that it is made of, is known to leave the parameters alone until the closure."""
    module = getattr(step, "__globals__", {}).get("__name__", "")  # A wrapper copies `__module__`, but not this.
    wrapped = getattr(step, "__wrapped__", None)
    return bool(_CLOSURE_FIRST.fullmatch(module)) and (wrapped is None or calls_closure_first(wrapped))


def _overridden(subclass: type, known: Any) -> set[str]:
    """Return what a subclass overrides of all that a step runs."""
    overridden = {name for name in vars(subclass) if hasattr(known, name) and not name.startswith("__")} - _BESIDE_STEP
    # At its first use torch gives each class a `step` that runs the hooks, and wraps the one that it inherits.
    if getattr(vars(subclass).get("step"), "__wrapped__", None) in (known.step, getattr(known.step, "__wrapped__", 0)):
        overridden.remove("step")
    return overridden


def _numbers(group: Group, *names: str) -> Any:
    """Floats, since a rate may be a tensor."""
    return [float(number) for name in names for number in (group[name] if name == "betas" else [group[name]])]


def _adam(_: Optimizer, group: Group) -> Hyperparameters | None:
    numbers = _numbers(group, "lr", "betas", "eps", "weight_decay")
    return None if group["amsgrad"] else rules.Adam._make([*numbers, group["decoupled_weight_decay"], True])


def _sgd(_: Optimizer, group: Group) -> Hyperparameters:
    return rules.Sgd._make([*_numbers(group, "lr", "momentum", "dampening", "weight_decay"), group["nesterov"]])


def _adagrad(_: Optimizer, group: Group) -> Hyperparameters:
    return rules.Adagrad(*_numbers(group, "lr", "lr_decay", "eps", "weight_decay"))


def _rmsprop(_: Optimizer, group: Group) -> Hyperparameters:
    return rules.RmsProp._make([*_numbers(group, "lr", "alpha", "eps", "momentum", "weight_decay"), group["centered"]])


def _lion(optimizer: Any, group: Group) -> Hyperparameters | None:
    if any(group.get(option) for option in optimizer.defaults.keys() - _LION_OPTIONS):  # Such as timm's `caution`.
        return None
    lion = rules.Lion(*_numbers(group, "lr", "betas", "weight_decay"))
    if getattr(optimizer, "decoupled_wd", False):
        return lion._replace(weight_decay=lion.weight_decay / optimizer._init_lr)
    return lion


def _muon(optimizer: Optimizer, group: Group) -> Hyperparameters | None:
    lr, momentum, weight_decay, eps = _numbers(group, "lr", "momentum", "weight_decay", "eps")
    has_other_options = any(group.get(option) for option in optimizer.defaults.keys() - _MUON_OPTIONS)
    if has_other_options or momentum >= 1 or any(parameter.ndim != 2 for parameter in group["params"]):
        return None
    iteration = tuple(group["ns_coefficients"]), group["ns_steps"]
    return rules.Muon(lr, momentum, weight_decay, eps, group["nesterov"], *iteration, group["adjust_lr_fn"])


_RECIPES = {
    "torch.optim.adam.Adam": Recipe(_adam),
    "torch.optim.adamw.AdamW": Recipe(_adam),
    "torch.optim.sgd.SGD": Recipe(_sgd, counts_steps=None),
    "torch.optim.adagrad.Adagrad": Recipe(_adagrad),
    "torch.optim.rmsprop.RMSprop": Recipe(_rmsprop),
    f"{Muon.__module__}.Muon": Recipe(_muon, counts_steps=None),
    "lion_pytorch.lion_pytorch.Lion": Recipe(_lion, counts_steps=None),
    "timm.optim.lion.Lion": Recipe(_lion, counts_steps=None),
}
_RECIPES |= {
    f"{module}.{ours.__name__}": Recipe(ours._read, counts_steps=int)
    for ours, theirs in (
        (optimizers.DeepSpeedCPUAdam, "adam.cpu_adam"),
        (optimizers.FusedAdam, "adam.fused_adam"),
        (optimizers.DeepSpeedCPUAdagrad, "adagrad.cpu_adagrad"),
        (optimizers.DeepSpeedCPULion, "lion.cpu_lion"),
        (optimizers.FusedLion, "lion.fused_lion"),
        (optimizers.FusedLamb, "lamb.fused_lamb"),
    )
    for module in (ours.__module__, f"deepspeed.ops.{theirs}")
}
