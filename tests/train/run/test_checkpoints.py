"""Damage that once passed unnoticed, and what earlier releases wrote."""

import errno
import json
import re
import shutil
import tarfile
from unittest import mock

import pytest

from dflash_shared.errors import AccessError
from dflash_train.run import checkpoints
from support.helpers import ROOT, SMALL_DRAFTER, snapshot, train

pytestmark = pytest.mark.usefixtures("no_estimate")


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


def unpack_releases(folder, *archives):
    for name in archives:
        shutil.rmtree(folder / "run", ignore_errors=True)
        with tarfile.open(ROOT / "tests/formats" / name) as archive:
            archive.extractall(folder, filter="data")
    return folder / "run"


def change_a_digit(file, key):
    text, count = re.subn(rf'("{key}": )(\d)', lambda found: f"{found[1]}{int(found[2]) + 1}", file.read_text())
    assert count
    file.write_text(text)


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("rank", [1, 2])
def test_a_released_checkpoint_that_never_had_one_ranks_file_is_not_intact(rank, has_record, tmp_path, monkeypatch):
    folder = checkpoints.folder_of(unpack_releases(tmp_path, "1.tar.xz", "fsdp/1.tar.xz"), 2)
    name = f"optimizer/shard-0000{rank}-model-00001-of-00001.safetensors"
    (folder / name).unlink()
    record = json.loads((folder / "record.json").read_text())
    del record["files"][name]
    (folder / "record.json").unlink()
    if has_record:
        (folder / "record.json").write_text(json.dumps(record))
    monkeypatch.chdir(tmp_path)
    assert "step-0000002/optimizer is missing or damaged" in train.refusal("run", config="run/config.toml", workers=1)


def test_what_a_crash_left_half_written_is_removed_and_enters_no_checkpoint(run, copy, store):
    shutil.move(checkpoints.folder_of(copy, 4), copy / "checkpoints/.partial")
    (copy / "checkpoints/.partial/stale.safetensors").touch()
    (copy / "checkpoints/step-0000004.0123.partial").mkdir()
    train("run", store=store.path, out=copy, steps=4, **SMALL_DRAFTER)
    assert snapshot(copy / "checkpoints") == snapshot(run / "checkpoints")
    assert len(list(copy.glob("checkpoints/*"))) == 1


def test_a_changed_digit_in_run_json_is_refused_by_every_command(copy, store, tmp_path):
    change_a_digit(copy / "run.json", "mask_token_id")
    assert "run.json is damaged" in train.refusal("export", copy, out=tmp_path / "d")
    assert "run.json is damaged" in train.refusal("eval", copy, store=store.path)
    assert "run.json is damaged" in train.refusal("run", store=store.path, out=copy, steps=4, **SMALL_DRAFTER)


@pytest.mark.parametrize("choice", ["last", "best", "4"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_changed_or_missing_record_never_reaches_an_export(copy, choice, is_deleted, tmp_path):
    record = checkpoints.folder_of(copy, 4) / "record.json"
    change_a_digit(record, "format_version")
    if is_deleted:
        record.unlink()
    assert "record.json is missing or damaged" in train.refusal("export", copy, out=tmp_path / "d", checkpoint=choice)


@pytest.mark.parametrize("choice", ["last", "best", "4"])
def test_a_changed_score_never_reaches_an_export(copy, choice, tmp_path):
    change_a_digit(checkpoints.folder_of(copy, 4) / "scores.json", "val_acceptance_length")
    assert "scores.json is missing or damaged" in train.refusal("export", copy, out=tmp_path / "d", checkpoint=choice)


def test_a_save_does_not_read_the_records_of_the_kept_checkpoints_again(store, tmp_path):
    flags = SMALL_DRAFTER | {"steps": 20, "checkpoint_every": 1, "keep_checkpoints": 20, "eval_every": 0}
    with mock.patch.object(checkpoints, "unsealed", wraps=checkpoints.unsealed) as reads:
        train("run", store=store.path, out=tmp_path, **flags)
    assert len(checkpoints.steps_of(tmp_path)) == 20
    assert reads.call_count < 4 * 20


def test_a_file_that_cannot_be_read_is_not_taken_for_damaged(copy, monkeypatch):
    def failing_disk(_file):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(checkpoints, "_checksum", failing_disk)
    with pytest.raises(AccessError, match=r"cannot read .*model.safetensors"):
        checkpoints.latest_intact(copy, weights_only=False)


def test_a_stale_handle_does_not_end_a_checkpoints_write(copy, monkeypatch):
    save_file = checkpoints.save_file
    attempts = []

    def stale_at_first(*arguments):
        attempts.append(arguments)
        if len(attempts) == 1:  # safetensors gives the system's error only as text
            raise checkpoints.SafetensorError(f"I/O error: Stale file handle (os error {errno.ESTALE})")
        save_file(*arguments)

    monkeypatch.setattr(checkpoints, "save_file", stale_at_first)
    weights = checkpoints.read_tensors(checkpoints.folder_of(copy, 4) / checkpoints.MODEL)
    checkpoints.write(copy, 5, {checkpoints.MODEL: weights}, {})
    assert checkpoints.latest_intact(copy, weights_only=True) == 5


def test_a_released_run_without_records_keeps_its_checkpoints_when_it_is_resumed(tmp_path, monkeypatch):
    run = unpack_releases(tmp_path, "1.tar.xz")
    shutil.rmtree(checkpoints.folder_of(run, 4))
    monkeypatch.chdir(tmp_path)
    train("run", config="run/config.toml")
    assert [checkpoints.damaged_file(run, step, weights_only=False) for step in (2, 4)] == [None, None]
    assert checkpoints.chosen_step(run, "2") == 2
