"""`convert` with --source, --sample, --add-store and --anonymise, and the dataset card."""

import json
import shutil

import pytest
import torch
from huggingface_hub import DatasetCard

from dflash_extract.write import placement
from dflash_shared import open_store
from support.edits import found_in_files, read_back, require_nothing_but_its_documents
from support.helpers import (
    SMALL_DRAFTER,
    branching_rows,
    extract,
    make_target,
    read_lines,
    snapshot,
    token_rows,
    train,
    write_rows,
)


@pytest.fixture(scope="module")
def stores(target, tmp_path_factory):
    """`first` has two parts. `second` has other data, and so other codec tables."""
    folder = tmp_path_factory.mktemp("private-folder")
    flags = {"model": target, "source_column": "tenant", "shard_tokens": 400, "val_fraction": 0.2, "top_k": 8}
    for seed, store in enumerate(["first", "first", "second"]):
        rows = [
            row | {"tenant": ("acme", "globex", "initech")[n % 3]} for n, row in enumerate(branching_rows(30, seed))
        ]
        data = write_rows(folder / f"secret-{seed}.jsonl", rows)
        extract("run", *["--append"] * (seed == 1), store=folder / store, data=data, **flags)
    return folder


def test_a_subset_has_those_sources_with_their_codes_and_their_split(stores, tmp_path):
    extract("convert", stores / "first", tmp_path / "c", "--source", "acme", "--source", "initech")
    assert read_back(tmp_path / "c") == [each for each in read_back(stores / "first") if each[1] != "globex"]
    require_nothing_but_its_documents(tmp_path / "c")
    assert not found_in_files(tmp_path / "c", [b"globex"])
    assert "choose among acme" in extract.refusal("convert", stores / "first", tmp_path / "d", source="acne")


def test_an_earlier_copy_with_more_parts_is_not_taken_for_this_one(target, tmp_path):
    for number, name in enumerate("ab"):
        data = write_rows(tmp_path / f"{name}.jsonl", token_rows(6, number))
        extract("run", *["--append"] * number, model=target, data=data, store=tmp_path / "s")
    extract("convert", tmp_path / "s", tmp_path / "c")
    assert "something other" in extract.refusal("convert", tmp_path / "s", tmp_path / "c", source="a")


def test_a_sample_has_both_splits_and_lies_within_a_larger_one(stores, tmp_path):
    larger = read_back(stores / "first")
    for count in (100, 25, 2):
        extract("convert", stores / "first", tmp_path / str(count), sample=count)
        sample = read_back(tmp_path / str(count))
        assert len(sample) == min(count, 60) and set(sample) <= set(larger)
        assert {each[0] for each in sample} == {"train", "val"}
        larger = sample
    assert extract.json("info", tmp_path / "2")["shards"] == 2


@pytest.mark.slow
def test_a_subset_in_another_codec_is_that_of_the_converted_store(stores, tmp_path):
    extract("convert", stores / "first", tmp_path / "all", bits=1)
    extract("convert", stores / "first", tmp_path / "some", bits=1, source="globex")
    expected = [document for document in open_store(tmp_path / "all") if document.source == "globex"]
    for one, other in zip(open_store(tmp_path / "some"), expected, strict=True):
        torch.testing.assert_close(one.hidden, other.hidden)


def test_a_merged_store_has_both_as_they_were_coded_and_takes_more(stores, target, data, tmp_path):
    merge = ["convert", stores / "first", tmp_path / "m", "--add-store", stores / "second"]
    extract(*merge)
    both = read_back(stores / "first") + read_back(stores / "second")
    assert read_back(tmp_path / "m") == sorted(both, key=lambda document: document[0])
    require_nothing_but_its_documents(tmp_path / "m")

    whole = snapshot(tmp_path / "m")
    for key in ("commits/complete.json", "appended/2/commits/train-000001.json", "appended/2/train/tokens/c/0"):
        (tmp_path / "m" / key).unlink()
    extract(*merge)
    assert snapshot(tmp_path / "m") == whole
    extract("run", model=target, data=f"more={data}", store=tmp_path / "m", append=True)
    assert extract.json("verify", tmp_path / "m", model=target, sample=40)["ok"]
    train("run", store=tmp_path / "m", out=tmp_path / "run", steps=1, **SMALL_DRAFTER)


@pytest.mark.slow
def test_stores_that_differ_get_the_first_one_s_codec_and_the_smaller_teacher(stores, target, data, tmp_path):
    flags = {"model": target, "data": data, "shard_tokens": 200}
    extract("run", store=tmp_path / "rich", codec="bf16", top_k=16, final_hidden=True, **flags)
    extract("run", store=tmp_path / "direct", top_k=8, **flags)
    notes = extract.notes("convert", stores / "second", tmp_path / "m", add_store=tmp_path / "rich")
    assert "differ in top_k, so the copy has 8" in notes and "final_hidden" in notes
    require_nothing_but_its_documents(tmp_path / "m")
    added = [document for document in open_store(tmp_path / "m") if document.source == "data"]
    for merged, direct in zip(added, open_store(tmp_path / "direct"), strict=True):
        assert torch.equal(merged.teacher_ids, direct.teacher_ids)
        torch.testing.assert_close(merged.teacher_logprobs, direct.teacher_logprobs, atol=0.01, rtol=0)
    assert extract.json("verify", tmp_path / "m", model=target, sample=70)["ok"]
    refusal = extract.refusal("convert", tmp_path / "rich", tmp_path / "n", add_store=stores / "second")
    assert "cannot bring back what int4 left out" in refusal and "give --codec int4" in refusal


