"""A shared prefix is computed and stored once, and every document still reads as its own forward pass."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from dflash_extract.engines import prefix_cache
from dflash_extract.engines.transformers import delta_net, packing
from dflash_extract.engines.transformers.runner import TransformersRunner
from dflash_extract.plan import corpus
from dflash_shared import open_store
from support.forward import EXACT, assert_store_equals_forward_pass, delta_rule_by_token, slow_forgetting_hybrid
from support.helpers import ROOT, SIZES, branching_rows, extract, load_target, make_target, snapshot, write_rows


@pytest.fixture(scope="module")
def rows():
    return branching_rows(40)


@pytest.fixture
def flags(target, rows, tmp_path):
    data = write_rows(tmp_path / "d.jsonl", rows)
    return {"model": target, "data": data, "store": tmp_path / "s", "val_fraction": 0, "top_k": 4} | EXACT


def distinct_tokens(rows):
    return len({tuple(row["input_ids"][: end + 1]) for row in rows for end in range(len(row["input_ids"]))})


def assert_reads_as(store, rows):
    found = [{"input_ids": each.tokens.tolist(), "loss_mask": each.loss_mask.tolist()} for each in store.documents()]
    assert found == rows


def sliding(folder):
    config = transformers.AutoConfig.for_model(
        "qwen2", **SIZES, use_sliding_window=True, sliding_window=8, max_window_layers=3
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


MAKERS = {
    "llama": make_target,
    "sliding": sliding,
    "hybrid": slow_forgetting_hybrid,
    "padded": lambda folder: make_target(folder, "gemma2"),
}


@pytest.mark.parametrize("family", MAKERS)
@pytest.mark.parametrize("batch_tokens", [65, 2048])
def test_each_document_has_the_states_and_the_teacher_of_its_own_pass(
    family, batch_tokens, flags, rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(packing, "_MASKED_QUERIES", 5)
    flags["model"] = MAKERS[family](tmp_path / "m")
    facts = extract.json("run", batch_tokens=batch_tokens, **flags)
    assert facts["stored_tokens"] < 0.7 * facts["tokens"]
    store = open_store(flags["store"])
    assert_reads_as(store, rows)
    assert_store_equals_forward_pass(store, load_target(flags["model"]), other_masks=True)


def test_flash_linear_attention_is_given_each_parents_state(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(delta_net, "_FLA_DEVICES", ("cpu",))
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(__version__="9.9"))
    kernels = SimpleNamespace(chunk_gated_delta_rule=delta_rule_by_token)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", kernels)
    flags["model"] = slow_forgetting_hybrid(tmp_path / "m")
    flags["data"] = write_rows(tmp_path / "few.jsonl", branching_rows(12, seed=3))
    extract("run", batch_tokens=70, **flags)
    assert_store_equals_forward_pass(open_store(flags["store"]), load_target(flags["model"]), other_masks=True)


@pytest.mark.parametrize("seed", range(6))
def test_the_plan_stores_each_distinct_token_once(seed, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MIN_SHARED_TOKENS", 1)
    monkeypatch.setattr(corpus, "_TOKENS_IN_MEMORY", 100)
    rows = branching_rows(60, seed)
    flags["data"] = write_rows(tmp_path / "many.jsonl", rows)
    copies = len(rows) - len({tuple(row["input_ids"]) for row in rows})  # each has one row of its own
    assert extract.json("run", dry_run=True, **flags)["stored_tokens"] == distinct_tokens(rows) + copies


def test_the_target_runs_on_each_stored_token_once_in_batches_of_the_size_asked(flags, monkeypatch):
    extract("run", **flags)
    (flags["store"] / "commits/train-000000.json").unlink()
    sizes = []
    forward = TransformersRunner.forward

    def counting(target, documents, *rest):
        if hasattr(target, "has_prefix_cache") and sum(map(len, documents)) > 8:  # and not one of its checks
            sizes.append(sum(map(len, documents)))
        return forward(target, documents, *rest)

    monkeypatch.setattr(TransformersRunner, "forward", counting)
    facts = extract.json("run", batch_tokens=64, **flags)
    assert facts["stored_tokens"] - 8 <= sum(sizes) <= facts["stored_tokens"] and max(sizes) == 64


@pytest.mark.slow
def test_each_shard_stands_alone_and_is_repaired_and_converted(flags, rows, tmp_path):
    flags |= {"shard_tokens": 350, "batch_tokens": 100}
    facts = extract.json("run", **flags)
    assert facts["shards"] > 1 and facts["stored_tokens"] == extract.json("run", dry_run=True, **flags)["stored_tokens"]
    whole = snapshot(flags["store"])
    assert_reads_as(open_store(flags["store"]), rows)
    for key in ("train/hidden/1/c/1/0", "train/answers/c/0/0", "train/tokens/c/0"):
        (flags["store"] / key).write_bytes(b"cut")
    assert len(extract.problems(flags["store"])) == 2
    extract("run", **flags)
    assert snapshot(flags["store"]) == whole
    assert extract.json("verify", flags["store"], model=flags["model"], sample=40)["ok"]

    extract("convert", flags["store"], tmp_path / "converted", codec="int4")
    extract("run", **flags | {"store": tmp_path / "direct", "codec": "int4"})
    for converted, direct in zip(open_store(tmp_path / "converted"), open_store(tmp_path / "direct"), strict=True):
        assert torch.equal(converted.hidden, direct.hidden) and converted.source == "d"


def test_the_flag_turns_it_off_and_a_store_keeps_its_choice(flags, rows):
    facts = extract.json("run", no_share_prefixes=True, **flags)
    assert facts["stored_tokens"] == facts["tokens"]
    assert_reads_as(open_store(flags["store"]), rows)
    assert "--share-prefixes False (now True)" in extract.refusal("run", **flags)


def test_longrope_shares_nothing_where_the_length_changes_the_states(flags, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    flags["model"] = make_target(tmp_path / "m", rope_parameters=rope)
    assert "no prefix is shared" in extract.notes("run", **flags)
    assert_store_equals_forward_pass(open_store(flags["store"]), load_target(flags["model"]))


def test_a_target_that_forgets_its_prefix_is_refused_before_anything_is_written(flags, monkeypatch):
    monkeypatch.setattr(prefix_cache, "offsets_through", lambda *_: torch.zeros(0, dtype=torch.long).numpy())
    assert "other states with a prefix cache than without" in extract.refusal("run", **flags)
    assert not (flags["store"] / "zarr.json").exists()


@pytest.mark.slow
def test_the_reader_in_the_docs_follows_shared_prefixes(flags):
    extract("run", **flags)
    scope = {}
    exec(re.search(r"Zarr alone.*?```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.S)[1], scope)
    for document in open_store(flags["store"]):
        arrays = scope["read_document"](flags["store"], "train", document.index)
        for got, expected in zip(arrays, (document.tokens, document.loss_mask, document.hidden), strict=True):
            assert got.tolist() == expected.tolist()
