"""Intervals, against simulated effects and against scipy's t test."""

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from dflash_train.evaluation.scores import contributions, estimate
from support.simulation import simulated


@pytest.mark.parametrize(
    ("seeds", "by_seed", "by_document"), [(3, 0.02, 0.02), (3, 0.05, 0), (3, 0, 0.1), (5, 0.01, 0.05), (8, 0, 0)]
)
@pytest.mark.parametrize("effect", [0, 0.2])
def test_intervals_cover_a_known_effect_about_95_times_in_100(seeds, by_seed, by_document, effect):
    generator, covered = np.random.default_rng(0), []
    for _ in range(1000):
        tokens, steps = simulated(generator, [0, effect], seeds, by_seed=by_seed, by_document=by_document)
        baseline, own = (contributions(np.broadcast_to(tokens, each.shape), each) for each in steps)
        found = estimate(own - baseline), estimate(own)
        covered.append(
            [abs(each.value - true) <= each.margin for each, true in zip(found, (effect, 2 + effect), strict=True)]
        )
    assert all(0.93 <= share <= 0.99 for share in np.mean(covered, 0))


def test_with_one_source_of_variation_the_interval_is_students():
    values = np.array([0.1, 0.4, 0.2, 0.9])
    expected = tuple(ttest_1samp(values, 0).confidence_interval())
    assert estimate(np.tile(values[:, None], 7)).bounds == pytest.approx(expected)
    assert estimate(values[None]).bounds == pytest.approx(expected)
