"""Builds a plan as plain values, which `plan --json` prints, and formats it as text."""

from dataclasses import asdict
from typing import Any

from lightning_zero3.cli.estimate.choices import LOSS_CHUNK_TOKENS, STATES
from lightning_zero3.cli.estimate.hardware import Hardware
from lightning_zero3.cli.estimate.memory import Memory, memory_of
from lightning_zero3.cli.estimate.remedies import remedies_for
from lightning_zero3.cli.estimate.shape import Shape
from lightning_zero3.cli.estimate.timing import Timing, timing_of
from lightning_zero3.cli.estimate.training import Training
from lightning_zero3.cli.survey import RATES
from lightning_zero3.cli.text import format_rate, format_rows
from lightning_zero3.storage.sizes import format_bytes
from lightning_zero3.storage.tiers import Role, Tier

Verdict = dict[str, Any]

_PLACES = {"device": "each GPU", "host": "each host", "disk": "each disk"}
_TIGHT_SHARE = 0.97  # The planner leaves 2% of the device free, and the mover 3% of the host.


def verdict(model: str, shape: Shape, training: Training, hardware: Hardware, notes: list[str]) -> Verdict:
    memory = memory_of(shape, training, hardware)
    timing = timing_of(shape, training, hardware, memory) if memory.fits else None
    sizes = {Tier.DEVICE: hardware.gpu_bytes if hardware.gpus else 0, Tier.HOST: hardware.host_bytes}
    sizes[Tier.DISK] = hardware.disk_bytes
    return {
        "fits": memory.fits,
        "model": {"name": model, "parameters": shape.numel, "trained": memory.trained_numel},
        "training": asdict(training),
        "gpu": hardware.card and hardware.card.name,
        "gpus": hardware.gpus,
        "nodes": hardware.nodes,
        "memory": {tier.value: _tier(memory, tier, size, hardware) for tier, size in sizes.items() if size},
        "step": timing and _step(timing, training, hardware),
        "remedies": [] if memory.fits else remedies_for(shape, training, hardware),
        "assumptions": [*shape.assumptions, *_assumptions(shape, training, hardware, memory, timing), *notes],
    }


def describe(verdict: Verdict) -> list[str]:
    model, training, step, gpus = verdict["model"], verdict["training"], verdict["step"], verdict["gpus"]
    trained = f", {model['trained']:,} of them trained" * (training["trainable"] < 1)
    devices = f"{gpus} GPU{'s' * (gpus > 1)}" if gpus else "the CPU"
    devices += f" ({verdict['gpu']})" * bool(verdict["gpu"])
    dtypes = {"moments": training["state_dtype"], "sums": training["gradient_dtype"]}
    stored = "".join(f", {what} in {dtype}" for what, dtype in dtypes.items() if dtype != "auto")
    stored += f", the base in {training['base']}" * bool(training["base"])
    nodes = f" in each of {verdict['nodes']} nodes" * (verdict["nodes"] > 1)
    lines = [
        f"{model['name']} {'fits' if verdict['fits'] else 'does not fit'} on {devices}{nodes}.",
        f"  {model['parameters']:,} parameters{trained}, {training['precision']}, {training['optimizer']}{stored}",
        f"  {training['tokens']:,} tokens a batch in sequences of {training['sequence']:,}, "
        f"{'with' if training['checkpointing'] else 'without'} activation checkpointing"
        + ", the loss in chunks" * training["chunked_loss"]
        + f", {training['accumulate']} batches a step" * (training["accumulate"] > 1),
    ]
    for name, tier in verdict["memory"].items():
        missing = f": {format_bytes(tier['missing_bytes'])} too little" * bool(tier["missing_bytes"])
        peak, size = format_bytes(tier["peak_bytes"]), format_bytes(tier["size_bytes"])
        lines += ["", f"On {_PLACES[name]}, a peak of {peak} in {size}{missing}"]
        lines += format_rows([(use, f"{format_bytes(nbytes):>9}") for use, nbytes in tier["parts"].items()])
    if step:
        lines += ["", f"A step takes about {step['seconds']:,.2f} s, for {step['tokens_per_s']:,.0f} tokens a second"]
        lines += format_rows(
            [(name, f"{part['seconds']:7.2f} s, bound by {part['bound_by']}") for name, part in step["phases"].items()]
        )
    if not verdict["fits"]:
        lines += [
            "",
            "It would fit with any one of" if verdict["remedies"] else "No change that was tried makes it fit",
        ]
        lines += [f"  {flags}" for flags in verdict["remedies"]]
    return [*lines, "", "Assumed, not measured", *(f"  - {text}" for text in verdict["assumptions"])]


