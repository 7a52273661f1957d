"""The shape of a Hugging Face model, from its config alone. Only classes that transformers ships are built."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_zero3.cli.documents import read_json
from lightning_zero3.cli.estimate.choices import BASES
from lightning_zero3.cli.estimate.shape import Shape
from lightning_zero3.cli.huggingface import configs

_MLP_WIDTHS = ("intermediate_size", "n_inner", "d_ff", "ffn_dim", "encoder_ffn_dim", "ffn_hidden_size", "hidden_dim")
_GATES = ("gate_proj", "gate_up_proj", ".w3.", ".wi_1.")
_WRITTEN_OUT = ("gelu_new", "gelu_fast")  # These run as separate operators, which keep three more tensors.
_WAY_OUT = "Give the parameter count instead, such as 6.7B."


def shape_of_pretrained(name: str) -> Shape:
    """Return the shape of the model `name`: a folder, a config file, or a model on the Hub."""
    try:
        transformers = configs.library("transformers", f"Reading {name!r}")
    except ImportError as error:
        raise ImportError(f"{error} {_WAY_OUT}") from error

    settings = read_json(_config_file(name))
    try:
        config = configs.model_config(settings)
        model = _build(transformers, config)
        shape = _shape(config, model, settings.get("tie_word_embeddings") is False)
    except Exception as error:  # A model's constructor may raise anything at a config that it does not like.
        raise ValueError(f"Cannot plan {name!r}: {str(error).rstrip('.')}. {_WAY_OUT}") from error
    return _as_quantized(shape, model, settings.get("quantization_config"))


def _as_quantized(shape: Shape, model: Any, settings: object) -> Shape:
    if not isinstance(settings, dict):
        return shape
    if isinstance(skipped := settings.get("llm_int8_skip_modules"), list):
        shape = replace(shape, linear_numel=_linear_numel(model, list(map(str, skipped))))
    if settings.get("load_in_4bit") or settings.get("_load_in_4bit"):  # FP4 takes as many bytes.
        nbytes = BASES["nf4"] if settings.get("bnb_4bit_use_double_quant") else 1 / 2 + 4 / 64
        return replace(shape, base="nf4", base_bytes=nbytes)
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        return replace(shape, base="int8", base_bytes=BASES["int8"])
    unknown = (
        f"The config's quantization, {str(settings.get('quant_method'))[:40]!r}, is not bitsandbytes', and is left "
        "out. Such weights may stay whole on each GPU. --base nf4 or int8 plans them as sharded."
    )
    return replace(shape, assumptions=(*shape.assumptions, unknown))


def _config_file(name: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    try:
        found = configs.Repository(name).find(configs.MODEL)
    except ValueError as error:
        raise ValueError(f"{error} {_WAY_OUT}") from error
    if found is None:
        raise ValueError(f"{name!r} has no config.json. For an adapter, give its base model and --trainable.")
    return found


def _build(transformers: Any, config: Any) -> nn.Module:
    text = _of_one_layer(config.get_text_config())
    if not all(_first(text, key) for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")):
        raise ValueError("it is not a transformer of text, so its activations are not known")
    named = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named(config)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return auto.from_config(config, trust_remote_code=False)


def _shape(config: Any, model: Any, untied: bool) -> Shape:
    text = _of_one_layer(config if config.is_encoder_decoder else config.get_text_config())
    hidden, heads, layers = text.hidden_size, text.num_attention_heads, text.num_hidden_layers
    if config.is_encoder_decoder:
        layers += _first(text, "num_decoder_layers", "decoder_layers") or layers
    head_width = _first(text, "head_dim", "d_kv") or hidden // heads
    expert_width = _first(text, "moe_intermediate_size", *_MLP_WIDTHS) or 4 * hidden
    experts = _first(text, *configs.EXPERTS) or 1
    activation = next(filter(None, (getattr(text, key, None) for key in ("hidden_act", "activation_function"))), None)
    head, numels = model.get_output_embeddings(), [parameter.numel() for parameter in model.parameters()]
    if untied and head is not None and head.weight is model.get_input_embeddings().weight:
        numels.append(head.weight.numel())  # transformers 5 ties any T5's head, and unties it as the weights load.
    query_width, key_width = heads * head_width, (_first(text, "num_key_value_heads") or heads) * head_width
    norms = [name for name, module in model.named_modules() if type(module).__name__.endswith("Norm")]
    normed = sum({"q_norm": query_width, "k_norm": key_width}.get(name.rpartition(".")[2], hidden) for name in norms)
    shape = Shape(
        numels=tuple(numels),
        layers=layers,
        hidden=hidden,
        query_width=query_width,
        key_width=key_width,
        mlp_width=expert_width * (_first(text, "num_experts_per_tok") or 1),
        logits=0 if head is None else len(head.weight),
        gated=any(gate in name for name, _ in model.named_parameters() for gate in _GATES),
        rms_norm=any(type(module).__name__.endswith(("RMSNorm", "T5LayerNorm")) for module in model.modules()),
        more_normed_width=max((normed - hidden) // layers - 2 * hidden, 0),
        activation_copies=5 if activation in _WRITTEN_OUT else 2,
        longest_sequence=_first(text, "max_position_embeddings"),
        linear_numel=_linear_numel(model, []),
    )
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding) or module is head}
    found = sum(parameter.numel() for parameter in model.parameters() if parameter not in tables)
    expected = layers * sum(replace(shape, mlp_width=experts * expert_width).layer_matrices)
    if abs(found - expected) <= found / 20 and not config.is_encoder_decoder and not _first(text, "kv_lora_rank"):
        return shape
    rough = (
        f"The model is not one plain stack of layers, so its activations and time are rough: those of {layers} "
        f"layers of width {hidden:,} that every token passes through."
    )
    return replace(shape, assumptions=(rough,))


def _linear_numel(model: Any, skipped: list[str]) -> int:
    """Count the weights of the linear layers, but for the head and those that have a `skipped` part in their names."""
    head = model.get_output_embeddings()
    return sum(
        module.weight.numel()
        for name, module in model.named_modules()
        if type(module).__name__ in ("Linear", "Conv1D") and module is not head
        if not any(f".{part}." in f".{name}." for part in skipped)
    )


def _of_one_layer(text: Any) -> Any:
    """A config whose layers differ refuses to give one value for all. The first layer then stands for them."""
    return text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text


def _first(config: Any, *keys: str) -> int | None:
    """Return the first of `keys` that is a positive integer in the config. Model families name them differently."""
    return next((value for key in keys if isinstance(value := getattr(config, key, None), int) and value > 0), None)
