import numpy as np
import pytest
import torch

from dflash_train.evaluate import Replayed, ratio_interval, summarise
from dflash_train.replay import Step, walk


def test_the_walk_takes_matches_and_a_bonus_but_no_more_than_the_span_has_left():
    mask = torch.tensor([0, 1, 1, 1, 1, 1, 1, 1, 0, 1, 0, 1, 1]).bool()
    steps = list(walk(mask, [0, 2, 3, 3, 0, 2, 1, 0, 0, 0, 0, 0, 0]))
    assert [(step.anchor, step.produced) for step in steps] == [(1, 3), (4, 1), (5, 2), (11, 1)]


def test_a_position_counts_only_the_steps_that_have_a_token_there():
    walks = [Step(0, 2, 4), Step(3, 1, 1)], [Step(0, 0, 3), Step(1, 0, 2), Step(2, 0, 1)]
    result = summarise([Replayed(steps, 1.0, 1) for steps in walks], block_size=6)
    assert (result.acceptance_length, result.steps, result.tokens) == (7 / 5, 5, 7)
    assert result.by_position == pytest.approx([2 / 5, 1 / 3, 0, 0, None])


def test_the_interval_covers_the_true_length_about_95_times_in_100(monkeypatch):
    monkeypatch.setattr("dflash_train.evaluate._RESAMPLES", 400)
    generator, covered = np.random.default_rng(0), 0
    for _ in range(300):
        steps = generator.integers(10, 80, size=80)
        tokens = steps + generator.poisson(steps * generator.uniform(0, 2, size=80))  # documents differ in ease
        low, high = ratio_interval(tokens, steps)
        covered += low <= 2 <= high
    assert 0.91 <= covered / 300 <= 0.98
