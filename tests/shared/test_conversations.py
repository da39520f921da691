"""Answers and conversations, against their definitions applied to every pair."""

import random
from itertools import combinations

import numpy as np
import pytest

from dflash_shared.conversations import KEY, Conversations, answers_in, joined, repeats, shuffle_keys
from dflash_shared.store.layout import ANSWER
from support.conversations import planned, prompts_and_answers, random_log
from support.helpers import STOP, TEMPLATE, chat


def groups_of(ids):
    return {frozenset(place for place, other in enumerate(ids) if other == one) for one in ids}


def linked_groups(items, are_linked):
    names = list(range(len(items)))
    for one, other in combinations(range(len(items)), 2):
        if are_linked(items[one], items[other]):
            names = [names[one] if name == names[other] else name for name in names]
    return groups_of(names)


def pairs_of(row):
    return list(prompts_and_answers(row["input_ids"], row["loss_mask"]))


def are_one_conversation(one, other):
    shorter, longer = sorted([one["input_ids"], other["input_ids"]], key=len)
    return longer[: len(shorter)] == shorter or dict(pairs_of(one)).keys() & dict(pairs_of(other)).keys()


@pytest.mark.parametrize("seed", range(10))
def test_hashes_are_equal_just_where_answers_and_prompts_are(seed):
    rng = random.Random(seed)
    found = []
    for _ in range(200):
        tokens, mask = rng.choices([4, 5], k=7), [False, False, *rng.choices([False, True], k=5)]
        hashes = answers_in(np.array(tokens, "<i4"), np.array(mask), [STOP])
        for (prompt, answer), (begin, end, *both, _) in zip(prompts_and_answers(tokens, mask), hashes, strict=True):
            assert (begin, end) == (len(prompt), len(prompt + answer))
            found.append(((prompt, answer), prompt, *both))
    answers, prompts, answer_hashes, prompt_hashes = map(groups_of, zip(*found, strict=True))
    assert answers == answer_hashes and prompts == prompt_hashes


@pytest.mark.parametrize("seed", range(20))
def test_conversations_are_the_groups_of_linked_documents_in_any_order(seed, target, tmp_path):
    rng = random.Random(seed)
    rows = random_log(rng, rng.randint(2, 30))
    ids = planned(target, tmp_path, rows).ids
    assert groups_of(ids) == linked_groups(rows, are_one_conversation)
    assert planned(target, tmp_path, rows[::-1]).ids == ids[::-1]


@pytest.mark.parametrize("seed", range(5))
def test_a_greeting_links_nothing(seed, target, tmp_path):
    rows = random_log(random.Random(seed), 30, greeting=True)
    without = [{name: values[5:] for name, values in row.items()} for row in rows]
    assert groups_of(planned(target, tmp_path, rows).ids) == linked_groups(without, are_one_conversation)


@pytest.mark.parametrize("seed", range(5))
def test_a_conversation_is_recognised_in_another_store(seed, target, tmp_path):
    rows = random_log(random.Random(seed), 30)
    halves = [planned(target, tmp_path, half).conversations for half in (rows[:40], rows[40:])]
    ids = joined(halves).ids
    true_groups = linked_groups(rows, are_one_conversation)
    assert all(any(group <= true for true in true_groups) for group in groups_of(ids))
    for one, other in combinations(range(len(rows)), 2):
        if dict(pairs_of(rows[one])).keys() & dict(pairs_of(rows[other])).keys():
            assert ids[one] == ids[other]
    assert halves[1].have_any(halves[0].keys_of(np.arange(40))).tolist() == np.isin(ids[40:], ids[:40]).tolist()


