"""A new kind of drafter is one file and one entry: here they are added to a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import dflash_train
from support.helpers import arguments, train

TABLE = "DRAFTER_CLASSES = {\n"
ENTRY = '    "toy": "dflash_train.drafter.toy:Toy",\n'
# The copy needs a process of its own. One runs all the commands, so that torch is imported once.
CHILD = """
import json, sys
from typer.testing import CliRunner
from dflash_train.cli import app

outputs = {}
for name, words in json.load(sys.stdin).items():
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    outputs[name] = result.stderr if result.exit_code else result.stdout
print(json.dumps(outputs))
"""


def outputs_with_toy(commands, folder):
    """Run each command in a copy of the package that has the toy, and return what it printed."""
    package = shutil.copytree(Path(dflash_train.__file__).parent, folder / "dflash_train")
    shutil.copy(Path(__file__).with_name("toy.py"), package / "drafter")
    settings = package / "settings.py"
    settings.write_text(settings.read_text().replace(TABLE, TABLE + ENTRY))

    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    child = subprocess.run(
        [sys.executable, "-c", CHILD], input=json.dumps(commands), env=env, cwd=folder, capture_output=True, text=True
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


@pytest.mark.slow
def test_a_kind_of_one_file_and_one_entry_trains_evaluates_and_exports(own_answers, learned, tmp_path):
    store = own_answers.path
    flags = {"store": store, "max_anchors": 32, "token_budget": 256, "loss": "ce", "optimizer": "adamw", "lr": 3e-3}
    commands = {
        "run": arguments("run", out="run", drafter="toy", init=learned, steps=40, eval_every=0, **flags),
        "eval run": arguments("eval", "run", store=store, json=True),
        "export": arguments("export", "run", out="export"),
        "eval export": arguments("eval", "export", store=store, json=True),
        "tree": arguments("eval", "export", store=store, tree_budget=4),
        "other engine": arguments("export", "run", out="refused", engine="vllm"),
        "other kind": arguments("run", out="refused", drafter="dflash", init="export", **flags),
        "warm start": arguments("run", out="again", init="export", steps=1, eval_every=0, **flags),
    }
    printed = outputs_with_toy(commands, tmp_path)

    assert "trained for 40 steps" in printed["run"]
    assert load_file(tmp_path / "export/model.safetensors")["up.weight"].any()  # it starts at zero
    trained = json.loads(printed["eval run"])
    assert trained["loss"] < 0.95 * train.json("eval", learned, store=store)["loss"]
    assert json.loads(printed["eval export"])["loss"] == pytest.approx(trained["loss"], rel=0.005)

    config = json.loads((tmp_path / "export/config.json").read_text())
    assert config["architectures"] == ["ToyDraftModel"]
    assert config["dflash_config"]["toy_size"] == 24
    card = (tmp_path / "export/README.md").read_text()
    assert "# A Toy drafter" in card
    assert "sglang.launch_server" in card
    assert "it has no toy" in printed["other engine"]
    assert "independent slots, which toy does not have" in printed["tree"]

    assert "has --drafter toy, not dflash" in printed["other kind"]
    shape = json.loads((tmp_path / "again/run.json").read_text())["drafter"]
    assert shape["drafter"] == "toy"
    assert shape["extras"] == {"size": 24}