def _tier(memory: Memory, tier: Tier, size_bytes: int, hardware: Hardware) -> dict[str, Any]:
    parts = {role.value: memory.buffers[tier][role] for role in Role}
    if tier is (Tier.DEVICE if hardware.gpus else Tier.HOST):
        parts |= {"activations": memory.activation_bytes, "logits": memory.logit_bytes}
        parts["cached weights"] = memory.cache_bytes
    rest = "data in transit" if tier is Tier.DEVICE else "the process and start-up"
    parts[rest] = memory.peaks[tier] - sum(parts.values())
    return {
        "size_bytes": size_bytes,
        "peak_bytes": memory.peaks[tier],
        "missing_bytes": memory.shortages.get(tier, 0),
        "parts": {use: nbytes for use, nbytes in parts.items() if nbytes > 0},
    }


def _step(timing: Timing, training: Training, hardware: Hardware) -> dict[str, Any]:
    return {
        "seconds": timing.seconds,
        "tokens_per_s": training.tokens * training.accumulate * hardware.ranks / timing.seconds,
        "phases": {name: phase._asdict() for name, phase in timing.phases.items()},
        "assumed_rates": timing.assumed_rates,
    }


def _assumptions(
    shape: Shape, training: Training, hardware: Hardware, memory: Memory, timing: Timing | None
) -> list[str]:
    assumed = timing.assumed_rates if timing else {}
    of_the_card = {name: rate for name, rate in assumed.items() if hardware.card and name in hardware.card.rates}
    others = {name: rate for name, rate in assumed.items() if name not in of_the_card}
    is_tight = memory.fits and memory.peaks[Tier.HOST] > _TIGHT_SHARE * hardware.host_bytes
    cases = [
        (True, "The model is uncompiled, uses fused attention, and keeps no cache of keys and values."),
        (training.trainable < 1, "Adapters sit beside every matrix of every layer, in the model's own dtype."),
        (
            training.sequence > (shape.longest_sequence or training.sequence),
            f"The model takes sequences longer than the {shape.longest_sequence} tokens of its config.",
        ),
        (training.base, "bitsandbytes has quantized the linear layers, but not the head or any that the config skips."),
        (
            training.base and 2 * shape.linear_numel < shape.numel,
            "Most weights are outside the linear layers, as a mixture's experts are, and stay unquantized.",
        ),
        (training.base == "nf4" != shape.base, "NF4's scales are quantized too."),
        (training.optimizer == "muon", "Muon has the layers' matrices, and AdamW the rest."),
        (
            not hardware.gpus and training.offload_activations == "cpu",
            "--offload-activations frees nothing on the CPU.",
        ),
        (training.chunked_loss, f"The loss takes {LOSS_CHUNK_TOKENS:,} tokens at a time, and recomputes their logits."),
        (training.chunked_loss and not shape.logits, "--chunked-loss has no effect: this model has no logits."),
        (
            training.state_dtype != "auto" and not STATES[training.optimizer],
            "--state-dtype has no effect on plain SGD.",
        ),
        (
            training.gradient_dtype != "auto" and training.accumulate * hardware.ranks == 1,
            "--gradient-dtype has no effect: one rank with one batch a step sums nothing.",
        ),
        (
            timing and training.state_dtype != "auto" and memory.offloaded_numel,
            "Memory bounds the CPU's update of smaller moments too. With few cores, its arithmetic does.",
        ),
        (is_tight, "Nothing else needs the host's memory, which is nearly full. A disk tier would leave a margin."),
        (not hardware.gpus and training.offload == "none", "On the CPU, --offload none keeps shards in host memory."),
        (
            timing and memory.peaks[Tier.DISK],
            "The disk reads and writes in turn. One that does both at once is faster.",
        ),
        (hardware.ranks > 1, "Several ranks are worked out on paper: no such run has been timed."),
        (timing, "Python is as fast as on a Xeon server: about 1 ms a step for each parameter tensor."),
        (
            hardware.card,
            "The GPU is as its data sheet says, and reaches the share of each peak that an H100 does"
            + f": {_listed(of_the_card)}" * bool(of_the_card)
            + ".",
        ),
        (others, f"These rates are an H100 machine's, where --measure or --machine gave none: {_listed(others)}."),
        (memory.fits and not timing, "A step on the CPU has no estimate until its rates are known: add --measure."),
    ]
    return [text for applies, text in cases if applies]


def _listed(rates: dict[str, float]) -> str:
    return "; ".join(f"{RATES[name][0]}, {format_rate(name, rate)}" for name, rate in rates.items())
