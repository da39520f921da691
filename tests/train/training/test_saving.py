"""Checkpoints are written while training goes on. The tests hold the writer back, and time nothing."""

import errno
import threading

import pytest
import torch

from dflash_train.data.batches import Batches
from dflash_train.run import checkpoints
from dflash_train.training.saving import Saver
from dflash_train.training.step import Trainer
from support.helpers import SMALL_DRAFTER, read_lines, resolved, train

TIMEOUT = 60  # seconds after which a test gives up


@pytest.fixture
def trainer(store):
    trainer = Trainer(store, resolved(store, optimizer="muon"), torch.device("cpu"))
    trainer.step(1, Batches(store, trainer.settings)(1))
    return trainer


@pytest.fixture
def disk_is_free(monkeypatch):
    """No tensor is written until this event is set."""
    event = threading.Event()
    write = checkpoints.write_tensors

    def held_back(*arguments):
        assert event.wait(TIMEOUT)
        write(*arguments)

    monkeypatch.setattr(checkpoints, "write_tensors", held_back)
    return event


def state_of(trainer):
    state = trainer.weights() | trainer.optimizer.tensors()
    return {name: tensor.clone() for name, tensor in state.items()}


def saved(run, step):
    folder = checkpoints.folder_of(run, step)
    weights = checkpoints.read_tensors(folder / checkpoints.MODEL)
    return weights | checkpoints.read_tensors(folder / checkpoints.OPTIMIZER)


def test_a_checkpoint_holds_its_own_step_though_later_ones_are_taken_first(trainer, store, disk_is_free, tmp_path):
    facts = {"steps": [1]}
    first = state_of(trainer)
    with Saver(trainer, tmp_path) as saver:
        saver.save(1, facts)
        trainer.step(2, Batches(store, trainer.settings)(2))
        facts["steps"].append(2)
        assert not checkpoints.steps_of(tmp_path)
        threading.Timer(0.1, disk_is_free.set).start()
        saver.save(2, facts)  # which must wait, or it would overwrite the first one's buffers
    torch.testing.assert_close(saved(tmp_path, 1), first, rtol=0, atol=0)
    torch.testing.assert_close(saved(tmp_path, 2), state_of(trainer), rtol=0, atol=0)
    assert [checkpoints.record_of(tmp_path, step)["steps"] for step in (1, 2)] == [[1], [1, 2]]


def test_a_checkpoint_under_way_outlives_an_error_in_a_later_step(trainer, disk_is_free, tmp_path):
    with pytest.raises(ZeroDivisionError), Saver(trainer, tmp_path) as saver:
        saver.save(1, {})
        threading.Timer(0.1, disk_is_free.set).start()
        raise ZeroDivisionError
    assert checkpoints.latest_intact(tmp_path, weights_only=False) == 1


def fail_to_save(store, run, monkeypatch, **flags):
    """Train onto a full disk, check the error, and return the last step that was taken."""

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(checkpoints, "save_file", full_disk)
    error = train.refusal("run", store=store.path, out=run, log_every=1, eval_every=0, **SMALL_DRAFTER, **flags)
    assert "model.safetensors (No space left" in error
    assert not list(run.glob("checkpoints/*"))
    return read_lines(run / "metrics.jsonl")[-1]["step"]


@pytest.mark.slow
def test_a_failed_write_ends_the_run_with_its_cause_before_the_next_checkpoint(store, tmp_path, monkeypatch):
    assert 20 <= fail_to_save(store, tmp_path, monkeypatch, steps=1000, checkpoint_every=20) < 40


def test_a_failed_write_of_the_last_checkpoint_fails_the_run(store, tmp_path, monkeypatch):
    assert fail_to_save(store, tmp_path, monkeypatch, steps=2) == 2
