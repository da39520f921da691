import json
import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
from typer.testing import CliRunner

from dflash_extract.cli import app
from dflash_shared import open_store
from dflash_shared.store.reader import use_cache
from support.edits import Killed, found_in_files, read_back, require_nothing_but_its_documents, stopped_at
from support.helpers import (
    SMALL_DRAFTER,
    branching_rows,
    chat,
    extract,
    growing_log,
    snapshot,
    token_rows,
    train,
    write_rows,
)


def with_owners(rows, owners, seed=0):
    rng = random.Random(seed)
    return [row | {"owner": rng.choice(owners)} for row in rows]


@pytest.fixture(scope="module")
def flags(store_flags):
    return store_flags | {"source_column": "owner", "final_hidden": True, "shard_tokens": 400}


@pytest.fixture(scope="module")
def original(flags, tmp_path_factory):
    """Two parts with shared prefixes. A few documents of each are those of `acme-corp`."""
    folder = tmp_path_factory.mktemp("remove")
    for seed in (0, 1):
        rows = with_owners(branching_rows(40, seed), ["acme-corp", *"bbbbcccc"], seed)
        data = write_rows(folder / f"{seed}.jsonl", rows)
        extract("run", *["--append"] * seed, store=folder / "store", **flags | {"data": data})
    return folder / "store"


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "store")


def without(documents, *sources):
    return [document for document in documents if document[1] not in sources]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
def test_the_other_documents_read_the_same_and_nothing_else_is_left(flags, seed, tmp_path):
    rng = random.Random(seed)
    coding = rng.choice([{"codec": "int4"}, {"bits": 1}, {"codec": "bf16"}])
    flags = {name: value for name, value in flags.items() if name != "codec"} | coding
    for part in range(2):
        rows = with_owners(branching_rows(rng.randint(5, 50), 10 * seed + part), [f"{o}{part}" for o in "abcd"], seed)
        data = write_rows(tmp_path / f"{part}.jsonl", rows)
        extract("run", *["--append"] * part, store=tmp_path / "s", **flags | {"data": data})
    documents = read_back(tmp_path / "s")
    sources = sorted({document[1] for document in documents})
    for source in rng.sample(sources, 3 if seed == 0 else len(sources) - 1):
        facts = extract.json("remove", tmp_path / "s", source=source, yes=True)
        assert facts["documents"] == len(documents) - len(without(documents, source)) > 0
        documents = without(documents, source)
        assert read_back(tmp_path / "s") == documents
        require_nothing_but_its_documents(tmp_path / "s")
        files = [key for key in snapshot(tmp_path / "s") if key != ".lock"]
        assert extract.json("info", tmp_path / "s")["files"] == len(files)
    assert extract.json("verify", tmp_path / "s", model=flags["model"])["ok"]


def test_no_file_has_their_tokens_their_states_or_their_name(original, copy):
    store = open_store(original)
    others = [document.tokens.tolist() for document in store if document.source != "acme-corp"]
    needles = [b"acme-corp"]
    for document in (document for document in store if document.source == "acme-corp"):
        tokens = document.tokens.tolist()
        if not any(other[: len(tokens) - 8] == tokens[:-8] for other in others):  # then its end is its own
            needles += [np.array(tokens[-8:], "<i4").tobytes(), document.encoded[0][-1].view(-1).float().numpy()]
            needles[-1] = (needles[-1].view("<u4") >> 16).astype("<u2").tobytes()
    assert len(needles) > 5 and found_in_files(copy, needles) == needles
    extract("remove", copy, source="acme-corp", yes=True)
    assert found_in_files(copy, needles) == []


def test_only_the_shards_that_held_them_are_rewritten(store, copy, data, tmp_path):
    edited = shutil.copytree(store.path, tmp_path / "edited")
    before = snapshot(edited)
    entry = store.index("train")[7]
    shard = entry["start"] // store.manifest.shard_rows
    row = write_rows(tmp_path / "one.jsonl", [token_rows(40)[entry["line"] - 1]])
    facts = extract.json("remove", edited, data=row, yes=True)
    assert (facts["documents"], facts["shards_deleted"], facts["shards_written"]) == (1, 1, 1)
    after = snapshot(edited)
    shards = [key for key in before if key.startswith(("train/hidden/0/c", "val/tokens/c", "commits/train", "target"))]
    gone = {f"train/hidden/0/c/{shard}/0", f"commits/train-{shard:06d}.json"}
    assert {key for key in shards if after.get(key) != before[key]} == gone and gone.isdisjoint(after)
    assert not (edited / f"train/hidden/0/c/{shard}").exists()


