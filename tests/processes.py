"""For child processes of tests. It imports little, so that they start quickly."""

import sys
from pathlib import Path

BIN = Path(sys.executable).parent


def run_command(words):
    from dflash_train.cli import app

    app(words)
