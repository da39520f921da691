"""`dflash-extract run --append`, and what the other commands make of a store in several parts."""

import json
import re
import shutil
from collections import Counter
from datetime import date
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from dflash_shared import DFlashError, open_store
from support.conversations import contents
from support.helpers import SMALL_DRAFTER, TEMPLATE, chat, extract, read_lines, snapshot, token_rows, train, write_rows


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
    assert re.search("appended/1 .*; first repeat .* --append", extract.refusal("convert", grown, tmp_path / "short"))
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_appended_data_is_converted_too_and_coded_with_the_first_tables(grown, store, target, tmp_path):
    extract("convert", grown, tmp_path / "a", codec="int4")
    extract("convert", store.path, tmp_path / "b", codec="int4")
    extract("run", model=target, data=tmp_path / "more.jsonl", store=tmp_path / "b", append=True)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


def drafts_and_finals(numbers):
    return [{"prompt": f"Q{n}", "response": f"draft {n}", "final": f"FINAL {n}", "kind": "ab"[n % 2]} for n in numbers]


@pytest.fixture
def append(target, tmp_path, monkeypatch):
    """Extract `log.jsonl` with a mapped column, and return a function that appends rows."""
    monkeypatch.chdir(tmp_path)
    data = write_rows(tmp_path / "log.jsonl", drafts_and_finals(range(4))).name
    extract("run", model=target, data=data, store="s", columns="completion=final", source_column="kind")

    def append(name, rows, call=extract.notes, **flags):
        return call("run", model=target, data=write_rows(tmp_path / name, rows).name, store="s", append=True, **flags)

    return append


def learned(target):
    """Count the answers of the store `s` by their source and their first word."""
    tokenizer = AutoTokenizer.from_pretrained(target)
    return Counter((each.source, tokenizer.decode(each.tokens[each.loss_mask])[:5]) for each in open_store("s"))


def test_a_grown_or_a_new_file_is_read_as_the_store_was(append, target):
    assert "the store's --columns and --source-column" in append("log.jsonl", drafts_and_finals(range(8)))
    append("next.jsonl", drafts_and_finals(range(6, 12)))
    assert learned(target) == {("a", "FINAL"): 6, ("b", "FINAL"): 6}
    whole = snapshot(Path("s"))
    Path("s/appended/1/train/tokens/c/0").unlink()
    append("log.jsonl", drafts_and_finals(range(8)))
    assert snapshot(Path("s")) == whole


def test_a_file_without_the_inherited_source_column_needs_a_name(append, target):
    assert "--source-column ''" in append("chats.jsonl", [chat("Hi", "Hello")], extract.refusal)
    extract("run", model=target, data="small talk=chats.jsonl", store="s", append=True)
    assert learned(target)["small talk", "Hello"] == 1


