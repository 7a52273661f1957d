"""Turn a DeepSpeed checkpoint into an ordinary Lightning file, or a DeepSpeed config into LightningCLI YAML."""

import argparse
import pickle
import sys
import warnings
from pathlib import Path

_STANDARD_OUTPUT = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a checkpoint's folder, or a config's file")
    parser.add_argument("output", nargs="?", default=_STANDARD_OUTPUT, help="the file to write (default: print YAML)")
    parser.add_argument("--weights-only", action="store_true", help="leave a checkpoint's optimizer state out")
    parser.add_argument(
        "--trust-checkpoint", action="store_true", help="unpickle any object, which lets the checkpoint run code"
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress bar and no summary")


def run(arguments: argparse.Namespace) -> None:
    source = Path(arguments.source).expanduser()
    if not source.exists():
        raise FileNotFoundError(f"There is no file or folder {arguments.source!r}.")
    if arguments.output != _STANDARD_OUTPUT:
        output = Path(arguments.output).expanduser().resolve()
        if output.is_dir() or source.resolve() in (output, *output.parents):
            raise ValueError(f"{arguments.output} is a folder, or part of the source. Give a new file's name.")
    (_convert_checkpoint if source.is_dir() else _convert_config)(source, arguments)
    if arguments.output != _STANDARD_OUTPUT and not arguments.quiet:
        print(f"Wrote {arguments.output}")


def _convert_checkpoint(source: Path, arguments: argparse.Namespace) -> None:
    from tqdm import tqdm
    from tqdm.utils import CallbackIOWrapper

    from lightning_zero3.checkpoint import archive, extension, files
    from lightning_zero3.compat.checkpoint import assembly, folder

    if not folder.is_checkpoint(source):
        raise ValueError(f"{source} is not a DeepSpeed checkpoint: it has neither `latest` nor any rank's file.")
    if arguments.output == _STANDARD_OUTPUT:
        raise ValueError("Give the name of the file to write after the checkpoint's.")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            checkpoint = assembly.load(source, weights_only=not arguments.trust_checkpoint)
    except pickle.UnpicklingError as error:
        raise ValueError(str(error)) from error
    for warning in caught:
        _note(f"warning: {warning.message}")
    if arguments.weights_only:
        checkpoint = {key: value for key, value in checkpoint.items() if key not in ("optimizer_states", extension.KEY)}
    contents = archive.Contents(checkpoint)
    with (
        files.replacing(arguments.output) as file,
        tqdm(total=contents.nbytes, desc="Converting", unit="B", unit_scale=True, disable=arguments.quiet) as bar,
    ):
        contents.write(CallbackIOWrapper(lambda count: bar.update(min(count, bar.total - bar.n)), file, "write"))


def _convert_config(source: Path, arguments: argparse.Namespace) -> None:
    import yaml

    from lightning_zero3.checkpoint import files
    from lightning_zero3.compat.config import text
    from lightning_zero3.compat.config.settings import cli_settings
    from lightning_zero3.compat.config.translation import Offloads, translate

    if source.suffix in (".pt", ".ckpt"):
        raise ValueError(f"{source} is a single file. Give the folder of a DeepSpeed checkpoint, or a config.")
    if arguments.weights_only or arguments.trust_checkpoint:
        raise ValueError(
            f"--weights-only and --trust-checkpoint are for a checkpoint's folder, and {source} is a file."
        )
    translation = translate(text.read(source), Offloads())
    for notice in translation.notices(None):
        _note(notice)
    content = yaml.safe_dump(cli_settings(translation), sort_keys=False)
    if arguments.output == _STANDARD_OUTPUT:
        return print(content, end="")
    with files.replacing(arguments.output) as file:
        file.write(content.encode())


def _note(message: str) -> None:
    print(f"lightning-zero3 convert: {message}", file=sys.stderr)
