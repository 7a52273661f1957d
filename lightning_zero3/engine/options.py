"""Reads the strategy's arguments as people type them, and refuses the rest by name."""

import difflib
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

import torch
from torch.distributed import default_pg_timeout

from lightning_zero3.shards.placement import Fetch, Options, Route
from lightning_zero3.storage.tiers import Tier

T = TypeVar("T")

_TIERS = {"auto": None, "none": Tier.DEVICE, "cpu": Tier.HOST, "nvme": Tier.DISK}
_ACTIVATION_TIERS = {name: tier for name, tier in _TIERS.items() if tier is not Tier.DISK}
_SYNONYMS = {  # For hints alone: the nearest spelling of "gpu" is "cpu", which means the opposite.
    **dict.fromkeys(("gpu", "cuda", "device", "off", "false"), "none"),
    **dict.fromkeys(("host", "ram"), "cpu"),
    **dict.fromkeys(("disk", "ssd"), "nvme"),
    **dict.fromkeys(("fp32", "float32"), "auto"),
    "bf16": "bfloat16",
    **dict.fromkeys(("8bit", "8-bit", "uint8", "fp8"), "int8"),
}
_GRADIENT_DTYPES = {"auto": None, "bfloat16": torch.bfloat16}
_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)")
_LONGEST_TIMEOUT_S = 100 * 366 * 86400  # torch counts nanoseconds in 63 bits, which overflow at 292 years.
_MOST_MISTAKEN_BYTES = 2048  # A budget up to this, with no unit, is probably meant in GB.
_FOLDERS_VARIABLE = "ZERO3_NVME_PATH"


def read_options(
    offload_parameters: object,
    offload_optimizer: object,
    device_memory: object,
    host_memory: object,
    chunk_size: object,
    nvme_path: object,
    fetch: object,
    update_route: object,
    gradient_dtype: object = "auto",
    state_dtype: object = "auto",
    offload_activations: object = "auto",
) -> Options:
    options = Options(
        weights=read_choice("offload_parameters", offload_parameters, _TIERS),
        state=read_choice("offload_optimizer", offload_optimizer, _TIERS),
        device_bytes=_budget("device_memory", device_memory),
        host_bytes=_budget("host_memory", host_memory),
        chunk_bytes=read_size("chunk_size", chunk_size),
        fetch=read_choice("fetch", fetch, {way.value: way for way in Fetch}),
        route=read_choice("update_route", update_route, {route.value: route for route in Route}),
        folders=() if nvme_path is None else _folders("nvme_path", nvme_path),
        gradient_dtype=read_choice("gradient_dtype", gradient_dtype, _GRADIENT_DTYPES),
        state_dtype=read_choice("state_dtype", state_dtype, _GRADIENT_DTYPES | {"int8": torch.int8}),
        activations=read_choice("offload_activations", offload_activations, _ACTIVATION_TIERS),
    )
    if options.chunk_bytes == 0:
        raise ValueError(f'`chunk_size` must be positive, such as "32MB", but is {chunk_size!r}.')
    if options.fetch is Fetch.SHARED and options.weights is Tier.DEVICE:
        raise ValueError(
            '`fetch="shared"` reads weights from host memory, but `offload_parameters="none"` keeps them on the '
            'devices. Use `fetch="auto"`.'
        )
    if options.route is not Route.AUTO and options.state is Tier.DEVICE:
        raise ValueError(
            f'`update_route="{options.route.value}"` is for state in host memory, but `offload_optimizer="none"` '
            'keeps it on the devices and updates it there. Use `update_route="auto"`.'
        )
    if options.fetch is Fetch.SHARED and options.weights is Tier.DISK:
        raise ValueError('`fetch="shared"` reads weights from host memory, but they are on disk. Use `fetch="auto"`.')
    if options.route is Route.STREAMED and Tier.DISK in (options.weights, options.state):
        raise ValueError('What is on disk is not streamed through the device. Use `update_route="auto"`.')
    if options.folders and {options.weights, options.state} <= {Tier.HOST, Tier.DEVICE}:
        raise ValueError('`nvme_path` would have no effect. Set one of the offloads to "nvme" or "auto".')
    return options


