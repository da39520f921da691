"""What our commands write below a data folder or glob is not data."""

import hashlib
import shutil

import pytest
import tomli_w

from dflash_extract.inputs.sources import data_files, is_same_data
from dflash_extract.settings import DataSettings
from support.helpers import SMALL_DRAFTER, chat, extract, read_lines, token_rows, train, write_rows

# A user's own files, with the names that ours have.
OWN_FILES = ["more/config.json", "more/report.csv", "more/run.json", "more/zarr.json", "train.jsonl"]


@pytest.fixture(scope="module")
def project(tmp_path_factory, store, run, target):
    folder = tmp_path_factory.mktemp("outputs") / "proj"
    (folder / "more").mkdir(parents=True)
    for name in OWN_FILES:
        write_rows(folder / name, [chat("q", "a") | {"store_id": 7}])

    shutil.copytree(store.path, folder / "store")
    shutil.copytree(run, folder / "runs/first")
    train("export", run, out=folder / "drafter")
    sweep = folder.parent / "sweep.toml"
    sweep.write_text(tomli_w.dumps({"base": {"store": str(store.path), "steps": 1} | SMALL_DRAFTER, "seeds": [0]}))
    train("sweep", sweep, out=folder / "sweep")
    train("report", folder / "sweep", out=folder / "tables")
    data = write_rows(folder.parent / "bad.jsonl", [chat("q", "a"), {}])
    extract("preview", model=target, data=data, max_unusable=1, unusable_list=folder / "left out.jsonl")
    return folder


def names(folder, entry, **flags):
    with data_files(DataSettings(model="unused", data=[str(entry)], **flags)) as files:
        return sorted(str(file.place.resolve().relative_to(folder)) for file in files)


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.*", "../p*j"])
def test_only_the_users_own_files_are_data(project, pattern):
    assert names(project, project / pattern) == OWN_FILES


def test_a_glob_that_reaches_into_our_folders(project, monkeypatch):
    monkeypatch.chdir(project)
    assert names(project, "*/*") == OWN_FILES[:-1]


def test_a_stores_train_folder_is_not_a_split(project):
    assert names(project, project, data_split="train") == ["train.jsonl"]


def test_a_file_that_is_named_outright_is_read(project):
    assert names(project, project / "runs/first/metrics.jsonl") == ["runs/first/metrics.jsonl"]


def test_a_store_within_the_data_resumes_and_is_repaired(target, tmp_path):
    write_rows(tmp_path / "rows.jsonl", token_rows(4))
    flags = {"model": target, "data": tmp_path, "store": tmp_path / "store", "unusable_list": tmp_path / "bad.jsonl"}
    first = extract.json("run", **flags)
    (tmp_path / "store/zarr.json").write_text("{}")
    assert extract.json("run", **flags) == first
    assert (tmp_path / "bad.jsonl").read_bytes() == b""
    del flags["unusable_list"]
    assert extract.json("run", **flags) == first


def test_data_with_an_empty_file_is_known_by_the_hash_that_earlier_releases_gave_it(tmp_path):
    contents = {"a.jsonl": b"{}", "b.jsonl": b""}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    hashes = [hashlib.sha256(content).hexdigest() for content in contents.values()]
    released = hashlib.sha256(" ".join(hashes).encode()).hexdigest()
    with data_files(DataSettings(model="unused", data=[str(tmp_path)])) as files:
        assert is_same_data(files, released)
        assert not is_same_data(files[1:], released)


def test_answers_within_the_data_resume_and_are_data_only_for_run(target, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", [chat("q"), chat("r")])
    flags = {"model": target, "data": tmp_path, "max_new_tokens": 2}
    extract("generate", out=tmp_path / "a.jsonl", limit=1, **flags)
    extract("generate", out=tmp_path / "b.jsonl", **flags)
    extract("generate", out=tmp_path / "a.jsonl", **flags)
    assert len(read_lines(tmp_path / "a.jsonl")) == len(read_lines(tmp_path / "b.jsonl")) == 2
    assert names(tmp_path, tmp_path) == ["a.jsonl", "b.jsonl", "prompts.jsonl"]
