"""The work that every system gets: the same model, initial weights, batches and optimizer."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, BertForMaskedLM

from benchmarks.compare import optimizers
from benchmarks.compare.jobs import SIZES, Job, Phase
from benchmarks.compare.quantized import build_nf4
from benchmarks.compare.ranks import Cards, share_cards
from benchmarks.compare.recorder import Recorder

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from adapters import with_adapters
from chunked_loss import chunked_loss

_MASK_TOKEN = 103  # BERT's own.
_MASKED_EVERY = 7  # Positions, for about BERT's 15%.


def build(job: Job) -> nn.Module:
    """On the default device, in the default dtype."""
    size = SIZES[job.size]
    config = AutoConfig.for_model(**size.config)
    torch.manual_seed(0)
    if job.nf4:
        model = build_nf4(config, job.device)
    else:
        model = BertForMaskedLM(config) if size.masked else AutoModelForCausalLM.from_config(config)
    if size.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in layers(model) if job.compile_layers else ():
        layer.compile()
    return with_adapters(model, job.lora_rank) if job.lora_rank else model


def layers(model: nn.Module) -> nn.ModuleList:
    return model.bert.encoder.layer if isinstance(model, BertForMaskedLM) else model.get_decoder().layers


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

    A phase of one size repeats its batches, so that the loss falls and depends on every update. A check draws new
    ones, so that the moments differ from the gradient.
    """
    every = []
    for phase in job.phases:
        generator = torch.Generator().manual_seed(phase.tokens + (job.rank << 24))
        for step, tokens in enumerate(job.tokens_by_step(phase)):
            if step == 0 or job.check or phase.most_tokens:
                batches = list(_draw(job, job.accumulation, tokens, generator).to(job.device))
            every.append(batches)
    return [*every, every[-1]]


def validation_batches(job: Job, phase: Phase) -> list[Tensor]:
    """One of the phase's smallest size, and one of its largest. They stay on the host, as a loader's do."""
    generator = torch.Generator().manual_seed(0)
    return [_draw(job, 1, tokens, generator)[0] for tokens in (phase.tokens, phase.most_tokens or phase.tokens)]


def loss_of(job: Job, model: nn.Module, tokens: Tensor) -> Tensor:
    if job.loss_chunk:
        return chunked_loss(model, tokens, job.loss_chunk)
    if not SIZES[job.size].masked:
        return model(tokens, labels=tokens).loss
    inputs, labels = tokens.clone(), torch.full_like(tokens, -100)
    inputs[:, ::_MASKED_EVERY].fill_(_MASK_TOKEN)
    labels[:, ::_MASKED_EVERY] = tokens[:, ::_MASKED_EVERY]
    return model(inputs, labels=labels).loss


class LanguageModel(L.LightningModule):
    """Overrides no hook that sees gradients, since a system may have to slow down for one."""

    def __init__(self, job: Job, recorder: Recorder) -> None:
        super().__init__()
        self.job, self.recorder = job, recorder

    def configure_model(self) -> None:
        self.model = build(self.job)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.job.optimizer == "muon":
            return optimizers.MuonBesideAdamW(self.model, layers(self.model), adamw_settings(self.job))
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return optimizers.adamw_class(self.job.optimizer)(trained, **adamw_settings(self.job))

    def set_clip(self, limit: float | None) -> None:
        self.trainer.gradient_clip_val = limit

    def training_step(self, tokens: Tensor, index: int) -> Tensor:
        loss = loss_of(self.job, self.model, tokens)
        self.recorder.add_loss(loss)
        return loss

    def validation_step(self, tokens: Tensor, index: int) -> None:
        self.recorder.add_validation_loss(loss_of(self.job, self.model, tokens))


def fit(module: LanguageModel, strategy: Any) -> None:
    job = module.job
    validates = any(phase.validate for phase in job.phases)
    trainer = L.Trainer(
        accelerator=Cards() if share_cards(job) else job.device,
        devices=job.ranks,
        strategy=strategy,
        precision=job.precision,
        gradient_clip_val=module.recorder.phase.clip,
        accumulate_grad_batches=job.accumulation,
        max_epochs=1,
        limit_val_batches=None if validates else 0,
        callbacks=_Recording(),
        plugins=LightningEnvironment(),  # Detecting a cluster would start MPI wherever mpi4py is installed.
        use_distributed_sampler=False,
        barebones=True,
    )
    batches = [batch for step in steps(job) for batch in step]
    module.recorder.fit_begins()
    trainer.fit(module, iter(batches), _Validation(module) if validates else None)


class _Validation:
    """The batches of whichever phase is running."""

    def __init__(self, module: LanguageModel) -> None:
        self._module = module

    def __iter__(self) -> Iterator[Tensor]:
        yield from validation_batches(self._module.job, self._module.recorder.phase)


class _Recording(L.Callback):
    def on_train_batch_start(self, trainer: L.Trainer, module: LanguageModel, batch: Tensor, index: int) -> None:
        if index % module.job.accumulation == 0:
            module.recorder.step_begins(module.model)
            module.set_clip(module.recorder.phase.clip)
        # `val_check_interval` is for a whole fit, and each phase has its own.
        is_due = (index + 1) % module.job.accumulation == 0 and module.recorder.validates_after_step
        trainer.val_check_batch = 1 if is_due else sys.maxsize

    def on_exception(self, trainer: L.Trainer, module: LanguageModel, exception: BaseException) -> None:
        module.recorder.fail(exception)  # Before the teardown, which is slow for a large model.


def _draw(job: Job, batches: int, tokens: int, generator: torch.Generator) -> Tensor:
    size = SIZES[job.size]
    length = min(job.sequence_tokens, tokens)
    return torch.randint(size.vocabulary, (batches, tokens // length, length), generator=generator)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
