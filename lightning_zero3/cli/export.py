"""Write the weights of a checkpoint as one safetensors file, or as a folder that Hugging Face's libraries load."""

from __future__ import annotations

import argparse
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning_zero3.cli.text import print_lines, read_bytes

if TYPE_CHECKING:
    import torch

_DTYPES = {"float32": "float32", "bfloat16": "bfloat16", "float16": "float16"}
_DTYPES |= {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_NAME_IN_A_FOLDER = "model.safetensors"  # Where transformers looks.
_SHARD_SIZE = "5GB"
_ONLY_FOR_HF = ("config", "merge_lora", "base_model", "max_shard_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a file, a sharded checkpoint's folder, or an fsspec URL")
    parser.add_argument("output", help=f"the file to write, or a folder to write {_NAME_IN_A_FOLDER} in")
    parser.add_argument(
        "--format",
        type=str.lower,
        choices=("safetensors", "hf"),
        default="safetensors",
        help="hf is a folder that `from_pretrained` loads, of a model or a LoRA adapter (default: safetensors)",
    )
    parser.add_argument(
        "--dtype",
        type=lambda text: text.strip().lower().removeprefix("torch."),
        choices=_DTYPES,
        help="of floating-point tensors, taken from the fp32 masters where there are any (default: as saved)",
    )
    parser.add_argument(
        "--key", help='the entry that has the weights (default: "state_dict", or else the only one with any)'
    )
    parser.add_argument(
        "--strip-prefix", default="", metavar="PREFIX", help='remove this, such as "model", from the names that have it'
    )
    parser.add_argument(
        "--trust-checkpoint", action="store_true", help="unpickle any object, which lets the checkpoint run code"
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress bar and no summary")
    add = parser.add_argument_group("with --format hf").add_argument
    add(
        "--config",
        action="append",
        metavar="SOURCE",
        help="a config's file, its folder or a Hugging Face name; may be repeated (default: what the checkpoint has)",
    )
    add("--merge-lora", action="store_true", help="write a whole model with the adapter merged in")
    add("--base-model", metavar="SOURCE", help="has the frozen weights (default: what the adapter's config names)")
    add("--max-shard-size", metavar="SIZE", help=f"of a model's files (default: {_SHARD_SIZE})")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from lightning_zero3.compat.checkpoint import folder

    if folder.is_checkpoint(arguments.checkpoint):
        raise ValueError(
            f"{arguments.checkpoint} is DeepSpeed's. Make a file of it with `lightning-zero3 convert` first."
        )
    _require_different(arguments.output, arguments.checkpoint)
    dtype = getattr(torch, _DTYPES[arguments.dtype]) if arguments.dtype else None
    summary = (_write_folder if arguments.format == "hf" else _write_file)(arguments, dtype)
    if not arguments.quiet:
        print_lines([summary])


def _write_file(arguments: argparse.Namespace, dtype: torch.dtype | None) -> str:
    from lightning_zero3.checkpoint import export, files

    if given := [name for name in _ONLY_FOR_HF if getattr(arguments, name) not in (None, False)]:
        raise ValueError(f"--{given[0].replace('_', '-')} needs --format hf.")
    output = _output_file(arguments.output)
    plan = export.plan(_load(arguments), dtype, arguments.strip_prefix, arguments.key)
    with files.replacing(output) as file, _progress(plan.warnings, plan.nbytes, arguments) as on_progress:
        export.write(plan, file, on_progress)
    return f"Wrote {len(plan.entries)} tensors to {output}"


def _write_folder(arguments: argparse.Namespace, dtype: torch.dtype | None) -> str:
    from lightning_zero3.checkpoint import files
    from lightning_zero3.cli.huggingface import configs

    configs.library("transformers", "--format hf")
    from lightning_zero3.cli.huggingface import exporting, folder

    if (output := files.local_path(arguments.output)) is None or output.is_file():
        raise ValueError(f"--format hf writes a local folder, and {arguments.output} is a URL or a file.")
    shard_bytes = read_bytes("--max-shard-size", arguments.max_shard_size or _SHARD_SIZE)
    request = exporting.Request(
        output,
        arguments.config or [],
        arguments.base_model,
        arguments.merge_lora,
        arguments.strip_prefix,
        dtype,
        arguments.key,
    )
    contents = exporting.contents_of(_load(arguments), request)
    unused = ["--max-shard-size has no effect on an adapter."] * bool(contents.is_adapter and arguments.max_shard_size)
    with _progress(contents.warnings + unused, contents.nbytes, arguments) as on_progress:
        folder.write(contents, output, shard_bytes, on_progress)
    return f"Wrote {contents.what} to {arguments.output}"


def _load(arguments: argparse.Namespace) -> dict[str, Any]:
    from lightning_zero3.checkpoint import reading

    try:
        return reading.load(arguments.checkpoint, weights_only=not arguments.trust_checkpoint, restored=None)
    except pickle.UnpicklingError as error:
        if arguments.trust_checkpoint:
            raise ValueError(str(error)) from error
        culprit = "".join(f", such as {name}" for name in re.findall(r"GLOBAL (\S+)", str(error))[:1])
        raise ValueError(
            f"{arguments.checkpoint} holds more than tensors and plain values{culprit}. Loading those can run code: "
            "if you trust the file, pass --trust-checkpoint."
        ) from error


@contextmanager
def _progress(warnings: list[str], nbytes: int, arguments: argparse.Namespace) -> Iterator[Callable[[int], object]]:
    from tqdm import tqdm

    for warning in warnings:
        print(f"lightning-zero3 export: warning: {warning}", file=sys.stderr)
    with tqdm(total=nbytes, desc="Exporting", unit="B", unit_scale=True, disable=arguments.quiet) as bar:
        yield bar.update


def _require_different(output: str, checkpoint: str) -> None:
    from lightning_zero3.checkpoint import files

    def identity(path: str) -> object:
        return local.resolve() if (local := files.local_path(path)) else path.rstrip("/")

    if identity(output) == identity(checkpoint):
        raise ValueError(f"{output} is the checkpoint itself. Give the output another name.")


def _output_file(output: str) -> str:
    import fsspec

    filesystem, location = fsspec.core.url_to_fs(output)
    return f"{output.rstrip('/')}/{_NAME_IN_A_FOLDER}" if output.endswith("/") or filesystem.isdir(location) else output
