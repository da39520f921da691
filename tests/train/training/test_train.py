"""`dflash-train run` as a whole."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from support.helpers import SMALL_DRAFTER, arguments, extract, make_target, read_lines, results, train

# Runs several commands in one process, which ends with status 9 if anything reaches for the network.
OFFLINE_PROGRAM = """
import json, os, sys

def forbid_network(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        os._exit(9)

sys.addaudithook(forbid_network)
from dflash_train.cli import app

for words in json.loads(sys.argv[1]):
    if app(words, standalone_mode=False):
        sys.exit(1)
"""


@pytest.mark.slow
def test_a_drafter_learns_and_does_better_than_the_control(own_answers, tmp_path):
    # A drafter learns token statistics first. Much shorter runs do not beat the control.
    flags = SMALL_DRAFTER | {"store": own_answers.path, "steps": 250, "lr": 1e-2, "loss": "ce", "max_anchors": 96}
    train("run", out=tmp_path / "real", **flags)
    train("run", out=tmp_path / "control", control=True, **flags)
    lengths = {}
    for name in ("real", "control"):
        result = train.json("eval", tmp_path / name, store=own_answers.path)
        low, high = result["interval"]
        assert low < result["acceptance_length"] < high
        assert result["answers"] == "greedy"
        assert result["control"] == (name == "control")
        assert read_lines(tmp_path / name / "metrics.jsonl")[-1]["val_acceptance_length"] == result["acceptance_length"]
        lengths[name] = result["acceptance_length"]
    assert lengths["real"] > lengths["control"] + 0.1 > 1.2
    assert "is a control" in train.refusal("export", tmp_path / "control", out=tmp_path / "drafter")


@pytest.mark.slow
def test_training_works_offline_with_no_target_and_no_model_cache(data, tmp_path):
    store = tmp_path / "store"
    extract("run", model=make_target(tmp_path / "model"), data=data, store=store)
    shutil.rmtree(tmp_path / "model")

    blocked = tmp_path / "blocked"
    blocked.mkdir()
    for name in ("transformers", "datasets", "huggingface_hub"):
        (blocked / f"{name}.py").write_text("raise ImportError('not on a drafter node')")
    environment = os.environ | {
        "HOME": str(blocked),
        "HF_HOME": str(blocked),
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join([str(blocked), os.environ.get("PYTHONPATH", "")]),
    }
    commands = [
        arguments("run", store=store, out=tmp_path / "run", steps=4, device="cpu", **SMALL_DRAFTER),
        arguments("export", tmp_path / "run", out=tmp_path / "drafter"),
        arguments("eval", tmp_path / "drafter", store=store, json=True),
    ]
    printed = subprocess.check_output([sys.executable, "-c", OFFLINE_PROGRAM, json.dumps(commands)], env=environment)
    assert json.loads(printed.splitlines()[-1])["answers"] == "unknown"


def test_flags_override_the_file_and_the_saved_config_repeats_the_run(store, tmp_path):
    text = f"store = '{store.path}'\nsteps = 99\nlayers = [2, 4]\nbetas = [0.8, 0.9]\nblock_size = 8\nmax_anchors = 8\n"
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")  # as an editor on Windows may save it
    train("run", config=tmp_path / "c.toml", out=tmp_path / "a", epochs=2, max_batch_size=8, num_draft_layers=1)

    saved = tomllib.loads((tmp_path / "a/config.toml").read_text())
    expected = {
        "format_version": 1,
        "steps": 8,
        "layers": [2, 4],
        "noise_layers": [2],
        "betas": [0.8, 0.9],
        "gamma": 4,
        "mask_token_id": 260,
    }
    assert {name: saved[name] for name in expected} == expected
    train("run", config=tmp_path / "a/config.toml", out=tmp_path / "b")
    assert results(tmp_path / "a") == results(tmp_path / "b")
