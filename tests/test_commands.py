import os
import shlex
import subprocess
import sys

import pytest
import typer

from dflash_extract.cli import app as extract_app
from dflash_train.cli import app as train_app
from support.helpers import extract, train
from support.processes import BIN

PROGRAMS = {"dflash-extract": (extract_app, extract), "dflash-train": (train_app, train)}


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_commands_help_has_an_example_that_parses(program):
    app, call = PROGRAMS[program]
    for name, command in typer.main.get_command(app).commands.items():
        assert f"Example: {program} {name}" in call(name, "--help")
        command.make_context(name, shlex.split(command.epilog)[3:])
    assert call("--version").startswith("dflash-offline 0.")


@pytest.mark.parametrize("package", ["dflash_extract", "dflash_train"])
def test_help_waits_for_no_heavy_import(package):
    code = f"import sys, {package}.cli; print(sorted({{'torch', 'numpy', 'transformers'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_bash_completes_a_flag():
    env = {"_DFLASH_TRAIN_COMPLETE": "complete_bash", "COMP_WORDS": "dflash-train run --noise-st", "COMP_CWORD": "2"}
    assert subprocess.check_output([BIN / "dflash-train"], env=os.environ | env, text=True) == "--noise-start\n"
