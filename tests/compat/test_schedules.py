"""The schedules and the loss scale, against recordings of DeepSpeed's."""

from pathlib import Path

import pytest
import torch

from lightning_zero3.compat import schedules
from lightning_zero3.compat.loss_scale import LossScaler, Scaling
from tests.support.record_optimizers import SCALERS, SCHEDULES, overflows, run_schedule

RECORDED = torch.load(Path(__file__).parent / "fixtures" / "schedules.pt")


@pytest.mark.parametrize(("case", "wanted"), list(zip(SCHEDULES, RECORDED["cases"], strict=True)))
def test_a_hundred_steps_are_deepspeeds(case, wanted):
    got = run_schedule(getattr(schedules, case[0]), case[1])
    torch.testing.assert_close(got, wanted, rtol=1e-12, atol=0)  # Doubles, in another order.


@pytest.mark.parametrize(("case", "wanted"), list(zip(SCALERS, RECORDED["scales"], strict=True)))
def test_the_loss_scale_is_deepspeeds_though_it_is_saved_and_loaded_at_each_step(case, wanted):
    scaling, scales = Scaling(loss_scale_window=4, hysteresis=case[0], consecutive_hysteresis=case[1]), []
    state = LossScaler(scaling).state_dict()
    for overflowed in overflows():
        (scaler := LossScaler(scaling)).load_state_dict(state)
        scaler.count_step(overflowed)
        state = scaler.state_dict()
        scales.append(scaler.get_scale())
    assert scales == wanted and len(set(wanted)) > 3


def test_an_overflow_at_the_least_scale_is_an_error():
    scaler = LossScaler(Scaling(initial_scale_power=1, hysteresis=1))
    scaler.count_step(overflowed=True)
    with pytest.raises(FloatingPointError, match="min_loss_scale"):
        scaler.count_step(overflowed=True)


def test_the_scale_passes_to_torchs_scaler_and_back():
    torchs, ours = torch.amp.GradScaler("cpu"), LossScaler(Scaling())
    torchs.load_state_dict(LossScaler(Scaling(initial_scale_power=5)).state_dict())
    ours.load_state_dict(torchs.state_dict())
    assert torchs.get_scale() == ours.get_scale() == 32


def test_a_second_schedule_starts_from_the_optimizers_first_rate_and_a_loaded_one_sets_it():
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    _, second = (schedules.WarmupLR(optimizer, warmup_num_steps=4, warmup_type="linear") for _ in range(2))
    second.load_state_dict({"last_batch_iteration": 2})
    assert second.get_last_lr() == second.get_lr() == [0.25]
