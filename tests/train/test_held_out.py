"""Held-out data stays held out through appends, conversions, added stores and continued runs.

The tests make the conversations, so they know which rows belong together without asking the product.
"""

import csv
import random
import shutil

import pytest
import tomli_w
from tokenizers.pre_tokenizers import ByteLevel

from dflash_shared import open_store
from dflash_train.data.selection import Selection
from dflash_train.settings import TrainSettings
from support.helpers import SMALL_DRAFTER, extract, read_lines, results, token_rows, train, write_rows

pytestmark = pytest.mark.usefixtures("no_estimate")
QUICK = SMALL_DRAFTER | {"steps": 2}
PROMPT = 4  # tokens; the first prompt names the conversation
BYTES = sorted(ByteLevel.alphabet())
HEADER = [2, 4 + BYTES.index("Ċ"), 1, *(4 + BYTES.index(byte) for byte in "assistantĊ")]  # the test template's


def chats(count, rng, most_turns=5):
    """Each is a list of (prompt, answer). Some answers are easy to guess, so that conversations differ in ease."""

    def turn(is_easy):
        answer = list(range(10, 16)) if is_easy else [rng.randrange(4, 260) for _ in range(rng.randint(3, 9))]
        return [rng.randrange(4, 260) for _ in range(PROMPT)] + HEADER, answer

    return [[turn(rng.random() < 0.5) for _ in range(rng.randint(1, most_turns))] for _ in range(count)]


def row(turns, only_last=False):
    tokens, mask = [], []
    for number, (prompt, answer) in enumerate(turns, 1):
        tokens += prompt + answer
        mask += [0] * len(prompt) + [int(not only_last or number == len(turns))] * len(answer)
    return {"input_ids": tokens, "loss_mask": mask}


FORMS = {
    "once": lambda chat: [row(chat)],
    "thrice": lambda chat: [row(chat)] * 3,
    "log": lambda chat: [row(chat[:end]) for end in range(1, len(chat) + 1)],
    "turn by turn": lambda chat: [row(chat[:end], only_last=True) for end in range(1, len(chat) + 1)],
}


def written(conversations, form, rng):
    rows = [each for chat in conversations for each in FORMS[form](chat)]
    rng.shuffle(rows)
    return rows


def answers(documents):
    """Each supervised token with all that precedes it."""
    return [tuple(each.tokens[: n + 1].tolist()) for each in documents for n in each.loss_mask.nonzero()[:, 0].tolist()]


def openings(tokens):
    return {each[:PROMPT] for each in tokens}


def learned(stores, **flags):
    selection = Selection(stores, TrainSettings(store="-", out="-", **flags))
    return answers(selection.read_many(selection.chosen.tolist(), stores[0].layers, ()))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_no_sequence_of_commands_trains_on_a_held_out_conversation(target, tmp_path, seed):
    rng = random.Random(seed)
    conversations = chats(60, rng)
    paths, ever_held_out = [], {}
    for number in range(5):
        action = rng.choice(["extract", "append", "append", "convert"]) if paths else "extract"
        grown = [chat[: rng.randint(1, len(chat))] for chat in rng.sample(conversations, 25)]
        data = write_rows(tmp_path / f"{number}.jsonl", written(grown, rng.choice(list(FORMS)), rng))
        flags = {"model": target, "data": data, "val_fraction": rng.choice([0, 0.1, 0.3]) if paths else 0.2}
        if action == "extract":
            paths.append(tmp_path / f"store{number}")
            extract("run", store=paths[-1], codec=rng.choice(["bf16", "int8"]), **flags)
        elif action == "append":
            extract("run", store=rng.choice(paths), append=True, **flags)
        else:
            place = rng.randrange(len(paths))
            extract("convert", paths[place], tmp_path / f"copy{number}", codec="int4")
            paths[place] = tmp_path / f"copy{number}"

        stores = [open_store(path) for path in paths]
        for place, store in enumerate(stores):
            held_out = openings(answers(store.documents("val")))
            assert held_out >= ever_held_out.get(place, set())
            assert not held_out & openings(answers(store.documents("train")))
            ever_held_out[place] = held_out
        rng.shuffle(stores)
        held_out = set().union(*ever_held_out.values())
        offered = {token for store in stores for token in answers(store.documents("train"))}
        # Everything else is learned, and once.
        assert sorted(learned(stores)) == sorted(token for token in offered if token[:PROMPT] not in held_out)
        for flags in {"fraction": 0.5, "seed": seed}, {"mix": {stores[0].manifest.sources[0].source_name: 2}}:
            assert not openings(learned(stores, **flags)) & held_out


