"""Kills, signals, damage and bad steps: what a run of several days meets."""

import json
import math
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
from dflash_train.training import train as training
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, arguments, read_lines, resolved, results, snapshot, train
from support.processes import training_command

pytestmark = pytest.mark.usefixtures("no_estimate")


@pytest.fixture(scope="module")
def flags(store):
    length = {"steps": 12, "checkpoint_every": 4, "log_every": 5, "optimizer": "muon", "device": "cpu"}
    return {"store": store.path} | SMALL_DRAFTER | length


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    train("run", out=run, **flags)
    return run


def status_and_notes(*words, **flags):
    result = CliRunner().invoke(train.app, arguments(*words, **flags), catch_exceptions=False)
    return result.exit_code, result.stderr


def kill_after_its_next_checkpoint(run, flags, delay):
    """Resume the run in a process, and kill that `delay` seconds after it saves. Return its exit status."""

    def checkpoints():
        return set(run.glob("checkpoints/step-*"))

    before = checkpoints()
    with training_command(arguments("run", out=run, **flags)) as process:
        while process.poll() is None and checkpoints() <= before:
            time.sleep(0.005)
        time.sleep(delay)
    return process.poll()


@pytest.mark.slow
def test_kills_at_random_moments_change_no_bit_and_log_no_step_twice(flags, tmp_path):
    flags = flags | {"steps": 48, "checkpoint_every": 2, "log_every": 3, "eval_every": 8, "eval_documents": 2}
    train("run", out=tmp_path / "whole", **flags)
    # A kill falls anywhere between one checkpoint and the end of the next one's write, at any machine's speed.
    step_seconds = read_lines(tmp_path / "whole/metrics.jsonl")[-1]["seconds"] / 2  # the last line covers two steps
    generator = random.Random(0)

    kills = 0
    for _ in range(10):
        status = kill_after_its_next_checkpoint(tmp_path / "cut", flags, generator.uniform(0, 3 * step_seconds))
        if status == 0:
            break
        assert status == -signal.SIGKILL
        kills += 1
    assert kills >= 3
    train("run", out=tmp_path / "cut", **flags)
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_saves_the_present_step_and_the_metrics_continue_unbroken(flags, whole, number, tmp_path, monkeypatch):
    taken = []
    step = Trainer.step

    def signalled(trainer, at, rows):
        taken.append(at)
        if at == 7:
            os.kill(os.getpid(), number)
        return step(trainer, at, rows)

    monkeypatch.setattr(Trainer, "step", signalled)
    status, notes = status_and_notes("run", out=tmp_path, **flags)
    assert status == 128 + number
    assert "step 7 saved" in notes
    train("run", out=tmp_path, **flags)
    assert taken == list(range(1, 13))
    assert results(tmp_path) == results(whole)


def flip_last_bit(file):
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


def cut_last_byte(file):
    file.write_bytes(file.read_bytes()[:-1])


@pytest.mark.parametrize("damage", [flip_last_bit, cut_last_byte, os.unlink])
@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "record.json"])
@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_to_the_one_before(flags, whole, name, damage, tmp_path):
    run = shutil.copytree(whole, tmp_path / "r")
    file = run / "checkpoints/step-0000012" / name
    if damage is os.unlink and name == "record.json":  # two files at once, rather than a missing record
        cut_last_byte(file)
        file.with_name("model.safetensors").unlink()
    else:
        damage(file)
    if name == "model.safetensors":
        assert "damaged; using step 8" in train.notes("export", run, out=tmp_path / "d")
    assert "damaged; using step 8" in train.notes("run", out=run, **flags)
    shutil.rmtree(run / "checkpoints/step-0000012.damaged")
    assert results(run) == results(whole)


@pytest.mark.slow
def test_the_best_checkpoint_outlives_the_pruning_and_can_be_exported(flags, tmp_path, monkeypatch):
    scores = iter([1.1, 1.5, 1.2, 1.3, 1.2, 1.4])
    rest = {"loss": 1.0, "interval": None}
    monkeypatch.setattr(training, "summarise", lambda _: {"acceptance_length": next(scores)} | rest)
    train("run", out=tmp_path / "r", eval_every=2, **flags | {"checkpoint_every": 5})
    assert sorted(os.listdir(tmp_path / "r/checkpoints")) == [f"step-{n:07}" for n in (4, 10, 12)]
    exported = {}
    for choice in ("best", "4", "last"):
        train("export", tmp_path / "r", out=tmp_path / choice, checkpoint=choice)
        exported[choice] = snapshot(tmp_path / choice)["model.safetensors"]
    assert exported["best"] == exported["4"] != exported["last"]
    assert "one of last, best, 4, 10, 12" in train.refusal("export", tmp_path / "r", out=tmp_path / "d", checkpoint=3)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_that_is_not_finite_touches_neither_weights_nor_optimiser(store, optimizer):
    settings = resolved(store, optimizer=optimizer)
    trainer = Trainer(store, settings, torch.device("cpu"))
    batches = Batches(store, settings)

    def state():
        return [tensor.clone() for tensor in (*trainer.weights().values(), *trainer.optimizer.tensors().values())]

    trainer.step(1, batches(1))
    before = state()
    (row,) = batches(2)
    poisoned = replace(row, teacher=row.teacher | {"teacher_logprobs": row.teacher["teacher_logprobs"] * torch.nan})
    assert math.isnan(trainer.step(2, [poisoned]).loss)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)

    trainer.step(3, batches(3))
    assert all(tensor.isfinite().all() for tensor in state())
    assert not torch.equal(before[1], state()[1])


def test_a_checkpoint_is_only_safetensors_and_json(whole):
    files = list(whole.glob("checkpoints/*/*"))
    assert {file.suffix for file in files} == {".json", ".safetensors"}
    for file in files:
        if file.suffix == ".json":
            assert json.loads(file.read_bytes())
        else:
            assert load_file(file)


@pytest.mark.slow
def test_tensorboard_and_wandb_get_the_metrics(flags, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb"))
    train("run", out=tmp_path / "r", tensorboard=True, wandb=True, **flags)
    lines = read_lines(tmp_path / "r/metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 4, 5, 8, 10, 12]
    points = EventAccumulator(str(tmp_path / "r/tensorboard")).Reload().Scalars("loss")
    assert [point.step for point in points] == [line["step"] for line in lines]
    assert [point.value for point in points] == pytest.approx([line["loss"] for line in lines])
    (log,) = tmp_path.glob("r/wandb/offline-run-*/*.wandb")
    assert all(repr(line["loss"]).encode() in log.read_bytes() for line in lines)

    monkeypatch.setattr("dflash_train.training.metrics.find_spec", lambda _: None)
    assert "dflash-offline[wandb]" in train.refusal("run", out=tmp_path / "other", wandb=True, **flags)
