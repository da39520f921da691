import math
from types import SimpleNamespace

import pytest
import torch

from dflash_train.loss.losses import slot_weights, streak_weights, tree_pass_probability


def test_weights_follow_their_formulas():
    labelled = torch.tensor([[False, True, True, True, False]])
    decay = slot_weights(labelled, torch.rand(1, 5), SimpleNamespace(weighting="decay", gamma=4))[0].tolist()
    assert decay == pytest.approx([0, 1, math.exp(-1 / 4), math.exp(-2 / 4), 0])

    streak = streak_weights(labelled, torch.tensor([[0, 0.8, 0.2, 0.5, 0]]), 0.5)[0].tolist()
    a, b, c = 0.9, 0.6, 0.75  # those probabilities, smoothed halfway to 1
    assert streak == pytest.approx([0, a + a * b + a * b * c, a * b + a * b * c, a * b * c, 0])


def test_a_tree_of_one_passes_a_slot_as_a_chain_does_and_a_larger_one_as_often_as_draws_show():
    torch.manual_seed(0)
    labelled = torch.tensor([[False, True, True, True]] * 3)
    q = torch.tensor([[0, 0.5, 0.1, 0.3], [0, 1, 1, 0.01], [0, 0, 0, 0]])
    torch.testing.assert_close(tree_pass_probability(labelled, q, 1)[:, 1:], q[:, 1:])

    is_label = torch.rand(20000, 8, 3, 3) < q[:, 1:]  # [trials, draws, blocks, slots]
    some_draw_has_prefix = is_label.cumprod(-1).amax(1)
    modelled = tree_pass_probability(labelled, q, 8)[:, 1:].cumprod(1)
    torch.testing.assert_close(modelled, some_draw_has_prefix.float().mean(0), atol=0.01, rtol=0)
