"""Checkpoints are written while training goes on. The tests hold the writer back, and time nothing."""

import errno
import shutil
import tarfile
import threading

import pytest
import torch

from dflash_train.data.batches import Batches
from dflash_train.formats import checkpoints
from dflash_train.training.saving import Saver
from dflash_train.training.step import Trainer
from support.helpers import ROOT, SMALL_DRAFTER, read_lines, resolved, train

PATIENCE = 60  # seconds after which a test gives up


@pytest.fixture
def trainer(store):
    trainer = Trainer(store, resolved(store, optimizer="muon"), torch.device("cpu"))
    trainer.step(1, Batches(store, trainer.settings)(1))
    return trainer


@pytest.fixture
def disk_is_free(monkeypatch):
    """No tensor is written until this event is set."""
    event, write = threading.Event(), checkpoints.write_tensors

    def held_back(*arguments):
        assert event.wait(PATIENCE)
        write(*arguments)

    monkeypatch.setattr(checkpoints, "write_tensors", held_back)
    return event


def state_of(trainer):
    return {name: each.clone() for name, each in (trainer.weights() | trainer.optimizer.tensors()).items()}


def saved(run, step):
    folder = checkpoints.folder_of(run, step)
    return checkpoints.read_tensors(folder / checkpoints.MODEL) | checkpoints.read_optimizer(folder)


def test_a_checkpoint_holds_its_own_step_though_later_ones_are_taken_first(trainer, store, disk_is_free, tmp_path):
    facts, first = {"steps": [1]}, state_of(trainer)
    with Saver(trainer, tmp_path, lambda: None) as saver:
        saver.save(1, facts)
        trainer.step(2, Batches(store, trainer.settings)(2))
        facts["steps"].append(2)
        assert not checkpoints.steps_of(tmp_path)
        threading.Timer(0.1, disk_is_free.set).start()
        saver.save(2, facts)  # which must wait, or it would overwrite the first one's buffers
    torch.testing.assert_close(saved(tmp_path, 1), first, rtol=0, atol=0)
    torch.testing.assert_close(saved(tmp_path, 2), state_of(trainer), rtol=0, atol=0)
    assert [checkpoints.record_of(tmp_path, step)["steps"] for step in (1, 2)] == [[1], [1, 2]]


def test_a_file_is_not_replaced_until_the_upload_before_it_is_over(trainer, disk_is_free, tmp_path):
    file, uploads = tmp_path / "validation.json", []
    file.write_text("old")
    with Saver(trainer, tmp_path, lambda: uploads.append(file.read_text())) as saver:
        saver.save(1, {})
        saver.write_text(file.name, "new")
        disk_is_free.set()
    assert uploads == ["old", "old"]  # on entry, and after the checkpoint
    assert file.read_text() == "new"


def test_a_checkpoint_under_way_outlives_an_error_in_a_later_step(trainer, disk_is_free, tmp_path):
    with pytest.raises(ZeroDivisionError), Saver(trainer, tmp_path, lambda: None) as saver:
        saver.save(1, {})
        threading.Timer(0.1, disk_is_free.set).start()
        raise ZeroDivisionError
    assert checkpoints.latest_whole(tmp_path, weights_only=False) == 1


@pytest.mark.parametrize("steps", [20, 1000])
def test_a_failed_write_ends_the_run_with_its_cause_before_the_next_checkpoint(store, steps, tmp_path, monkeypatch):
    def full_disk(file, _):
        raise OSError(errno.ENOSPC, "No space left on device", str(file))

    monkeypatch.setattr(checkpoints, "write_tensors", full_disk)
    flags = SMALL_DRAFTER | {"steps": steps, "checkpoint_every": 20, "log_every": 1, "eval_every": 0}
    assert "model.safetensors: No space left" in train.refusal("run", store=store.path, out=tmp_path, **flags)
    assert 20 <= read_lines(tmp_path / "metrics.jsonl")[-1]["step"] < 40


def test_a_released_checkpoint_with_a_sharded_optimizer_resumes(tmp_path, monkeypatch):
    """Release 0.1.0 took 4 steps with `--workers 2 --fsdp --optimizer muon`. The second step's checkpoint is kept."""
    with tarfile.open(ROOT / "tests/formats/1.tar.xz") as archive:  # for its store
        archive.extractall(tmp_path, filter="data")
    shutil.rmtree(tmp_path / "run")
    with tarfile.open(ROOT / "tests/formats/fsdp/1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    released = read_lines(tmp_path / "run/metrics.jsonl")
    train("run", config="run/config.toml", workers=1)
    resumed = read_lines(tmp_path / "run/metrics.jsonl")
    assert resumed[:2] == released[:2]  # with their timings, so they were not taken again
    assert [line["loss"] for line in resumed] == pytest.approx([line["loss"] for line in released], rel=1e-4)