def test_another_target_and_the_same_store_twice_are_not_merged(stores, data, tmp_path):
    extract("run", model=make_target(tmp_path / "tuned", seed=1), data=data, store=tmp_path / "other")
    assert "other weights" in extract.refusal("convert", stores / "first", tmp_path / "m", add_store=tmp_path / "other")
    assert "give each once" in extract.refusal("convert", stores / "first", tmp_path / "m", add_store=stores / "first")


def test_a_merge_keeps_the_documents_that_two_sources_share(stores, target, tmp_path):
    rows = token_rows(9, seed=5)
    for number, (name, own) in enumerate({"a": rows[:6], "b": rows[3:]}.items()):
        data = f"{name}={write_rows(tmp_path / f'{name}.jsonl', own)}"
        extract("run", *["--append"] * number, model=target, data=data, store=tmp_path / "s", val_fraction=0)
    extract("convert", stores / "first", tmp_path / "m", add_store=tmp_path / "s")
    merged = open_store(tmp_path / "m")
    copies = [(merged[i].tokens.tolist(), merged.manifest.sources[s].name) for i, s in merged.copies().tolist()]
    assert copies == [(row["input_ids"], "b") for row in rows[3:6]]


def test_the_copy_to_publish_names_nothing_and_still_works(stores, target, tmp_path):
    config = json.loads((target / "config.json").read_text()) | {"vision": {"tower": str(tmp_path / "tower")}}
    config["calibration"] = ["checkpoints/acme-clip", "secret.jsonl"]
    model = shutil.copytree(target, tmp_path / "our-finetune")
    (model / "config.json").write_text(json.dumps(config))
    rows = [row | {"budget": "high"} for row in read_lines(stores / "secret-0.jsonl")]
    data = [write_rows(tmp_path / "secret.jsonl", rows), write_rows(tmp_path / "void.jsonl", [])]
    extract("run", "--data", data[1], model=model, data=data[0], store=tmp_path / "s", source_column="tenant")
    private = [str(tmp_path).encode(), b"our-finetune", b"secret", b"void", b"acme", b"tenant", b"budget"]
    assert found_in_files(tmp_path / "s", private) == private

    assert "acme to source-1" in extract.notes("convert", tmp_path / "s", tmp_path / "public", anonymise=True)
    extract("info", tmp_path / "public", card=True)
    assert found_in_files(tmp_path / "public", private) == []
    renamed = {"acme": "source-1", "globex": "source-2", "initech": "source-3"}
    assert read_back(tmp_path / "public") == [(a, renamed[b], *rest) for a, b, *rest in read_back(tmp_path / "s")]
    assert extract.json("verify", tmp_path / "public", model=model)["ok"]
    extract("remove", tmp_path / "public", source="source-2", yes=True)
    (tmp_path / "public/README.md").unlink()
    assert extract.json("info", tmp_path / "public", card=True)["documents"] == 20


def test_the_card_warns_first_and_names_the_data_only_if_asked(target, data, tmp_path):
    model = shutil.copytree(target, tmp_path / "model")
    (model / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    store = tmp_path / "s"
    extract("run", model=model, data=f"a|b `<img src=x>`={data}".replace("=x", ""), store=store)
    assert "convert --anonymise" in extract.refusal("info", store, card=True)
    assert not (store / "README.md").exists()

    facts = extract.json("info", store, card=True, describe_data=True)
    card = DatasetCard.load(store / "README.md")
    assert card.text.strip().startswith("**This store holds its conversations verbatim.**") and not card.data.viewer
    for part in ("`apache-2.0`", f"{facts['tokens']:,}", f"{facts['files']} files", "dflash-train run --store hf://"):
        assert part in card.text
    assert "| `` a\\|b `<img src>` `` | 40 |" in card.text and str(tmp_path) not in card.text

    extract("info", store, card=True, describe_data=True)
    (store / "README.md").write_text("Edited")
    assert "may have been edited" in extract.refusal("info", store, card=True, describe_data=True)
    assert (store / "README.md").read_text() == "Edited"


def test_a_store_with_too_many_files_is_copied_into_larger_shards(stores, target, tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_MOST_FILES", 40)
    assert extract.json("info", stores / "first")["shards"] == 6
    assert extract.json("convert", stores / "first", tmp_path / "c")["shards"] in (4, 5)
    assert read_back(tmp_path / "c") == read_back(stores / "first")
    require_nothing_but_its_documents(tmp_path / "c")
