"""Each part of a plan's estimate agrees with what torch or the strategy really does."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch
import transformers
from chunked_loss import chunked_loss
from torch.utils.flop_counter import FlopCounterMode

from lightning_zero3.cli.estimate import memory
from lightning_zero3.cli.estimate.activations import Activations, activations_of, layer_bytes
from lightning_zero3.cli.estimate.choices import LOSS_CHUNK_TOKENS
from lightning_zero3.cli.estimate.hardware import CONTEXT_BYTES, Hardware
from lightning_zero3.cli.estimate.pretrained import shape_of_pretrained
from lightning_zero3.cli.estimate.shape import Shape
from lightning_zero3.cli.estimate.timing import timing_of
from lightning_zero3.cli.estimate.training import Training
from tests.support.cards import Card, planning_on
from tests.support.oracle import make_trainer
from tests.support.planning import CHUNKS, LAYER_BYTES, LAYERS, ROW_BYTES, Deep

TOKENS = torch.randint(100, (2, 8))
SIZES = {"vocab_size": 100, "hidden_size": 128, "num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 0}
GATED = SIZES | {"intermediate_size": 320, "num_key_value_heads": 2, "head_dim": 32}
CONFIGS = {"llama": GATED, "qwen3": GATED, "gpt2": SIZES | {"attn_pdrop": 0.0, "resid_pdrop": 0.0}}
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
}


def built(kind, layers, folder):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, use_cache=False, **CONFIGS[kind])
    config.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_config(config), shape_of_pretrained(str(folder))


def saved_bytes(model, training):
    """What autograd keeps, less the weights and their casts: those are as large for any batch."""

    def kept(tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        mixed = torch.autocast("cpu", enabled=training.dtype != training.compute_dtype)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), mixed:
            model.to(training.dtype)(tokens)
        return sum(storages.values())

    return kept(TOKENS.repeat(2, 1)) - kept(TOKENS)


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("llama", "bf16-true"),
        ("llama", "bf16-mixed"),
        ("llama", "32-true"),
        ("qwen3", "bf16-true"),
        ("gpt2", "32-true"),
    ],
)
def test_a_layers_activations_are_those_that_autograd_saves(tmp_path, kind, precision):
    training = Training(TOKENS.numel(), 8, precision)
    (shallow, _), (deep, shape) = built(kind, 1, tmp_path), built(kind, 2, tmp_path)
    assert shape.numel == deep.num_parameters() and not shape.assumptions
    real = saved_bytes(deep, training) - saved_bytes(shallow, training)
    assert TOKENS.numel() * layer_bytes(shape, training) == pytest.approx(real, rel=0.05)  # Statistics are left out.


@pytest.mark.parametrize("chunked", [False, True])
def test_the_peak_at_the_loss_is_what_torch_allocates(tmp_path, monkeypatch, chunked):
    monkeypatch.setitem(CONFIGS, "llama", GATED | {"vocab_size": 4000})
    (model, shape), tokens = built("llama", 1, tmp_path), torch.randint(100, (16, 256))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.profiler.profile(profile_memory=True) as profile:
        (chunked_loss(model, tokens, LOSS_CHUNK_TOKENS) if chunked else model(tokens, labels=tokens).loss).backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    real = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    planned = activations_of(shape, Training(tokens.numel(), 256, "32-true", checkpointing=True, chunked_loss=chunked))
    assert planned.peak_bytes == pytest.approx(real, rel=0.1) and planned.logit_bytes > real / 2


@pytest.mark.parametrize(("checkpointing", "chunked"), [(False, False), (True, False), (True, True)])
def test_the_flops_are_those_that_torch_counts(tmp_path, checkpointing, chunked):
    model, shape = built("llama", 2, tmp_path)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with FlopCounterMode(display=False) as counter:
        (chunked_loss(model, TOKENS, 4) if chunked else model(TOKENS, labels=TOKENS).loss).backward()
    training = Training(TOKENS.numel(), 8, "32-true", checkpointing=checkpointing, chunked_loss=chunked)
    hardware = Hardware(0, 0, 10**12, rates={"cpu_matmul_float32": 1, "cpu_copy": 1e19})  # So a second is a FLOP.
    timing = timing_of(shape, training, hardware, memory.memory_of(shape, training, hardware))
    assert timing.seconds == pytest.approx(counter.get_total_flops(), rel=0.03)  # Attention is 2% of either.


def usage_of_a_run(training, capacity):
    class Program(Deep):
        def configure_optimizers(self):
            return OPTIMIZERS[training.optimizer](self.parameters())

        def on_train_batch_end(self, *_):
            self.usage = self.trainer.strategy.memory_usage()

    settings = {"precision": training.precision, "accumulate_grad_batches": training.accumulate, "max_epochs": 1}
    with planning_on(Card(capacity)):
        options = CHUNKS | {"state_dtype": training.state_dtype, "gradient_dtype": training.gradient_dtype}
        trainer = make_trainer(options, limit_train_batches=2 * training.accumulate, gradient_clip_val=1e-6, **settings)
        trainer.fit(program := Program())
    return program.usage


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"precision": "bf16-true"},
        {"precision": "bf16-true", "accumulate": 2},
        {"precision": "bf16-true", "accumulate": 2, "gradient_dtype": "bfloat16", "state_dtype": "int8"},
        {"state_dtype": "bfloat16"},
        {"precision": "bf16-mixed", "optimizer": "sgd-momentum"},
        {"precision": "64-true", "optimizer": "sgd"},
    ],
    ids=str,
)
def test_each_part_is_where_the_planner_puts_it(ranks, monkeypatch, changes):
    training, capacity = replace(Training(1, 1, "32-true"), **changes), 100_000
    (real,) = ranks(1).run(usage_of_a_run, training, capacity)
    monkeypatch.setattr(memory, "_CHUNK_BYTES", LAYER_BYTES)
    monkeypatch.setattr(memory, "activations_of", lambda *_: Activations(0, 2 * ROW_BYTES, 0))
    shape = Shape((16 * 16,) * LAYERS, LAYERS, 16, 16, 16, 16, 0)
    buffers = memory.memory_of(shape, training, Hardware(1, capacity + CONTEXT_BYTES, 10**12)).buffers
    planned = {tier.value: {role.value: n for role, n in parts.items()} for tier, parts in buffers.items() if parts}
    assert planned == {tier: parts for tier, parts in real.items() if parts}


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_model_that_fits_the_gpus_must_still_be_built_on_the_host(gpus):
    shape, host_bytes = Shape((10**8,) * 70, 70, 16, 16, 16, 16, 0), 12 * 10**9
    planned = memory.memory_of(shape, Training(1, 1, trainable=0.001), Hardware(gpus, 80 * 10**9, host_bytes))
    shortages = {tier.value: nbytes for tier, nbytes in planned.shortages.items()}
    assert shortages == {"host": 14 * 10**9 + gpus * memory.GPU_PROCESS_BYTES - host_bytes}