@pytest.fixture(scope="module")
def guesser(shared, target):
    """A run that has learned the easy answer."""
    data = write_rows(shared / "easy.jsonl", written(chats(60, random.Random(100)), "once", random.Random(0)))
    extract("run", model=target, data=data, store=shared / "easy")
    train("run", store=shared / "easy", out=shared / "guesser", loss="ce", lr=0.01, **SMALL_DRAFTER, steps=120)
    return shared / "guesser"


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_the_figures_do_not_depend_on_how_the_conversations_are_written_down(target, guesser, tmp_path, seed):
    rng = random.Random(seed)
    conversations = chats(40, rng)
    found = []
    for form in FORMS:
        data = write_rows(tmp_path / f"{form}.jsonl", written(conversations, form, rng))
        extract("run", model=target, data=data, store=tmp_path / form, val_fraction=0.25)
        result = train.json("eval", guesser, store=tmp_path / form)
        figures = [result[key] for key in ("acceptance_length", "loss", "tokens", "steps", "conversations")]
        stores = [open_store(tmp_path / form)]
        found.append((figures + result["interval"], sorted(learned(stores)), sorted(learned(stores, fraction=0.2))))

    figures, everything, a_fifth = found[0]
    assert figures[0] > 1.2 and figures[4] == 10 and len(openings(a_fifth)) == 6
    assert all(other == (pytest.approx(figures, rel=1e-4), everything, a_fifth) for other in found[1:])


@pytest.fixture(scope="module")
def weeks(shared, target):
    """A store with a validation split, and one without that has the same chats a turn later, and others."""
    rng = random.Random(1)
    first = chats(20, rng)
    second = [chat + chats(1, rng, most_turns=1)[0] for chat in first] + chats(5, rng)
    for name, conversations, fraction in ("week1", first, 0.4), ("week2", second, 0):
        data = write_rows(shared / f"{name}.jsonl", written(conversations, "once", rng))
        extract("run", model=target, data=data, store=shared / name, val_fraction=fraction)
    return shared / "week1", shared / "week2"


@pytest.mark.parametrize("start", ["from_checkpoint", "init"])
@pytest.mark.slow
def test_a_later_run_on_another_store_keeps_what_its_earlier_stages_held_out(weeks, tmp_path, start):
    train("run", store=weeks[0], out=tmp_path / "first", **QUICK)
    flags = {"store": weeks[1], "out": tmp_path / "later", start: tmp_path / "first", "checkpoint_every": 3}
    flags |= SMALL_DRAFTER | {"steps": 6, "log_every": 1}
    assert "8 documents are left out of training" in train.notes("run", **flags)
    assert train.json("eval", tmp_path / "later", store=weeks[0])["trained_on"] == 0

    whole = results(tmp_path / "later")
    shutil.rmtree(tmp_path / "first")
    shutil.rmtree(tmp_path / "later/checkpoints/step-0000006")
    train("run", **flags)
    assert results(tmp_path / "later") == whole


def test_conversations_that_were_trained_on_are_counted_marked_and_not_validated_on(weeks, tmp_path):
    train("run", store=weeks[0], out=tmp_path / "honest", **QUICK)
    train("run", store=weeks[1], out=tmp_path / "leaky", **QUICK)
    assert train.json("eval", tmp_path / "leaky", store=weeks[0])["trained_on"] == 8

    rows = train.json("report", tmp_path / "honest", tmp_path / "leaky")["rows"]
    marks = {("baseline", 0), ("trained on 8 evaluated documents", 8)}
    assert {(each["verdict"], each["trained_on"]) for each in rows} == marks
    with (tmp_path / "honest/report.csv").open() as file:
        assert {(each["verdict"], int(each["trained_on"])) for each in csv.DictReader(file)} == marks
    assert "leaky was trained on 8 of the evaluated documents" in (tmp_path / "honest/report.html").read_text()
    rows = train.json("report", tmp_path / "leaky", tmp_path / "honest", store=weeks[0])["rows"]
    assert rows[1]["verdict"] == "the baseline was trained on evaluated documents"

    notes = train.notes("run", store=weeks[0], init=tmp_path / "leaky", out=tmp_path / "next", **QUICK)
    assert "8 of the 8 validation documents are left out" in notes
    assert "val_acceptance_length" not in read_lines(tmp_path / "next/metrics.jsonl")[-1]


