import shutil

import pytest
import torch

from dflash_shared import open_store
from helpers import SMALL_DRAFTER, extract, read_lines, snapshot, token_rows, train, write_rows


@pytest.fixture
def grown(store, target, data, tmp_path):
    """The store with ten new documents, and with a second copy of each of its own."""
    path = shutil.copytree(store.path, tmp_path / "s")
    more = write_rows(tmp_path / "more.jsonl", token_rows(10, seed=1) + read_lines(data))
    extract("run", model=target, data=more, store=path, append=True)
    return path


def test_appending_adds_documents_and_changes_no_file(grown, store, target, tmp_path):
    assert snapshot(store.path).items() <= snapshot(grown).items()
    assert extract.json("verify", grown, model=target, sample=90)["documents_recomputed"] == 90
    facts, whole = extract.json("info", grown), open_store(grown)
    assert (facts["documents"], facts["parts"], facts["layers"]) == (90, 2, [0, 2, 4])
    assert whole.token_counts().sum() == facts["tokens"]
    assert whole.manifest.name_of(whole.index("train")[-1]).startswith(f"{tmp_path}/more.jsonl line")
    for old, new in zip(store.documents("train"), whole.documents("train"), strict=False):
        assert torch.equal(old.hidden, new.hidden)
    in_train, in_val = ({tuple(each.tokens.tolist()) for each in whole.documents(s)} for s in ("train", "val"))
    assert len(in_train) + len(in_val) == len(in_train | in_val) == 50


def test_appending_again_resumes_and_never_doubles(grown, store, target, tmp_path):
    whole, flags = snapshot(grown), {"model": target, "store": grown, "append": True}
    for key in ("commits/complete.json", "commits/train-000001.json"):
        (grown / "appended/1" / key).unlink()
    assert open_store(grown).manifest == store.manifest
    assert not extract.json("info", grown)["complete"]
    other = write_rows(tmp_path / "other.jsonl", token_rows(3, seed=2))
    assert "more.jsonl before appending" in extract.refusal("run", data=other, **flags)
    for _ in range(2):
        extract("run", data=tmp_path / "more.jsonl", **flags)
    assert "--top-k 8 (now 4)" in extract.refusal("run", data=other, top_k=4, **flags)
    assert snapshot(grown) == whole


def test_a_run_keeps_the_documents_that_it_started_with(grown, store, tmp_path):
    flags = {"epochs": 2, "checkpoint_every": 1, "keep_checkpoints": 2} | SMALL_DRAFTER
    train("run", store=store.path, out=tmp_path / "r", **flags)
    expected = snapshot(tmp_path / "r/checkpoints")
    shutil.rmtree(max((tmp_path / "r/checkpoints").iterdir()))
    train("run", store=grown, out=tmp_path / "r", **flags)
    assert snapshot(tmp_path / "r/checkpoints") == expected
    train("run", store=grown, out=tmp_path / "new", **flags)
    old_steps, new_steps = (read_lines(tmp_path / name / "metrics.jsonl")[-1]["step"] for name in ("r", "new"))
    assert new_steps > 1.8 * old_steps


def test_appended_data_is_converted_too_and_coded_with_the_first_tables(grown, store, target, tmp_path):
    extract("convert", grown, tmp_path / "a", codec="int4")
    extract("convert", store.path, tmp_path / "b", codec="int4")
    extract("run", model=target, data=tmp_path / "more.jsonl", store=tmp_path / "b", append=True)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
