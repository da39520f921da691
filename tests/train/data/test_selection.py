"""`--add-store`, `--mix`, `--fraction`, and answers that stand in several documents."""

import json
import re
import shutil
import threading
from collections import Counter

import pytest
import tomli_w
import torch

from dflash_shared import open_store
from dflash_shared.store.part import Part
from dflash_shared.store.reader import Store
from dflash_train.data.batches import Batches, SequenceOrder
from dflash_train.data.selection import Selection
from dflash_train.data.states import StateDecoder
from support.helpers import (
    SMALL_DRAFTER,
    extract,
    growing_log,
    make_target,
    read_lines,
    resolved,
    results,
    token_rows,
    train,
    write_rows,
)

pytestmark = pytest.mark.usefixtures("no_estimate")


@pytest.fixture(scope="module")
def three(shared, target):
    """Sources of 60, 20 and 20 documents, the last with long answers."""
    long = [{"input_ids": row["input_ids"] * 3, "loss_mask": row["loss_mask"] * 3} for row in token_rows(20, 3)]
    rows = [row | {"kind": "a"} for row in token_rows(60, 1)] + [row | {"kind": "b"} for row in token_rows(20, 2)]
    data = write_rows(shared / "three.jsonl", rows + [row | {"kind": "c"} for row in long])
    extract("run", model=target, data=data, source_column="kind", store=shared / "three", val_fraction=0.2, top_k=8)
    return open_store(shared / "three")


def documents_seen(store, steps, **changes):
    batches = Batches(store, resolved(store, **changes))
    return [document for step in range(1, steps + 1) for document in batches(step)[0].documents]


@pytest.mark.parametrize(
    ("mix", "shares"),
    [
        (["a=1", "b=2,c=5"], [1 / 8, 2 / 8, 5 / 8]),
        (["b=3", "c=0"], [1 / 4, 3 / 4, 0]),
        ({"c": 2}, [1 / 4, 1 / 4, 1 / 2]),
    ],
)
@pytest.mark.slow
def test_a_mix_sets_the_shares_of_supervised_tokens_and_a_source_is_gone_through_evenly(three, mix, shares):
    seen = documents_seen(three, 120, mix=mix)
    tokens = [sum(int(each.loss_mask.sum()) for each in seen if each.source == name) for name in "abc"]
    assert [count / sum(tokens) for count in tokens] == pytest.approx(shares, abs=0.015)
    uses = Counter(each.index for each in seen if each.source == "b").values()
    assert max(uses) - min(uses) <= 3


@pytest.mark.slow
def test_only_zeros_leave_the_other_sources_as_they_are_and_the_run_says_what_each_gets(three):
    account = train.json("run", store=three.path, out="unused", dry_run=True, epochs=2, mix="c=0", **SMALL_DRAFTER)
    assert set(account["sources"]) == {"a", "b"}
    assert all(source["epochs"] == pytest.approx(2, abs=0.2) for source in account["sources"].values())
    flags = {"store": three.path, "out": "unused", "dry_run": True} | SMALL_DRAFTER
    assert re.search(r"^b: \d+ documents, [\d.]+ epochs", train("run", **flags), re.MULTILINE)
    assert "choose among a, b, c" in train.refusal("run", mix="d=1", **flags)
    assert "leave no document" in train.refusal("run", mix="a=0,b=0,c=0", **flags)
    for bad in ("a", "a=-1", "a=x", "a=1,a=2", "a=nan"):
        assert train.refusal("run", mix=bad, **flags).startswith("error: --mix ")


def test_a_smaller_fraction_lies_within_a_larger_one_and_nothing_else_is_read(three, monkeypatch):
    def chosen(fraction, seed=0):
        return set(Selection([three], resolved(three, fraction=fraction, seed=seed)).chosen.tolist())

    assert chosen(0.1) < chosen(0.3) < chosen(1) and chosen(0.3) != chosen(0.3, seed=1)
    assert len(chosen(0.3)) == pytest.approx(0.3 * len(chosen(1)), abs=2)
    read = set()
    original = Store.read
    monkeypatch.setattr(Store, "read", lambda *given, **named: read.add(given[2]) or original(*given, **named))
    assert {each.source for each in documents_seen(three, 10, fraction=0.1)} == set("abc")
    assert read == chosen(0.1)


def test_an_answer_that_stands_in_several_documents_is_learned_once_an_epoch(target, tmp_path):
    rows = growing_log(4, seed=0) + growing_log(2, seed=1) * 2
    rows.append(rows[3] | {"input_ids": [*rows[3]["input_ids"][:-1], 3]})  # its last answer differs in one token
    extract("run", model=target, data=write_rows(tmp_path / "d.jsonl", rows), store=tmp_path / "s", val_fraction=0)
    store = open_store(tmp_path / "s")
    assert [each.loss_mask.tolist() for each in store] == [row["loss_mask"] for row in rows]
    learned = {each.index: int(each.loss_mask.sum()) for each in documents_seen(store, 1)}
    assert learned == {3: 4 * 7, 5: 2 * 7, 8: 7}


