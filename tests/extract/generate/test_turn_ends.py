"""Answers end with their turn, although the checkpoint lists only a base model's EOS."""

import json

import pytest
import torch
import transformers

from dflash_shared.store.reader import open_store
from support.helpers import STOP, TEMPLATE, chat, extract, load_target, make_target, read_lines, write_rows
from support.scripted_server import generate_through, reply
from support.templates import Masker, answers, model_with, stops_of


def list_only(folder, eos):
    """Make `eos` the only token that the checkpoint's files name as an end."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token=eos)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"eos_token_id": tokenizer.eos_token_id}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink(missing_ok=True)
    return tokenizer


def tuned_base(folder, tag):
    """After a line break it writes "ok", the tag and an invented turn, again and again."""
    make_target(folder, hidden_size=264, num_hidden_layers=2, tie_word_embeddings=False)
    model = load_target(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, chat_template=TEMPLATE.replace("<|end|>", tag))
    tokenizer.save_pretrained(folder)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(264))
    speech = tokenizer.encode(f"\nok{tag}<|turn|>user\n")
    model.lm_head.weight.zero_()[speech[1:], speech[:-1]] = 5
    model.save_pretrained(folder)
    return list_only(folder, "<|spare|>")


@pytest.mark.parametrize(
    "name", ["qwen3", "llama3", "llama3_1_v2", "gemma3", "gemma4_v10", "gptoss", "glm4_7", "phi3", "deepseekv3"]
)
def test_a_real_template_shows_the_tokens_at_which_its_engine_stops(name, tmp_path):
    folder = model_with(name, tmp_path)
    assert not Masker(folder).encoder.turn_ends.tags
    list_only(folder, "<|endoftext|>")
    never_written = {"<|eom_id|>"}  # by these templates, without built-in tools
    assert set(Masker(folder).encoder.turn_ends.tags) == set(stops_of(name)) - never_written


@pytest.mark.parametrize("name", ["cohere2", "olmo3_instruct"])
def test_a_tag_before_the_listed_end_does_not_stop_an_answer_early(name, tmp_path):
    folder = model_with(name, tmp_path)
    list_only(folder, "<|END_OF_TURN_TOKEN|>" if name == "cohere2" else "</s>")
    assert not Masker(folder).encoder.turn_ends.tags


@pytest.mark.parametrize("tag", ["<|end|>", "</a>"], ids=["one token", "several tokens"])
def test_messages_token_rows_and_follow_ups_all_end_at_the_tag(tag, tmp_path):
    tokenizer = tuned_base(tmp_path / "m", tag)
    token_row = {"input_ids": tokenizer.encode("Hi\n"), "loss_mask": [0, 0, 0]}
    data = write_rows(tmp_path / "d.jsonl", [chat("q"), token_row, {"turns": ["One?", "Two?"]}])
    extract("generate", model=tmp_path / "m", data=data, out=tmp_path / "o.jsonl", max_new_tokens=30)
    rows = read_lines(tmp_path / "o.jsonl")
    masker = Masker(tmp_path / "m")
    assert [answer for row in rows for answer in answers(masker(row))] == [f"ok{tag}"] * 4
    assert [(each["content"], each["finish_reason"]) for each in rows[2]["messages"][1::2]] == [("ok", "stop")] * 2


@pytest.mark.parametrize("gives_ids", [True, False])
def test_a_server_is_told_the_tag_and_what_it_writes_past_it_is_cut(gives_ids, tmp_path):
    tokenizer = tuned_base(tmp_path / "m", "<|end|>")
    ran_on = "ok<|end|>\n<|turn|>user\nmore"
    ids = tokenizer.encode(ran_on)
    answer = reply({"content": ran_on}, finish_reason="length")
    if gives_ids:
        answer = reply({"content": "ok\nuser\nmore"}, finish_reason="length", token_ids=ids)
    (row,), requests = generate_through(tmp_path, [chat("q", "old", "r")], lambda _: answer, model=tmp_path / "m")
    assert (requests[0]["stop"], requests[0]["stop_token_ids"]) == (["<|end|>"], [STOP])
    assert requests[1]["messages"][1]["content"] == "ok"
    assert answers(Masker(tmp_path / "m")(row)) == ["ok<|end|>"] * 2


def test_ids_that_ran_on_under_a_served_name_are_cut_at_extraction(tmp_path):
    ids = tuned_base(tmp_path / "m", "<|end|>").encode("fine<|end|>\n<|turn|>user\nmore")
    (row,), _ = generate_through(tmp_path, [chat("q")], lambda _: reply({"content": "fine user more"}, token_ids=ids))
    assert answers(Masker(tmp_path / "m")(row)) == ["fine<|end|>"]


def test_why_a_served_targets_files_cannot_be_read_is_said(tmp_path):
    own_code = {"model_type": "ours", "auto_map": {"AutoConfig": "ours.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(own_code))
    notes = generate_through(tmp_path, [chat("q")], lambda _: reply({"content": "a"}), extract.notes, model=tmp_path)
    assert "answers end only where the server ends them" in notes and "--trust-remote-code" in notes


def test_a_server_is_not_asked_about_an_image_that_it_does_not_get(tmp_path):
    flags = {"model": make_target(tmp_path / "m", image_token_id=3), "max_unusable": 1}
    rows = [chat("What is <|spare|>?"), chat("Why?")]
    _, (request,) = generate_through(tmp_path, rows, lambda _: reply({"content": "So."}), **flags)
    assert request["messages"][0]["content"] == "Why?"


def test_a_store_records_the_tag_after_the_listed_stop(data, tmp_path):
    tokenizer = tuned_base(tmp_path / "m", "<|end|>")
    extract("run", model=tmp_path / "m", data=data, store=tmp_path / "s", layers="0")
    assert open_store(tmp_path / "s").manifest.target.stop_token_ids == [tokenizer.eos_token_id, STOP]
