import pytest
from typer.testing import CliRunner

from support.helpers import arguments, extract


@pytest.fixture
def notes_of():
    """Runs `dflash-extract`, and returns what it told the user on standard error."""

    def run(*words, **flags):
        result = CliRunner().invoke(extract.app, arguments(*words, **flags), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stderr

    return run
