"""Several processes, through gloo, against one."""

import json
import os
import shutil
import signal
import subprocess
import time
from functools import partial

import pytest
from safetensors.torch import load_file

from dflash_train.runtime.launch import launch
from support.helpers import SMALL_DRAFTER, arguments, read_lines, resolved, train
from support.processes import BIN, steps_with_no_recompilation
from support.s3 import free_ports


@pytest.fixture(scope="module")
def flags(store):
    """Three rows for two workers, so that both accumulation and an idle round occur."""
    length = {"steps": 6, "rows_per_step": 3, "checkpoint_every": 3, "log_every": 1, "eval_every": 3}
    length |= {"eval_documents": 5}  # which two workers cannot share evenly
    return SMALL_DRAFTER | {"store": store.path, "optimizer": "muon", "weighting": "streak", "device": "cpu"} | length


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    train("run", out=run, **flags)
    return run


def assert_same(run, alone):
    for got, expected in zip(*(read_lines(each / "metrics.jsonl") for each in (run, alone)), strict=True):
        for key in expected.keys() & {"step", "loss", "grad_norm", "accuracy", "padding_share", "val_loss"}:
            assert got[key] == pytest.approx(expected[key], rel=1e-4), key
    got, expected = (load_file(each / "checkpoints/step-0000006/model.safetensors") for each in (run, alone))
    for name, weight in expected.items():
        assert (got[name] - weight).norm() < 1e-4 * weight.norm(), name
    got, expected = (json.loads((each / "validation.json").read_text())["documents"] for each in (run, alone))
    assert got == [document | {"loss": pytest.approx(document["loss"], rel=1e-4)} for document in expected]


def from_the_middle(run, copy):
    shutil.rmtree(shutil.copytree(run, copy) / "checkpoints/step-0000006")
    return copy


def test_two_under_torchrun_match_one_process(flags, alone, tmp_path):
    where = ["--master-addr", "127.0.0.1", "--master-port", *free_ports(1), "--nproc-per-node", 2, "--no-python"]
    command = arguments(BIN / "torchrun", *where, BIN / "dflash-train", "run", out=tmp_path / "r", **flags)
    printed = subprocess.check_output(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, text=True)
    assert printed.count("trained for 6 steps") == 1
    assert_same(tmp_path / "r", alone)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_fsdp_matches_one_process_and_each_resumes_the_others_checkpoint(flags, optimizer, tmp_path):
    flags, alone = flags | {"optimizer": optimizer}, tmp_path / "alone"
    train("run", out=alone, **flags)
    train("run", out=tmp_path / "r", workers=2, fsdp=True, **flags)
    assert_same(tmp_path / "r", alone)
    train("run", out=from_the_middle(tmp_path / "r", tmp_path / "on one"), **flags)
    assert_same(tmp_path / "on one", alone)
    train("run", out=from_the_middle(alone, tmp_path / "on two"), workers=2, fsdp=True, **flags)
    assert_same(tmp_path / "on two", alone)


@pytest.mark.parametrize(("kind", "mode"), [("dspark", {"fsdp": True}), ("dspark", {}), ("dflash2", {"fsdp": True})])
def test_the_successors_resume_on_two_processes_to_what_one_gives(flags, kind, mode, tmp_path):
    flags, alone = flags | {"drafter": kind, "train_vocab": 200}, tmp_path / "alone"
    train("run", out=alone, **flags)
    train("run", out=from_the_middle(alone, tmp_path / "on two"), workers=2, **flags, **mode)
    assert_same(tmp_path / "on two", alone)


@pytest.mark.parametrize("changes", [{"drafter": "dspark", "compile": True}, {"drafter": "dflash2", "fsdp": True}])
def test_a_gpu_nodes_path_in_bfloat16_on_two_processes_is_near_one_in_float32(store, changes):
    def figures(**own):
        settings = resolved(store, optimizer="muon", rows_per_step=3, device="cpu", **changes | own)
        return launch(settings, lambda: 3, partial(steps_with_no_recompilation, settings))

    assert figures(workers=2, precision="bfloat16") == pytest.approx(figures(compile=False), rel=0.03)


def test_a_signal_makes_all_workers_save_and_stop(flags, tmp_path):
    command = arguments(BIN / "dflash-train", "run", out=tmp_path, workers=2, **flags | {"steps": 10**5})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(tmp_path.glob("checkpoints/step-*")):
            time.sleep(0.01)
        process.terminate()
        notes = process.communicate(timeout=60)[1]
    step = read_lines(tmp_path / "metrics.jsonl")[-1]["step"]
    assert process.returncode == 128 + signal.SIGTERM and f"step {step} saved" in notes
    assert (tmp_path / f"checkpoints/step-{step:07}").is_dir()


def test_one_workers_error_stops_the_run_with_its_cause(flags, store, tmp_path):
    (shutil.copytree(store.path, tmp_path / "s") / "train/hidden/2/c/1/0").unlink()
    error = train.refusal("run", out=tmp_path / "r", workers=2, **flags | {"store": tmp_path / "s"})
    assert "train/hidden/2/c/1/0 is missing" in error