def test_it_says_what_it_will_do_and_asks_first(original, copy):
    before = snapshot(copy)
    count = sum(document.source == "acme-corp" for document in open_store(copy))
    for answer in ("n\n", "\n", ""):
        result = CliRunner().invoke(app, ["remove", str(copy), "--source", "acme-corp"], input=answer)
        assert result.exit_code == 1 and f"removing {count} of the 80 documents" in result.stderr
        assert "nothing was removed; answer y, or give --yes" in result.stderr
        assert snapshot(copy) == before
    result = CliRunner().invoke(app, ["remove", str(copy), "--source", "acme-corp"], input="y\n")
    assert result.exit_code == 0 and len(open_store(copy)) == 80 - count
    assert all(word in result.stderr for word in ("statistics", "codec's tables", "--cache-dir"))


def test_mistakes_are_refused_and_change_nothing(copy, tmp_path):
    before = snapshot(copy)
    assert "give --source NAME or --data" in extract.refusal("remove", copy, yes=True)
    assert "--source acme is not in the store; choose" in extract.refusal("remove", copy, source="acme", yes=True)
    assert "--sample is about reading --data" in extract.refusal("remove", copy, source="b", sample=2, yes=True)
    everything = ["--source", "acme-corp", "--source", "b", "--source", "c"]
    assert "every document" in extract.refusal("remove", copy, *everything, yes=True)
    other = write_rows(tmp_path / "other.jsonl", with_owners(token_rows(3, seed=9), ["x"]))
    assert "no conversation of --data" in extract.refusal("remove", copy, data=other, yes=True)
    assert "there is no store" in extract.refusal("remove", tmp_path / "typo", source="b", yes=True)
    assert snapshot(copy) == before and not (tmp_path / "typo").exists()

    shutil.move(copy / "train/tokens", tmp_path / "elsewhere")
    (copy / "train/tokens").symlink_to(tmp_path / "elsewhere")
    assert "is a link" in extract.refusal("remove", copy, source="b", yes=True)


def test_data_takes_a_log_s_other_turns_but_not_another_answer_to_the_same_question(target, tmp_path):
    theirs = [chat("Hi", "Hello", "My PIN?", "1234"), chat("Hi", "Hello", "My PIN?", "1234", "Thanks", "Bye")]
    theirs += [chat("Hi", "Hello", "My PIN?", "1234", "Thanks", "Bye", "Wait", "Yes?")]
    others = [chat("Hi", "Hello"), chat("Hi", "Hello", "My PIN?", "9999")]
    others += [chat("Hi", "Hello", f"What is {number}?", "A number") for number in range(20)]
    extract("run", model=target, data=write_rows(tmp_path / "log.jsonl", theirs + others), store=tmp_path / "s")
    before = read_back(tmp_path / "s")
    file = write_rows(tmp_path / "request.jsonl", [theirs[1], chat("Never", "stored")])
    notes = extract.notes("remove", tmp_path / "s", data=file, yes=True)
    assert "1 of the 2 records of --data are not in the store" in notes
    assert "2 documents stay that share a question or an exchange with them, such as" in notes and "line 4" in notes
    assert sorted(np.concatenate([open_store(tmp_path / "s").index(s)["line"] for s in ("train", "val")])) == [
        *range(4, 26)
    ]
    assert set(read_back(tmp_path / "s")) < set(before)


def test_data_is_found_in_a_part_that_was_cut_at_another_length(target, tmp_path):
    logs = [write_rows(tmp_path / f"{seed}.jsonl", growing_log(5, seed)[-1:] + token_rows(3, seed)) for seed in (1, 2)]
    extract("run", model=target, data=logs[0], store=tmp_path / "s", val_fraction=0)
    extract("run", model=target, data=logs[1], store=tmp_path / "s", append=True, max_length=45)
    file = write_rows(tmp_path / "both.jsonl", [growing_log(5, seed)[-1] for seed in (1, 2)])
    assert extract.json("remove", tmp_path / "s", data=file, yes=True)["documents"] == 2