def test_rows_grow_until_they_fill_their_anchors(target, tmp_path):
    sparse = [{"input_ids": (row["input_ids"] * 20)[:200], "loss_mask": [0] * 194 + [1] * 6} for row in token_rows(150)]
    extract("run", model=target, data=write_rows(tmp_path / "d.jsonl", sparse), store=tmp_path / "s", val_fraction=0)
    store = open_store(tmp_path / "s")
    batches = Batches(store, resolved(store, token_budget=None, max_anchors=160))
    assert [len(batches(step)[0].blocks.anchors) for step in (1, 2, 3)] == [160] * 3


@pytest.fixture(scope="module")
def other(shared, target):
    data = write_rows(shared / "other.jsonl", token_rows(30, seed=9))
    extract("run", model=target, data=data, store=shared / "other", bits=2, top_k=12, val_fraction=0)
    return open_store(shared / "other")


def test_an_added_store_is_decoded_by_its_own_codec_and_its_teacher_is_cut_to_fit(three, other):
    settings = resolved(three, add_store=[other.path], noise_start=0, token_budget=1024)
    row = Batches(three, settings, order=SequenceOrder(Selection([three, other], settings), settings))(1)[0]
    assert {each.source for each in row.documents} > {"other"}
    in_three = len(three.documents("train"))
    stored = [three[each.index] if each.index < in_three else other[each.index - in_three] for each in row.documents]
    decoder = StateDecoder(three, three.layers, torch.device("cpu"))
    states = decoder.noised(row.documents, 1, settings, len(row.blocks.positions))
    assert torch.equal(states, torch.cat([each.hidden for each in stored]))
    assert row.teacher["teacher_logprobs"].float().exp().sum(1).tolist() == pytest.approx(
        [1] * len(row.labels), abs=0.01
    )


@pytest.mark.slow
def test_a_resume_is_exact_keeps_each_stores_documents_and_says_how_to_take_more(three, other, target, tmp_path):
    added = shutil.copytree(other.path, tmp_path / "added")
    flags = {"store": three.path, "add_store": added, "mix": "other=4", "fraction": 0.5, "out": tmp_path / "r"}
    flags |= SMALL_DRAFTER | {"steps": 8, "checkpoint_every": 4, "log_every": 1}
    train("run", **flags)
    whole = results(tmp_path / "r")
    extract("run", model=target, data=write_rows(tmp_path / "more.jsonl", token_rows(9, 5)), store=added, append=True)
    shutil.rmtree(tmp_path / "r/checkpoints/step-0000008")
    train("run", config=tmp_path / "r/config.toml")
    assert results(tmp_path / "r") == whole
    assert f"--from-checkpoint {tmp_path}/r --epochs 1" in train.notes("run", **flags)
    assert "--fraction 0.5 (now 0.6)" in train.refusal("run", **flags | {"fraction": 0.6})


def test_an_added_store_does_not_bring_in_the_validation_documents(store, store_flags, tmp_path):
    extract("run", store=tmp_path / "all", **store_flags | {"val_fraction": 0})
    flags = {"store": store.path, "add_store": tmp_path / "all", "out": tmp_path / "r", "steps": 1}
    assert "8 documents are left out of training" in train.notes("run", **flags, **SMALL_DRAFTER)
    assert train.json("eval", tmp_path / "r", store=store.path)["trained_on"] == 0


def test_a_store_that_does_not_suit_is_refused(three, store, data, tmp_path):
    extract("run", model=make_target(tmp_path / "m", seed=1), data=data, store=tmp_path / "foreign")
    flags = {"store": three.path, "out": tmp_path / "r"} | SMALL_DRAFTER
    assert "states of other weights" in train.refusal("run", add_store=tmp_path / "foreign", **flags)
    assert "has already" in train.refusal("run", add_store=three.path, **flags)
    assert f"the store {store.path} holds 0,2,4" in train.refusal("run", add_store=store.path, **flags)


@pytest.mark.slow
def test_a_sweep_varies_the_data_and_scores_each_source(three, other, tmp_path):
    base = SMALL_DRAFTER | {"store": str(three.path), "steps": 2, "eval_every": 0}
    variants = {"half": {"fraction": 0.5}, "more": {"add_store": [str(other.path)], "mix": {"a": 0, "other": 2}}}
    (tmp_path / "s.toml").write_text(tomli_w.dumps({"base": base, "variants": variants}))
    train("sweep", tmp_path / "s.toml", out=tmp_path / "out")
    rows = train.json("report", tmp_path / "out")["rows"]
    assert {(row["variant"], row["source_name"]) for row in rows if row["source"]} == {
        (variant, name) for variant in variants for name in "abc"
    }
    (run,) = (tmp_path / "out/runs").glob("more-*")
    assert json.loads((run / "run.json").read_text())["data"]["shares"] == {"b": 0.25, "c": 0.25, "other": 0.5}


