import pytest
import tomli_w

from support.helpers import SMALL_DRAFTER


@pytest.fixture
def sweep_file(tmp_path):
    """A function that writes sweep.toml for a small drafter, and returns its path. `base` adds to [base]."""

    def write(store, base=None, **tables):
        settings = {"store": str(store), "steps": 6} | SMALL_DRAFTER | (base or {})
        file = tmp_path / "sweep.toml"
        file.write_text(tomli_w.dumps({"base": settings} | tables))
        return file

    return write