def test_a_named_sources_documents_do_not_return_under_a_files_name(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = {"model": target, "store": "s", "val_fraction": 0}
    extract("run", data=f"private={write_rows(Path('log.jsonl'), token_rows(4))}", **flags)
    write_rows(Path("log-2.jsonl"), token_rows(5))
    assert "--data private=log-2.jsonl" in extract.refusal("run", data="log-2.jsonl", append=True, **flags)
    extract("run", data="private=log-2.jsonl", append=True, **flags)
    assert [each.source for each in open_store("s")] == ["private"] * 5


def test_a_template_prints_the_stores_date_in_a_later_append(target, tmp_path, monkeypatch):
    (tmp_path / "t.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    rows = [chat(f"{n}", "a") for n in range(5)]
    flags = {"model": target, "store": tmp_path / "s", "chat_template": tmp_path / "t.jinja"}
    extract("run", data=write_rows(tmp_path / "d.jsonl", rows[:4]), **flags)
    monkeypatch.setattr("dflash_extract.checkpoint.pretrained.date", SimpleNamespace(today=lambda: date(2001, 2, 3)))
    assert extract.json("run", data=write_rows(tmp_path / "d.jsonl", rows), append=True, **flags)["documents"] == 5


@pytest.mark.slow
def test_a_file_with_the_usual_column_in_place_of_the_inherited_one_is_refused_until_that_is_cleared(append, target):
    rows = [{"prompt": f"P{n}", "response": "usual"} for n in range(3)]
    refusal = append("pairs.jsonl", rows, extract.refusal)
    assert (
        '"response" in 3 records' in refusal and "--columns completion=final" in refusal and "--columns ''" in refusal
    )
    assert "reading the data" not in append("pairs.jsonl", rows[:2], columns="", source_column="")
    append("pairs.jsonl", rows)
    append("next.jsonl", drafts_and_finals(range(4, 6)))  # which is not read as the odd file was
    assert learned(target) == {("a", "FINAL"): 3, ("b", "FINAL"): 3, ("pairs", "usual"): 3}
    both = ["--data", "log.jsonl", "--data", "pairs.jsonl"]
    assert "with different --columns" in extract.refusal("run", *both, model=target, store="s", append=True)


def test_an_optional_column_is_not_lost_to_an_inherited_name(append):
    append("a.jsonl", [chat("1", "2") | {"rules": "Be brief", "kind": "a"}], columns="system=rules")
    assert "system=rules" in append("b.jsonl", [chat("3", "4") | {"system": "Be brief"}], extract.refusal)


def test_roles_and_a_given_name_are_inherited(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"messages": [{"role": "client", "content": n}, {"role": "agent", "content": "Hello"}]} for n in "1234"]
    flags = {"model": target, "store": "s"}
    write_rows(Path("log.jsonl"), rows[:2])
    extract("run", data="private=log.jsonl", roles="client=user,agent=assistant", **flags)
    extract("run", data=write_rows(Path("log.jsonl"), [*rows, chat("5", "Hello")]), append=True, **flags)
    assert learned(target) == {("private", "Hello"): 5}


@pytest.mark.slow
def test_a_grown_test_set_stays_one(grown, target, tmp_path):
    flags = {"model": target, "store": grown, "append": True}
    before = extract.json("run", data=write_rows(tmp_path / "t.jsonl", token_rows(4, 5)), val_fraction=1, **flags)
    after = extract.json("run", data=write_rows(tmp_path / "t.jsonl", token_rows(9, 5)), **flags)
    assert after["splits"]["train"] == before["splits"]["train"] and after["documents"] == before["documents"] + 5


@pytest.mark.slow
def test_a_document_is_known_by_its_tokens_its_mask_and_its_source(target, tmp_path):
    first = token_rows(6)
    other_masks = [row | {"loss_mask": [0, 0] + [1] * (len(row["input_ids"]) - 2)} for row in first[:2]]
    data = write_rows(tmp_path / "log.jsonl", first)
    flags = {"model": target, "val_fraction": 0}
    extract("run", data=data, store=tmp_path / "s", **flags)
    write_rows(data, first + other_masks + first[:1])
    extract("run", data=data, store=tmp_path / "s", append=True, **flags)
    extract("run", data=data, store=tmp_path / "whole", **flags)
    assert contents(open_store(tmp_path / "s")) == contents(open_store(tmp_path / "whole"))

    for new_rows in (1, 2):  # the second time, the copies are known
        data = write_rows(tmp_path / "other.jsonl", first[3:5] + token_rows(new_rows, seed=1))
        extract("run", data=data, store=tmp_path / "s", append=True, **flags)
    extract("convert", tmp_path / "s", tmp_path / "copy", codec="int2")
    for store in map(open_store, (tmp_path / "s", tmp_path / "copy")):
        copies = [(document, store.manifest.sources[source].name) for document, source in store.copies().tolist()]
        assert len(store) == 11 and copies == [(3, "other"), (4, "other")]