def check_precision(options: Options, precision: str) -> None:
    if options.gradient_dtype is not None and precision != "bf16-true":
        raise ValueError(
            f'`gradient_dtype="bfloat16"` is for `precision="bf16-true"`, where DDP too sums gradients in 16 bits, but '
            f'the precision is "{precision}". Change the precision, or use `gradient_dtype="auto"`.'
        )


def read_choice(name: str, value: object, choices: Mapping[str, T]) -> T:
    text = value.strip().lower() if isinstance(value, str) else ""
    if text in choices:
        return choices[text]
    nearest = did_you_mean(_SYNONYMS[text] if _SYNONYMS.get(text) in choices else text, choices)
    raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, but is {value!r}.{nearest}")


def did_you_mean(text: str, choices: Iterable[str]) -> str:
    matches = difflib.get_close_matches(text[:40].lower(), list(choices), n=1)
    return "".join(f" Did you mean {match!r}?" for match in matches)


def read_switch(name: str, value: object) -> bool:
    return value is not None and read_choice(name, str(value), _SWITCH)


def read_switch_or_name(name: str, value: object) -> bool | str:
    text = str(value).strip()
    if value is None or text.lower() in _SWITCH:
        return _SWITCH.get(text.lower(), False)
    if not isinstance(value, str) or not text.isidentifier():
        raise ValueError(f"`{name}` must be true, false or the name of an attribute, but is {value!r}.")
    return text


def read_start_method(value: object) -> str:
    return read_choice("start_method", value, {name: name for name in ("auto", "popen", "spawn", "fork", "forkserver")})


def read_size(name: str, value: object) -> int:
    """Bytes, from a number or from text such as "40GB", "1.5 GiB" or "4e10"."""
    match = (
        _SIZE.fullmatch(str(value).strip().lower().replace("_", "")) if isinstance(value, str | int | float) else None
    )
    if match is None or match[2] not in _UNITS:
        raise ValueError(f'`{name}` must be a number of bytes or a size such as "40GB" or "1.5GiB", but is {value!r}.')
    nbytes = Decimal(match[1]) * _UNITS[match[2]]
    if _UNITS[match[2]] == 1 and nbytes != nbytes.to_integral_value():  # Probably meant as a share, or as gigabytes.
        raise ValueError(f'`{name}` counts bytes, so {value!r} is not a size. Give a unit, as in "{match[1]}GB".')
    return int(nbytes)


def read_timeout(value: object) -> timedelta:
    if value is None:
        return default_pg_timeout
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float) or isinstance(seconds, bool) or not 0 < seconds <= _LONGEST_TIMEOUT_S:
        raise ValueError(
            f"`timeout` must be a positive timedelta or number of seconds, up to 100 years, but is {value!r}."
        )
    return timedelta(seconds=seconds)


def with_folders(options: Options, root_folder: str) -> Options:
    """A tier on disk that was given no `nvme_path` takes the environment's, or else the Trainer's root folder."""
    if options.folders or Tier.DISK not in (options.weights, options.state):
        return options
    if given := os.environ.get(_FOLDERS_VARIABLE, "").strip():
        return replace(options, folders=_folders(_FOLDERS_VARIABLE, given.split(os.pathsep)))
    (folder,) = _folders("default_root_dir", root_folder)
    folder.mkdir(parents=True, exist_ok=True)  # Lightning makes it only when it first writes there.
    return replace(options, folders=(folder,))


def _folders(name: str, value: object) -> tuple[Path, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    texts = [os.fspath(item).strip() if isinstance(item, str | Path) else "" for item in items]
    if not texts or not all(texts) or any("://" in text for text in texts):
        raise ValueError(f"The disk tier needs a local folder, or a list of them, but `{name}` is {value!r}.")
    return tuple(Path(text).expanduser().absolute() for text in texts)


def _budget(name: str, value: object) -> int | None:
    if value is None or (text := str(value).strip().lower()) == "auto":
        return None
    if 0 < (nbytes := read_size(name, value)) <= _MOST_MISTAKEN_BYTES and not text.endswith(("b", "k", "i")):
        warnings.warn(
            f'`{name}` counts bytes, so {value!r} is next to nothing. Did you mean "{nbytes}GB"?', stacklevel=1
        )
    return nbytes
