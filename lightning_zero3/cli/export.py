"""Write the weights of a checkpoint as one safetensors file."""

import argparse
import pickle
import re
import sys

_DTYPES = {"float32": "float32", "bfloat16": "bfloat16", "float16": "float16"}
_DTYPES |= {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_NAME_IN_A_FOLDER = "model.safetensors"  # Where transformers looks.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a file, a sharded checkpoint's folder, or an fsspec URL")
    parser.add_argument("output", help=f"the file to write, or a folder to write {_NAME_IN_A_FOLDER} in")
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


def run(arguments: argparse.Namespace) -> None:
    import torch
    from tqdm import tqdm

    from lightning_zero3.checkpoint import export, files, reading
    from lightning_zero3.compat.checkpoint import folder

    if folder.is_checkpoint(arguments.checkpoint):
        raise ValueError(
            f"{arguments.checkpoint} is DeepSpeed's. Make a file of it with `lightning-zero3 convert` first."
        )
    output = _output_file(arguments.output, arguments.checkpoint)
    try:
        checkpoint = reading.load(arguments.checkpoint, weights_only=not arguments.trust_checkpoint, restored=None)
    except pickle.UnpicklingError as error:
        if arguments.trust_checkpoint:
            raise ValueError(str(error)) from error
        culprit = "".join(f", such as {name}" for name in re.findall(r"GLOBAL (\S+)", str(error))[:1])
        raise ValueError(
            f"{arguments.checkpoint} holds more than tensors and plain values{culprit}. Loading those can run code: "
            "if you trust the file, pass --trust-checkpoint."
        ) from error
    dtype = getattr(torch, _DTYPES[arguments.dtype]) if arguments.dtype else None
    plan = export.plan(checkpoint, dtype, arguments.strip_prefix, arguments.key)
    for warning in plan.warnings:
        print(f"lightning-zero3 export: warning: {warning}", file=sys.stderr)
    with (
        files.replacing(output) as file,
        tqdm(total=plan.nbytes, desc="Exporting", unit="B", unit_scale=True, disable=arguments.quiet) as progress,
    ):
        export.write(plan, file, progress.update)
    if not arguments.quiet:
        print(f"Wrote {len(plan.entries)} tensors to {output}")


def _output_file(output: str, checkpoint: str) -> str:
    import fsspec

    from lightning_zero3.checkpoint import files

    def identity(path: str) -> object:
        return local.resolve() if (local := files.local_path(path)) else path.rstrip("/")

    if identity(output) == identity(checkpoint):
        raise ValueError(f"{output} is the checkpoint itself. Give the output another name.")
    filesystem, location = fsspec.core.url_to_fs(output)
    return f"{output.rstrip('/')}/{_NAME_IN_A_FOLDER}" if output.endswith("/") or filesystem.isdir(location) else output
