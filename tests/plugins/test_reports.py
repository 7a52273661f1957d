"""The four reports that began this project. Each program is its example in examples/reports."""

from functools import partial

import pytest
import torch
from reports import reused_and_unused, tiny_parameters

from lightning_zero3.ops.native import NativeKernels
from tests.support.oracle import CROWDED, DDP, ON_DEVICE, STARVED, assert_matches_ddp, assert_same, observe, see


def changing_order(trainer):
    from reports.changing_order import TRAINER, ShuffledBert

    trainer(**TRAINER).fit(ShuffledBert())


def test_module_order_changes_between_validation_and_training_and_steps(ranks):
    assert_matches_ddp(ranks(3), changing_order, {}, {"chunk_size": 2048, "device_memory": 16_384})


def changing_order_from(rate, trainer):
    from reports.changing_order import TRAINER, ShuffledBert

    trainer(**TRAINER | {"max_epochs": 1}).fit(model := ShuffledBert(rate))
    see("rate", model.lr)


def test_the_rate_finder_leaves_that_model_as_if_it_had_been_given_the_rate(ranks):
    got = ranks(3).run(observe, partial(changing_order_from, 0.5), {"auto_lr_find": True})
    rate = dict(got[0])["rate"]
    assert rate != 0.5
    assert_same(ranks(3).run(observe, partial(changing_order_from, rate), {}), got)


def state_off_the_gpu(trainer):
    from reports.state_off_the_gpu import TRAINER, NeoX

    trainer(**TRAINER).fit(NeoX())


def _with_cpu_kernel_counted(options):
    updated = []
    with pytest.MonkeyPatch.context() as patch:
        real = NativeKernels.update
        patch.setattr(
            NativeKernels, "update", lambda *args, **into: updated.append(len(args[2])) or real(*args, **into)
        )
        return observe(state_off_the_gpu, options), sum(updated)


def test_the_kernel_follows_state_that_is_off_the_gpu(ranks):
    from reports.state_off_the_gpu import OPTIONS, NeoX

    got, updated = zip(*ranks(2).run(_with_cpu_kernel_counted, OPTIONS | {"update_route": "cpu"}), strict=True)
    assert sum(updated) >= 4 * sum(parameter.numel() for parameter in NeoX().parameters())  # In four steps.
    assert_same(ranks(2).run(observe, state_off_the_gpu, DDP), got, tolerance=1e-2)  # DDP's sums and weights are bf16.


class WatchedReuse(reused_and_unused.Reuse):
    def on_train_batch_end(self, outputs, *_):
        see("dtype", outputs["outputs"].dtype)
        see("scale", self.trainer.scaler.get_scale())

    def on_before_optimizer_step(self, optimizer):
        see("gradient", self.twice.weight.grad.nan_to_num(0, 0, 0) * (self.global_step != 2))

    def on_train_end(self):
        state = self.trainer.optimizers[0].state
        see("steps", (self.global_step, int(state[self.twice.weight]["step"]), self.never.weight in state))


def reuse(trainer):
    trainer(plugins=reused_and_unused.fp16(), **reused_and_unused.TRAINER).fit(WatchedReuse())


@pytest.mark.parametrize("size", [1, 2])
def test_reused_and_unused_layers_in_fp16_drop_no_gradient(ranks, size):
    assert_matches_ddp(ranks(size), reuse, reused_and_unused.OPTIONS, tolerance=1e-3, delays=True)  # fp16's spacing.
    for seen in ranks(size).run(observe, reuse, reused_and_unused.OPTIONS):
        batches = 12 // size
        assert {value for name, value in seen if name == "dtype"} == {torch.float16}
        assert [value for name, value in seen if name == "scale"] == [4, 4] + [2] * (batches - 2)
        assert dict(seen)["steps"] == (batches, batches - 1, False)


def test_the_last_two_hold_with_state_on_disk(ranks, tmp_path):
    from reports.state_off_the_gpu import OPTIONS

    on_disk = {"offload_optimizer": "nvme", "nvme_path": tmp_path}
    assert_matches_ddp(ranks(2), state_off_the_gpu, OPTIONS | on_disk, tolerance=1e-2)  # The tolerances are as above.
    assert_matches_ddp(ranks(2), reuse, reused_and_unused.OPTIONS | on_disk, tolerance=1e-3, delays=True)


def tiny(trainer):
    trainer(**tiny_parameters.TRAINER).fit(tiny_parameters.Tiny())


@pytest.mark.parametrize("size", [4, 5, 6, 8])
def test_parameters_smaller_than_the_world(ranks, size):
    def weights(pool, options):
        return [[item for item in seen if item[0] != "loss"] for seen in pool.run(observe, tiny, options)]

    alone = weights(ranks(1), DDP)
    for options in ({}, STARVED, ON_DEVICE, CROWDED | {"fetch": "all_gather"}):
        assert_same(alone * size, weights(ranks(size), options))
