"""Bad input to `dflash-extract` gives one sentence, and leaves everything as it was."""

import json

import pytest
import transformers
from safetensors.torch import load_file, save_file

from dflash_shared.storage.lease import sole_writer
from support.helpers import SIZES, chat, extract, make_target, snapshot, token_rows, write_rows

GOOD = json.dumps(chat("q", "a")).encode() + b"\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"\n \n", "is empty"),
        (GOOD + b'{"messages": [', "line 2: not valid JSON"),
        (GOOD + b"[" * 100_000, "line 2: nested more than 100"),
        (b"[1, 2]\n", "row 1: not a JSON object"),
        (b"\x80\x81\x82", "not UTF-8"),
        (GOOD.replace(b"q", "é".encode()) + GOOD.replace(b"q", b"\xe9"), "line 2: not valid Unicode"),
        (b'{"words": "hi"}', "line 1: no known columns (it has 'words')"),
        (b'{"messages": "hi"}', "not a list of objects"),
        (GOOD.replace(b"assistant", b"bot2"), "an unknown role ('bot2')"),
        (GOOD.replace(b'"a"', b"null"), "has no content"),
        (GOOD.replace(b'"a"', b'"\\ud83d"'), "line 1: not valid Unicode"),
        (b'{"input_ids": [4, 5]}', "without a loss_mask"),
        (b'{"input_ids": [4, 5], "loss_mask": [1]}', "2 input_ids but 1 loss_mask"),
        (b'{"input_ids": [4, 264], "loss_mask": [0, 1]}', "264 is not from 0 to 263"),
        (b'{"input_ids": [4, -1], "loss_mask": [0, 1]}', "-1 is not from 0"),
        (b'{"input_ids": [4, 5.5], "loss_mask": [0, 1]}', "not a list of whole numbers"),
        (b'{"input_ids": [4, 5], "loss_mask": [-100, 5]}', "it holds -100"),
        (b'{"input_ids": [4, 5], "loss_mask": [0, 0]}', "no supervised token"),
        (json.dumps(chat("unanswered")).encode(), "no supervised token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data(target, content, words, tmp_path):
    (tmp_path / "d.jsonl").write_bytes(content)
    error = extract.refusal("run", model=target, data=tmp_path / "d.jsonl", store=tmp_path / "s")
    assert "d.jsonl" in error and words in error
    assert [each.name for each in tmp_path.iterdir()] == ["d.jsonl"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"model": "/no/such/model"}, "--model /no/such/model is not a model"),
        ({"data": "absent.jsonl"}, "--data absent.jsonl is not a file"),
        ({"layers": "1,5"}, "--layers 1,5 does not fit a target of 6 layers"),
        ({"layers": "-1"}, "--layers -1"),
        ({"layers": "1,1"}, "--layers 1,1"),
        ({"layers": "one"}, "--layers 'one' is not valid"),
        ({"val_fraction": 2}, "--val-fraction '2' is not valid"),
        ({"max_length": 2}, "raise --max-length"),
        ({"shard_tokens": 8}, "more than a shard"),
        ({"device": "abacus"}, "--device abacus"),
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
        ({"store": "s3:/bucket/s"}, "give a folder or s3://"),
        ({"gpus_per_worker": 2, "device": "cpu"}, "--gpus-per-worker"),
        ({"store": "gs://bucket/s"}, "give a folder or s3://"),
    ],
)
def test_bad_flags(store_flags, flags, words, tmp_path):
    assert words in extract.refusal("run", **{"store": tmp_path / "s"} | store_flags | flags)
    assert not list(tmp_path.iterdir())


def test_an_unknown_hub_id(data, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "--model no-such/model" in extract.refusal("run", model="no-such/model", data=data, store=tmp_path / "s")


def test_models_that_cannot_be_a_target(data, tmp_path):
    flags = {"model": tmp_path / "model", "data": data, "store": tmp_path / "s"}
    transformers.T5Config().save_pretrained(tmp_path / "model")
    assert "give a causal LM" in extract.refusal("run", **flags)

    file = make_target(tmp_path / "model", tokenizer=False) / "model.safetensors"
    chats = write_rows(tmp_path / "chats.jsonl", [chat("q", "a")])
    assert "no tokenizer" in extract.refusal("run", **flags | {"data": chats})
    weights = {name: each.clone() for name, each in load_file(file).items()}
    save_file({name: each for name, each in weights.items() if name != "model.norm.weight"}, file)
    assert "lacks the weight model.norm.weight" in extract.refusal("run", **flags)
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] / 0}, file)
    assert "are not finite" in extract.refusal("run", **flags)


def test_a_model_that_looks_ahead(data, tmp_path):
    config = transformers.BertConfig(**SIZES | {"initializer_range": 0.3})
    transformers.BertLMHeadModel(config).save_pretrained(tmp_path / "model")
    assert "depend on later tokens" in extract.refusal("run", model=tmp_path / "model", data=data, store=tmp_path / "s")


@pytest.mark.parametrize("text", ["", '{\n  "chat_template": "{{ messages }}"}'])
def test_a_template_file_that_is_not_a_template(target, text, tmp_path):
    (tmp_path / "t").write_text(text)
    flags = {"data": write_rows(tmp_path / "d.jsonl", [chat("q")]), "chat_template": tmp_path / "t"}
    assert "not a Jinja template" in extract.refusal("generate", model=target, out=tmp_path / "o", **flags)


def test_a_rerun_with_other_settings(store, store_flags, tmp_path):
    flags = store_flags | {"store": store.path, "final_hidden": True}
    before = snapshot(store.path)
    (tmp_path / "t.jinja").write_text("{{ messages }}")
    for change, words in [
        ({"layers": "0,2"}, "--layers 0,2,4 (now 0,2)"),
        ({"top_k": 4}, "--top-k 8 (now 4)"),
        ({"model": make_target(tmp_path / "other", seed=1)}, "other weights than --model"),
        ({"data": write_rows(tmp_path / "d.jsonl", token_rows(5))}, "other data"),
        ({"chat_template": tmp_path / "t.jinja"}, "another chat template"),
    ]:
        assert words in extract.refusal("run", **flags | change)
    extract("run", batch_tokens=64, **flags)
    assert snapshot(store.path) == before


def test_a_folder_that_is_not_a_store(store_flags, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    assert "is not a store" in extract.refusal("run", store=tmp_path, **store_flags)
    assert "no store at" in extract.refusal("info", tmp_path)
    assert list(snapshot(tmp_path)) == ["thesis.txt"]


def test_a_second_writer(store_flags, tmp_path):
    with sole_writer(tmp_path / "s"):
        assert "another process is writing" in extract.refusal("run", store=tmp_path / "s", **store_flags)


def test_a_store_from_a_later_release(store, tmp_path):
    manifest = (store.path / "zarr.json").read_text()
    (tmp_path / "zarr.json").write_text(manifest.replace('"format_version": 3', '"format_version": 9'))
    assert "format version 9" in extract.refusal("info", tmp_path)