def test_data_is_found_in_a_store_that_was_made_from_another(target, tmp_path):
    rows = with_owners([growing_log(5, seed)[-1] for seed in range(4)], "ab")
    data = write_rows(tmp_path / "log.jsonl", rows)
    extract("run", model=target, data=data, store=tmp_path / "cut", max_length=45, source_column="owner")
    extract("run", model=target, data=tmp_path / "cut", store=tmp_path / "again")
    request = write_rows(tmp_path / "request.jsonl", growing_log(5, 2)[-1:])
    for store in ("again", "cut"):
        assert extract.json("remove", tmp_path / store, data=request, yes=True)["documents"] == 1


def test_a_document_that_another_source_has_too_passes_to_that_source(target, tmp_path):
    rows = token_rows(12)
    for number, (name, own) in enumerate({"a": rows[:8], "b": rows[5:10], "c": rows[6:]}.items()):
        data = f"{name}={write_rows(tmp_path / f'{name}.jsonl', own)}"
        extract("run", *["--append"] * bool(number), model=target, data=data, store=tmp_path / "s", val_fraction=0)

    def holdings():
        store = open_store(tmp_path / "s")
        pairs = [(document.index, document.source) for document in store]
        pairs += [(index, store.manifest.sources[source].source_name) for index, source in store.copies().tolist()]
        return sorted((name, [row["input_ids"] for row in rows].index(store[i].tokens.tolist())) for i, name in pairs)

    assert "3 more of its documents stay" in extract.notes("remove", tmp_path / "s", source="a", yes=True)
    assert holdings() == [("b", row) for row in range(5, 10)] + [("c", row) for row in range(6, 12)]
    assert "4 more of its documents stay" in extract.notes("remove", tmp_path / "s", source="c", yes=True)
    assert holdings() == [("b", row) for row in range(5, 10)]
    assert not found_in_files(tmp_path / "s", [b"a.jsonl", b"c.jsonl"])


@pytest.mark.slow
def test_a_store_whose_first_part_is_emptied_still_does_everything(target, tmp_path):
    for number, name in enumerate("ab"):
        data = write_rows(tmp_path / f"{name}.jsonl", token_rows(12, number))
        extract("run", *["--append"] * number, model=target, data=data, store=tmp_path / "s", bits=1.5)
    expected = without(read_back(tmp_path / "s"), "a")
    extract("remove", tmp_path / "s", source="a", yes=True)
    extract("convert", tmp_path / "s", tmp_path / "copy")
    assert read_back(tmp_path / "copy") == read_back(tmp_path / "s") == expected
    extract("convert", tmp_path / "s", tmp_path / "smaller", bits=1)
    extract(
        "run", model=target, data=write_rows(tmp_path / "c.jsonl", token_rows(5, 2)), store=tmp_path / "s", append=True
    )
    assert list(extract.json("info", tmp_path / "s")["sources"]) == ["b", "c"]
    assert extract.json("verify", tmp_path / "s", model=target)["ok"]
    train("run", store=tmp_path / "s", out=tmp_path / "run", steps=1, **SMALL_DRAFTER)


def killed(operation, *words, **flags):
    patch, done = stopped_at(operation)
    with patch, suppress(Killed):
        extract(*words, **flags)
    return len(done)


@pytest.mark.parametrize("stride", [101, pytest.param(3, marks=pytest.mark.slow)])
def test_a_kill_at_any_write_leaves_the_old_or_the_new_store_and_the_same_command_finishes(original, stride, tmp_path):
    removal = {"source": "acme-corp", "yes": True}
    whole = shutil.copytree(original, tmp_path / "whole")
    operations = killed(10**9, "remove", whole, **removal)
    states = [read_back(original), read_back(whole)]
    seen = set()
    for operation in (*range(0, operations, stride), operations - 1):
        store = shutil.copytree(original, tmp_path / str(operation))
        killed(operation, "remove", store, **removal)
        seen.add(states.index(read_back(store)))
        extract("remove", store, **removal)
        assert snapshot(store) == snapshot(whole)
    assert seen == {0, 1}


def test_another_removal_clears_away_what_a_killed_one_wrote(original, copy, tmp_path):
    killed(60, "remove", copy, source="b", yes=True)
    assert set(snapshot(copy)) > set(snapshot(original)) and extract.json("verify", copy)["ok"]
    clean = shutil.copytree(original, tmp_path / "clean")
    for store in (copy, clean):
        extract("remove", store, source="acme-corp", yes=True)
    assert snapshot(copy) == snapshot(clean)


