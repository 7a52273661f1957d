"""FSDP2 with CPU offload: fp32 shards on the host, bf16 compute and fused AdamW, in a plain loop."""

from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from benchmarks.compare import workload
from benchmarks.compare.jobs import Job
from benchmarks.compare.recorder import Recorder
from benchmarks.compare.systems import plain


def train(job: Job, recorder: Recorder) -> None:
    on_gpu = job.device == "cuda"
    recorder.fit_begins()
    if on_gpu:
        torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    shard = partial(
        fully_shard,
        mesh=dist.init_device_mesh(job.device, (1,)),
        mp_policy=MixedPrecisionPolicy(param_dtype=None if job.precision == "32-true" else torch.bfloat16),
        offload_policy=CPUOffloadPolicy(pin_memory=on_gpu),
    )
    model = workload.build_on_device(job).float()
    for layer in workload.layers(model):
        shard(layer)
    shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), **workload.adamw_settings(job), fused=True)

    @torch.no_grad()
    def update(clip: float | None) -> Tensor | None:
        norm = None
        if clip:  # As `clip_grad_norm_`. The one rank's shards are the whole gradients.
            gradients = [parameter.grad.to_local() for parameter in model.parameters()]
            norm = torch.nn.utils.get_total_norm(gradients)
            torch._foreach_mul_(gradients, min(clip / (float(norm) + 1e-6), 1.0))
        optimizer.step()
        optimizer.zero_grad()
        return norm

    without_autocast = replace(job, precision="bf16-true")  # The policy casts the weights.
    plain.loop(job, recorder, model, partial(plain.backward, without_autocast, model), update)
