"""Several ranks on one machine: each one's device and environment, and what they send each other."""

import os
from collections import Counter

import psutil
import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CUDAAccelerator

from benchmarks.compare.jobs import Job


class Cards(CUDAAccelerator):
    """Gives the ranks the GPUs in turn, so that there may be more ranks than GPUs."""

    parse_devices = staticmethod(int)

    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("cuda", rank % torch.cuda.device_count()) for rank in range(devices)]


def join(job: Job, port: int) -> None:
    """Set up this process as a launcher would."""
    rank = str(job.rank)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(job.ranks))
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // job.ranks))
    if job.device == "cuda":
        torch.cuda.set_device(Cards.get_parallel_devices(job.ranks)[job.rank])
    if share_cards(job):  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def share_cards(job: Job) -> bool:
    return job.device == "cuda" and job.ranks > torch.cuda.device_count()


def traffic(job: Job) -> Counter[str]:
    """Return the collectives that this rank has launched by backend, and the machine's bytes if all cross loopback."""
    counts = Counter[str]()
    if job.ranks > 1 and dist.is_initialized():
        for group in dist.distributed_c10d._world.pg_map:
            counts["nccl" if "nccl" in dist.get_backend(group) else "gloo"] += group._get_sequence_number_for_group()
        if job.device == "cpu" or share_cards(job):
            counts["bytes"] = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    return counts
