"""Checks our fp32 masters, after some steps, against torch's AdamW on fp32 masters.

Two correct bf16 runs drift apart: a last bit of a master rounds one weight the other way, the rounding of every
activation after it changes, and Adam turns that noise into whole steps wherever a gradient is small. A tolerance wide
enough for that would let wrong updates pass. So the reference is *pinned*: a plain model computes its own gradients,
by deterministic algorithms, at the weights that our run had in that step. Its masters and moments are its own
throughout. The gradients are then the same to the bit, and only fp32 rounding is left between the two updates.

Pinning hides no fault of ours. A forward that used other weights gives other gradients, and weights that are not the
rounding of the reference's masters are counted. Two more references give the scale: one that runs *free*, and a
*control* with clipping the other way, which has to fail.
"""

import os
from typing import Any

import torch
from torch import Tensor

from benchmarks.compare import workload
from benchmarks.compare.jobs import CLIP, Job
from benchmarks.compare.recorder import Recorder
from benchmarks.compare.systems import plain, zero3

# The worst case for rounding is a norm's weight: at 1.0, a step of 1e-4 is rounded by up to 6e-8, or 6e-4 of itself,
# a few times in each update. Other weights are 50 times smaller.
TOLERANCES = {
    "tensor_error": 5e-3,  # |ours - reference| / |reference - initial| in the 2-norm, for the worst tensor.
    "element_error": 2e-2,  # The largest difference of any one weight, in learning rates.
    "stale_share": 1e-2,  # Of a tensor's 16-bit weights in a step. A tie or a last bit flips about 1 in 30,000.
}


def train(job: Job, recorder: Recorder) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # Our buffers are to be made as in any other run.
    workload.fit(_Checked(job, recorder), zero3.strategy_for(job))


class _Checked(zero3.LanguageModel):
    def __init__(self, job: Job, recorder: Recorder) -> None:
        super().__init__(job, recorder)
        self._weights_by_step: list[list[Tensor]] = []

    def training_step(self, tokens: Tensor, index: int) -> Tensor:
        loss = super().training_step(tokens, index)
        if index % self.job.accumulation == 0:  # After the forward, so that the update still overlaps it.
            self._weights_by_step.append([_copy(parameter, self.device) for parameter in self.parameters()])
        return loss

    def details(self) -> dict[str, Any]:
        details, masters = super().details(), self.trainer.strategy._engine.masters()
        ours = [_copy(masters[name], self.device) for name, _ in self.named_parameters()]
        return details | {"check": judge(self.job, ours, self._weights_by_step)}


def judge(job: Job, masters: list[Tensor], weights_by_step: list[list[Tensor]]) -> dict[str, Any]:
    clip = job.phases[0].clip
    pinned = _compare(job, clip, masters, weights_by_step)
    control = _compare(job, None if clip else CLIP, masters, weights_by_step)
    free = _compare(job, clip, masters, None)
    fired = clip is None or min(pinned["norms"]) > clip
    passed = _within_tolerance(pinned) and not _within_tolerance(control) and fired
    return {"passed": passed, "tolerances": TOLERANCES, "pinned": pinned, "control": control, "free": free}


def _within_tolerance(errors: dict[str, Any]) -> bool:
    return all(errors[name] <= tolerance for name, tolerance in TOLERANCES.items())


def _compare(
    job: Job, clip: float | None, ours: list[Tensor], weights_by_step: list[list[Tensor]] | None
) -> dict[str, Any]:
    model = workload.build_on_device(job)
    names, weights = zip(*((name, parameter.detach()) for name, parameter in model.named_parameters()), strict=True)
    initial = [weight.clone() for weight in weights]
    optimizer = plain.MasterAdamW(model.parameters(), workload.adamw_settings(job))
    losses, norms, stale = [], [], [torch.zeros((), device=job.device)]
    for step, batches in enumerate(workload.steps(job)[:-1]):
        for weight, pinned in zip(weights, weights_by_step[step], strict=True) if weights_by_step else ():
            stale.append(((weight != pinned).sum() - 1) / weight.numel())  # One flip is much in a small tensor.
            weight.copy_(pinned)
        losses.append(torch.stack(plain.backward(job, model, batches, optimizer.take_gradients)).mean())
        if (norm := optimizer.step(clip)) is not None:
            norms.append(norm)

    rows = [
        torch.stack([(mine - theirs).norm(), (theirs - first).norm(), (mine - theirs).abs().max()])
        for mine, theirs, first in zip(ours, optimizer.masters, initial, strict=True)
    ]
    apart, moved, largest = torch.stack(rows).T  # torch's `max` keeps a NaN, which then fails every comparison.
    return {
        "error": float(apart.norm() / moved.norm()),
        "tensor_error": float((apart / moved).max()),
        "worst_tensor": names[int((apart / moved).argmax())],
        "element_error": float(largest.max()) / job.learning_rate,
        "stale_share": float(torch.stack(stale).max()),
        "losses": [float(loss) for loss in losses],
        "norms": [float(norm) for norm in norms],
    }


def _copy(sharded: Tensor, device: torch.device) -> Tensor:
    return torch.empty(sharded.shape, dtype=sharded.dtype, device=device).copy_(sharded.detach())
