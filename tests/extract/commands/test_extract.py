"""`dflash-extract run` from end to end: what a store holds, and how a run resumes."""

import json
import re
import shutil

import pytest
import torch
import transformers
from typer.testing import CliRunner

from dflash_extract.write import shards
from dflash_shared import DFlashError, open_store
from support.forward import EXACT, assert_store_equals_forward_pass
from support.helpers import (
    FAMILIES,
    REAL_MODEL,
    ROOT,
    SIZES,
    arguments,
    chat,
    extract,
    load_target,
    make_target,
    read_lines,
    snapshot,
    token_rows,
    write_rows,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_store_equals_the_targets_forward_pass(family, tmp_path):
    model = make_target(tmp_path / "model", family, tokenizer=False)
    data = write_rows(tmp_path / "data.jsonl", token_rows(12))
    extract("run", model=model, data=data, store=tmp_path / "s", shard_tokens=200, **EXACT)
    assert_store_equals_forward_pass(open_store(tmp_path / "s"), load_target(model))


@pytest.mark.slow
def test_store_of_a_real_model_equals_its_forward_pass(tmp_path):
    rows = [chat("What is 2 + 2?", "It is 4."), chat("Name a fruit.", "A pear."), chat("Hi", "Hello!", "Bye", "Bye.")]
    data = write_rows(tmp_path / "data.jsonl", rows)
    extract("run", model=REAL_MODEL, data=data, store=tmp_path / "s", **EXACT)
    store = open_store(tmp_path / "s")
    assert store.layers == [1, 8, 14, 20, 27]
    assert re.fullmatch("[0-9a-f]{40}", store.manifest.target.revision)
    assert "<|im_start|>" in store.manifest.chat_template
    assert_store_equals_forward_pass(store, load_target(REAL_MODEL))


def test_every_row_is_stored_once_with_its_line(store, data):
    rows = read_lines(data)
    lines = []
    for document in store.documents():
        lines.append(store.index(document.split)["line"][document.index])
        row = {"input_ids": document.tokens.tolist(), "loss_mask": document.loss_mask.int().tolist()}
        assert row == rows[lines[-1] - 1]
    assert sorted(lines) == list(range(1, 41))
    assert len(list(store.documents("val"))) == 8


def test_the_reader_in_the_docs_reads_the_store(store):
    page = (ROOT / "docs/format.md").read_text()
    code = re.search(r"## Reading with Zarr alone.*?```python\n(.*?)```", page, re.S)[1]
    assert "dflash_" not in code
    scope = {}
    exec(code, scope)
    for document in store.documents():
        tokens, mask, hidden = scope["read_document"](store.path, document.split, document.index)
        assert tokens.tolist() == document.tokens.tolist() and mask.tolist() == document.loss_mask.tolist()
        assert torch.equal(torch.from_numpy(hidden), document.hidden)


def test_info_counts_what_is_on_disk(store, data):
    facts = extract.json("info", store.path)
    rows = read_lines(data)
    assert (facts["documents"], facts["layers"], facts["codec"], facts["complete"]) == (40, [0, 2, 4], "bf16", True)
    assert facts["tokens"] == sum(len(row["input_ids"]) for row in rows)
    assert facts["supervised_tokens"] == sum(sum(row["loss_mask"]) for row in rows)

    def size(*folders):
        return sum(file.stat().st_size for name in folders for file in (store.path / name).rglob("*") if file.is_file())

    assert facts["state_bytes_per_token"] == size("train/hidden") / facts["splits"]["train"]["tokens"]
    assert facts["bytes_per_token"] == size("train", "val") / facts["tokens"]
    assert re.search(r"^documents +40$", extract("info", store.path), re.M)


def test_an_interrupted_run_is_unfinished_and_resumes_with_the_missing_shards(
    store, store_flags, tmp_path, monkeypatch
):
    computed = []
    compute = shards.ShardMaker.compute

    def third_fails(*arguments):
        computed.append(1)
        if len(computed) == 3:
            raise DFlashError("power cut")
        return compute(*arguments)

    monkeypatch.setattr(shards.ShardMaker, "compute", third_fails)
    flags = store_flags | {"store": tmp_path / "s", "final_hidden": True}
    assert "power cut" in extract.refusal("run", **flags)
    facts = extract.json("info", tmp_path / "s")
    assert (facts["complete"], facts["committed_shards"]) == (False, 2)
    with pytest.raises(DFlashError, match="unfinished"):
        open_store(tmp_path / "s")
    (tmp_path / "s/train/hidden/0/c/2").mkdir()
    (tmp_path / "s/train/hidden/0/c/2/0").write_bytes(b"half a shard")
    extract("run", **flags)
    assert len(computed) == facts["shards"] + 1
    assert snapshot(tmp_path / "s") == snapshot(store.path)


def test_a_rerun_goes_by_the_weights_and_not_by_their_folder(data, tmp_path):
    flags = {"model": make_target(tmp_path / "model"), "data": data, "store": tmp_path / "s"}
    extract("run", **flags)
    extract("run", **flags | {"model": make_target(tmp_path / "the same elsewhere")})
    make_target(tmp_path / "model", seed=1)
    assert "other weights" in extract.refusal("run", **flags)


def test_long_documents_are_cut_and_those_left_unsupervised_are_unusable(target, tmp_path):
    rows = [{"input_ids": [5] * 9, "loss_mask": [0] * n + [1] * (9 - n)} for n in (3, 7)]
    flags = {"model": target, "data": write_rows(tmp_path / "d.jsonl", rows), "max_length": 6}
    refusal = extract.refusal("run", store=tmp_path / "s", **flags)
    assert "line 2: no supervised token in the first 6 tokens; raise --max-length" in refusal
    assert "(1 of 2 records" in refusal
    previewed = CliRunner().invoke(extract.app, arguments("preview", **flags))
    assert (previewed.exit_code, previewed.stderr.splitlines()[-1]) == (1, refusal)

    flags["max_unusable"] = 0.5
    unusable = extract.json("run", store=tmp_path / "s", **flags)["unusable"]
    assert unusable == extract.json("preview", **flags)["unusable"] == {"no supervised token in the first 6 tokens": 1}
    assert [each.loss_mask.tolist() for each in open_store(tmp_path / "s").documents()] == [[0, 0, 0, 1, 1, 1]]


def test_a_prompt_beyond_the_targets_limit_is_not_blamed_on_the_flag(target, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", [{"input_ids": [5] * 600, "loss_mask": [0] * 599 + [1]}])
    assert "the target's limit" in extract.refusal("run", model=target, data=data, store=tmp_path / "s")


@pytest.mark.slow
def test_a_stores_id_depends_on_the_config_and_the_sources_names_but_not_on_paths(target, tmp_path):
    one, other = (write_rows(tmp_path / f"{seed}.jsonl", token_rows(3, seed)) for seed in range(2))
    moved = shutil.copytree(target, tmp_path / "moved")
    changed = shutil.copytree(target, tmp_path / "changed")
    config = json.loads((target / "config.json").read_text())
    (changed / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    (moved / "config.json").write_text(json.dumps(config | {"transformers_version": "5.0.0"}))

    def id_of(store, model, first, second):
        data = ["--data", f"{first}={one}", "--data", f"{second}={other}"]
        return extract.json("run", *data, model=model, store=tmp_path / store)["id"]

    plain = id_of("a", target, "x", "y")
    assert id_of("b", moved, "x", "y") == plain
    assert len({plain, id_of("c", changed, "x", "y"), id_of("d", target, "y", "x")}) == 3


def test_many_sources_are_printed_in_a_few_lines(target, tmp_path):
    rows = [row | {"user": f"user {number}"} for number, row in enumerate(token_rows(300))]
    flags = {"model": target, "data": write_rows(tmp_path / "d.jsonl", rows), "source_column": "user"}
    assert len(extract.json("run", store=tmp_path / "s", plan_only=True, **flags)["sources"]) == 300
    dry_run = extract("run", store=tmp_path / "t", dry_run=True, **flags)
    for text in (extract("info", tmp_path / "s"), extract("preview", **flags), dry_run):
        assert text.count("user ") == 20 and "and 280 more, which --json lists" in text


def test_long_rope_gives_a_document_the_same_states_beside_a_longer_one(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    config = transformers.Phi3Config(**SIZES, original_max_position_embeddings=16, rope_parameters=rope)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    rows = [{"input_ids": list(range(4, 4 + n)), "loss_mask": [1] * n} for n in (15, 16, 17, 18)]
    flags = {"data": write_rows(tmp_path / "d.jsonl", rows), "val_fraction": 0} | EXACT
    extract("run", model=tmp_path / "model", store=tmp_path / "s", **flags)
    assert_store_equals_forward_pass(open_store(tmp_path / "s"), load_target(tmp_path / "model"))


def test_a_chunk_of_zeros_reads_back(target, tmp_path):
    rows = [{"input_ids": [0] * 200, "loss_mask": [0] * 199 + [1]}, {"input_ids": [0], "loss_mask": [1]}]
    extract("run", model=target, data=write_rows(tmp_path / "d.jsonl", rows), store=tmp_path / "s")
    documents = list(open_store(tmp_path / "s").documents())
    assert sorted(len(each.tokens) for each in documents) == [1, 200]
    assert not any(each.tokens.any() or each.teacher_ids[:64].any() for each in documents)
