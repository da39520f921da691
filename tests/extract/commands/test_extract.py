"""`dflash-extract run` from end to end: what a store holds, and how a run resumes."""

import re

import pytest
import torch
import transformers

from dflash_extract.workers import shards
from dflash_shared import DFlashError, open_store
from support.forward import EXACT, assert_store_equals_forward_pass
from support.helpers import (
    FAMILIES,
    REAL_MODEL,
    ROOT,
    SIZES,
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


def test_long_documents_are_cut_and_those_left_unsupervised_dropped(target, tmp_path):
    rows = [{"input_ids": [5] * 9, "loss_mask": [0] * n + [1] * (9 - n)} for n in (3, 7)]
    extract("run", model=target, data=write_rows(tmp_path / "d.jsonl", rows), store=tmp_path / "s", max_length=6)
    assert [each.loss_mask.tolist() for each in open_store(tmp_path / "s").documents()] == [[0, 0, 0, 1, 1, 1]]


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
