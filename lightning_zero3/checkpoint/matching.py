"""Checks that a checkpoint fits the model before anything is copied. torch would fail halfway, or at the next step.

Whatever torch would load must pass. So where the user's own code takes part in loading, and may adapt the checkpoint,
the check is left to torch.
"""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_zero3.optim.known import recipe_for
from lightning_zero3.torch_private import loading

_NAMES_SHOWN = 8
# The state that has its parameter's shape, in torch's optimizers and those that we fuse.
_PER_ELEMENT = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "sum", "square_avg"}
_PER_ELEMENT |= {"grad_avg", "acc_delta", "ax", "prev", "step_size"}


def check_module(
    module: nn.Module, saved: Mapping[str, Any], strict: bool, path: object, excused: Collection[str] = ()
) -> None:
    if getattr(module.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        return
    wanted: dict[str, Tensor | None] = {}
    adapted = tuple(_walk(module, "", wanted))
    saved = {name: value for name, value in saved.items() if not name.startswith(adapted)}
    problems = []
    if strict and not any(map(loading.may_forgive_keys, module.modules())):
        absent = (name for name in wanted if name not in saved and name not in excused)
        missing = [name for name in absent if not name.endswith("num_batches_tracked")]
        unexpected = [name for name in saved if name not in wanted]
        problems += [f"Missing key(s) in state_dict: {listed(missing)}."] if missing else []
        problems += [f"Unexpected key(s) in state_dict: {listed(unexpected)}."] if unexpected else []
    remedy = " To load the keys that match, set `strict_loading = False` on the module." if problems else ""
    misfits = [
        f"size mismatch for {name}: {_described(saved[name])} in the checkpoint, {tuple(tensor.shape)} in the model."
        for name, tensor in wanted.items()
        if tensor is not None and name in saved and not _fits(saved[name], tensor)
    ]
    if problems or misfits:
        raise RuntimeError(
            f"The checkpoint {path} does not fit {type(module).__name__}, so no weight was loaded.{remedy}\n\t"
            + "\n\t".join(problems + misfits[:_NAMES_SHOWN])
        )


def check_optimizers(optimizers: Sequence[Optimizer], saved: Sequence[Any], module: nn.Module, path: object) -> None:
    if saved and len(saved) != len(optimizers):  # An empty list asks for fresh optimizers.
        warnings.warn(
            f"The checkpoint {path} has the state of {len(saved)} optimizer(s), but there are {len(optimizers)}. "
            "They are paired in order, and the rest is left out.",
            stacklevel=1,
        )
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    for number, (optimizer, state) in enumerate(zip(optimizers, saved, strict=False)):
        load = inspect.unwrap(optimizer.load_state_dict, stop=inspect.ismethod)  # Under Fabric, we wrap it.
        is_stock = getattr(load, "__func__", None) is Optimizer.load_state_dict
        if is_stock and not loading.edits_loaded_state(optimizer):
            for problem in _optimizer_problems(optimizer, state, names):
                raise ValueError(
                    f"The checkpoint {path} does not fit optimizer {number} ({type(optimizer).__name__}), so no "
                    f"optimizer state was loaded: {problem}. To start with fresh optimizers, load the weights alone, "
                    "with `load_from_checkpoint`."
                )


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f'"{name}"' for name in list(names)[:_NAMES_SHOWN]) + more


def _walk(module: nn.Module | None, prefix: str, wanted: dict[str, Tensor | None]) -> Iterator[str]:
    """Add the module's expected keys to `wanted`. Yield the prefixes of submodules that load in their own way."""
    if module is None or loading.loads_in_its_own_way(module):
        yield prefix
        return
    wanted.update((prefix + name, value) for name, value in loading.own_state(module).items())
    for name, child in loading.children(module).items():
        yield from _walk(child, f"{prefix}{name}.", wanted)


def _fits(value: object, tensor: Tensor) -> bool:
    if not isinstance(value, Tensor):
        return False
    return nn.parameter.is_lazy(tensor) or value.shape == tensor.shape or (tensor.ndim, value.ndim) == (0, 1)


def _described(value: object) -> str:
    return str(tuple(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _optimizer_problems(optimizer: Optimizer, saved: Any, names: Mapping[int, str]) -> Iterator[str]:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        yield 'it lacks "state" or "param_groups"'
    sizes = [[len(group["params"]) for group in groups] for groups in (saved["param_groups"], optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        yield f"its parameter groups have the sizes {sizes[0]}, and the optimizer's {sizes[1]}"
    recipe, is_torchs = recipe_for(optimizer), f"{type(optimizer).__module__}.".startswith("torch.optim.")
    if not (recipe or is_torchs):
        return
    for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        group = _brought_up_to_date(optimizer, group) if is_torchs else own | group
        if absent := sorted(optimizer.defaults.keys() - group.keys() - {"differentiable"}):
            yield f"its groups have no {listed(absent)}, so it is from another kind of optimizer"
        rule = recipe.read(optimizer, group) if recipe and recipe.counts_steps else None
        needed = ["step", *filter(None, rule.keys)] if rule else []
        for number, parameter in zip(group["params"], own["params"], strict=True):
            state, name = saved["state"].get(number, {}), names.get(id(parameter), f"parameter {number}")
            if state and (absent := [key for key in needed if key not in state]):
                yield f"the state of {name} has no {listed(absent)}"
            for key, value in state.items():
                if key in _PER_ELEMENT and isinstance(value, Tensor) and value.shape != parameter.shape:
                    yield f"{key} of {name} has the shape {_described(value)}, not {tuple(parameter.shape)}"


def _brought_up_to_date(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    """Return the group with the options that torch has added since the checkpoint was written, as loading would."""
    blank = object.__new__(type(optimizer))
    empty: dict[str, Any] = group | {"params": []}
    blank.__setstate__({"defaults": dict(optimizer.defaults), "state": defaultdict(dict), "param_groups": [empty]})
    return empty | {"params": group["params"]}
