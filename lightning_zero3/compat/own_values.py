"""Fills a config's "auto" values from the optimizer and the scheduler that the module itself would have used."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_zero3.compat.config.factories import Factory

_WARM_UP = "warmup_num_steps"
_MOST_WARM_UP_STEPS = 100_000


class OwnValues:
    def __init__(self, configure_optimizers: Callable[[], Any] = lambda: None) -> None:
        """Call the hook. What it returns is only looked at."""
        try:
            returned = list(_parts(configure_optimizers()))
        except Exception as error:  # It may never have run: DeepSpeed does not call it beside an `optimizer` block.
            warnings.warn(f'`configure_optimizers` failed, so it gives no "auto" values: {error!r}', stacklevel=1)
            returned = []
        optimizers = {part for part, _ in returned if isinstance(part, Optimizer)}
        groups = optimizers.pop().param_groups if len(optimizers) == 1 else []
        # A scheduler has already put its first rate into `lr`.
        self._groups = [group | {"lr": group.get("initial_lr", group.get("lr"))} for group in groups]
        self._schedulers = [part for part, by_step in returned if by_step and isinstance(part, LRScheduler)]

    def build_optimizer(self, factory: Factory, parameters: list[Tensor], in_one_group: bool) -> Optimizer:
        """Make one group of `parameters`, as DeepSpeed does, unless the module's groups differ in an "auto" value."""
        names = [name for name in factory.auto if self._groups and all(g.get(name) is not None for g in self._groups)]
        values = [{name: group[name] for name in names} for group in self._groups]
        factory = _filled(factory, values[0] if values else {})
        if in_one_group or all(each == values[0] for each in values):
            return factory.build(parameters)
        groups: list[dict[str, Any]] = [
            each | {"params": group["params"]} for each, group in zip(values, self._groups, strict=True)
        ]
        grouped = {id(parameter) for group in groups for parameter in group["params"]}
        rest = [parameter for parameter in parameters if id(parameter) not in grouped]
        return factory.build(groups + [{"params": rest}] * bool(rest))

    def fill_scheduler(self, factory: Factory) -> Factory:
        values = {}
        if _WARM_UP in factory.auto and len(self._schedulers) == 1:
            with suppress(Exception):  # One that needs a metric, or ends before its rate stops rising.
                values[_WARM_UP] = max(_rising_steps(self._schedulers[0]), 1)
        return _filled(factory, values)


def _filled(factory: Factory, values: Mapping[str, Any]) -> Factory:
    for name, default in factory.auto.items():
        if name not in values:
            warnings.warn(
                f'`{factory.block}.params.{name}` in the DeepSpeed config is "auto", but `configure_optimizers` gives '
                f"no such value, so it takes the default, {default}. Write a number there to choose another.",
                stacklevel=1,
            )
    return replace(factory, arguments=factory.arguments | dict(values), auto={})


def _parts(returned: Any, by_step: bool = False) -> Iterator[tuple[Any, bool]]:
    """Yield all that the hook has returned, in any of Lightning's forms, and whether its interval is a step."""
    if isinstance(returned, Mapping):
        for part in returned.values():
            yield from _parts(part, returned.get("interval") == "step")
    elif isinstance(returned, list | tuple):
        for part in returned:
            yield from _parts(part)
    else:
        yield returned, by_step


def _rising_steps(scheduler: LRScheduler) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the optimizer has not stepped.
        for count in range(_MOST_WARM_UP_STEPS):
            before = max(map(float, scheduler.get_last_lr()))
            scheduler.step()
            if max(map(float, scheduler.get_last_lr())) <= before:
                return count
    raise ValueError("The rate never stops rising.")
