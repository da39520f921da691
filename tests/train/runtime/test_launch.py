"""Several ranks, through gloo, train what one process trains, and they stop together."""

import json
import os
import shutil
import signal
import subprocess
from functools import cache, partial

import pytest
import torch
from safetensors.torch import load_file

from dflash_shared import DFlashError
from dflash_train.runtime.launch import launch
from dflash_train.settings import TrainSettings
from support.helpers import SMALL_DRAFTER, arguments, read_lines, resolved, train
from support.processes import (
    BIN,
    description_of_ranks,
    second_worker_dies,
    steps_with_fixed_candidates,
    steps_with_no_recompilation,
    training_command,
    wait_until,
)
from support.s3 import free_ports

pytestmark = pytest.mark.slow

TWO_WORKERS = TrainSettings(store="unused", out="unused", workers=2, device="cpu")
LAST_CHECKPOINT = "checkpoints/step-0000006"


@pytest.fixture(scope="module")
def flags(store):
    """Three rows for two workers, so that both accumulation and an idle round occur."""
    length = {"steps": 6, "rows_per_step": 3, "checkpoint_every": 3, "log_every": 1, "eval_every": 3}
    length |= {"eval_documents": 5}  # which two workers cannot share evenly
    return SMALL_DRAFTER | {"store": store.path, "optimizer": "muon", "weighting": "streak", "device": "cpu"} | length


@pytest.fixture(scope="module")
def trained_alone(flags, tmp_path_factory):
    """A function that returns one process's run with some changes to the flags. Tests share each such run."""

    @cache
    def run_with(**changes):
        run = tmp_path_factory.mktemp("alone")
        train("run", out=run, **flags | changes)
        return run

    return run_with


def train_on_two(**flags):
    train("run", workers=2, **flags)


def assert_same(run, alone):
    """Compare two runs' metrics, last weights and validation, allowing for the order in which ranks add up."""
    lines = read_lines(run / "metrics.jsonl")
    expected_lines = read_lines(alone / "metrics.jsonl")
    assert len(lines) == len(expected_lines) == 6
    for line, expected in zip(lines, expected_lines, strict=True):
        keys = ["step", "loss", "grad_norm", "accuracy", "padding_share"]
        if expected["step"] in (3, 6):
            keys.append("val_loss")
        for key in keys:
            assert line[key] == pytest.approx(expected[key], rel=1e-4), key

    weights = load_file(run / LAST_CHECKPOINT / "model.safetensors")
    expected_weights = load_file(alone / LAST_CHECKPOINT / "model.safetensors")
    assert weights.keys() == expected_weights.keys()
    for name, expected in expected_weights.items():
        assert (weights[name] - expected).norm() < 1e-4 * expected.norm(), name

    documents = json.loads((run / "validation.json").read_text())["documents"]
    expected_documents = json.loads((alone / "validation.json").read_text())["documents"]
    assert len(documents) == 5
    for document, expected in zip(documents, expected_documents, strict=True):
        assert document == expected | {"loss": pytest.approx(expected["loss"], rel=1e-4)}


def from_the_middle(run, copy):
    """Copy a run without its last checkpoint."""
    shutil.copytree(run, copy)
    shutil.rmtree(copy / LAST_CHECKPOINT)
    return copy


