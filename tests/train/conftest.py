import tarfile

import pytest

from dflash_shared import open_store
from support.helpers import ROOT


@pytest.fixture
def no_estimate(monkeypatch):
    """Skip the cost estimate that a run prints at its start. Its trace outlasts a short run, and changes no result."""
    monkeypatch.setattr("dflash_train.training.train.check_estimate", lambda *_: None)


@pytest.fixture(scope="session")
def joint_store(tmp_path_factory):
    """The joint codec is no longer fitted, so this is a store that a release wrote."""
    folder = tmp_path_factory.mktemp("joint")
    with tarfile.open(ROOT / "tests/formats/joint/2.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return open_store(folder / "joint")
