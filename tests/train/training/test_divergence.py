"""A run whose numbers are not finite fails, and leaves no checkpoint of them and no bare NaN."""

import json
import os
import signal
from dataclasses import replace
from unittest import mock

import pytest
import torch

from dflash_train.drafter.finite import NotFinite
from dflash_train.optim.optimizers import Optimizer
from dflash_train.run import checkpoints
from dflash_train.settings import TrainSettings
from dflash_train.training import train as training
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, read_lines, results, train

pytestmark = pytest.mark.usefixtures("no_estimate")


@pytest.fixture
def flags(store, tmp_path):
    return SMALL_DRAFTER | {"store": store.path, "out": tmp_path, "device": "cpu", "eval_documents": 2}


def assert_strict_json(run):
    texts = [file.read_text() for file in run.rglob("*.json")] + (run / "metrics.jsonl").read_text().splitlines()
    for text in texts:
        json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize("eval_every", [0, 1])
@pytest.mark.parametrize("steps", [1, 2, 9])
@pytest.mark.slow
def test_a_huge_learning_rate_fails_every_time_and_saves_nothing(flags, steps, eval_every, tmp_path):
    for _ in range(2):
        error = train.refusal("run", steps=steps, lr=1e30, eval_every=eval_every, checkpoint_every=1, **flags)
        assert "diverged by step" in error
        assert not checkpoints.steps_of(tmp_path)
    assert_strict_json(tmp_path)


@pytest.mark.slow
def test_the_errors_class_comes_through_several_workers(flags):
    with pytest.raises(NotFinite):
        training.train(TrainSettings(steps=2, lr=1e30, workers=2, rows_per_step=2, **flags))


@pytest.mark.parametrize("poisoned", ["weight", "moment"])
def test_an_update_that_is_not_finite_never_replaces_the_checkpoint_before(flags, poisoned, tmp_path, monkeypatch):
    real_step = Optimizer.step

    def step(optimizer, *arguments):
        real_step(optimizer, *arguments)
        if optimizer.tensors()["fc.weight/step"] == 2:
            weight = optimizer._parameters["fc.weight"].data
            moment = optimizer.tensors()["fc.weight/exp_avg_sq"]
            (weight if poisoned == "weight" else moment)[0, 0] = torch.inf

    monkeypatch.setattr(Optimizer, "step", step)
    assert "fc.weight" in train.refusal("run", steps=2, checkpoint_every=1, keep_checkpoints=1, **flags)
    assert checkpoints.steps_of(tmp_path) == [1]


def test_a_checkpoint_whose_validation_is_not_finite_is_taken_back(flags, tmp_path, monkeypatch):
    def replay(*_, **__):
        raise NotFinite("outputs")

    monkeypatch.setattr(training, "replay", replay)
    assert "diverged by step 2" in train.refusal("run", steps=2, checkpoint_every=1, keep_checkpoints=1, **flags)
    assert checkpoints.steps_of(tmp_path) == [1]


def bad_batches(*steps, signal_at=None):
    """Return a patch under which those steps have a loss of NaN."""
    real_step = Trainer.step
    key = "teacher_logprobs"

    def step(trainer, at, rows):
        if at == signal_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if at in steps:
            rows = [replace(row, teacher=row.teacher | {key: row.teacher[key] * torch.nan}) for row in rows]
        return real_step(trainer, at, rows)

    return mock.patch.object(Trainer, "step", step)


def test_a_skipped_step_is_saved_and_validated_and_is_not_written_as_nan(flags, tmp_path):
    with bad_batches(2):
        train("run", steps=4, checkpoint_every=1, eval_every=2, keep_checkpoints=9, **flags)
    assert checkpoints.steps_of(tmp_path) == [1, 2, 3, 4]
    lines = read_lines(tmp_path / "metrics.jsonl")
    assert [line["skipped_steps"] for line in lines] == [0, 1, 0, 0]
    assert [line["step"] for line in lines if "val_loss" in line] == [2, 4]
    assert_strict_json(tmp_path)


@pytest.mark.parametrize("skipped", [(8,), (8, 9)])
@pytest.mark.slow
def test_a_skipped_branch_point_is_kept_and_extends_as_a_run_of_that_length(flags, skipped, tmp_path):
    flags |= {"lr_schedule": "wsd", "warmup": 0, "noise_start": 0, "keep_checkpoints": 1, "log_every": 1}
    with bad_batches(*skipped):
        train("run", **flags | {"out": tmp_path / "short", "steps": 10})
        assert checkpoints.BRANCH_POINT in checkpoints.record_of(tmp_path / "short", 8)
        train("run", **flags | {"out": tmp_path / "longer", "steps": 15, "from_checkpoint": f"{tmp_path}/short:8"})
        train("run", **flags | {"out": tmp_path / "planned", "steps": 15})
    assert results(tmp_path / "longer")[0] == results(tmp_path / "planned")[0][8:]


@pytest.mark.parametrize("signal_at", [3, 4])
@pytest.mark.slow
def test_a_run_that_is_stopped_at_a_skipped_step_resumes_exactly(flags, signal_at, tmp_path):
    flags |= {"steps": 8, "checkpoint_every": 2, "eval_every": 4}
    with bad_batches(3, 4, signal_at=signal_at):
        stopped = train._invoke(128 + signal.SIGTERM, ["run"], flags | {"out": tmp_path / "cut"})
    assert f"step {signal_at} saved" in stopped.stderr
    with bad_batches(3, 4):
        train("run", **flags | {"out": tmp_path / "cut"})
        train("run", **flags | {"out": tmp_path / "whole"})
    assert results(tmp_path / "cut") == results(tmp_path / "whole")


@pytest.mark.parametrize("eval_every", [0, 1])
@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.slow
def test_the_checkpoints_of_skipped_steps_go_if_the_run_diverges(flags, is_resumed, eval_every, tmp_path):
    flags |= {"steps": 9, "checkpoint_every": 1, "keep_checkpoints": 1, "eval_every": eval_every}
    if is_resumed:
        with bad_batches(2, 3, signal_at=3):
            train._invoke(128 + signal.SIGTERM, ["run"], flags)
    with bad_batches(2, 3, 4):
        assert "diverged by step 4" in train.refusal("run", **flags)
    assert checkpoints.steps_of(tmp_path) == [1]
