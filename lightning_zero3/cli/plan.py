"""Say whether a model fits, where each part goes and how long a step takes, without loading any weights."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_zero3.cli.documents import read_json
from lightning_zero3.cli.estimate.cards import CARDS, card_named
from lightning_zero3.cli.estimate.choices import (
    ACTIVATION_OFFLOADS,
    BASES,
    GRADIENT_DTYPES,
    OFFLOADS,
    PRECISIONS,
    STATE_DTYPES,
    STATES,
)
from lightning_zero3.cli.estimate.hardware import Hardware, hardware_of
from lightning_zero3.cli.estimate.shape import Shape, shape_of_count
from lightning_zero3.cli.survey.facts import machine_report
from lightning_zero3.cli.text import is_count, print_lines, read_bytes, read_count, read_share

if TYPE_CHECKING:
    from lightning_zero3.cli.estimate.training import Training

_DOES_NOT_FIT = 3
_TOKENS, _SEQUENCE = 4096, 2048
_LEAST_NUMEL, _MOST_NUMEL, _MOST_TOKENS = 10**6, 10**13, 10**9
_ALIASES = {"bf16": "bf16-mixed", "16": "16-mixed", "32": "32-true", "64": "64-true"}  # As Lightning reads them.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The exit status is 0 if the model fits, {_DOES_NOT_FIT} if not, and 1 or 2 after an error."
    parser.add_argument("model", help="a Hugging Face name, a folder with a config.json, or a count such as 6.7B")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add = parser.add_argument_group("the training").add_argument
    add("--tokens", metavar="N", help=f"in one batch on each GPU (default: {_TOKENS}, or one longer sequence)")
    add("--sequence", metavar="N", help=f"tokens in one sequence (default: up to {_SEQUENCE})")
    add("--accumulate", metavar="N", default="1", help="batches in a step (default: 1)")
    add("--precision", type=_precision, choices=PRECISIONS, default="bf16-true", help="(default: bf16-true)")
    add("--optimizer", type=str.lower, choices=STATES, default="adamw", help="(default: adamw)")
    add("--state-dtype", type=_dtype, choices=STATE_DTYPES, default="auto", help="the strategy's (default: auto)")
    add("--gradient-dtype", type=_dtype, choices=GRADIENT_DTYPES, default="auto", help="the strategy's (default: auto)")
    add("--activation-checkpointing", action="store_true", help="of every layer")
    add("--chunked-loss", action="store_true", help="the logits are made for a few tokens at a time")
    add("--trainable", metavar="SHARE", help="of the parameters, as 0.5%% for LoRA (default: all; 0.5%% with a base)")
    add("--base", type=str.lower, choices=[*BASES, "none"], help="of a LoRA run, quantized (default: as its config)")
    add("--offload", type=str.lower, choices=OFFLOADS, default="auto", help="both of the strategy's (default: auto)")
    add("--offload-activations", type=str.lower, choices=ACTIVATION_OFFLOADS, default="auto", help="(default: auto)")
    add("--device-memory", metavar="SIZE", default="auto", help="the strategy's `device_memory` (default: auto)")
    hardware = parser.add_argument_group("the hardware, which is this machine's unless it is given")
    source = hardware.add_mutually_exclusive_group()
    source.add_argument("--machine", metavar="FILE", help="the saved output of `report --json`, best with --measure")
    source.add_argument("--measure", action="store_true", help="measure this machine's rates first")
    add = hardware.add_argument
    add("--gpu", metavar="NAME", help=f"from its data sheet: {', '.join(card.name for card in CARDS)}")
    add("--gpus", metavar="N", help="in each node; 0 trains on the CPU")
    add("--nodes", metavar="N", default="1", help="(default: 1)")
    add("--gpu-memory", metavar="SIZE", help="of each GPU, such as 80GiB")
    add("--host-memory", metavar="SIZE", help="free in each node")
    add("--nvme", metavar="FOLDER|SIZE", help="the disk tier's folder here, or its size in each node; 0 for none")


def run(arguments: argparse.Namespace) -> int:
    from lightning_zero3.cli.verdict import describe, verdict

    shape = _shape(arguments.model)
    training = _training(arguments, shape)
    hardware, notes = _hardware(arguments)
    result = verdict(arguments.model, shape, training, hardware, notes)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        print_lines(describe(result))
    return 0 if result["fits"] else _DOES_NOT_FIT


def _precision(text: str) -> str:
    return _ALIASES.get(text.lower(), text.lower())


def _dtype(text: str) -> str:
    return text.strip().lower().removeprefix("torch.").replace("bf16", "bfloat16")


def _shape(model: str) -> Shape:
    if not model.strip():
        raise ValueError("The model is empty. Give a Hugging Face name, a folder, or a count such as 6.7B.")
    if is_count(model) and not os.path.exists(os.path.join(model, "config.json")):
        return shape_of_count(read_count("A parameter count, such as 6.7B,", model, _LEAST_NUMEL, _MOST_NUMEL))
    from lightning_zero3.cli.estimate.pretrained import shape_of_pretrained

    return shape_of_pretrained(model)


def _training(arguments: argparse.Namespace, shape: Shape) -> Training:
    from lightning_zero3.cli.estimate.training import Training

    tokens, sequence = (
        None if text is None else read_count(name, text, 1, _MOST_TOKENS)
        for name, text in (("--tokens", arguments.tokens), ("--sequence", arguments.sequence))
    )
    sequence = sequence or min(_SEQUENCE, tokens or _SEQUENCE, shape.longest_sequence or _SEQUENCE)
    if tokens is not None and tokens < sequence:
        raise ValueError(f"--tokens counts all of a batch's tokens, so it must be at least --sequence, {sequence:,}.")
    base, limit = None if arguments.base == "none" else arguments.base or shape.base, arguments.device_memory
    usual = "0.5%" if base else "1"
    trainable = read_share("--trainable", usual if arguments.trainable is None else arguments.trainable)
    if base and trainable == 1:
        raise ValueError(f"An {base} base cannot be trained. Give --trainable the adapters' share, or use --base none.")
    if trainable * max(shape.numels) < 1:
        raise ValueError(f"--trainable {arguments.trainable} leaves nothing of this model to train.")
    if arguments.gradient_dtype != "auto" and arguments.precision != "bf16-true":
        raise ValueError("--gradient-dtype bfloat16 is for --precision bf16-true, where DDP too sums in 16 bits.")
    return Training(
        tokens=tokens or max(_TOKENS, sequence),
        sequence=sequence,
        precision=arguments.precision,
        optimizer=arguments.optimizer,
        checkpointing=arguments.activation_checkpointing,
        trainable=trainable,
        accumulate=read_count("--accumulate", arguments.accumulate, 1, 10**6),
        offload=arguments.offload,
        device_memory=None if limit.lower() == "auto" else read_bytes("--device-memory", limit, may_be_zero=True),
        state_dtype=arguments.state_dtype,
        gradient_dtype=arguments.gradient_dtype,
        chunked_loss=arguments.chunked_loss,
        base=base,
        offload_activations=arguments.offload_activations,
    )


def _hardware(arguments: argparse.Namespace) -> tuple[Hardware, list[str]]:
    """Return the hardware from a machine report, overridden by the flags, and any notes for the user."""
    nvme, given = arguments.nvme, {"nodes": read_count("--nodes", arguments.nodes, 1, 10**5)}
    if arguments.gpus is not None:
        given["gpus"] = read_count("--gpus", arguments.gpus, 0, 1024)
    card = None if arguments.gpu is None else card_named(arguments.gpu)
    if card is not None:
        given["gpu_bytes"] = card.nbytes
    if arguments.gpu_memory is not None:
        given["gpu_bytes"] = read_bytes("--gpu-memory", arguments.gpu_memory)
    if arguments.host_memory is not None:
        given["host_bytes"] = read_bytes("--host-memory", arguments.host_memory)
    is_size = nvme is not None and nvme.strip()[:1].isdigit() and not os.path.isdir(nvme)
    folder = None if nvme is None or is_size else Path(nvme).expanduser()
    if is_size:
        given["disk_bytes"] = read_bytes("--nvme", nvme, may_be_zero=True)

    if arguments.machine is None:
        report, source = machine_report(folder), "This machine"
    elif folder is None:
        report, source = read_json(Path(arguments.machine).expanduser()), repr(arguments.machine)
    else:
        raise ValueError("With --machine, --nvme takes a size, such as 2TB: a folder here says nothing of that disk.")
    hardware = replace(hardware_of(report, source), card=card, **given)  # type: ignore[arg-type]
    if "gpu_bytes" in given and "gpus" not in given:
        hardware = replace(hardware, gpus=hardware.node_ranks)
    if arguments.offload in ("cpu", "none") and nvme is None:
        hardware = replace(hardware, disk_bytes=0)
    _check(hardware, arguments, source)
    if arguments.measure:
        from lightning_zero3.cli.survey.rates import measure

        measure(report)
        hardware = replace(hardware, rates=report["rates"])

    problems = report.get("problems") if isinstance(report.get("problems"), dict) else {}
    notes = [f"{source} has a problem with {what}: {why}" for what, why in (problems or {}).items()]
    if "gpu_bytes" in given and not card and any(name.startswith("gpu_") for name in hardware.rates):
        notes.append("The GPU of --gpu-memory is as fast as the one that was measured.")
    return hardware, notes


def _check(hardware: Hardware, arguments: argparse.Namespace, source: str) -> None:
    if hardware.gpus and not hardware.gpu_bytes:
        raise ValueError(f"{source} has no usable GPU. Describe one with --gpu or --gpu-memory, such as 80GiB.")
    if not hardware.host_bytes:
        raise ValueError(f"{source} has no free host memory that could be read. Give --host-memory.")
    if not hardware.gpus and (arguments.gpu or arguments.gpu_memory or arguments.device_memory.lower() != "auto"):
        raise ValueError("--gpu, --gpu-memory and --device-memory are for GPUs. Describe some with --gpus and --gpu.")
    if arguments.offload == "nvme" and not hardware.disk_bytes:
        raise ValueError("--offload nvme needs a disk. Give its folder or its size with --nvme.")
    if arguments.offload in ("cpu", "none") and hardware.disk_bytes:
        raise ValueError(f"--nvme would have no effect with --offload {arguments.offload}. Use auto or nvme.")
