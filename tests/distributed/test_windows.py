"""Ranks meet once for a window of weights, and a model that fits the cache is gathered once a step."""

from collections import Counter
from unittest.mock import patch

from torch import nn

from lightning_zero3.distributed.channel import ControlChannel
from lightning_zero3.distributed.transport import CHUNKS_PER_BUCKET, Transport
from lightning_zero3.planning.working_memory import WorkingMemory
from lightning_zero3.shards.cache import Pass
from lightning_zero3.shards.reader import ShardReader
from tests.support.oracle import DDP, ON_DEVICE, WIDTH, Program, assert_same, observe

CHUNKS, STEPS = 24, 3
SETTINGS = {"max_steps": STEPS, "accumulate_grad_batches": 2, "limit_train_batches": 4, "limit_val_batches": 0}


class Deep(Program):
    is_training = False

    def extend(self):
        self.net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(CHUNKS)))

    def on_train_batch_start(self, *_):
        Deep.is_training = True

    def on_train_batch_end(self, *_):
        Deep.is_training = False


def _counts_in_a_step(cached_chunks):
    counts = Counter()

    def ask(*args, real=ControlChannel.ask, **keywords):
        counts["requests"] += Deep.is_training
        return real(*args, **keywords)

    def gather(transport, shards, real=Transport.gather):
        counts.update({"collectives": Deep.is_training, "chunks": Deep.is_training * len(shards)})
        return real(transport, shards)

    def send(*args, real=ShardReader._send_by_host):
        counts["sent by the host"] += Deep.is_training
        return real(*args)

    def share_out(working, *_):
        working.cache.limit_bytes = sum(each.nbytes for each in working.cache.order(Pass.FORWARD)[:cached_chunks])

    with (
        patch.object(ControlChannel, "ask", ask),
        patch.object(Transport, "gather", gather),
        patch.object(ShardReader, "_send_by_host", send),
        patch.object(WorkingMemory, "share_out", share_out),
    ):
        seen = observe(Deep.main, ON_DEVICE | {"chunk_size": 256}, **SETTINGS)
    return seen, {name: count / STEPS for name, count in counts.items() if count}


def _run(ranks, cached_chunks):
    seen, counts = zip(*ranks(2).run(_counts_in_a_step, cached_chunks), strict=True)
    assert_same(ranks(2).run(observe, Deep.main, DDP, **SETTINGS), seen)
    assert counts[0] == counts[1]
    return counts[0]


def test_a_model_that_fits_takes_one_request(ranks):
    assert _run(ranks, CHUNKS) == {"requests": 1, "chunks": CHUNKS, "collectives": CHUNKS / CHUNKS_PER_BUCKET}


def test_a_larger_one_takes_a_request_for_several_chunks(ranks):
    counts = _run(ranks, CHUNKS - 7)
    assert "sent by the host" not in counts and CHUNKS < counts["chunks"] < 3 * CHUNKS
    assert counts["requests"] <= counts["chunks"] / 3


def _exchanges_in_the_last_step():
    whats = []

    def gather(channel, shard, what, *args, real=ControlChannel.gather):
        whats.append(what)
        return real(channel, shard, what, *args)

    with patch.object(ControlChannel, "gather", gather):
        observe(Program.main, ON_DEVICE, max_steps=4, limit_val_batches=0, gradient_clip_val=0.01)
    *_, before, last = (index for index, what in enumerate(whats) if what == "the start of a training step")
    return whats[before:last]


def test_a_clipped_step_of_a_model_that_fits_takes_eight_exchanges(ranks):
    for whats in ranks(2).run(_exchanges_in_the_last_step):
        assert "the gradients' norm" in whats and len(whats) <= 8, whats
