"""Plain attention takes a long document's blocks in groups, and gives the same step."""

import pytest
import torch

from dflash_train.data.batches import Batches
from dflash_train.drafter import attention
from dflash_train.training.estimate import estimate
from dflash_train.training.step import Trainer
from support.helpers import resolved

CPU = torch.device("cpu")


@pytest.mark.parametrize("changes", [{}, {"sliding_layers": 1, "sliding_window": 5, "max_anchors": 4}])
@pytest.mark.slow
def test_the_loss_and_the_gradient_are_the_same(store, changes, monkeypatch):
    settings = resolved(store, **changes)
    rows = Batches(store, settings)(2)
    whole = Trainer(store, settings, CPU).step(2, rows)
    flops = estimate(store, settings, CPU, 1)["flops_per_step"]
    monkeypatch.setattr(attention, "_LONG_DOCUMENT", 20)
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 500)
    in_groups = Trainer(store, settings, CPU).step(2, rows)
    assert (in_groups.loss, in_groups.grad_norm) == pytest.approx((whole.loss, whole.grad_norm), rel=1e-5)
    assert estimate(store, settings, CPU, 1)["flops_per_step"] > flops  # the trace sees the scores computed again
