"""Finds the Hugging Face model among a checkpoint's names, by building what its config describes on the meta device.

A config often names another class than was trained: `bert-base-uncased` says masked language model, whatever head is
put on it. So every class for that kind of config is tried, and the checkpoint decides.
"""

import re
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from lightning_zero3.checkpoint.matching import listed
from lightning_zero3.cli.huggingface.weights import PEFT_PREFIX

Shapes = Mapping[str, tuple[int, ...]]
Adapt = Callable[[Any], Any]  # Puts adapters into a model, and returns PEFT's wrapper around it.


@dataclass(frozen=True)
class Skeleton:
    """A model without values, and how it compares with the checkpoint's names that start with `prefix`."""

    config: Any  # As it was given: building a model edits its own copy.
    bare: Any
    adapted: Any  # A second copy, inside PEFT's wrapper; or None.
    prefix: str
    shapes: Shapes  # Of the model as it was trained, by names without the prefix.
    claimed: int  # How many of the checkpoint's names lie under one of its children.
    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]

    @property
    def is_named(self) -> bool:
        return self.class_name in (self.config.architectures or ())

    @property
    def merit(self) -> tuple[int, ...]:
        is_where_peft_puts_it = self.adapted is not None and self.prefix.endswith(PEFT_PREFIX)
        faults = len(self.missing) + len(self.unexpected)
        return self.claimed, -faults, not self.misshapen, is_where_peft_puts_it, self.is_named

    @property
    def class_name(self) -> str:
        return type(self.bare).__name__


def find(config: Any, shapes: Shapes, packed: Container[str], within: str, adapt: Adapt | None) -> Skeleton:
    """Return the class and prefix that explain most of the names that start with `within`. Raise unless they fit."""
    shapes = {name: shape for name, shape in shapes.items() if name.startswith(within)}
    found: list[Skeleton] = []
    failures: list[Exception] = []
    for model_class in (classes := _classes(config)):
        try:
            found += _placements(model_class, config, shapes, packed, within, adapt)
        except Exception as error:  # A constructor may raise anything at a config that it does not like.
            failures.append(error)
        if any(
            each.is_named and not each.missing and len(each.shapes) == each.claimed == len(shapes) for each in found
        ):
            break
    if failures and len(failures) == len(classes):
        raise ValueError(f"Cannot build the model that the config describes: {failures[0]}") from failures[0]
    if not found:
        starts = dict.fromkeys(name.removeprefix(within).split(".")[0] for name in shapes)
        raise ValueError(
            f"The checkpoint has no {config.model_type} model{f' under {within!r}' * bool(within)}. Its names start "
            f"with {listed(starts) or 'something else'}. Check --config and --strip-prefix."
        )
    best = max(found, key=lambda each: each.merit)
    _require_fit(best, [each for each in found if each.merit == best.merit])
    return best


def _classes(config: Any) -> list[type]:
    """Return transformers' classes for this kind of config, with the one that it names first."""
    classes = [getattr(transformers, str(name), None) for name in config.architectures or ()]
    for name in sorted(transformers.__all__):  # type: ignore[attr-defined]  # Its `dir` takes quadratic time.
        # A model for multiple choice has the very weights of a classifier with one label, so it has to be named.
        if re.fullmatch(r"MODEL_(FOR_(?!MULTIPLE_CHOICE).*_)?MAPPING", name):
            mapped = getattr(transformers, name).get(type(config), ())
            classes += mapped if isinstance(mapped, tuple) else [mapped]
    return [c for c in dict.fromkeys(classes) if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)]


def _placements(
    model_class: type, config: Any, shapes: Shapes, packed: Container[str], within: str, adapt: Adapt | None
) -> Iterator[Skeleton]:
    if isinstance(text := config.get_text_config(), model_class.config_class):  # type: ignore[attr-defined]
        config = text  # The class may be the language model alone, of one that also sees images.
    with torch.device("meta"), _quiet():
        bare = model_class(deepcopy(config))
        adapted = adapt(model_class(deepcopy(config))) if adapt else None
    model = adapted.get_base_model() if adapted else bare
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    known = wanted.keys() | dict(model.named_buffers())  # Another release may save buffers that this one does not.
    children, parameters = {name.split(".")[0] for name in wanted}, dict(model.named_parameters())
    trained = [name for name in wanted if name in parameters and parameters[name].requires_grad]
    first = trained[0]
    # transformers quantizes GPT-2's layers as linear ones, whose matrices lie the other way.
    transposed = [f"{name}.weight" for name, layer in model.named_modules() if isinstance(layer, Conv1D)]
    for prefix in (n.removesuffix(first) for n in shapes if f".{n.removeprefix(within)}".endswith(f".{first}")):
        own = {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}
        own = {name: shape for name, shape in own.items() if name.split(".")[0] in children}
        own |= {name: own[name][::-1] for name in transposed if prefix + name in packed}
        has_only_the_adapter = adapted and not (own.keys() & parameters).difference(trained)
        yield Skeleton(
            deepcopy(config),
            bare,
            adapted,
            prefix,
            wanted,
            claimed=len(own),
            missing=[name for name in (trained if has_only_the_adapter else wanted) if name not in own],
            unexpected=[name for name in own if name not in known],
            misshapen=[
                f"{name} is {list(own[name])}, not {list(shape)}"
                for name, shape in wanted.items()
                if own.get(name, shape) != shape
            ],
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide what the libraries have to say of classes that were only tried."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _require_fit(best: Skeleton, equals: list[Skeleton]) -> None:
    faults = {"lacks": best.missing, "also has": best.unexpected, "has other shapes:": best.misshapen}
    if any(faults.values()):
        raise ValueError(
            f"The checkpoint is not of the {best.class_name} that the config describes. It "
            f"{'; and '.join(f'{fault} {listed(names)}' for fault, names in faults.items() if names)}. Give --config "
            "the config that was trained, as `model.config.save_pretrained(folder)` writes it; or choose another "
            "model, or a part of this one, with --strip-prefix."
        )
    if len(prefixes := dict.fromkeys(each.prefix.rstrip(".") for each in equals)) > 1:
        raise ValueError(f"The checkpoint has such a model under {listed(prefixes)}. Choose one with --strip-prefix.")
    if len(classes := dict.fromkeys(each.class_name for each in equals)) > 1:
        raise ValueError(f'The weights fit {listed(classes)} alike. Name one in the config\'s "architectures".')
