"""The learning rate's schedule, and the edges that it shares with the noise's."""

import pytest

from dflash_train.schedules import learning_rate, noise_level
from support.helpers import resolved


def test_the_rate_warms_up_and_then_follows_a_cosine(store):
    settings = resolved(store, steps=110, warmup=1 / 11, lr=1.0)
    rates = [learning_rate(step, settings) for step in (1, 5, 10, 61, 110)]
    assert rates == pytest.approx([0.1, 0.5, 1, 0.5, 0], abs=3e-4) and rates[-1] > 0


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("share", [0, 0.04, 1])
def test_schedules_stay_in_range_in_the_shortest_runs(store, steps, share):
    settings = resolved(store, steps=steps, warmup=share, noise_warmup=share, noise_start=0.05)
    for step in range(1, steps + 1):
        assert 0 <= noise_level(step, settings) <= 0.05 and 0 < learning_rate(step, settings) <= settings.lr
