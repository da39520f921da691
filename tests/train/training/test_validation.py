"""A step is saved before it is validated, and "best" compares like with like."""

import json
import os
import signal
from functools import partial
from unittest import mock

import pytest

from dflash_shared import DFlashError
from dflash_shared.storage.sealed import sealed, unsealed
from dflash_shared.timeouts import Watchdog
from dflash_train.run import checkpoints
from dflash_train.training import train as training
from dflash_train.training.step import Trainer
from support.faults import train_until_killed_in_validation
from support.helpers import SMALL_DRAFTER, read_lines, results, snapshot, train
from support.processes import exit_status

pytestmark = pytest.mark.usefixtures("no_estimate")


@pytest.fixture(scope="module")
def flags(store):
    records = {"checkpoint_every": 4, "log_every": 2, "eval_every": 3, "eval_documents": 2}
    return SMALL_DRAFTER | {"store": store.path, "steps": 8, "device": "cpu"} | records


@pytest.fixture
def whole(flags, tmp_path, no_estimate):
    train("run", out=tmp_path / "whole", **flags)
    return tmp_path / "whole"


def kill_in_validation(run, flags, step):
    assert exit_status(partial(train_until_killed_in_validation, flags | {"out": run}, step)) == -signal.SIGKILL


def test_each_validated_document_counts_as_progress(flags, tmp_path):
    with mock.patch.object(Watchdog, "reset", autospec=True) as made:
        marks = []
        for documents in (1, 3):
            made.reset_mock()
            train("run", out=tmp_path / str(documents), **flags | {"steps": 1, "eval_documents": documents})
            marks.append(made.call_count)
    assert marks[1] == marks[0] + 2


def before_step(step, action):
    """Return a patch that calls `action` when that step begins."""
    real_step = Trainer.step

    def patched(trainer, at, rows):
        if at == step:
            action()
        return real_step(trainer, at, rows)

    return mock.patch.object(Trainer, "step", patched)


def power_cut():
    raise DFlashError("power cut")


def scoring(*lengths):
    summaries = [{"acceptance_length": length, "loss": 1.0, "interval": None} for length in lengths]
    return mock.patch.object(training, "summarise", side_effect=summaries)


@pytest.mark.slow
def test_kills_in_validations_lose_no_step_and_change_nothing(flags, whole, tmp_path):
    run = tmp_path / "cut"
    for step in (3, 3, 6, 8):
        kill_in_validation(run, flags, step)
        assert checkpoints.latest_intact(run, weights_only=False) == step
    train("run", out=run, **flags)
    assert results(run) == results(whole)
    assert (run / "validation.json").read_bytes() == (whole / "validation.json").read_bytes()


@pytest.mark.slow
def test_a_validation_changes_no_file_of_its_checkpoint(flags, tmp_path):
    kill_in_validation(tmp_path, flags, 8)
    before = snapshot(checkpoints.folder_of(tmp_path, 8))
    assert "validating step 8 first" in train.notes("run", out=tmp_path, **flags)
    after = snapshot(checkpoints.folder_of(tmp_path, 8))
    assert after.pop("scores.json") and after == before
    assert "already finished" in train.notes("run", out=tmp_path, **flags)


@pytest.mark.parametrize("step", [3, 8])
@pytest.mark.slow
def test_a_released_checkpoint_with_a_pending_validation_is_validated(flags, whole, step, tmp_path):
    run = tmp_path / "cut"
    kill_in_validation(run, flags, step)
    file = checkpoints.folder_of(run, step) / "record.json"
    record = unsealed(file.read_bytes())
    record["pending_validation"] = {"line": record.pop("metrics_line"), "attempts": 3}
    file.write_text(sealed(record))
    train("run", out=run, **flags)
    assert results(run)[0] == results(whole)[0]
    assert checkpoints.steps_of(run) == checkpoints.steps_of(whole)
    assert "already finished" in train.notes("run", out=run, **flags)


@pytest.mark.slow
def test_a_resume_gets_past_a_validation_that_kills_the_run_by_turning_it_off(flags, whole, tmp_path):
    run = tmp_path / "cut"
    kill_in_validation(run, flags, 3)
    with before_step(5, power_cut):
        train.refusal("run", out=run, **flags | {"eval_every": 0})
    train("run", out=run, **flags)
    expected, expected_files = results(whole)
    lines, files = results(run)
    for line in expected:
        if line["step"] == 3:
            del line["val_acceptance_length"], line["val_loss"]
    assert lines == expected
    assert files["step-0000008/model.safetensors"] == expected_files["step-0000008/model.safetensors"]


@pytest.mark.parametrize("step", [3, 8])
def test_a_signal_saves_at_once_and_leaves_the_validation_to_the_resume(flags, whole, step, tmp_path):
    run = tmp_path / "cut"
    with before_step(step, partial(os.kill, os.getpid(), signal.SIGTERM)):
        assert f"step {step} saved" in train._invoke(128 + signal.SIGTERM, ["run"], flags | {"out": run}).stderr
    assert read_lines(run / "metrics.jsonl")[-1]["step"] < step
    train("run", out=run, **flags)
    assert results(run) == results(whole)


def test_a_tie_goes_to_the_later_step_whether_or_not_it_was_due_to_be_saved(flags, tmp_path):
    with scoring(1.5, 1.5, 1.2):
        train("run", out=tmp_path, **flags)
    assert checkpoints.steps_of(tmp_path) == [4, 6, 8]
    assert checkpoints.chosen_step(tmp_path, "best") == 6


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize(("documents", "best", "kept"), [(2, 3, [3, 4, 8]), (4, 6, [3, 4, 6, 8])])
@pytest.mark.slow
def test_the_best_is_chosen_among_scores_of_the_same_documents(flags, documents, best, kept, is_released, tmp_path):
    with scoring(3.0), before_step(5, power_cut):
        train.refusal("run", out=tmp_path, **flags)
    if is_released:
        file = checkpoints.folder_of(tmp_path, 3) / "record.json"
        record = checkpoints.record_of(tmp_path, 3)
        del record["metrics_line"], record["val_documents"]
        file.with_name("scores.json").unlink()
        file.write_text(json.dumps(record))
    with scoring(1.5, 1.2):
        notes = train.notes("run", out=tmp_path, **flags | {"eval_documents": documents})
    assert ("chosen anew" in notes) == (documents != 2)
    assert checkpoints.chosen_step(tmp_path, "best") == best
    assert checkpoints.steps_of(tmp_path) == kept
