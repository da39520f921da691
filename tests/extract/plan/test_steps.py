"""The three steps of extraction: each is committed, and `--plan-only` stops after the first."""

import json
import shutil
from contextlib import contextmanager
from itertools import count
from unittest import mock

import pytest

from dflash_extract.plan import plan, steps
from dflash_shared import DFlashError, open_store
from dflash_shared.storage.location import Location
from support.helpers import chat, extract, make_target, snapshot, token_rows, write_rows


@pytest.fixture
def flags(store_flags, tmp_path):
    return store_flags | {"store": tmp_path / "s", "final_hidden": True}


def no_tokenising():
    return mock.patch.object(plan, "Corpus", side_effect=AssertionError("the data was tokenised again"))


@contextmanager
def power_cut_at(write_number):
    """Fail that write and all later ones."""
    numbers = count()
    write = Location.write

    def failing(*arguments):
        if next(numbers) >= write_number:
            raise DFlashError("power cut")
        write(*arguments)

    with mock.patch.object(Location, "write", failing):
        yield


def test_a_plan_made_without_the_weights_ends_as_the_store_of_a_plain_run(target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [chat(f"{n}?", f"It is {n * n}.") for n in range(30)])
    flags = {"data": data, "bits": 1.5, "shard_tokens": 300}
    weightless = shutil.copytree(target, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    for_gpus = {"device": "cuda", "gpus_per_worker": 2}
    planned = extract.json("run", model=weightless, store=tmp_path / "s", plan_only=True, **flags, **for_gpus)
    assert planned == extract.json("info", tmp_path / "s")
    assert (planned["planned_only"], planned["complete"], planned["committed_shards"]) == (True, False, 0)
    with pytest.raises(DFlashError, match="without --plan-only"):
        open_store(tmp_path / "s")

    with no_tokenising():
        assert "is planned" in extract("run", model=weightless, store=tmp_path / "s", plan_only=True, **flags)
        finished = extract.json("run", model=target, store=tmp_path / "s", **flags)
        extract("run", model=weightless, store=tmp_path / "s", plan_only=True, **flags)
    for fact in ("documents", "tokens", "splits", "shards", "layers", "width"):
        assert planned[fact] == finished[fact]
    extract("run", model=target, store=tmp_path / "plain", **flags)
    assert snapshot(tmp_path / "s") == snapshot(tmp_path / "plain")


def test_an_append_can_be_planned_while_the_store_is_read(store, target, tmp_path):
    more = write_rows(tmp_path / "more.jsonl", token_rows(10, seed=1))
    flags = {"model": target, "data": more, "append": True}
    extract("run", store=shutil.copytree(store.path, tmp_path / "plain"), **flags)
    extract("run", store=shutil.copytree(store.path, tmp_path / "s"), plan_only=True, **flags)
    assert open_store(tmp_path / "s").manifest == store.manifest
    assert extract.json("info", tmp_path / "s")["documents"] == 50
    with no_tokenising():
        extract("run", store=tmp_path / "s", **flags)
    assert snapshot(tmp_path / "s") == snapshot(tmp_path / "plain")


def test_whatever_the_plan_rests_on_may_not_change(flags, target, tmp_path):
    extract("run", plan_only=True, **flags)
    before = snapshot(tmp_path / "s")
    other_data = write_rows(tmp_path / "d.jsonl", token_rows(41))
    assert "other data" in extract.refusal("run", **flags | {"data": other_data})
    assert "--max-length 512 (now 9)" in extract.refusal("run", max_length=9, **flags)
    assert "another hidden_size" in extract.refusal(
        "run", **flags | {"model": make_target(tmp_path / "m", hidden_size=64)}
    )

    file = shutil.copytree(target, tmp_path / "model") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {"a": vocabulary["b"], "b": vocabulary["a"]}
    file.write_text(json.dumps(tokenizer))
    assert "another tokenizer" in extract.refusal("run", **flags | {"model": file.parent})
    assert snapshot(tmp_path / "s") == before


@pytest.mark.slow
@pytest.mark.parametrize("key", ["planned.json", "zarr.json", "train/tokens/c/1"])
def test_a_cut_file_of_the_plan_does_not_reach_the_store(key, flags, store, tmp_path):
    extract("run", plan_only=True, **flags)
    file = tmp_path / "s" / key
    file.write_bytes(file.read_bytes()[:-9])
    extract("run", **flags)
    assert snapshot(tmp_path / "s") == snapshot(store.path)


def test_a_killed_run_repeats_no_step_that_it_finished(flags, store, tmp_path):
    class Killed(BaseException):
        pass

    with mock.patch.object(steps, "open_target", side_effect=Killed), pytest.raises(Killed):
        extract("run", **flags)
    with no_tokenising():
        with mock.patch.object(steps.writer, "missing_shards", side_effect=Killed), pytest.raises(Killed):
            extract("run", **flags)
        with mock.patch.object(steps, "measure", side_effect=AssertionError("it was calibrated again")):
            extract("run", **flags)
    assert snapshot(tmp_path / "s") == snapshot(store.path)


def test_a_target_that_fails_to_load_leaves_the_settings_open_unless_they_were_planned(flags, store, tmp_path):
    failing = mock.patch.object(steps, "open_target", side_effect=DFlashError("too large"))
    grown = shutil.copytree(store.path, tmp_path / "grown")
    more = write_rows(tmp_path / "more.jsonl", token_rows(3, seed=1))
    with failing:
        assert "too large" in extract.refusal("run", **flags)
        assert "too large" in extract.refusal("run", model=flags["model"], data=more, store=grown, append=True)
    assert not (tmp_path / "s").exists() and not (grown / "appended").exists()

    extract("run", plan_only=True, **flags)
    before = snapshot(tmp_path / "s")
    with failing:
        assert "too large" in extract.refusal("run", **flags)
    assert snapshot(tmp_path / "s") == before


def test_both_steps_resume(flags, store, tmp_path):
    with power_cut_at(9):
        assert "power cut" in extract.refusal("run", plan_only=True, **flags)
    extract("run", plan_only=True, **flags)
    with no_tokenising():
        with power_cut_at(9):
            assert "power cut" in extract.refusal("run", **flags)
        extract("run", **flags)
    assert snapshot(tmp_path / "s") == snapshot(store.path)