def test_a_held_out_greeting_is_masked_where_other_conversations_begin_with_it(target, tmp_path):
    rng = random.Random(0)
    greeting = ([5, 6, 7, 8, *HEADER], [9, 10, 11])
    rows = written([[greeting, *chat] for chat in chats(60, rng)], "once", rng)
    extract("run", model=target, data=write_rows(tmp_path / "d.jsonl", rows), store=tmp_path / "s", val_fraction=0.2)
    store = open_store(tmp_path / "s")
    held_out = set(answers(store.documents("val")))
    assert len(store.documents("val")) == 12
    assert set(learned([store])) == set(answers(store.documents("train"))) - held_out


def test_report_finds_the_runs_own_store_from_another_folder_or_refuses(weeks, store, tmp_path, monkeypatch):
    home, elsewhere = tmp_path / "home", tmp_path / "elsewhere"
    shutil.copytree(weeks[0], home / "store")
    shutil.copytree(store.path, elsewhere / "store")
    monkeypatch.chdir(home)
    for name in "ab":
        train("run", store="store", out=name, **QUICK)

    monkeypatch.chdir(elsewhere)
    assert train.json("report", home / "a", home / "b")["judged_on"] == f"split val of {home}/store"
    shutil.rmtree(home / "store")
    assert train.refusal("report", home / "a", home / "b").endswith("has been replaced or edited; give --store")


@pytest.mark.slow
def test_a_continued_run_keeps_its_parents_stores_unless_told_otherwise(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["base", "w1", "w2", "w3"]):
        extract("run", model=target, data=write_rows(tmp_path / f"{name}.jsonl", token_rows(8, seed)), store=name)

    def sources(*words, **flags):
        return list(train.json("run", *words, store="base", out="new", epochs=1, dry_run=True, **flags)["sources"])

    train("run", store="base", add_store="w1", out="r1", **QUICK)
    second = {"store": "base", "from_checkpoint": "r1", "add_store": "w2", "epochs": 1, "out": "r2"}
    train("run", **second)
    assert sources(from_checkpoint="r2", add_store="w3") == ["base", "w1", "w2", "w3"]
    assert sources("--no-keep-stores", from_checkpoint="r2", add_store="w3") == ["base", "w3"]

    base = {"store": "base", "from_checkpoint": "r1", "add_store": ["w2"], "steps": 3}
    (tmp_path / "s.toml").write_text(tomli_w.dumps({"base": base, "grid": {"keep_stores": [True, False]}}))
    train("sweep", "s.toml", out="sweep")
    configs = [file.read_text() for file in tmp_path.glob("sweep/runs/*/config.toml")]
    assert sorted("/w1" in config for config in configs) == [False, True]

    shutil.rmtree("r1")
    assert "already finished" in train.notes("run", **second)
    assert "already finished" in train.notes("run", config="r2/config.toml")
    (tmp_path / "w1").rename("moved")
    assert "--no-keep-stores" in train.refusal("run", store="base", from_checkpoint="r2", epochs=1, out="new")
    assert sources(from_checkpoint="r2", add_store="moved") == ["base", "w2", "w1"]


@pytest.mark.slow
def test_an_exclusion_outlasts_a_run_whose_stores_lack_the_source(weeks, tmp_path):
    train("run", store=weeks[0], add_store=weeks[1], mix="week2=0", out=tmp_path / "1", **QUICK)
    flags = {"store": weeks[0], "epochs": 1}
    train("run", "--no-keep-stores", from_checkpoint=tmp_path / "1", out=tmp_path / "2", **flags)
    flags |= {"add_store": weeks[1], "from_checkpoint": tmp_path / "2", "out": tmp_path / "3", "dry_run": True}
    assert list(train.json("run", **flags)["sources"]) == ["week1"]
    assert list(train.json("run", mix="week2=1", **flags)["sources"]) == ["week1", "week2"]


@pytest.mark.slow
def test_an_export_does_not_claim_to_know_what_was_appended_later(weeks, target, tmp_path):
    store = shutil.copytree(weeks[0], tmp_path / "store")
    train("run", store=store, add_store=weeks[1], out=tmp_path / "run", **QUICK)
    train("export", tmp_path / "run", out=tmp_path / "export")
    assert train.json("eval", tmp_path / "export", store=store)["trained_on"] == 0

    extract("run", model=target, data=weeks[1].with_suffix(".jsonl"), store=store, append=True, val_fraction=1)
    assert train.json("eval", tmp_path / "run", store=store)["trained_on"] == 5
    assert train.json("eval", tmp_path / "export", store=store)["trained_on"] is None
    warning = "export was trained on the evaluated documents is not known"
    assert warning in train("report", tmp_path / "run", tmp_path / "export", store=store)
    assert warning in (tmp_path / "run/report.html").read_text()