@pytest.mark.parametrize("is_appended", [False, True])
@pytest.mark.slow
def test_a_source_that_overlaps_another_keeps_its_documents_under_a_mix(target, tmp_path, is_appended):
    rows = token_rows(40)
    files = [write_rows(tmp_path / "all.jsonl", rows), write_rows(tmp_path / "hard.jsonl", rows[:9] + token_rows(1, 7))]
    flags = {"model": target, "store": tmp_path / "s", "val_fraction": 0}
    extract("run", "--data", files[0], *([] if is_appended else ["--data", files[1]]), **flags)
    if is_appended:
        extract("run", data=files[1], append=True, **flags)
    store = open_store(tmp_path / "s")

    def sizes(mix):
        return {each.name: len(each.documents) for each in Selection([store], resolved(store, mix=mix)).sources}

    assert sizes(None) == {"all": 40, "hard": 1}
    assert sizes("all=1,hard=1") == {"all": 40, "hard": 10}
    assert sizes("all=0") == {"hard": 10}
    seen = documents_seen(store, 10, mix="hard=1")
    in_hard = {(tuple(each.tokens.tolist()), tuple(each.loss_mask.tolist())) for each in seen if each.source == "hard"}
    assert in_hard == {(tuple(row["input_ids"]), tuple(row["loss_mask"])) for row in read_lines(files[1])}


def test_a_source_at_weight_0_is_not_validated_on(three, tmp_path):
    train("run", store=three.path, out=tmp_path / "r", mix="a=0", steps=1, **SMALL_DRAFTER)
    validated = json.loads((tmp_path / "r/validation.json").read_text())["documents"]
    others = [each.source for each in three.documents("val") if each.source != "a"]
    assert [each["source_name"] for each in validated] == others != []


@pytest.mark.slow
def test_a_fraction_of_many_small_sources_is_that_share_and_few_are_printed(target, tmp_path):
    rows = [row | {"user": f"u{number // 2}"} for number, row in enumerate(token_rows(200))]
    data = write_rows(tmp_path / "d.jsonl", rows)
    extract("run", model=target, data=data, source_column="user", store=tmp_path / "s", val_fraction=0)
    store = open_store(tmp_path / "s")
    assert len(Selection([store], resolved(store, fraction=0.1)).chosen) == 20
    for seed in range(5):
        sources = Selection([store], resolved(store, fraction=0.01, mix="u7=3", seed=seed)).sources
        assert "u7" in [each.name for each in sources] and len(sources) <= 3

    flags = {"store": store.path, "out": "unused", "dry_run": True} | SMALL_DRAFTER
    assert train("run", **flags).count("\n") < 30 and len(train.json("run", **flags)["sources"]) == 100
    assert train.refusal("run", mix="nobody=1", **flags).endswith("u19, and 80 more, which --json lists")


@pytest.mark.slow
def test_a_row_is_decoded_by_each_parts_own_tables(target, tmp_path):
    flags = {"model": target, "store": tmp_path / "s", "val_fraction": 0}
    low = [row | {"input_ids": [4 + token % 8 for token in row["input_ids"]]} for row in token_rows(60)]
    extract("run", data=write_rows(tmp_path / "low.jsonl", low), bits=2, **flags)
    extract("run", data=write_rows(tmp_path / "any.jsonl", token_rows(60, 1)), append=True, **flags)
    store = open_store(tmp_path / "s")
    settings = resolved(store, noise_start=0, token_budget=1024)
    (row,) = Batches(store, settings)(1)
    assert len({each.codec for each in row.documents}) == 2
    decoder = StateDecoder(store, store.layers, torch.device("cpu"))
    states = decoder.noised(row.documents, 1, settings, len(row.blocks.positions))
    assert torch.equal(states, torch.cat([store[each.index].hidden for each in row.documents]))


def test_a_folders_documents_are_read_side_by_side_and_come_back_in_order(store, monkeypatch):
    indices = [9, 2, 30, 5, 17, 0, 11, 4]
    selection = Selection([store], resolved(store))
    expected = [store.read("train", index, store.layers) for index in indices]
    all_under_way = threading.Barrier(len(indices), timeout=30)
    rows = Part.read_range

    def rows_when_all_are_asked_for(*arguments):
        all_under_way.wait()
        return rows(*arguments)

    monkeypatch.setattr(Part, "read_range", rows_when_all_are_asked_for)
    got = selection.read_many(indices, store.layers, ())
    for document, alone in zip(got, expected, strict=True):
        assert torch.equal(document.tokens, alone.tokens)
        assert torch.equal(document.hidden, alone.hidden)
