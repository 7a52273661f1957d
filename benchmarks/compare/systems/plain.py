"""No offload: the floor, Lightning with fused AdamW, alone or under DDP, and the reference for the numbers."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.compare import workload
from benchmarks.compare.jobs import Job
from benchmarks.compare.recorder import Recorder


def train(job: Job, recorder: Recorder) -> None:
    {"floor": _floor, "plain": _lightning, "ddp": _lightning, "reference": _reference}[job.row](job, recorder)


class MasterAdamW:
    """torch's own clipping and AdamW, on fp32 copies of the parameters, with gradients summed in fp32."""

    def __init__(self, parameters: Iterable[Tensor], settings: dict[str, Any]) -> None:
        self._parameters = list(parameters)
        self.masters = [parameter.detach().to(torch.float32, copy=True) for parameter in self._parameters]
        self._adamw = torch.optim.AdamW(self.masters, **settings, fused=True)

    def take_gradients(self) -> None:
        for parameter, master in zip(self._parameters, self.masters, strict=True):
            master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
            parameter.grad = None

    @torch.no_grad()
    def step(self, clip: float | None) -> Tensor | None:
        """Returns the norm before clipping, if it clips."""
        norm = nn.utils.clip_grad_norm_(self.masters, clip) if clip else None
        self._adamw.step()
        self._adamw.zero_grad()
        for parameter, master in zip(self._parameters, self.masters, strict=True):
            parameter.copy_(master)
        return norm


def backward(job: Job, model: nn.Module, batches: list[Tensor], then: Callable[[], None] | None = None) -> list[Tensor]:
    """Forward and backward on a step's batches, as Lightning runs them. Returns the losses."""
    losses = []
    for tokens in batches:
        loss = _forward(job, model, tokens)
        (loss / len(batches)).backward()
        losses.append(loss.detach())
        if then is not None:
            then()
    return losses


def loop(
    job: Job,
    recorder: Recorder,
    model: nn.Module,
    passes: Callable[[list[Tensor]], list[Tensor]],
    update: Callable[[float | None], Tensor | None],
) -> None:
    """Training without Lightning. `passes` returns a step's losses. `update` takes the limit, and returns the norm."""
    for batches in workload.steps(job):
        recorder.step_begins(model)
        for loss in passes(batches):
            recorder.add_loss(loss)
        if (norm := update(recorder.phase.clip)) is not None:
            recorder.add_norm(norm)
        if recorder.validates_after_step:
            _validate(job, recorder, model)


def _forward(job: Job, model: nn.Module, tokens: Tensor) -> Tensor:
    with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16-mixed"):
        return workload.loss_of(job, model, tokens)


@torch.no_grad()
def _validate(job: Job, recorder: Recorder, model: nn.Module) -> None:
    model.eval()
    for tokens in workload.validation_batches(job, recorder.phase):
        recorder.add_validation_loss(_forward(job, model, tokens.to(job.device)))
    model.train()


def _floor(job: Job, recorder: Recorder) -> None:
    recorder.fit_begins()
    model = workload.build_on_device(job)
    loop(job, recorder, model, partial(backward, job, model), lambda clip: model.zero_grad())


def _reference(job: Job, recorder: Recorder) -> None:
    recorder.fit_begins()
    model = workload.build_on_device(job)
    optimizer = MasterAdamW(model.parameters(), workload.adamw_settings(job))
    loop(job, recorder, model, partial(backward, job, model, then=optimizer.take_gradients), optimizer.step)


def _lightning(job: Job, recorder: Recorder) -> None:
    workload.fit(_Fused(job, recorder), "ddp" if job.row == "ddp" else "auto")


class _Fused(workload.LanguageModel):
    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.job.optimizer != "adamw":
            return super().configure_optimizers()
        return torch.optim.AdamW(self.parameters(), **workload.adamw_settings(self.job), fused=True)

    def configure_gradient_clipping(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        if clip := self.trainer.gradient_clip_val:  # The call that Lightning makes, which drops the norm.
            self.recorder.add_norm(nn.utils.clip_grad_norm_(self.parameters(), clip))
