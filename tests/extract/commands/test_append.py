"""`dflash-extract run --append`, and what the other commands make of a store in several parts."""

import json
import re
import shutil
from itertools import islice

import pytest
import torch

from dflash_shared import DFlashError, open_store
from support.helpers import SMALL_DRAFTER, extract, read_lines, snapshot, token_rows, train, write_rows


@pytest.fixture
def grown(store, target, data, tmp_path):
    """The store, with a file appended that holds ten new documents besides its own."""
    path = shutil.copytree(store.path, tmp_path / "s")
    more = write_rows(tmp_path / "more.jsonl", token_rows(10, seed=1) + read_lines(data))
    extract("run", model=target, data=more, store=path, append=True)
    return path


def test_appending_adds_documents_and_changes_no_file(grown, store, target, tmp_path):
    assert snapshot(store.path).items() <= snapshot(grown).items()
    assert extract.json("verify", grown, model=target, sample=90)["documents_recomputed"] == 50
    facts = extract.json("info", grown)
    whole = open_store(grown)
    assert (facts["documents"], facts["parts"], facts["layers"]) == (50, 2, [0, 2, 4])
    assert whole.token_counts().sum() == facts["tokens"]
    assert whole.manifest.name_of(whole.index("train")[-1]).startswith(f"{tmp_path}/more.jsonl line")
    first_documents = islice(whole.documents("train"), len(store.index("train")))
    for old, new in zip(store.documents("train"), first_documents, strict=True):
        assert torch.equal(old.hidden, new.hidden)
    assert len({tuple(each.tokens.tolist()) for each in whole.documents()}) == 50


def test_appending_again_resumes_and_never_doubles(grown, store, target, tmp_path):
    whole = snapshot(grown)
    flags = {"model": target, "store": grown, "append": True}
    for key in ("commits/complete.json", "commits/train-000000.json"):
        (grown / "appended/1" / key).unlink()
    assert open_store(grown).manifest == store.manifest
    assert not extract.json("info", grown)["complete"]
    other = write_rows(tmp_path / "other.jsonl", token_rows(3, seed=2))
    assert "more.jsonl before appending" in extract.refusal("run", data=other, **flags)
    assert "before converting" in extract.refusal("convert", grown, tmp_path / "short")
    for _ in range(2):
        extract("run", data=tmp_path / "more.jsonl", **flags)
    assert "--top-k 8 (now 4)" in extract.refusal("run", data=other, top_k=4, **flags)
    assert "every document" in extract.refusal("run", data=write_rows(other, token_rows(2)), **flags)
    assert "no store at" in extract.refusal("run", data=other, **flags | {"store": tmp_path / "typo"})
    assert snapshot(grown) == whole


def test_a_lost_record_or_part_is_never_a_smaller_store_in_silence(grown, target, tmp_path, capsys):
    flags = {"model": target, "store": grown, "append": True}
    extract("run", data=write_rows(tmp_path / "third.jsonl", token_rows(3, seed=2)), **flags)
    (grown / "appended/2/commits/complete.json").unlink()  # as it is just after an append's last shard
    capsys.readouterr()
    assert len(open_store(grown).parts) == 2
    assert re.search("appended/2 is unfinished.*left out.*--append", capsys.readouterr().err)
    (grown / "appended/1/commits/complete.json").unlink()
    with pytest.raises(DFlashError, match=r"appended/1 is unfinished.*--append"):
        open_store(grown)
    extract("run", data=tmp_path / "more.jsonl", **flags)
    extract("run", data=tmp_path / "third.jsonl", **flags)
    shutil.rmtree(grown / "appended/1")
    assert "appended/1" in extract.refusal("verify", grown)
    assert "appended to other data" in extract.refusal("run", data=tmp_path / "third.jsonl", **flags)
    assert "appended to other data" in extract.refusal("verify", grown)


def test_the_same_weights_with_another_config_are_another_target(grown, target, tmp_path):
    file = shutil.copytree(target, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rms_norm_eps": 0.1}))
    data = write_rows(tmp_path / "d.jsonl", token_rows(3, seed=2))
    assert "another rms_norm_eps" in extract.refusal("run", model=file.parent, data=data, store=grown, append=True)
    assert "another rms_norm_eps" in extract.refusal("verify", grown, model=file.parent)


def test_a_run_keeps_the_documents_that_it_started_with(grown, store, tmp_path):
    flags = {"epochs": 2, "checkpoint_every": 5, "keep_checkpoints": 2, "eval_documents": 1} | SMALL_DRAFTER
    train("run", store=store.path, out=tmp_path / "r", **flags)
    expected = snapshot(tmp_path / "r/checkpoints")
    _, last = sorted((tmp_path / "r/checkpoints").iterdir())  # so the run resumes, and does not start afresh
    shutil.rmtree(last)
    train("run", store=grown, out=tmp_path / "r", **flags)
    assert snapshot(tmp_path / "r/checkpoints") == expected
    train("run", store=grown, out=tmp_path / "new", **flags)
    old_steps = read_lines(tmp_path / "r/metrics.jsonl")[-1]["step"]
    new_steps = read_lines(tmp_path / "new/metrics.jsonl")[-1]["step"]
    assert new_steps > old_steps


def test_appended_data_is_converted_too_and_coded_with_the_first_tables(grown, store, target, tmp_path):
    extract("convert", grown, tmp_path / "a", codec="int4")
    extract("convert", store.path, tmp_path / "b", codec="int4")
    extract("run", model=target, data=tmp_path / "more.jsonl", store=tmp_path / "b", append=True)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
