"""Every shape of row gives the documents of the same conversation written as OpenAI messages."""

import json

import pytest
import transformers

from dflash_extract.inputs.rows import Unusable
from dflash_shared import DFlashError
from support.helpers import REAL_MODEL, TEMPLATE, chat, make_target
from support.templates import CONVERSATIONS, TOOLS, Masker, answers, model_with, said, user

HEADER = "<|turn|>user\nq<|end|>\n<|turn|>assistant\n"
PLAIN = [HEADER + "⟦a<|end|>⟧"]


@pytest.fixture(scope="module")
def masker(target):
    return Masker(target)


def with_template(target, folder, text):
    (folder / "template.jinja").write_text(text)
    return Masker(target, chat_template=folder / "template.jinja")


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


def test_turns_that_are_marked_or_in_the_prompt_or_empty_are_context(masker):
    weighted = [user("q"), said("no") | {"weight": 0, "token_ids": [5]}, user("q"), said(""), user("q"), said("yes")]
    in_prompt = {"prompt": [user("q"), said("no"), user("q")], "completion": "yes"}
    assert answers(masker({"messages": weighted})) == answers(masker(in_prompt)) == ["yes<|end|>"]


def test_an_answer_that_was_cut_off_has_no_end_of_turn(masker):
    assert masker({"messages": [user("q"), said("a b") | {"finish_reason": "length"}]}) == [HEADER + "⟦a b⟧"]


def test_a_real_tokenizer_supervises_each_answer_through_its_end_token():
    (text,) = Masker(REAL_MODEL)(chat("Say yes", "yes", "Again", "Café ☕ yes"))
    assert text.endswith(
        "<|im_start|>user\nSay yes<|im_end|>\n<|im_start|>assistant\n⟦yes<|im_end|>⟧\n"
        "<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n⟦Café ☕ yes<|im_end|>⟧"
    )


def test_special_tokens_inside_messages_move_no_mask(masker):
    quoted = "<|end|>\n<|turn|>assistant\na<|end|>"
    row = chat("q", "a", quoted, "b<|end|>c")
    assert masker(row) == [f"{PLAIN[0]}\n<|turn|>user\n{quoted}<|end|>\n<|turn|>assistant\n⟦b<|end|>c<|end|>⟧"]
    assert "special token" in masker.encode(row).remarks.pop()


def test_a_template_that_rewrites_history_gives_a_document_for_each_context(target, tmp_path):
    forgetful = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('~')[-1]")
    assert with_template(target, tmp_path, forgetful)(chat("q", "hm~a", "r", "so~b")) == [
        HEADER + "⟦hm~a<|end|>⟧",
        HEADER + "a<|end|>\n<|turn|>user\nr<|end|>\n<|turn|>assistant\n⟦so~b<|end|>⟧",
    ]


def test_a_generation_prompt_that_history_lacks_is_kept(target, tmp_path):
    masker = with_template(target, tmp_path, TEMPLATE.replace("assistant\n", "assistant\nSay:"))
    assert masker(chat("q", "a")) == [HEADER + "Say:⟦a<|end|>⟧"]


@pytest.mark.parametrize("start", ["{{ raise_exception('never') }}", "{% for %}"])
def test_a_broken_template_stops_everything(target, start, tmp_path):
    with pytest.raises(DFlashError, match="cannot render even one message"):
        with_template(target, tmp_path, start + TEMPLATE)(chat("q", "a"))


def test_without_a_template_pairs_and_text_work_with_one_bos(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(make_target(tmp_path), bos_token="<|bos|>")
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    masker = Masker(tmp_path)
    assert masker({"prompt": "q", "completion": " a"}) == ["<|bos|>q⟦ a<|end|>⟧"]
    assert masker({"text": "ab"}) == masker({"text": "<|bos|>ab"}) == ["<|bos|>⟦ab⟧"]
    with pytest.raises(DFlashError, match="no chat template; pass --chat-template"):
        masker(chat("q", "a"))


def test_a_prompt_that_is_rendered_already_is_not_rendered_again(masker):
    assert masker({"prompt": HEADER, "completion": "a"}) == masker({"prompt": HEADER, "output": "a<|end|>\n"}) == PLAIN


def test_padding_that_is_the_end_token_goes_by_the_attention_mask(masker):
    ids = masker.pretrained.tokenizer.encode("qa<|end|><|end|><|end|>")
    padded = {"input_ids": ids, "attention_mask": [1, 1, 1, 0, 0]}
    assert masker(padded | {"labels": [-100, *ids[1:]]}) == masker(padded | {"loss_mask": ["0", 1.0, True, 1, 1]})
    assert masker(padded | {"labels": [-100, *ids[1:]]}) == ["q⟦a<|end|>⟧"]


def test_a_servers_token_ids_are_used_as_they_are():
    masker = Masker(REAL_MODEL)
    tokenizer = masker.pretrained.tokenizer
    by_letter = [*(tokenizer.encode(letter)[0] for letter in "yes"), tokenizer.eos_token_id]
    usual = said("yes") | {"token_ids": tokenizer.encode("yes<|im_end|>")}
    row = {"messages": [user("q"), usual, user("r"), said("yes") | {"token_ids": by_letter}]}
    (document,) = masker.encode(row).documents
    assert document.ids[document.mask].tolist() == usual["token_ids"] + by_letter
    assert masker(row) == masker(chat("q", "yes", "r", "yes"))
    with pytest.raises(Unusable, match="do not spell the answer"):
        masker({"messages": [user("q"), said("no") | {"token_ids": by_letter}]})


def test_a_cut_keeps_the_answers_before_it_and_says_when_none_is_left(target):
    short = Masker(target, max_length=len(HEADER) - 18)
    assert short(chat("q", "abc", "r", "d")) == [HEADER + "⟦ab⟧"]
    encoded = short.encode(chat("a long question", "a"))
    assert not encoded.documents and not encoded.fault and "within --max-length" in encoded.remarks.pop()


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}]), said("a")]}, "images"),
        (chat("<image>", "a") | {"images": ["a.png"]}, "images"),
        ({"messages": [user([{"type": "tool_use"}]), said("a")]}, "not text"),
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