def test_ranks_share_the_threads_and_listen_on_loopback(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    assert launch(TWO_WORKERS, lambda: 2, description_of_ranks) == [(0, 3, "lo"), (1, 3, "lo")]


def test_two_under_torchrun_match_one_process(flags, trained_alone, tmp_path):
    (port,) = free_ports(1)
    torchrun = arguments(BIN / "torchrun", nproc_per_node=2, no_python=True, master_addr="127.0.0.1", master_port=port)
    command = torchrun + arguments(BIN / "dflash-train", "run", out=tmp_path / "r", **flags)
    printed = subprocess.check_output(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, text=True)
    assert printed.count("trained for 6 steps") == 1
    assert_same(tmp_path / "r", trained_alone(optimizer="muon"))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_fsdp_matches_one_process_and_each_resumes_the_others_checkpoint(flags, trained_alone, optimizer, tmp_path):
    alone = trained_alone(optimizer=optimizer)
    flags = flags | {"optimizer": optimizer}
    train_on_two(out=tmp_path / "r", fsdp=True, **flags)
    assert_same(tmp_path / "r", alone)
    train("run", out=from_the_middle(tmp_path / "r", tmp_path / "on one"), **flags)
    assert_same(tmp_path / "on one", alone)
    train_on_two(out=from_the_middle(alone, tmp_path / "on two"), fsdp=True, **flags)
    assert_same(tmp_path / "on two", alone)


@pytest.mark.parametrize(("kind", "mode"), [("dspark", {"fsdp": True}), ("dspark", {}), ("dflash2", {"fsdp": True})])
def test_the_successors_resume_on_two_processes_to_what_one_gives(flags, trained_alone, kind, mode, tmp_path):
    changes = {"drafter": kind, "train_vocab": 200}
    alone = trained_alone(**changes)
    train_on_two(out=from_the_middle(alone, tmp_path / "on two"), **flags, **changes, **mode)
    assert_same(tmp_path / "on two", alone)


GPU_PATHS = [
    {"drafter": "dspark", "compile": True},
    {"drafter": "dflash2", "fsdp": True},
    {"drafter": "lilicorr", "fsdp": True},
    {"drafter": "dspine", "compile": True},
]


def losses_and_norms(store, work, **changes):
    settings = resolved(store, optimizer="muon", rows_per_step=3, device="cpu", **changes)
    return launch(settings, lambda: 3, partial(work, settings))


@pytest.mark.parametrize("changes", GPU_PATHS)
def test_a_gpu_nodes_path_on_two_processes_equals_one_in_float32(store, changes):
    ours = losses_and_norms(store, steps_with_no_recompilation, workers=2, **changes)
    expected = losses_and_norms(store, steps_with_no_recompilation, drafter=changes["drafter"])
    assert ours == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("changes", GPU_PATHS)
def test_that_path_in_bfloat16_is_near_float32(store, changes):
    work = steps_with_fixed_candidates if changes["drafter"] == "lilicorr" else steps_with_no_recompilation
    ours = losses_and_norms(store, work, workers=2, precision="bfloat16", **changes)
    assert ours == pytest.approx(losses_and_norms(store, work, drafter=changes["drafter"]), rel=0.03)


@pytest.mark.parametrize("mode", [{"compile": True}, {"fsdp": True}], ids=["weights kept", "weights freed"])
def test_float8_on_two_processes_is_float8_on_one(store, mode):
    def figures(**own):
        settings = resolved(store, optimizer="muon", rows_per_step=3, device="cpu", precision="float8", **own)
        return launch(settings, lambda: 3, partial(steps_with_no_recompilation, settings))

    assert figures(workers=2, **mode) == pytest.approx(figures(), rel=0.03)


def test_a_signal_makes_all_workers_save_and_stop(flags, tmp_path):
    run = tmp_path / "r"
    words = arguments("run", out=run, workers=2, **flags | {"steps": 10**5})
    with training_command(words, output=tmp_path / "notes.txt") as process:
        wait_until(lambda: any(run.glob("checkpoints/step-*")), process)
        process.terminate()
        assert process.wait(timeout=60) == 128 + signal.SIGTERM
    step = read_lines(run / "metrics.jsonl")[-1]["step"]
    assert f"step {step} saved" in (tmp_path / "notes.txt").read_text()
    assert (run / f"checkpoints/step-{step:07}").is_dir()


def test_one_workers_error_stops_the_run_with_its_cause(flags, store, tmp_path):
    damaged = shutil.copytree(store.path, tmp_path / "s")
    (damaged / "train/hidden/2/c/1/0").unlink()
    error = train.refusal("run", out=tmp_path / "r", workers=2, **flags | {"store": damaged})
    assert "train/hidden/2/c/1/0 is missing" in error


def test_the_worker_that_died_is_blamed_and_not_the_one_that_noticed(monkeypatch):
    monkeypatch.setattr("dflash_shared.elastic.MAX_RESTARTS", 0)
    with pytest.raises(DFlashError, match=r"^(the connection to )?worker 1 \(.*\) was (lost|killed by SIGKILL)"):
        launch(TWO_WORKERS, lambda: 2, second_worker_dies)
