"""Finds and reads the configs of a Hugging Face model or adapter. No code that a config names is run."""

import json
from dataclasses import astuple, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_zero3.checkpoint.pretrained import Record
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
        return Configs(*(ours or theirs for ours, theirs in zip(astuple(self), astuple(fallback), strict=True)))


@dataclass(frozen=True)
class Repository:
    """A model's or an adapter's files: in a folder, or under a name on the Hub."""

    name: str
    revision: str | None = None
    downloads: bool = True  # Or else only the Hub's cache is looked at.

    def is_at(self, folder: Path) -> bool:
        return Path(self.name).expanduser().resolve() == folder.resolve()

    def configs(self) -> Configs:
        paths = (self.find(file) for file in (MODEL, ADAPTER, GENERATION))
        return Configs(*(read_json(path) if path else None for path in paths))

    def find(self, file: str) -> Path | None:
        """Return the path of one of the files, or None if there is no such file."""
        if (folder := Path(self.name).expanduser()).is_dir():
            return folder / file if (folder / file).is_file() else None
        if folder.exists():
            raise ValueError(f"{self.name!r} is a file. Give the model's folder.")
        if self.name.startswith(("/", ".", "~")) or self.name.endswith(".json"):
            raise ValueError(f"{self.name!r} does not exist.")
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision, local_files_only=not self.downloads))
        except Exception as error:  # The Hub's client has its own errors, and those of the library for its HTTP.
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not (is_offline and file == MODEL):
                return None
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"{self.name!r} is not a folder, and the Hugging Face Hub gave no {file} for it ({cause}). A gated "
                "model needs `hf auth login`."
            ) from error


def library(name: str, purpose: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"{purpose} needs `pip install {name}` ({error}).") from error


def read(source: str) -> Configs:
    """Read the configs of a folder or of a name on the Hub, or the one in a file."""
    if not (path := Path(source).expanduser()).is_file():
        return Repository(source).configs()
    if "peft_type" in (settings := read_json(path)):
        return Configs(adapter=settings)
    beside = path.with_name(GENERATION)
    return Configs(model=settings, generation=read_json(beside) if path.name == MODEL and beside.is_file() else None)


def recorded(record: Record) -> Configs:
    return Configs(*(json.loads(record.get(kind, "null")) for kind in ("model", "adapter", "generation")))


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
        key: value if key == "label2id" else _decoded(value)  # Its keys are the user's words.
        for key, value in settings.items()
        if "_implementation" not in key and key not in ("auto_map", "quantization_config")
    }


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):  # JSON has no infinity, so transformers writes {"__float__": "Infinity"}.
        return float(value["__float__"]) if value.keys() == {"__float__"} else _vetted(value)
    return [_decoded(item) for item in value] if isinstance(value, list) else value
