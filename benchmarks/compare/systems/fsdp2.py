"""FSDP2: fp32 shards on the host or the GPU, bf16 compute and reduction, and fused AdamW, in a plain loop."""

from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from benchmarks.compare import workload
from benchmarks.compare.jobs import Job
from benchmarks.compare.recorder import Recorder
from benchmarks.compare.systems import plain


def train(job: Job, recorder: Recorder) -> None:
    on_gpu, offloads = job.device == "cuda", job.row == "fsdp2"
    recorder.fit_begins()
    if on_gpu:
        torch.cuda.set_device(torch.cuda.current_device())  # Or the mesh would choose by the rank.
    meeting = {"store": dist.HashStore()} if job.ranks == 1 else {}
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, rank=job.rank, world_size=job.ranks, **meeting)
    shard = partial(
        fully_shard,
        mesh=dist.init_device_mesh(job.device, (job.ranks,)),
        mp_policy=MixedPrecisionPolicy(param_dtype=None if job.precision == "32-true" else torch.bfloat16),
        offload_policy=CPUOffloadPolicy(pin_memory=on_gpu) if offloads else OffloadPolicy(),
    )
    model = workload.build_on_device(job).float()
    for layer in workload.layers(model):
        shard(layer)
    shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), **workload.adamw_settings(job), fused=True)

    @torch.no_grad()
    def update(clip: float | None) -> Tensor | None:
        norm = None
        if clip:  # As `clip_grad_norm_`.
            gradients = [parameter.grad.to_local() for parameter in model.parameters()]
            square = torch.nn.utils.get_total_norm(gradients).square().to(job.device)
            dist.all_reduce(square)
            norm = square.sqrt()
            torch._foreach_mul_(gradients, min(clip / (float(norm) + 1e-6), 1.0))
        optimizer.step()
        optimizer.zero_grad()
        return norm

    without_autocast = replace(job, precision="bf16-true")  # The policy casts the weights.
    plain.loop(job, recorder, model, partial(plain.backward, without_autocast, model), update)
