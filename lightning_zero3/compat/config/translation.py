"""Translates a config into our options and the Trainer's settings. Pure: it takes and returns plain values."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from lightning_zero3.compat.config import keys
from lightning_zero3.compat.config.factories import Factory, optimizer_factory, scheduler_factory
from lightning_zero3.compat.loss_scale import Scaling

_ZERO = "zero_optimization."
_TOTAL_BATCH, _MICRO_BATCH, _ACCUMULATION = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
_FAMILIES = {"fp16": ("16-true", "16-mixed"), "bf16": ("bf16-true", "bf16-mixed")}


class _Offload:
    """The keys of one offload block, and the lowest stage at which DeepSpeed uses them."""

    def __init__(self, block: str, least_stage: int, *old_names: str) -> None:
        self.device, self.path, self.ratio = (f"{_ZERO}{block}.{name}" for name in ("device", "nvme_path", "ratio"))
        self.least_stage, self.old_keys = least_stage, [_ZERO + name for name in old_names]


_OFFLOADS = {
    "offload_parameters": _Offload("offload_param", 3, "cpu_offload_param", "cpu_offload_params"),
    "offload_optimizer": _Offload("offload_optimizer", 1, "cpu_offload"),
}


class Offloads(NamedTuple):
    """The arguments of `Zero3Strategy` that a config can fill."""

    offload_parameters: Any = "auto"
    offload_optimizer: Any = "auto"
    nvme_path: Any = None


@dataclass(frozen=True)
class Translation:
    read: Mapping[str, Any]  # The keys that have an effect, by their dotted names.
    options: Offloads
    optimizer: Factory | None
    scheduler: Factory | None
    idle: tuple[str, ...]

    def precision(self, trainers: str) -> str:
        """Return the precision. The config overrides "32-true", and "-mixed", which DeepSpeed runs as "-true"."""
        for block, family in _FAMILIES.items():
            enabled = self.read.get(f"{block}.enabled")
            if enabled and trainers in (*family, "32-true"):
                return family[0]
            if enabled is not None and enabled != (trainers in family):
                hint = ' (On the CPU, Lightning makes that of "16-mixed".)' * (trainers == "bf16-mixed" and enabled)
                raise _contradiction(f"{block}.enabled", str(enabled).lower(), f"precision={trainers!r}", hint)
        return trainers

    def scaling(self, precision: str) -> Scaling | None:
        """Return the loss scaling. In bf16 a fixed scale of 1 skips steps that are not finite, as DeepSpeed does."""
        if precision in _FAMILIES["fp16"]:
            return Scaling(
                **{f.name: self.read[key] for f in fields(Scaling) if (key := f"fp16.{f.name}") in self.read}
            )
        return Scaling(1.0) if precision == "bf16-true" and self.read.get("bf16.check_grad_overflow", True) else None

    def clipping(self, trainers: float | None, by_value: bool = False) -> float | None:
        if (limit := self.read.get("gradient_clipping")) is None:
            return trainers
        if trainers not in (None, limit):
            raise _contradiction("gradient_clipping", limit, f"gradient_clip_val={trainers!r}")
        if limit and by_value:
            raise _contradiction("gradient_clipping", f"a norm of {limit}", 'gradient_clip_algorithm="value"')
        return limit or trainers

    def accumulation(self, trainers: int, world_size: int) -> int:
        """Return the number of batches to accumulate. As in DeepSpeed, the two batch sizes together imply it."""
        key, steps = _ACCUMULATION, self.read.get(_ACCUMULATION)
        if _TOTAL_BATCH in self.read and _MICRO_BATCH in self.read:
            total, micro = self.read[_TOTAL_BATCH], self.read[_MICRO_BATCH]
            implied, rest = divmod(total, micro * world_size)
            if rest or steps not in (None, implied):
                raise ValueError(
                    f"`{_TOTAL_BATCH}` in the DeepSpeed config is {total}, which is not `{_MICRO_BATCH}` ({micro}) "
                    f"times {world_size} rank(s) times `{_ACCUMULATION}` ({steps or 'a whole number'}). Correct or "
                    "remove it."
                )
            key, steps = key if steps else f"{_TOTAL_BATCH}` / `{_MICRO_BATCH}` / `ranks", implied
        if steps is not None and trainers not in (1, steps):
            raise _contradiction(key, steps, f"accumulate_grad_batches={trainers}")
        return steps or trainers

    def without_effect(self, precision: str | None) -> list[str]:
        """Return the keys that have no effect, including those that `precision` makes idle if it is known."""
        idle = list(self.idle)
        for block, names in (("fp16", _FAMILIES["fp16"]), ("bf16", ("bf16-true",))):
            settings = [key for key in self.read if key.startswith(f"{block}.") and key != f"{block}.enabled"]
            if precision is not None and precision not in names:
                idle += settings
            elif self.read.get(f"{block}.loss_scale"):
                idle += [key for key in settings if key != f"{block}.loss_scale"]
        return idle

    def notices(self, precision: str | None) -> list[str]:
        notices = []
        if idle := self.without_effect(precision):
            notices.append(f"These keys of the DeepSpeed config have no effect here: {', '.join(idle)}.")
        if self.read.get(f"{_ZERO}stage", 3) < 3:
            notices.append(f"`{_ZERO}stage` is {self.read[f'{_ZERO}stage']}, but here the weights are sharded too.")
        if 0 < self.read.get(f"{_ZERO}offload_optimizer.ratio", 1) < 1:
            notices.append(f'`{_ZERO}offload_optimizer.ratio` becomes "auto": the devices keep as much state as fits.')
        if self.optimizer and self.read.get("optimizer.params", {}).get("lr", 0) is None:
            rate = inspect.signature(self.optimizer.made).parameters["lr"].default
            notices.append(f"`optimizer.params.lr` is no number, so it takes the class's default, {rate}.")
        return notices


def translate(config: Mapping[str, Any], arguments: Offloads) -> Translation:
    """Translate a config from `text.read`. `arguments` are the strategy's own values for the same options."""
    found = keys.sort(config)
    read, idle = found.read, found.idle
    if read.get("fp16.enabled") and read.get("bf16.enabled"):
        raise ValueError("`fp16.enabled` and `bf16.enabled` are both true in the DeepSpeed config. Choose one.")
    options, unused = _options(read, arguments) if any(key.startswith(_ZERO) for key in read) else (arguments, [])
    unused += [key for key in (_TOTAL_BATCH, _MICRO_BATCH) if not {_TOTAL_BATCH, _MICRO_BATCH} <= read.keys()]
    idle += [key for key in unused if read.pop(key, None) is not None]

    optimizer = scheduler = None
    for block in ("optimizer", "scheduler"):
        if read.get(f"{block}.params") and f"{block}.type" not in read:
            raise ValueError(f"`{block}.type` is missing from the DeepSpeed config, which has `{block}.params`.")
    if "optimizer.type" in read:
        offloads = _word(options.offload_optimizer) != "none"
        optimizer, more = optimizer_factory(read["optimizer.type"], read.get("optimizer.params", {}), offloads)
        idle += more
    if "scheduler.type" in read:
        scheduler = scheduler_factory(read["scheduler.type"], read.get("scheduler.params", {}))
    return Translation(read, options, optimizer, scheduler, tuple(idle))


