import pytest


@pytest.fixture
def no_account(monkeypatch):
    """Skip the account that a run prints at its start. Its trace outlasts a short run, and changes no result."""
    monkeypatch.setattr("dflash_train.training.train._check_account", lambda *_: None)
