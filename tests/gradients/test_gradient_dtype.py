"""`gradient_dtype` decides how gradients are summed, and nothing else."""

import pytest
import torch

from tests.support.oracle import DDP, OFFLOADED, ON_DEVICE, Program, assert_same, make_trainer, observe, see

NARROW = {"gradient_dtype": "bfloat16"}
SETTINGS = {"precision": "bf16-true", "accumulate_grad_batches": 5, "max_epochs": 1}

_gradient_bytes = []


class ShowsSums(Program):
    def on_before_optimizer_step(self, optimizer):
        for name, weight in self.named_parameters():
            see(f"sum of {name}", weight.grad)
        usage = getattr(self.trainer.strategy, "memory_usage", dict)()
        _gradient_bytes.append(sum(roles.get("gradients", 0) for roles in usage.values()))


def _sums(pool, options):
    results = pool.run(observe, ShowsSums.main, options, **SETTINGS)
    return [[(name, value) for name, value in seen if name.startswith("sum")] for seen in results]


def _last_gradient_bytes():
    return _gradient_bytes[-1]


@pytest.mark.parametrize("tiers", [ON_DEVICE, OFFLOADED])
def test_a_lone_ranks_narrow_sums_are_ddps_bit_for_bit_and_the_default_is_wider(ranks, tiers):
    wanted = _sums(ranks(1), DDP)
    assert_same(wanted, _sums(ranks(1), tiers | NARROW), tolerance=0)
    ((*wide,),) = _sums(ranks(1), tiers)
    assert not all(torch.equal(ours, theirs) for (_, ours), (_, theirs) in zip(wide, wanted[0], strict=True))


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("tiers", [ON_DEVICE, OFFLOADED])
def test_narrow_sums_take_half_the_memory_and_train_as_ddp_does(ranks, size, tiers):
    pool, sizes = ranks(size), []
    wanted = pool.run(observe, ShowsSums.main, DDP, **SETTINGS)
    for options in (tiers, tiers | NARROW):
        assert_same(wanted, pool.run(observe, ShowsSums.main, options, **SETTINGS), tolerance=2e-2)
        sizes.append(pool.run(_last_gradient_bytes)[0])
    assert sizes[0] == 2 * sizes[1] > 0


def _fit(precision):
    make_trainer(NARROW, precision=precision).fit(Program())


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-true"])
def test_any_other_precision_is_refused(ranks, precision):
    with pytest.raises(Exception, match=f'is for `precision="bf16-true"`.*the precision is "{precision}"'):
        ranks(1).run(_fit, precision)
