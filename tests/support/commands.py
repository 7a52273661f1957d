"""Runs `lightning-zero3 export` and LightningCLI in this process."""

import sys
from importlib import import_module
from unittest.mock import patch

import safetensors.torch

from lightning_zero3.cli import main


def exported(checkpoint, folder, *flags):
    assert main(["export", str(checkpoint), str(folder), *flags]) == 0
    return safetensors.torch.load_file(folder / "model.safetensors")


def cli(namespace, *arguments, run=False):
    model = import_module(f"{namespace}.demos.boring_classes").BoringModel
    with patch.object(sys, "argv", ["train.py", *map(str, arguments)]):
        return import_module(f"{namespace}.cli").LightningCLI(model, run=run, seed_everything_default=False)
