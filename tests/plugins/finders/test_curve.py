"""The choice of a rate, on made-up curves."""

import numpy as np
import pytest

from lightning_zero3.plugins.finders.curve import Curve, has_blown_up

RATES = np.logspace(-8, 0, 100)


def valley(bottom):
    decades = np.log10(RATES / bottom)
    return np.where(decades < 0, -np.exp(-np.square(decades / 0.7)), np.minimum(3 * np.square(decades), 9) - 1)


@pytest.mark.parametrize("level", [-100, 0, 3])
@pytest.mark.parametrize("bottom", [1e-4, 1e-2, 1])
def test_the_choice_is_a_little_before_the_bottom(level, bottom):
    noise = np.random.default_rng(0).normal(0, 0.2, (20, 100))
    assert all(bottom / 30 < Curve(RATES, level + valley(bottom) + each).choice < bottom / 2 for each in noise)


def test_noise_alone_seldom_gives_a_choice():
    noise = np.random.default_rng(0).lognormal(size=(500, 100))
    assert sum(Curve(RATES, each).choice is not None for each in noise) < 10


def test_other_batches_are_no_control():
    curve, control = (Curve(RATES, each) for each in np.random.default_rng(0).normal(size=(2, 100)))
    assert curve.less_the_noise_of(control) is curve


def test_one_spike_is_no_blow_up():
    assert [has_blown_up([1.0] * 30 + end) for end in ([50], [50, 1, 50], [9, 9, 9], [np.nan])] == [0, 0, 1, 1]
