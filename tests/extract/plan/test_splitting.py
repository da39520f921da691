"""A conversation falls in one split, and no answer stands in both."""

import random
from collections import Counter

import numpy as np
import pytest

from dflash_extract.plan import corpus
from dflash_extract.plan.plan import held_out
from dflash_shared import open_store
from support.conversations import answers_of, contents, planned, random_log
from support.helpers import chat, extract, growing_log, token_rows, write_rows


def test_validation_is_capped_and_copies_stay_together():
    ids = np.random.default_rng(0).integers(2**63, size=50_000)
    assert [held_out(ids, wanted).sum() for wanted in (1, 500, 25_000)] == [1, 500, 2000]
    first, second = np.split(held_out(np.tile(ids[:101], 2), 26), 2)
    assert first.sum() == 26 and (first == second).all()
    assert not held_out(ids[:1], 1).any()


def test_the_fraction_counts_conversations(target, tmp_path):
    rows = token_rows(100) * 2
    held = [len(planned(target, tmp_path, rows, val_fraction=each).held) for each in (0, 1e-9, 0.1, 0.999, 1)]
    assert held == [0, 2, 20, 198, 200]


@pytest.mark.parametrize("size", [2, 8, 20])
def test_a_conversation_of_many_rows_is_no_likelier_to_be_held_out(size):
    ids = np.random.default_rng(size).integers(2**63, size=100_000)
    is_large = np.arange(len(ids)) < 20_000
    ids[is_large] = ids[: 20_000 // size].repeat(size)
    assert is_large[held_out(ids, 1600)].mean() == pytest.approx(0.2, abs=0.03 * size**0.5)


@pytest.mark.parametrize("openings", [1, 2, 30, 100])
def test_conversations_with_a_common_opening_are_not_torn_apart(openings, target, tmp_path):
    turns = [[f"Hi {n % openings}", "Hello", f"Q{n}", f"A{n}", "More", f"B{n}"] for n in range(100)]
    rows = [chat(*each[:length]) for each in turns for length in (4, 6)]
    plan = planned(target, tmp_path, rows, val_fraction=0.1)
    by_chat = Counter(line // 2 for line in plan.held)
    assert set(by_chat.values()) == {2} and 9 <= len(by_chat) <= 12
    assert len(set(plan.ids)) == (30 if openings == 30 else 100)


def test_answers_to_one_prompt_stay_together_as_tokens_too(target, tmp_path):
    rows = [
        {"input_ids": [5, 6, prompt, sample, 7], "loss_mask": [0, 0, 0, 1, 1]}
        for sample in (8, 9)
        for prompt in range(10, 110)
    ]
    held = planned(target, tmp_path, rows, val_fraction=0.1).held
    assert len(held) == 20 and held[10:] == [line + 100 for line in held[:10]]


@pytest.mark.parametrize("seed", range(4))
def test_the_split_does_not_depend_on_how_the_conversations_are_written_down(seed, target, tmp_path):
    logs = [growing_log(3, 100 * seed + number) for number in range(30)]
    rows = [row for log in logs for row in log]
    last_answers = [row | {"loss_mask": [0] * (len(row["input_ids"]) - 7) + [1] * 7} for row in rows]

    def held(rows):
        rows = random.Random(seed).sample(rows, len(rows))
        return {tuple(rows[line]["input_ids"][:48]) for line in planned(target, tmp_path, rows, val_fraction=0.2).held}

    assert len(held(rows)) == 6
    assert held(rows) == held([log[-1] for log in logs]) == held(last_answers) == held(rows * 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_samples_and_then_an_append_equal_one_extraction(seed, target, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("dflash_extract.plan.plan.MAX_VAL_DOCUMENTS", rng.choice([5, 2000]))
    rows = random_log(rng, 40, greeting=seed % 2)
    flags = {"model": target, "data": write_rows(tmp_path / "d.jsonl", rows), "val_fraction": rng.choice([0.02, 0.3])}
    extract("run", store=tmp_path / "whole", **flags)
    facts = extract.json("run", store=tmp_path / "s", sample=10, **flags)
    assert facts["documents"] == 10 and all(split["documents"] for split in facts["splits"].values())
    assert extract.json("run", store=tmp_path / "s", sample=30, append=True, **flags)["documents"] == 30
    extract("run", store=tmp_path / "s", append=True, **flags)
    whole, completed = open_store(tmp_path / "whole"), open_store(tmp_path / "s")
    for split in ("train", "val"):
        assert contents(completed, split) == contents(whole, split)
        assert len(set(completed.conversations(split).ids)) == len(set(whole.conversations(split).ids))
    assert completed.token_counts().equal(whole.token_counts())


def test_a_sample_of_large_data_tokenises_only_a_part_of_it_and_counts_only_its_own_rows(target, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_SAMPLE_POOL", 50)
    rows = [row if number % 20 else {} for number, row in enumerate(token_rows(200))]
    assert 40 < len(planned(target, tmp_path, rows, sample=30).ids) <= 50
    flags = {"model": target, "data": tmp_path / "rows.jsonl", "sample": 30, "max_unusable": 1}
    run, preview = extract.json("run", store=tmp_path / "s", dry_run=True, **flags), extract.json("preview", **flags)
    assert run["rows"] == 30 and all(run[key] == preview[key] for key in ("rows", "unusable", "documents"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_no_sequence_of_appends_and_conversions_puts_an_answer_in_both_splits(seed, target, tmp_path):
    rng = random.Random(seed)
    rows = random_log(rng, 30, greeting=False)
    store = tmp_path / "0"
    for week in range(1, 5):
        seen = len(rows) * week // 4
        some = rows[rng.choice([0, len(rows) * (week - 1) // 4]) : seen]
        data = write_rows(tmp_path / f"{rng.choice('ab')}.jsonl", some)
        flags = {"append": True, "val_fraction": rng.choice([0, 0.3, 1])} if week > 1 else {"val_fraction": 0.4}
        extract("run", model=target, data=data, store=store, **flags)
        if rng.random() < 0.3:
            extract("convert", store, store := tmp_path / str(week))
        opened = open_store(store)
        assert not answers_of(opened.documents("train")) & answers_of(opened.documents("val"))
        ids = np.split(opened.conversations("all").ids, [len(opened.index("train"))])
        assert not np.intersect1d(*ids).size


def test_a_greeting_stays_common_and_its_conversations_keep_their_splits(target, tmp_path):
    greeted = [["Hi", f"Hello {n}"] for n in range(12)]
    flags = {"model": target, "store": tmp_path / "s", "val_fraction": 0.3}
    extract("run", data=write_rows(tmp_path / "a.jsonl", [chat(*turns) for turns in greeted]), **flags)
    rows = [chat(*turns, "More", "No") for turns in greeted] + [chat(f"Q{n}", "A") for n in range(100)]
    flags["val_fraction"] = 0  # and among these rows the greeting is rare
    facts = extract.json("run", data=write_rows(tmp_path / "b.jsonl", rows), append=True, **flags)
    assert (facts["documents"], facts["splits"]["val"]["documents"]) == (124, 8)
    store = open_store(tmp_path / "s")
    assert not answers_of(store.documents("train")) & answers_of(store.documents("val"))


def test_a_document_that_continues_both_splits_is_left_out(target, tmp_path):
    one = {"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1]}
    other = {"input_ids": [5, 6, 7, 8, 9, 10, 11], "loss_mask": [0, 0, 0, 0, 0, 1, 1]}
    both = other | {"loss_mask": [0, 0, 1, 1, 0, 1, 1]}
    flags = {"model": target, "store": tmp_path / "s"}
    extract("run", data=write_rows(tmp_path / "a.jsonl", [one]), val_fraction=1, **flags)
    extract("run", data=write_rows(tmp_path / "b.jsonl", [other]), val_fraction=0, append=True, **flags)
    notes = extract.notes("run", data=write_rows(tmp_path / "c.jsonl", [both, *token_rows(1)]), append=True, **flags)
    assert "both a trained and a held-out one: 1" in notes and len(open_store(tmp_path / "s")) == 3


def test_the_rows_of_a_growing_log_stay_together_even_across_an_append(target, tmp_path):
    def openings(split):
        return {tuple(document.tokens[:48].tolist()) for document in open_store(tmp_path / "s").documents(split)}

    flags = {"model": target, "store": tmp_path / "s"}
    rows = [row for seed in range(8) for row in growing_log(3, seed)]
    extract("run", data=write_rows(tmp_path / "a.jsonl", rows), val_fraction=0.25, **flags)
    held = openings("val")
    assert len(held) == 2 and not held & openings("train")

    rows = [row for seed in range(8) for row in growing_log(4, seed)]
    extract("run", data=write_rows(tmp_path / "b.jsonl", rows), append=True, val_fraction=0.9, **flags)
    assert openings("val") == held and not held & openings("train")


def test_a_log_that_masks_or_rewrites_its_history_stays_together(target, tmp_path):
    def rows(turns):
        for n in range(12):
            history = [f"question {n:02}", "an answer"] * (turns - 1)
            yield {"prompt": chat(*history, f"question {n:02}")["messages"], "completion": f"turn {turns}"}

    def openings(split):
        return {tuple(document.tokens[:18].tolist()) for document in open_store(tmp_path / "s").documents(split)}

    flags = {"model": target, "store": tmp_path / "s", "val_fraction": 0.25}
    extract("run", data=write_rows(tmp_path / "a.jsonl", [*rows(1), *rows(2)]), **flags)
    extract("run", data=write_rows(tmp_path / "b.jsonl", rows(3)), append=True, **flags)
    assert len(openings("val")) == 3 and not openings("val") & openings("train")
