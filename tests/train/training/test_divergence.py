"""A run whose numbers are not finite fails, and leaves no checkpoint of them and no bare NaN."""

import json
from dataclasses import replace

import pytest
import torch

from dflash_train.drafter.finite import NotFinite
from dflash_train.formats import checkpoints
from dflash_train.settings import TrainSettings
from dflash_train.training import train as training
from dflash_train.training import validation
from dflash_train.training.optimizers import Optimizer
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, read_lines, train
from support.processes import forked_children

pytestmark = pytest.mark.usefixtures("no_account")


@pytest.fixture
def flags(store, tmp_path):
    return SMALL_DRAFTER | {"store": store.path, "out": tmp_path, "device": "cpu", "eval_documents": 2}


def assert_strict_json(run):
    texts = [file.read_text() for file in run.rglob("*.json")] + (run / "metrics.jsonl").read_text().splitlines()
    for text in texts:
        json.loads(text, parse_constant=pytest.fail)


@pytest.mark.parametrize("eval_every", [0, 1])
@pytest.mark.parametrize("steps", [1, 2, 9])
def test_a_huge_rate_fails_every_time_and_saves_nothing(flags, steps, eval_every, tmp_path):
    for _ in range(2):
        error = train.refusal("run", steps=steps, lr=1e30, eval_every=eval_every, checkpoint_every=1, **flags)
        assert "diverged by step" in error
        assert not checkpoints.steps_of(tmp_path)
    assert_strict_json(tmp_path)


def test_the_errors_class_comes_through_several_workers(flags):
    with forked_children("train"), pytest.raises(NotFinite):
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

    monkeypatch.setattr(validation, "replay", replay)
    assert "diverged by step 2" in train.refusal("run", steps=2, checkpoint_every=1, keep_checkpoints=1, **flags)
    assert checkpoints.steps_of(tmp_path) == [1]


def test_one_bad_batch_is_skipped_and_is_neither_saved_nor_written_as_nan(flags, tmp_path, monkeypatch):
    real_step = Trainer.step

    def step(trainer, at, rows):
        if at == 2:
            rows = [replace(row, teacher=row.teacher | {key: row.teacher[key] * torch.nan}) for row in rows]
        return real_step(trainer, at, rows)

    key = "teacher_logprobs"
    monkeypatch.setattr(Trainer, "step", step)
    train("run", steps=4, checkpoint_every=1, keep_checkpoints=9, **flags)
    assert checkpoints.steps_of(tmp_path) == [1, 3, 4]
    assert [line["skipped_steps"] for line in read_lines(tmp_path / "metrics.jsonl")] == [0, 1, 0, 0]
    assert_strict_json(tmp_path)