def _options(read: Mapping[str, Any], arguments: Offloads) -> tuple[Offloads, list[str]]:
    """Return the strategy's offload arguments, and the config's keys that had no effect on them."""
    tiers, unused, paths = [], list[str](), list[str]()
    for argument, offload in _OFFLOADS.items():
        key, tier, used = _tier(read, offload)
        own = getattr(arguments, argument)
        if _word(own) != "auto" and key is not None and _word(own) != tier:
            raise _contradiction(key, repr(read[key]), f"{argument}={own!r}", owner="Zero3Strategy")
        tiers.append(tier if _word(own) == "auto" else own)
        if offload.path in read and read.get(offload.device) == "nvme" and tier != "none" and not arguments.nvme_path:
            paths, used = [*paths, read[offload.path]], [*used, offload.path]
        unused += [name for name in (offload.device, offload.path, offload.ratio) if name not in used]
        unused += [name for name in offload.old_keys if read.get(name) and name not in used]
    return Offloads(tiers[0], tiers[1], list(dict.fromkeys(paths)) or arguments.nvme_path), unused


def _tier(read: Mapping[str, Any], offload: _Offload) -> tuple[str | None, str, list[str]]:
    """Return the key that names the tier (if any), the tier, and all the keys that determined it."""
    devices = {key: "cpu" for key in offload.old_keys if read.get(key)}
    if offload.device in read:
        devices[offload.device] = read[offload.device]
    if len(set(devices.values())) > 1:
        raise ValueError(f"`{'` and `'.join(devices)}` in the DeepSpeed config differ. Remove the old spelling.")
    if not devices or read.get(f"{_ZERO}stage", 0) < offload.least_stage:
        return None, "none", []
    key, device = next(iter(devices.items()))
    if device == "none":
        return key, device, [key]
    share = read.get(offload.ratio, 1)
    return key, device if share == 1 else "auto" if share else "none", [*devices, offload.ratio]


def _word(value: object) -> str:
    return str(value).strip().lower()


def _contradiction(key: str, value: object, setting: str, hint: str = "", owner: str = "Trainer") -> ValueError:
    return ValueError(
        f"`{key}` in the DeepSpeed config is {value}, which contradicts `{owner}({setting})`.{hint} Remove one of "
        'them, or set the key to "auto".'
    )
