"""Kills, signals, damage and bad steps: what a run of several days meets."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from dflash_train.data.batches import Batches
from dflash_train.training import validation
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, arguments, read_lines, resolved, results, snapshot, train
from support.processes import run_command


@pytest.fixture(scope="module")
def flags(store):
    length = {"steps": 12, "checkpoint_every": 4, "log_every": 5, "optimizer": "muon", "device": "cpu"}
    return {"store": store.path} | SMALL_DRAFTER | length


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    train("run", out=run, **flags)
    return run


def notes_of(*words, **flags):
    result = CliRunner().invoke(train.app, arguments(*words, **flags), catch_exceptions=False)
    return result.exit_code, result.stderr


def test_kills_at_random_moments_change_no_bit_and_log_no_step_twice(flags, tmp_path):
    flags = flags | {"steps": 120, "checkpoint_every": 2, "log_every": 3, "eval_every": 20, "eval_documents": 2}
    train("run", out=tmp_path / "whole", **flags)
    context, generator, kills = multiprocessing.get_context("forkserver"), random.Random(0), 0
    context.set_forkserver_preload(
        ["support.processes", "dflash_train.training.train", "torch._dynamo"]
    )  # which spares the imports
    while True:
        process = context.Process(target=run_command, args=(arguments("run", out=tmp_path / "cut", **flags),))
        saved = set(tmp_path.glob("cut/checkpoints/step-*"))
        process.start()
        while process.is_alive() and set(tmp_path.glob("cut/checkpoints/step-*")) <= saved:
            time.sleep(0.005)
        process.join(generator.uniform(0, 0.2) if kills < 10 else None)
        process.kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        kills += 1
    assert process.exitcode == 0 and kills >= 3
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_present_step_and_the_metrics_go_on_unbroken(flags, whole, number, tmp_path, monkeypatch):
    taken, step = [], Trainer.step

    def signalled(trainer, at, rows):
        taken.append(at)
        if at == 7:
            os.kill(os.getpid(), number)
        return step(trainer, at, rows)

    monkeypatch.setattr(Trainer, "step", signalled)
    status, notes = notes_of("run", out=tmp_path, **flags)
    assert status == 128 + number and "step 7 saved" in notes
    train("run", out=tmp_path, **flags)
    assert taken == list(range(1, 13)) and results(tmp_path) == results(whole)


@pytest.mark.parametrize("how", ["flip", "cut", "delete"])
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "record.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(flags, whole, name, how, tmp_path):
    run = shutil.copytree(whole, tmp_path / "r")
    file = run / "checkpoints/step-0000012" / name
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ (how == "flip")]) * (how == "flip"))
    if how == "delete":
        (file if name != "record.json" else file.with_name("model.safetensors")).unlink()
    if name == "model.safetensors":
        assert "damaged; using step 8" in notes_of("export", run, out=tmp_path / "d")[1]
    status, notes = notes_of("run", out=run, **flags)
    assert status == 0 and "damaged; using step 8" in notes
    shutil.rmtree(run / "checkpoints/step-0000012.damaged")
    assert results(run) == results(whole)


def test_the_best_checkpoint_outlives_the_pruning_and_can_be_exported(flags, tmp_path, monkeypatch):
    scores = iter([1.1, 1.5, 1.2, 1.3, 1.2, 1.4])
    monkeypatch.setattr(validation, "summarise", lambda _: {"acceptance_length": next(scores), "loss": 1.0})
    train("run", out=tmp_path / "r", eval_every=2, **flags | {"checkpoint_every": 5})
    assert sorted(os.listdir(tmp_path / "r/checkpoints")) == [f"step-{n:07}" for n in (4, 10, 12)]
    for choice in ("best", "4", "last"):
        train("export", tmp_path / "r", out=tmp_path / choice, checkpoint=choice)
    best, fourth, last = (snapshot(tmp_path / each)["model.safetensors"] for each in ("best", "4", "last"))
    assert best == fourth != last
    assert "one of last, best, 4, 10, 12" in train.refusal("export", tmp_path / "r", out=tmp_path / "d", checkpoint=3)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_that_is_not_finite_touches_neither_weights_nor_optimiser(store, optimizer):
    settings = resolved(store, optimizer=optimizer)
    trainer, batches = Trainer(store, settings, torch.device("cpu")), Batches(store, settings)

    def state():
        return [each.clone() for each in (*trainer.weights().values(), *trainer.optimizer.tensors().values())]

    trainer.step(1, batches(1))
    before, (row,) = state(), batches(2)
    poisoned = replace(row, teacher=row.teacher | {"teacher_logprobs": row.teacher["teacher_logprobs"] * torch.nan})
    assert torch.tensor(trainer.step(2, [poisoned]).loss).isnan() and all(map(torch.equal, before, state()))
    trainer.step(3, batches(3))
    assert all(each.isfinite().all() for each in state()) and not torch.equal(before[1], state()[1])


def test_a_checkpoint_is_only_safetensors_and_json(whole):
    for file in whole.glob("checkpoints/*/*"):
        assert json.loads(file.read_bytes()) if file.suffix == ".json" else load_file(file)


def test_tensorboard_and_wandb_get_the_metrics(flags, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb"))
    train("run", out=tmp_path / "r", tensorboard=True, wandb=True, **flags)
    lines = read_lines(tmp_path / "r/metrics.jsonl")
    points = EventAccumulator(str(tmp_path / "r/tensorboard")).Reload().Scalars("loss")
    assert [(each.step, each.value) for each in points] == [
        (line["step"], pytest.approx(line["loss"])) for line in lines
    ]
    (log,) = tmp_path.glob("r/wandb/offline-run-*/*.wandb")
    assert all(repr(line["loss"]).encode() in log.read_bytes() for line in lines)

    monkeypatch.setattr("dflash_train.training.trackers.find_spec", lambda _: None)
    assert "dflash-offline[wandb]" in train.refusal("run", out=tmp_path / "other", wandb=True, **flags)
