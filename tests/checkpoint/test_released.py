"""Checkpoints that version 0.1.0 wrote resume to the numbers of an unbroken run in plain torch."""

import pytest
import torch

from tests.support.oracle import make_trainer
from tests.support.record_released import CASES, RANKS, STEPS, Fitted, optimizer_and_scheduler
from tests.support.resuming import FIXTURES

# Allows for fused fp32 arithmetic over six steps. A master that lost its low bits is off by about 1e-3.
TOLERANCE = {"rtol": 1e-5, "atol": 1e-8}


def _in_plain_torch(steps, precision):
    """What a checkpoint must hold after `steps`. The optimizer steps fp32 copies of the weights."""
    model = Fitted().to(torch.bfloat16 if precision == "bf16-true" else torch.float32)
    masters = {name: getattr(model, name).detach().float().clone() for name in ("weight", "bias")}
    optimizer, scheduler = optimizer_and_scheduler(**masters).values()
    for step in range(steps):
        model.zero_grad()
        model.error(step).backward()
        for name, master in masters.items():
            master.grad = getattr(model, name).grad.float()
        optimizer.step()
        scheduler.step()
        model.load_state_dict(masters, strict=False)
    return {
        "step": steps,
        "weights": dict(model.state_dict()),
        "masters": masters if precision == "bf16-true" else {},
        "state": optimizer.state_dict()["state"],
        "rates": scheduler.get_last_lr(),
    }


def _held_in(path):
    checkpoint = torch.load(path, "cpu", weights_only=True)
    (optimizer,) = checkpoint["optimizer_states"]
    return {
        "step": checkpoint["global_step"],
        "weights": dict(checkpoint["state_dict"]),
        "masters": checkpoint.get("lightning_zero3", {}).get("masters", {}),
        "state": optimizer["state"],
        "rates": [group["lr"] for group in optimizer["param_groups"]],
    }


def _resume(case, folder):
    class Saves(Fitted):
        def on_train_start(self):
            self.trainer.save_checkpoint(folder / "opened.ckpt")

    (precision, options), model = CASES[case], Saves()
    for name, value in model.state_dict().items():
        if name != "frozen" or not options.get("exclude_frozen_parameters"):
            value.zero_()  # It must come from the file.
    trainer = make_trainer({}, precision=precision, max_epochs=2 * STEPS)
    trainer.fit(model, ckpt_path=FIXTURES / "0.1.0" / f"{case}.ckpt")
    trainer.save_checkpoint(folder / "continued.ckpt")


@pytest.mark.parametrize("case", CASES)
def test_a_released_checkpoint_opens_whole_and_trains_on(ranks, tmp_path, case):
    ranks(RANKS).run(_resume, case, tmp_path)
    for name, steps in (("opened.ckpt", STEPS), ("continued.ckpt", 2 * STEPS)):
        torch.testing.assert_close(_held_in(tmp_path / name), _in_plain_torch(steps, CASES[case][0]), **TOLERANCE)
