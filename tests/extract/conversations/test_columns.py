"""Every shape of row gives the documents of the same conversation written as OpenAI messages."""

import json

import pytest

from support.helpers import chat
from support.templates import CONVERSATIONS, TOOLS, Masker, model_with, said, user

PLAIN = ["<|turn|>user\nq<|end|>\n<|turn|>assistant\n⟦a<|end|>⟧"]


@pytest.fixture(scope="module")
def masker(target):
    return Masker(target)


@pytest.mark.parametrize(
    "row",
    [
        chat("q", "a"),
        chat("q", "a", "unanswered"),
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "tools": "", "system": ""},
        {" Messages": [{"Role": "USER", "Content": "q", "tool_calls": []}, {"role": "Assistant. ", "content": "a"}]},
        {"messages": json.dumps(chat("q", "a")["messages"])},
        {"messages": repr(chat("q", "a")["messages"])},
        {"messages": [user([{"type": "text", "text": "q"}]), said(["a"]) | {"tool_calls": None}], "images": []},
        {"instruction": "q", "input": "", "output": "a", "text": "another rendering"},
        {"prompt": "q", "completion": "a"},
        {"input": "q", "output": "a", "reasoning": "off"},
        {"instruction": "q", "input": float("nan"), "system": float("nan"), "output": "a"},
        {"messages": [user([{"type": "text", "value": "q"}]), said("a")]},
        {"prompt": [user("q")], "completion": [said("a")]},
    ],
)
def test_each_shape_gives_the_same_document(masker, row):
    assert masker(row) == PLAIN


def test_flags_map_other_columns_and_roles(target):
    pair = Masker(target, columns=["prompt=Query,completion=reply"])
    assert pair({"query": "q", "reply": "a"} | chat("other", "other")) == PLAIN
    assert "no supervised" in pair.encode({"query": "q", "reply": "", "response": "rejected"}).fault.cause
    turns = Masker(target, columns=["messages=log", "role=who,content=says"], roles=["client=user,agent=assistant"])
    assert turns({"log": [{"who": "client", "says": "q"}, {"who": "Agent", "says": "a"}]}) == PLAIN


def test_alpaca_has_an_input_a_system_prompt_and_a_history(masker):
    row = {"system": "s", "history": [["h", "i"]], "instruction": "q", "input": "x", "output": 4}
    expected = [{"role": "system", "content": "s"}, *chat("h", "i", "q\n\nx", "4")["messages"]]
    assert masker(row) == masker({"messages": expected})


def test_sharegpts_tool_roles_are_calls_and_results(tmp_path):
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    turns = zip(
        ["human", "function_call", "observation", "gpt", "human", "gpt"],
        ["Oslo?", call, "Cold", "Cold.", "Ta", "Bye."],
        strict=True,
    )
    row = {"conversations": [{"from": role, "value": text} for role, text in turns]}
    masker = Masker(model_with("qwen3_6", tmp_path))
    assert masker(row | {"tools": json.dumps([TOOLS[0]["function"]])}) == masker(CONVERSATIONS["tools"])


def test_padding_that_is_the_end_token_goes_by_the_attention_mask(masker):
    ids = masker.pretrained.tokenizer.encode("qa<|end|><|end|><|end|>")
    padded = {"input_ids": ids, "attention_mask": [1, 1, 1, 0, 0]}
    assert masker(padded | {"labels": [-100, *ids[1:]]}) == masker(padded | {"loss_mask": ["0", 1.0, True, 1, 1]})
    assert masker(padded | {"labels": [-100, *ids[1:]]}) == ["q⟦a<|end|>⟧"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}]), said("a")]}, "images"),
        (chat("<image>", "a") | {"images": ["a.png"]}, "images"),
        ({"messages": [user([{"type": "hologram"}]), said("a")]}, "not text"),
        ({"messages": [{"content": "q"}]}, "no role"),
        ({"messages": [user("q"), said("a") | {"tool_calls": [{}]}]}, "no name"),
        (chat("q", "a") | {"tools": [1]}, "tools is not a list"),
        (chat("q", "a") | {"chat_template_kwargs": {"messages": []}}, "reserved"),
        ({"prompt": {"a": 1}, "completion": "a"}, "prompt is not text"),
        ({"input_ids": [4, 5], "labels": [5, 6]}, "labels differ"),
        ({"input_ids": [4, 10**30], "loss_mask": [0, 1]}, "whole numbers"),
        (chat("q", "a") | {"extra": json.loads("[" * 101 + "]" * 101)}, "nested more than 100"),
        (chat(*"qa" * 5001), "more than 10,000 messages"),
    ],
)
def test_a_row_of_no_use_says_why(masker, row, words):
    assert words in masker.encode(row).fault.cause
