"""`eval` by source and by context, its warning of trained documents, and `report` on several drafters."""

import numpy as np
import pytest

from dflash_train.evaluation import replay
from support.helpers import SMALL_DRAFTER, extract, read_lines, train, write_rows

pytestmark = pytest.mark.usefixtures("no_estimate")


@pytest.fixture(scope="module")
def halves(shared, target, own_answers):
    """Stores of some of the answers: two apart, and both as sources of one."""
    rows = read_lines(shared / "answers.jsonl")
    files = [write_rows(shared / f"{name}.jsonl", rows[n:24:2]) for n, name in enumerate(("even", "odd"))]
    flags = {"model": target, "val_fraction": 1}
    for file in files:
        extract("run", data=file, store=file.with_suffix(""), **flags)
    extract("run", "--data", f"even={files[0]}", data=f"odd={files[1]}", store=shared / "halves", **flags)
    return shared / "halves"


def test_a_sources_row_is_what_a_store_of_it_alone_gives(learned, halves):
    result = train.json("eval", learned, store=halves)
    assert result["temperature"] == 0 and list(result["by_source"]) == ["even", "odd"]
    for name, row in result["by_source"].items():
        alone = train.json("eval", learned, store=halves.with_name(name))
        assert row == {
            key: alone[key] for key in ("acceptance_length", "interval", "steps", "documents", "conversations")
        }
    assert "  odd: " in train("eval", learned, store=halves)


def test_steps_are_grouped_by_the_tokens_before_their_anchor(learned, halves, monkeypatch):
    steps = [replay.VerifyingPass(anchor, matched, 9) for anchor, matched in ((3, 1), (256, 0), (257, 2), (5000, 3))]
    assert replay.counts(steps, np.zeros((0, 3)))["by_context"] == {256: (3, 2), 512: (3, 1), 8192: (4, 1)}
    monkeypatch.setattr(replay, "_SHORTEST_CONTEXT_GROUP", 32)
    result = train.json("eval", learned, store=halves)
    lengths = {group["up_to"]: group["acceptance_length"] for group in result["by_context_length"]}
    assert list(lengths)[:2] == [32, 64] and min(lengths.values()) < result["acceptance_length"] < max(lengths.values())


@pytest.mark.slow
def test_documents_that_were_trained_on_are_counted_in_any_store(learned, own_answers, halves, tmp_path):
    trained = {tuple(each.tokens.tolist()) for each in own_answers.documents("train")}
    rows = read_lines(halves.with_name("answers.jsonl"))[:24]
    count = sum(tuple(row["input_ids"]) in trained for row in rows)
    assert f"warning: {count} of these 24 documents" in train.notes("eval", learned, store=halves)
    assert "warning" not in train.notes("eval", learned, store=own_answers.path)

    train("run", init=learned, store=own_answers.path, fraction=0.02, out=tmp_path / "tuned", steps=1)
    assert train.json("eval", tmp_path / "tuned", store=halves)["trained_on"] == count
    train("export", learned, out=tmp_path / "export")
    assert train.json("eval", tmp_path / "export", store=own_answers.path, split="train", limit=3)["trained_on"] == 3
    assert train.json("eval", tmp_path / "export", store=halves)["trained_on"] is None
    train("run", init=tmp_path / "export", store=own_answers.path, fraction=0.01, out=tmp_path / "later", steps=1)
    assert train.json("eval", tmp_path / "later", store=own_answers.path, split="train", limit=3)["trained_on"] == 3


def test_a_report_pairs_runs_and_exports_on_the_same_documents(learned, own_answers, halves, tmp_path):
    train("run", store=own_answers.path, out=tmp_path / "new", steps=1, seed=5, **SMALL_DRAFTER)
    train("export", learned, out=tmp_path / "export")
    drafters = [tmp_path / "new", learned, tmp_path / "export"]
    rows = train.json("report", *drafters, store=halves)["rows"]
    new, run, export = rows[:3]
    assert run["value"] == pytest.approx(train.json("eval", learned, store=halves)["acceptance_length"])
    assert run["difference"] == pytest.approx(run["value"] - new["value"]) and run["difference_low"] > 0
    assert export["value"] == pytest.approx(run["value"], rel=0.02) and "steps=150" in run["changes"]
    assert {row["source_name"]: row["source"] for row in rows if row["source"]}["odd"].endswith("odd.jsonl")
    assert (tmp_path / "new/report.html").exists()

    assert train.json("report", *drafters[:2])["judged_on"] == f"split val of {own_answers.path}"
    assert "given twice" in train.refusal("report", learned, learned)
