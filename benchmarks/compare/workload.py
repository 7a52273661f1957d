"""The work that every system gets: the same model, initial weights, batches and AdamW."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.compare.jobs import SEQUENCE_TOKENS, SIZES, Job
from benchmarks.compare.recorder import Recorder


def build(job: Job) -> nn.Module:
    """On the default device, in the default dtype."""
    size = SIZES[job.size]
    config = LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.key_value_heads,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    if size.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in model.model.layers if job.compile_layers else ():
        layer.compile()
    return model


def build_on_device(job: Job) -> nn.Module:
    """The model that `configure_model` gives under Lightning, which also casts the buffers."""
    dtype = torch.bfloat16 if job.precision == "bf16-true" else torch.float32
    with torch.device(job.device), _default_dtype(dtype):
        return build(job).to(dtype)


def adamw_settings(job: Job) -> dict[str, Any]:
    """Spelled out, because the optimizers' defaults differ."""
    return {"lr": job.learning_rate, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}


def steps(job: Job) -> list[list[Tensor]]:
    """The batches of each step, and of one more, whose start ends the last.

    A phase repeats its batches, so that the loss falls and depends on every update. A check draws new ones, so that
    the moments differ from the gradient.
    """
    every = []
    for phase in job.phases:
        generator, length = torch.Generator().manual_seed(phase.tokens), min(SEQUENCE_TOKENS, phase.tokens)
        shape = job.accumulation, phase.tokens // length, length
        for step in range(phase.warm_up + phase.steps + job.traced_steps):
            if step == 0 or job.check:
                batches = list(torch.randint(SIZES[job.size].vocabulary, shape, generator=generator).to(job.device))
            every.append(batches)
    return [*every, every[-1]]


def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


class Llama(L.LightningModule):
    """Overrides no hook that sees gradients, since a system may have to slow down for one."""

    def __init__(self, job: Job, recorder: Recorder) -> None:
        super().__init__()
        self.job, self.recorder = job, recorder

    def configure_model(self) -> None:
        self.model = build(self.job)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), **adamw_settings(self.job))

    def set_clip(self, limit: float | None) -> None:
        self.trainer.gradient_clip_val = limit

    def training_step(self, tokens: Tensor, index: int) -> Tensor:
        loss = loss_of(self.model, tokens)
        self.recorder.add_loss(loss)
        return loss


def fit(module: Llama, strategy: Any) -> None:
    job = module.job
    trainer = L.Trainer(
        accelerator=job.device,
        devices=1,
        strategy=strategy,
        precision=job.precision,
        gradient_clip_val=module.recorder.phase.clip,
        accumulate_grad_batches=job.accumulation,
        max_epochs=1,
        callbacks=_Recording(),
        plugins=LightningEnvironment(),  # Detecting a cluster would start MPI wherever mpi4py is installed.
        use_distributed_sampler=False,
        barebones=True,
    )
    batches = [batch for step in steps(job) for batch in step]
    module.recorder.fit_begins()
    trainer.fit(module, iter(batches))


class _Recording(L.Callback):
    def on_train_batch_start(self, trainer: L.Trainer, module: Llama, batch: Tensor, index: int) -> None:
        if index % module.job.accumulation == 0:
            module.recorder.step_begins()
            module.set_clip(module.recorder.phase.clip)

    def on_exception(self, trainer: L.Trainer, module: Llama, exception: BaseException) -> None:
        module.recorder.fail(exception)  # Before the teardown, which is slow for a large model.


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
