"""Converts weights between the names and layouts of a model in memory and those of its files.

Most are only renamed, but a mixture's experts are stacked in memory and apart in files, for one. transformers has the
rules, and applies them to whole models. Here they run on meta tensors to find the names and shapes, and later on a
few real ones at a time. This is the only module that uses transformers' undocumented functions.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from lightning_zero3.checkpoint import export
from lightning_zero3.cli.huggingface.weights import Weights, blanks_of, computed

Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def as_saved(model: Any, weights: Weights) -> Weights:
    """Return a model's weights as `save_pretrained` would write them."""

    def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return loading.revert_weight_conversion(model, tensors)

    blanks = blanks_of(weights)
    names, saved = {id(blank): name for name, blank in blanks.items()}, convert(blanks)
    result = {name: weights[names[id(blank)]] for name, blank in saved.items() if id(blank) in names}
    renamed = {names.get(id(blank)) for blank in saved.values()}
    rest = {name: entry for name, entry in weights.items() if name not in renamed}
    shapes = sorted((name, blank.shape) for name, blank in saved.items() if name not in result)
    for groups in _finest_first(rest):
        with suppress(Exception):  # A rule may raise anything at a group that lacks one of its inputs.
            made = [item for group in groups for item in _converted(group, convert).items()]
            if sorted((name, entry.tensor.shape) for name, entry in made) == shapes:
                return result | dict(made)
    return result | _converted(rest, convert)


def as_loaded(model: Any, weights: Weights) -> Weights:
    """Return the weights of a model's files as `from_pretrained` would hold them. Those that it lacks are dropped."""
    rules, expected = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    result: Weights = {}
    patterns: dict[str, dict[str, str]] = {}  # For each converted weight, the pattern that each of its inputs matches.
    for saved in sorted(weights, key=loading.dot_natural_key):  # Experts are stacked in this order.
        name, pattern = loading.rename_source_key(saved, renamings, converters, model.base_model_prefix, expected)
        if name in expected and pattern is not None:
            patterns.setdefault(name, {})[saved] = pattern
        elif name in expected or saved in expected:
            result[name if name in expected else saved] = weights[saved]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    def converting(name: str, inputs: dict[str, str]) -> Convert:
        def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            rule = deepcopy(by_pattern[next(iter(inputs.values()))])
            for saved, pattern in inputs.items():
                rule.add_tensor(name, saved, pattern, tensors.pop(saved))  # type: ignore[arg-type]
            made = rule.convert(name, model=model, config=model.config)
            return {each: tensor[0] if isinstance(tensor, list) else tensor for each, tensor in made.items()}

        return convert

    for name, inputs in patterns.items():
        result |= _converted({saved: weights[saved] for saved in inputs}, converting(name, inputs))
    return result


def _converted(inputs: Weights, convert: Convert) -> Weights:
    blanks = convert(blanks_of(inputs))
    return computed(blanks, lambda: convert({name: export.read(entry) for name, entry in inputs.items()}))


def _finest_first(weights: Weights) -> Iterator[list[Weights]]:
    """Yield the weights in groups of one, and then in a group for each layer."""
    yield [{name: entry} for name, entry in weights.items()]
    layers: dict[str, Weights] = {}
    for name, entry in weights.items():
        layers.setdefault(re.sub(r"(\.\d+\.).*|[^.]*$", r"\1", name, count=1), {})[name] = entry
    yield list(layers.values())