@pytest.mark.slow
def test_an_unfinished_removal_is_announced_and_blocks_other_writers(original, copy, flags, tmp_path):
    operations = killed(10**9, "remove", shutil.copytree(original, tmp_path / "whole"), source="b", yes=True)
    killed(operations - 40, "remove", copy, source="b", yes=True)
    refusals = [extract.refusal("verify", copy), extract.refusal("convert", copy, tmp_path / "c")]
    refusals += [extract.refusal("info", copy, card=True), extract.refusal("run", store=copy, append=True, **flags)]
    assert all("unfinished removal" in refusal for refusal in refusals)
    assert "still has the files of removed" in train.notes("run", store=copy, out=tmp_path / "run", dry_run=True)
    assert "--source bb is not in the store" in extract.refusal("remove", copy, source="bb", yes=True)


def test_a_run_resumes_only_if_it_used_none_of_the_parts_that_changed(target, tmp_path):
    store = tmp_path / "s"
    runs = []
    for number, name in enumerate("ab"):
        data = write_rows(tmp_path / f"{name}.jsonl", token_rows(12, number))
        extract("run", *["--append"] * number, model=target, data=data, store=store)
        runs.append({"store": store, "out": tmp_path / f"run-{name}", "steps": 1} | SMALL_DRAFTER)
        train("run", **runs[-1])
    extract("remove", store, source="b", yes=True)
    assert "already finished" in train.notes("run", **runs[0])
    assert "documents have been removed" in train.refusal("run", **runs[1])
    continued = {"store": store, "out": tmp_path / "more", "from_checkpoint": tmp_path / "run-b", "steps": 2}
    assert "may have learned documents that have been removed" in train.notes("run", **continued)


def test_a_cache_does_not_give_a_document_in_the_place_of_another(original, copy, tmp_path):
    def cached_tokens(path):
        store = open_store(path)
        use_cache([store], tmp_path / "cache", 1 << 26)
        return [tuple(document.tokens.tolist()) for document in store]

    cached_tokens(copy)
    extract("remove", copy, source="b", yes=True)
    extract("convert", copy, tmp_path / "renumbered")
    assert cached_tokens(copy) == cached_tokens(tmp_path / "renumbered") == [each[2] for each in read_back(copy)]


@pytest.mark.slow
def test_a_repair_never_brings_them_back_and_needs_none_of_the_files(original, copy, flags):
    extract("remove", copy, source="acme-corp", yes=True)
    expected = [document[:3] for document in read_back(copy)]
    for number, data in ((0, original.parent / "0.jsonl"), (1, original.parent / "1.jsonl"), (1, copy / "appended/1")):
        part = copy / "appended/1" if number else copy
        shard = json.loads((part / "zarr.json").read_text())["attributes"]["dflash"]["splits"]["train"]["shards"] - 1
        (part / f"train/hidden/2/c/{shard}/0").unlink()
        assert "stays out" in extract.notes("run", *["--append"] * number, store=copy, **flags | {"data": data})
        assert [document[:3] for document in read_back(copy)] == expected
        assert extract.json("verify", copy, model=flags["model"])["ok"]


def test_damage_elsewhere_does_not_hold_a_removal_up(store, store_flags, tmp_path):
    edited = shutil.copytree(store.path, tmp_path / "edited")
    (edited / "commits/val-000000.json").unlink()
    row = token_rows(40)[store.index("train")["line"][0] - 1]
    extract("remove", edited, data=write_rows(tmp_path / "one.jsonl", [row]), yes=True)
    assert not found_in_files(edited, [np.array(row["input_ids"], "<i4").tobytes()])
    extract("run", store=edited, final_hidden=True, **store_flags)
    assert extract.json("verify", edited)["ok"] and len(open_store(edited)) == 39


def test_what_is_staged_for_a_private_part_is_private(copy, usual_umask, tmp_path):
    whole = shutil.copytree(copy, tmp_path / "whole")
    for path in (copy / "appended/1", *(copy / "appended/1").rglob("*")):
        path.chmod(path.stat().st_mode & 0o700)
    operations = killed(10**9, "remove", whole, source="b", yes=True)
    for stop in (operations // 2, 10**9):
        killed(stop, "remove", copy, source="b", yes=True)
        files = [path for path in copy.rglob("*") if "appended/1" in str(path)]
        assert any("removal/" in str(path) for path in files) == (stop < 10**9)
        assert not any(path.stat().st_mode & 0o077 for path in files)
