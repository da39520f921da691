"""The figures that `bench` makes of its timings, against simulated engines whose true speeds are known."""

import numpy as np
import pytest

from dflash_train.serving.bench import Setup, compared
from dflash_train.serving.engines import Timing
from support.costs import shape


def timing(tokens, seconds, acceptance=1.0):
    decoded = sum(tokens) - len(tokens)
    return Timing(["text"] * len(tokens), list(tokens), list(seconds), 0, decoded, decoded / acceptance)


def test_the_step_cost_and_the_needed_acceptance_are_those_of_the_engine():
    # Prefill takes 20 and each of 80 plain steps 1. A step with a draft takes 1.5.
    plain = [timing([81, 81], [100, 100])]
    row = Setup("untrained", 7, shape(1))
    result = compared(row, 1, [timing([81, 81], [140, 140])], plain, prefill_share=0.2)
    assert (result.speed_up, result.step_cost, result.break_even) == pytest.approx((100 / 140, 1.5, 1.5))
    assert 20 + 80 / result.to_double * 1.5 == pytest.approx(50)
    assert compared(row, 1, [timing([81, 81], [80, 80], acceptance=2)], plain, 0.2).step_cost == pytest.approx(1.5)
    assert compared(Setup("untrained", 2, shape(1)), 1, [timing([81, 81], [140, 140])], plain, 0.2).to_double is None
    assert compared(row, 1, [timing([81, 81], [110, 110])], plain, prefill_share=0.6).to_double is None


@pytest.mark.parametrize(("drift", "spread"), [(0.05, 0.02), (0.002, 0.2), (0.03, 0.15)])
def test_the_interval_covers_the_true_speed_up_whether_rounds_or_prompts_vary(drift, spread):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(400):
        tokens = rng.integers(60, 128, 16)
        by_prompt = rng.normal(1, spread, 16) / 1.5
        plain, own = (
            [timing(tokens, tokens * each * rng.normal(1, drift) * rng.normal(1, 0.02, 16)) for _ in range(3)]
            for each in (1, by_prompt)
        )
        low, high = compared(Setup("ngram", 3), 1, own, plain, 0).interval
        covered.append(low <= 1.5 <= high)
    assert 0.93 <= np.mean(covered) < 1
