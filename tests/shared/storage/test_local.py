"""Folders whose file system fails, and writers that are late or dead."""

import errno
import fcntl
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import tomli_w
import torch

from dflash_shared import DFlashError, open_store
from dflash_shared.errors import AccessError, accessing
from dflash_shared.storage.lease import sole_writer
from dflash_shared.storage.location import Location, write_atomically
from dflash_shared.storage.s3_mirror import _Mirror
from dflash_shared.store.cache import DocumentCache
from support.full_disk import files_limited_to
from support.helpers import SMALL_DRAFTER, extract, train


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_an_io_error_is_not_damage(store, tmp_path):
    path = shutil.copytree(store.path, tmp_path / "s")
    file = path / "train/hidden/2/c/0/0"
    file.unlink()
    file.symlink_to("/proc/self/mem")  # reading its first page gives EIO
    with pytest.raises(AccessError, match="Input/output error"):
        open_store(path).read("train", 0, store.layers)
    message = extract.refusal("verify", path)
    assert f"cannot read {file} (Input/output error)" in message
    assert "repair" not in message


def test_a_stale_handle_is_opened_again(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"intact")
    opener = Path.open
    failures = iter([failing(errno.ESTALE)] * 2)
    monkeypatch.setattr(Path, "open", lambda *arguments: next(failures, opener)(*arguments))
    assert Location(tmp_path).read("file") == b"intact" and next(failures, None) is None


def test_a_folder_that_cannot_be_listed_is_not_empty(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AccessError, match="cannot list"):
        patch.setattr(os, "scandir", failing(errno.EIO))
        Location(tmp_path).keys("commits/")


def test_a_write_error_names_its_file_and_leaves_the_old_one(tmp_path):
    file = tmp_path / "file"
    file.write_text("old")
    size = 1 << 24  # above that of the files that pytest writes meanwhile

    def save_tensors():
        with accessing("write", file):
            safetensors.torch.save_file({"a": torch.zeros(size)}, tmp_path / "tensors")

    def write_text():
        write_atomically(file, "x" * (size + 1))

    for write in (write_text, lambda: Location(tmp_path).write("file", bytes(size + 1)), save_tensors):
        with files_limited_to(size), pytest.raises(AccessError, match=f"cannot write {file} .File too large.*ulimit"):
            write()
        assert file.read_text() == "old"
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("command", ["export", "report", "sweep"])
def test_a_command_that_cannot_write_names_the_file_and_leaves_nothing(command, run, store, tmp_path):
    source = run
    if command == "sweep":
        source = tmp_path / "sweep.toml"
        base = {"store": str(store.path), "steps": 1} | SMALL_DRAFTER
        source.write_text(tomli_w.dumps({"base": base, "grid": {"lr": [0.1, 0.2]}}))
    out = tmp_path / "out"
    with files_limited_to(100):
        message = train.refusal(command, source, out=out)
    assert f"cannot write {out}" in message and "(File too large)" in message
    assert not list(out.iterdir())


def test_a_cache_that_cannot_be_written_is_named_once_and_only_costs_time(tmp_path, capsys):
    cache = DocumentCache(tmp_path, 1 << 30, "store")
    states = torch.ones(1 << 20)
    with files_limited_to(1 << 20):
        for key in "ab":
            assert cache.get(key, lambda: {"states": states})["states"] is states
    assert capsys.readouterr().err.count(f"cannot write {tmp_path}/dflash-cache") == 1


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_mount_without_flock_is_refused_and_left_clean(number, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(number))
    with pytest.raises(DFlashError, match=f"cannot lock {tmp_path}/s .*with flock"), sole_writer(tmp_path / "s"):
        pass
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("has_links", [True, False])
def test_only_the_first_create_wins(has_links, tmp_path, monkeypatch):
    if not has_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    location = Location(tmp_path)
    assert [location.compare_and_swap("a/b", content) for content in (b"one", b"two", b"one")] == [True, False, True]
    assert [file.name for file in tmp_path.iterdir()] == ["a"]


def test_only_a_dead_process_loses_its_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    bucket = mock.Mock(**{"upload.side_effect": AccessError("cannot write")})
    location = mock.Mock(bucket=bucket, name_of=str)
    with _Mirror(location) as live:
        with pytest.raises(AccessError, match="what was not sent"), _Mirror(location) as kept:
            kept.download([])
            kept.path.write_text("unsent")
            kept.publish()
        _Mirror(location)._owner.close()  # as the system does at a kill
        with _Mirror(location):
            pass
        assert set(tmp_path.iterdir()) == {live.path.parents[1], kept.path.parents[1]}


def test_a_lock_keeps_a_second_writer_out_until_it_is_released(tmp_path):
    with sole_writer(tmp_path / "s"):
        with pytest.raises(DFlashError, match="another process is writing"), sole_writer(tmp_path / "s"):
            pass
        assert (tmp_path / "s/.lock").exists()
    with sole_writer(tmp_path / "s"):
        pass
    assert not (tmp_path / "s").exists()
