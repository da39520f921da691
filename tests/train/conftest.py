import pytest


@pytest.fixture
def no_estimate(monkeypatch):
    """Skip the cost estimate that a run prints at its start. Its trace outlasts a short run, and changes no result."""
    monkeypatch.setattr("dflash_train.training.train.check_estimate", lambda *_: {"flops_per_block": 0})
