import pytest
import torch

from dflash_train.data.batches import Batches
from dflash_train.training.step import Trainer
from support.helpers import resolved


def weights_after_three_steps(store, **changes):
    settings = resolved(store, **changes)
    trainer = Trainer(store, settings, torch.device("cpu"))
    batches = Batches(store, settings)
    for step in (1, 2, 3):
        trainer.step(step, batches(step))
    return trainer.drafter.fc.weight


@pytest.fixture(scope="module")
def default_weights(store):
    return weights_after_three_steps(store)


def test_the_same_settings_give_the_same_weights(store, default_weights):
    assert torch.equal(weights_after_three_steps(store), default_weights)


@pytest.mark.parametrize(
    "change",
    [{"betas": (0.5, 0.5)}, {"optimizer": "muon", "lr": 6e-4}, {"clip": 0.01}, {"weight_decay": 1.0}, {"seed": 1}],
)
def test_optimiser_settings_reach_the_weights(store, default_weights, change):
    assert not torch.allclose(weights_after_three_steps(store, **change), default_weights, rtol=0, atol=1e-6)
