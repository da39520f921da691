"""No command's output is more readable than its inputs."""

import json
import shutil
import time

import pytest
import tomli_w

from support.helpers import SMALL_DRAFTER, chat, extract, token_rows, train, write_rows
from support.scripted_server import echo, generate_through

pytestmark = pytest.mark.usefixtures("usual_umask")


def modes(*paths):
    """The permissions of all the files at or below these paths."""
    return {file.stat().st_mode & 0o777 for path in paths for file in (path, *path.rglob("*")) if file.is_file()}


def rows_in(file, rows, mode):
    write_rows(file, rows).chmod(mode)
    return file


@pytest.mark.parametrize(("data", "out"), [(0o600, None), (0o644, 0o600), (0o644, None)])
def test_a_servers_answers_stay_private_when_they_are_sorted(tmp_path, data, out):
    def first_is_slow(request):
        time.sleep(0.3 * ("first" in json.dumps(request)))
        return echo(request)

    (tmp_path / "d.jsonl").touch(data)
    if out:
        (tmp_path / "o.jsonl").touch(out)
    generate_through(tmp_path, [chat("first"), chat("second")], first_is_slow, unusable_list=tmp_path / "list")
    assert modes(tmp_path / "o.jsonl") == {out or data} and modes(tmp_path / "list") == {data}


def test_answers_made_in_process_follow_the_prompts_also_on_a_resume(target, tmp_path):
    flags = {"model": target, "max_new_tokens": 2, "data": rows_in(tmp_path / "d.jsonl", [chat("a"), chat("b")], 0o644)}
    extract("generate", out=tmp_path / "old", limit=1, **flags)
    flags["data"].chmod(0o600)
    for name in ("old", "new"):
        extract("generate", out=tmp_path / name, **flags)
        assert modes(tmp_path / name) == {0o600}


def test_a_private_part_of_a_readable_store_is_private(store_flags, target, tmp_path):
    store = tmp_path / "s"
    extract("run", store=store, **store_flags | {"data": rows_in(tmp_path / "a.jsonl", token_rows(10), 0o644)})
    extract.refusal("run", store=store, model=target, append=True, data=rows_in(tmp_path / "x.jsonl", [{}], 0o600))
    assert not (store / "appended").exists()
    private = rows_in(tmp_path / "b.jsonl", token_rows(10, seed=1), 0o600)
    extract("run", store=store, model=target, append=True, data=private)
    assert modes(store / "train") == {0o644} and modes(store / "appended") == {0o600}


def test_a_plan_and_the_shards_of_worker_processes_are_private(store_flags, tmp_path):
    flags = store_flags | {"store": tmp_path / "s", "data": rows_in(tmp_path / "a.jsonl", token_rows(40), 0o600)}
    for step in ({"plan_only": True}, {"workers": 2}):
        extract("run", **flags | step)
        assert modes(tmp_path / "s") == {0o600} and (tmp_path / "s").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_all_that_derives_from_a_store_follows_its_most_private_part(store_flags, target, mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    extract("run", store="s", **store_flags | {"data": rows_in(tmp_path / "a.jsonl", token_rows(20), 0o644)})
    extract("run", store="s", model=target, append=True, data=rows_in(tmp_path / "b.jsonl", token_rows(9, 1), mode))
    extract("convert", "s", "copy", codec="int8")
    train("run", store="s", out="run", steps=1, cache_dir="cache", **SMALL_DRAFTER)
    train("report", "run")
    train("report", "run", out="report")
    train("export", "run", out="export")
    base = {"store": "s", "steps": 1} | SMALL_DRAFTER
    (tmp_path / "sweep.toml").write_text(tomli_w.dumps({"seeds": [0], "base": base, "grid": {"lr": [0.1]}}))
    train("sweep", "sweep.toml", out="sweep")
    for name in ("copy", "run", "cache", "report", "export", "sweep"):
        assert modes(tmp_path / name) == {mode}, name


def test_a_run_from_a_private_run_is_private_and_a_replaced_export_keeps_its_modes(store, run, tmp_path):
    train("run", store=store.path, out=tmp_path / "first", steps=1, **SMALL_DRAFTER)
    (tmp_path / "first").chmod(0o700)
    for flag in ("init", "from_checkpoint"):
        train("run", store=store.path, out=tmp_path / flag, steps=2, **{flag: tmp_path / "first"})
        assert modes(tmp_path / flag) == {0o600}
    train("export", run, out=tmp_path / "export")
    for file in (tmp_path / "export").iterdir():
        file.chmod(0o600)
    train("export", run, out=tmp_path / "export", overwrite=True)
    assert modes(tmp_path / "export") == {0o600}
    train("run", store=store.path, out=tmp_path / "from_export", steps=1, init=tmp_path / "export")
    assert modes(tmp_path / "from_export") == {0o600}


def test_a_draft_vocabulary_is_as_private_as_the_store_that_it_was_counted_in(store, run, tmp_path):
    shutil.copytree(store.path, tmp_path / "s").chmod(0o700)
    train("export", run, out=tmp_path / "export", engine="llama.cpp", draft_vocab=16, store=tmp_path / "s")
    assert modes(tmp_path / "export") == {0o600}
