"""Tokenising on several processes."""

import shutil

import pytest

from dflash_extract.tokenise import pool
from support.helpers import extract


@pytest.fixture
def vanishing_target(target, tmp_path, monkeypatch):
    """A target whose files are gone by the time that the workers start, as in an outage of the Hub."""
    folder = shutil.copytree(target, tmp_path / "m")
    make_pool = pool.ProcessPoolExecutor
    monkeypatch.setattr(pool, "ProcessPoolExecutor", lambda *a, **k: shutil.rmtree(folder) or make_pool(*a, **k))
    return folder


@pytest.mark.slow
def test_a_worker_that_cannot_open_the_target_says_why(vanishing_target, data):
    assert "is not a model" in extract.refusal("preview", model=vanishing_target, data=data, tokenise_workers=2)