@pytest.mark.parametrize("order", [1, -1])
def test_a_long_log_is_one_conversation_under_a_template_that_rewrites_history(order, target, tmp_path):
    template = tmp_path / "template.jinja"
    shortened = "{{ m.content if loop.last or m.role == 'user' else m.content[:3] }}"
    template.write_text(TEMPLATE.replace("{{ m.content }}", shortened))
    turns = [[f"{name}{turn:02}{end}" for turn in range(11) for end in ("", " yes")] for name in "ab"]
    rows = [chat(*each[:length]) for each in turns for length in range(2, 23, 2)][::order]
    ids = planned(target, tmp_path, rows, chat_template=template).ids
    assert groups_of(ids) == {frozenset(range(66)), frozenset(range(66, 132))}


@pytest.mark.parametrize("answer_length", [5, 40])
@pytest.mark.parametrize("form", ["timestamp", "window"])
def test_a_log_whose_rows_begin_differently_is_still_linked(form, answer_length, target, tmp_path):
    rng = random.Random(0)
    rows = []
    for _ in range(15):
        turns = ["".join(rng.choices("abcdefgh", k=length)) for length in [6, answer_length] * 4]
        for end in range(2, 9, 2):
            system = {"role": "system", "content": f"It is {rng.random()}" if form == "timestamp" else "Be brief"}
            kept = turns[max(0, end - 4) : end] if form == "window" else turns[:end]
            rows.append({"messages": [system, *chat(*kept)["messages"]]})
    assert groups_of(planned(target, tmp_path, rows).ids) == {frozenset(range(n, n + 4)) for n in range(0, 60, 4)}


def test_a_stock_reply_links_nothing(target, tmp_path):
    rows = [chat(f"q{n}", f"a{n}", *(["thanks", "welcome"] if n < 70 else []), f"r{n}", "b") for n in range(400)]
    rows[-3:] = [chat(f"s{n}", "a", "bye", "goodbye") for n in range(3)]
    assert len(set(planned(target, tmp_path, rows).ids)) == 400


def test_texts_that_begin_alike_for_long_are_one_conversation(target, tmp_path):
    rows = [{"text": text} for text in ("a" * 70 + "b", "a" * 70 + "c", "a" * 30 + "d", "e" * 20, "e" * 25)]
    assert groups_of(planned(target, tmp_path, rows).ids) == {frozenset(each) for each in ({0, 1}, {2}, {3, 4})}


@pytest.mark.parametrize("seed", range(10))
def test_joining_links_the_documents_that_share_a_key(seed):
    rng = random.Random(seed)
    stores = [[rng.sample(range(1, 90), rng.randint(1, 3)) for _ in range(count)] for count in (9, 0, 14)]
    tables = [
        Conversations(
            np.array([keys[0] for keys in store], "<i8"),
            np.array([(number, key) for number, keys in enumerate(store) for key in keys], KEY),
        )
        for store in stores
    ]
    documents = [set(keys) for store in stores for keys in store]
    assert groups_of(joined(tables).ids) == linked_groups(documents, set.intersection)


@pytest.mark.parametrize("seed", range(10))
def test_of_each_answer_the_copy_in_the_fullest_document_counts(seed):
    rng = np.random.default_rng(seed)
    answers = np.zeros(80, ANSWER)
    answers["document"], answers["hash"] = np.sort(rng.integers(20, size=80)), rng.integers(15, size=80)
    supervised, sources = rng.permutation(20), rng.integers(3, size=20)
    for groups in (None, sources):
        best = {}
        for document, _, _, answer in answers.tolist():
            key = (answer, groups is None or groups[document])
            best[key] = max(best.get(key, 0), supervised[document])
        kept = answers[~repeats(answers, supervised, groups)]
        assert sorted(zip(kept["hash"], supervised[kept["document"]], strict=True)) == sorted(
            (answer, most) for (answer, _), most in best.items()
        )


def test_a_conversations_place_in_the_shuffle_depends_only_on_it_and_the_seed():
    ids = np.arange(100)
    assert shuffle_keys(ids, 0)[::7].tolist() == shuffle_keys(ids[::7], 0).tolist()
    assert abs(np.corrcoef([ids, shuffle_keys(ids, 0), shuffle_keys(ids, 1)])[0, 1:]).max() < 0.3
