"""Real ranks that start once and then run function after function.

On a machine with a GPU the whole suite runs there, on NCCL. Ranks share the first card unless each can have one.
"""

import gc
import multiprocessing
import os
import pickle
import socket
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch

ON_GPU = torch.cuda.device_count() > 0  # Unlike `is_available`, this leaves CUDA to be started after a fork.
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

_context = multiprocessing.get_context("forkserver")
_PRELOADED = ["lightning", "lightning_zero3.plugins.strategy", "torch._dynamo", "tests.support.ranks"]
# Each new rank would take seconds to import these. With a GPU, importing them starts CUDA, which a fork cannot keep.
_PRELOADED += [] if ON_GPU else ["peft", "transformers.models.llama.modeling_llama"]
_context.set_forkserver_preload(_PRELOADED)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _serve(rank, size, nodes, port, pipe):
    gc.freeze()  # A collection would copy every page that this process shares with the fork server.
    gc.set_threshold(700)  # Python's own, so that finalizers run at the moments that they would for a user.
    per_node = size // nodes
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(size), RANK=str(rank))
    os.environ.update(LOCAL_RANK=str(rank % per_node), NODE_RANK=str(rank // per_node), TEST_NODES=str(nodes))
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.mkldnn.enabled = False  # For tiny tensors, setting its kernels up takes most of the time.
    if ON_GPU and size > torch.cuda.device_count():  # NCCL refuses two ranks on one GPU, unless on two hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    elif ON_GPU:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[rank] if visible else str(rank)
    torch.distributed.init_process_group("gloo" if not ON_GPU else "nccl" if size == 1 else "cpu:gloo,cuda:nccl")
    while True:
        function, args, kwargs = pipe.recv()
        try:
            pipe.send_bytes(pickle.dumps((function(*args, **kwargs), None)))
        except BaseException:
            pipe.send_bytes(pickle.dumps((None, traceback.format_exc())))
        gc.collect()
        gc.freeze()  # Or each later collection would walk all that the tests so far have imported.


class Ranks:
    def __init__(self, size, nodes=1):
        self.size, self.nodes, self.processes = size, nodes, {}

    def run(self, function, *args, **kwargs):
        """Each rank's result. If one fails, so does the test."""
        outcomes = self.outcomes(function, *args, stop_at_failure=True, **kwargs)
        for rank, (_, failure) in enumerate(outcomes):
            assert failure is None, f"rank {rank}: {failure}"
        return [result for result, _ in outcomes]

    def outcomes(self, function, *args, stop_at_failure=False, limit_s=240, only=None, **kwargs):
        """Each rank's result and traceback, or `only` one's. After a failure the ranks are replaced."""
        if not self.processes:
            self._start()
        for pipe in self.processes:
            pipe.send((function, args, kwargs))
        answers, deadline, failed = {}, time.monotonic() + limit_s, True
        try:
            awaited = [pipe for rank, pipe in enumerate(self.processes) if only in (None, rank)]
            while waiting := [pipe for pipe in awaited if pipe not in answers]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"{len(waiting)} ranks were still busy after {limit_s} s"
                try:
                    answers[ready[0]] = pickle.loads(ready[0].recv_bytes())
                except (EOFError, ConnectionError):
                    answers[ready[0]] = None, "died"
                if stop_at_failure and answers[ready[0]][1]:
                    break
            failed = any(failure for _, failure in answers.values())
            return [answers.get(pipe, (None, None)) for pipe in self.processes]
        finally:
            if failed:
                self.close()

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.join()
        self.processes = {}

    def _start(self):
        port = free_port()
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, self.size, self.nodes, port, theirs))
            process.start()
            theirs.close()
            self.processes[ours] = process
