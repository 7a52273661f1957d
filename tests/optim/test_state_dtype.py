"""`state_dtype` makes a fused optimizer's moments smaller, and the result depends on nothing else."""

from functools import partial

import pytest
import torch
from torch import optim
from torch.utils.data import DataLoader

from lightning_zero3 import ops
from tests.support.optimizers import OPTIMIZERS, Broad, Optimized
from tests.support.oracle import CROWDED, DDP, OFFLOADED, ON_DEVICE, WIDTH, assert_same, make_trainer, observe
from tests.support.resuming import final, run_six_epochs, save_after_three_epochs

ADAMW = partial(optim.AdamW, lr=0.01, eps=1e-3)
SHORT = {"max_steps": 6, "max_epochs": -1, "limit_val_batches": 0}
DTYPES = ["bfloat16", "int8"]


class SameOnEveryRank(Broad):
    def train_dataloader(self):
        return DataLoader(torch.randn(48, WIDTH, generator=torch.Generator().manual_seed(1)), 8)

    def on_train_start(self):
        self.threads = (
            torch.get_num_threads()
        )  # Lightning gives a lone rank more, and that changes the gradients' bits.
        torch.set_num_threads(1)

    def teardown(self, stage):
        torch.set_num_threads(self.threads)

    def on_train_batch_end(self, *_):
        usage = getattr(self.trainer.strategy, "memory_usage", dict)()
        self.held = {role: sum(tier.get(role, 0) for tier in usage.values()) for role in ("weights", "optimizer state")}


def _fit(make, trainer):
    trainer(use_distributed_sampler=False).fit(SameOnEveryRank(make))


def _weights(pool, make, options, **settings):
    return final(pool.run(observe, partial(_fit, make), options, **SHORT | settings))


def _distance(first, second):
    return torch.cat([(a - b).flatten() for (_, a), (_, b) in zip(first[0], second[0], strict=True)]).norm()


@pytest.mark.parametrize(
    "make",
    [ADAMW, OPTIMIZERS["sgd"], OPTIMIZERS["adagrad"], partial(ops.FusedLamb, lr=0.01, eps=1e-3)],
    ids=["adamw", "sgd", "adagrad", "lamb"],
)
def test_the_weights_stay_near_those_of_fp32_moments(ranks, make):
    wanted, early = _weights(ranks(1), make, DDP), _weights(ranks(1), make, DDP, max_steps=1)
    for dtype, share in (("bfloat16", 0.005), ("int8", 0.06)):
        assert (
            0 < _distance(_weights(ranks(1), make, {"state_dtype": dtype}), wanted) < share * _distance(early, wanted)
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_bits_depend_on_neither_tier_nor_ranks_nor_chunks(ranks, dtype, tmp_path):
    wanted = _weights(ranks(2), ADAMW, ON_DEVICE | {"state_dtype": dtype})
    on_disk = {"offload_optimizer": "nvme", "nvme_path": tmp_path}
    for size, options in [(1, OFFLOADED | {"update_route": "streamed"}), (2, CROWDED), (2, on_disk)]:
        assert_same(wanted, _weights(ranks(size), ADAMW, options | {"state_dtype": dtype}), tolerance=0)


def _held(dtype):
    make_trainer({"state_dtype": dtype}, precision="bf16-true", **SHORT).fit(model := SameOnEveryRank(ADAMW))
    return model.held


@pytest.mark.parametrize(("dtype", "times"), [("auto", 4), (" BFloat16", 2), ("int8", 1)])
def test_adamws_moments_beside_16_bit_weights(ranks, dtype, times):
    (held,) = ranks(1).run(_held, dtype)
    assert held["optimizer state"] == times * held["weights"]


@pytest.mark.parametrize(("dtype", "kind"), [("bfloat16", "full"), ("int8", "full"), ("int8", "sharded")])
def test_a_checkpoint_resumes_bit_for_bit_and_under_any_other_dtype(ranks, tmp_path, dtype, kind):
    pool, path, options = ranks(2), tmp_path / "a.ckpt", ON_DEVICE | {"state_dtype": dtype, "state_dict_type": kind}
    wanted = final(pool.run(observe, partial(run_six_epochs, None), options))
    pool.run(observe, partial(save_after_three_epochs, path), options)
    assert_same(wanted, final(pool.run(observe, partial(run_six_epochs, path), options)), tolerance=0)
    for other in [{}, DDP] if kind == "full" else [{"state_dtype": "bfloat16"}]:
        assert_same(wanted, final(pool.run(observe, partial(run_six_epochs, path), other)), tolerance=5e-3)


def _fit_in_8_bits(make):
    make_trainer({"state_dtype": "int8"}, **SHORT).fit(Optimized(make))


def _what_cannot_be_honoured():
    with pytest.warns(UserWarning, match="`state_dtype` has no effect.*no kernel for NAdam"):
        _fit_in_8_bits(optim.NAdam)
    with pytest.raises(ValueError, match="centered=False"):
        _fit_in_8_bits(OPTIMIZERS["rmsprop"])
    with pytest.raises(ValueError, match="a positive `eps`"):
        _fit_in_8_bits(partial(optim.Adam, eps=0))


def test_what_cannot_be_honoured_is_reported_or_refused(ranks):
    ranks(1).run(_what_cannot_be_honoured)
