"""Finds and reads the configs of a Hugging Face model or adapter. No code that a config names is run."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_zero3.cli.documents import read_json

Settings = dict[str, Any]

MODEL, ADAPTER, GENERATION = "config.json", "adapter_config.json", "generation_config.json"
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_MOST_LAYERS, _MOST_EXPERTS = 1_000, 10_000  # Even on the meta device, each takes time to build.


@dataclass(frozen=True)
class Configs:
    """The contents of a folder's three files."""

    model: Settings | None = None
    adapter: Settings | None = None
    generation: Settings | None = None

    def __or__(self, fallback: "Configs") -> "Configs":
        with_model = self if self.model else fallback
        return Configs(with_model.model, self.adapter or fallback.adapter, with_model.generation)


def library(name: str, purpose: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"{purpose} needs `pip install {name}` ({error}).") from error


def read(source: str, revision: str | None = None) -> Configs:
    """Read the configs of a folder or of a name on the Hub, or the one in a file."""
    if (path := Path(source).expanduser()).is_file():
        settings = read_json(path)
        return Configs(adapter=settings) if "peft_type" in settings else Configs(model=settings)
    paths = (find(source, name, revision) for name in (MODEL, ADAPTER, GENERATION))
    return Configs(*(read_json(path) if path else None for path in paths))


def find(source: str, name: str, revision: str | None = None) -> Path | None:
    """Return a file of a folder or of a model on the Hub, or None if that has no such file."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    if folder.exists():
        raise ValueError(f"{source!r} is a file. Give the model's folder.")
    if source.startswith(("/", ".", "~")) or source.endswith(".json"):
        raise ValueError(f"{source!r} does not exist.")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(source, name, revision=revision))
    except Exception as error:  # The Hub's client has its own errors, and those of whichever library does its HTTP.
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not (is_offline and name == MODEL):
            return None
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{source!r} is not a folder, and the Hugging Face Hub gave no {name} for it ({cause}). A gated model "
            "needs `hf auth login`."
        ) from error


def model_config(settings: Settings) -> Any:
    """Return transformers' config object, without quantization."""
    import transformers

    if not isinstance(kind := settings.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} does not know the model type {kind!r}, and a model's own code "
            "is never run"
        )
    return transformers.AutoConfig.for_model(**_vetted(settings))


def _vetted(settings: Settings) -> Any:
    """Check a config's sizes, and drop keys that could fetch code: `attn_implementation` may name a Hub kernel."""
    for key, value in settings.items():
        most = _MOST_EXPERTS if key in EXPERTS else _MOST_LAYERS if key.endswith(("layers", "layer")) else None
        if most and isinstance(value, int) and value > most:
            raise ValueError(f"its {key} is {value:,}, and the limit is {most:,}")
    return {
        key: _decoded(value)
        for key, value in settings.items()
        if "_implementation" not in key and key not in ("auto_map", "quantization_config")
    }


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):  # JSON has no infinity, so transformers writes {"__float__": "Infinity"}.
        return float(value["__float__"]) if value.keys() == {"__float__"} else _vetted(value)
    return [_decoded(item) for item in value] if isinstance(value, list) else value
