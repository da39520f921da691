"""Everything in a row is read, or named."""

import copy
import json
import pickle
import random

import pytest

from dflash_extract.conversations.columns import parse_record
from dflash_extract.conversations.fields import Unread
from dflash_extract.settings import DataSettings
from support.helpers import chat
from support.templates import TOOLS, Masker, model_with, result, said, user


def read(row, **flags):
    warnings = set()
    shape = parse_record(row, DataSettings(model="unused", data=["unused"], **flags), warnings.add)
    return shape, warnings


def unread(row, **flags):
    return {warning.pattern for warning in read(row, **flags)[1] if isinstance(warning, Unread)}


def texts(row, **flags):
    shape = read(row, **flags)[0]
    return [shape] if isinstance(shape, str) else [message.content for message in shape.messages]


@pytest.mark.parametrize(
    ("row", "names"),
    [
        (chat("q", "a") | {"id": 0, "source": "web", "tags": [], "note": "", "score": None}, {"id", "source"}),
        (chat("q", "a") | {"response": "another", "text": "t", "input_ids": [5]}, {"response", "text", "input_ids"}),
        (chat("q", "a") | {"prompt": "q", "response": "a"}, set()),
        (chat("q") | {"answer": ["several", "names"]}, {"answer"}),
        ({"prompt": "q", "Prompt": "r", "output": "a", "answer": "b"}, {"prompt", "answer"}),
        ({"instruction": "q", "input": "x", "context": "y", "output": "a"}, {"context"}),
        ({"prompt": [user("q")], "history": [["h", "i"]], "completion": "a"}, {"history"}),
        (
            {"prompt": "q", "completion": "a", "reasoning": "off", "enable_thinking": "?"},
            {"reasoning", "enable_thinking"},
        ),
        ({"prompt": "q", "completion": "a", "finish_reason": "melted"}, {"finish_reason"}),
        ({"text": "t", "system": "s"}, {"system"}),
        ({"input_ids": [5, 6], "loss_mask": [0, 1], "labels": [-100, 6], "text": "t"}, {"labels", "text"}),
        ({"messages": [{"role": "system", "content": "s"}, user("q"), said("a")], "system": "other"}, {"system"}),
        ({"messages": [user("q") | {"thinking": "t"}, said("a") | {"weight": 0.5}]}, {"thinking", "weight"}),
        ({"messages": [user("q"), said("a", "r") | {"reasoning": "other", "refusal": "no"}]}, {"reasoning", "refusal"}),
        ({"messages": [user([{"type": "text", "text": "q", "cite": "c"}]), said("a")]}, {"cite"}),
        ({"input": "q", "output": [{"type": "reasoning", "summary": [{"text": "s"}]}, said("a")]}, {"summary"}),
        ({"prompt": "q", "completion": "a", "origin": {"place": "web"}}, {"origin"}),
        ({"messages": [user("q"), said("a", "r") | {"reasoning": "r", "weight": 1, "rank": 1}]}, {"rank"}),
        (chat("q", "a") | {"sampling": {"note": "n"}}, {"sampling"}),
        (chat("q", "a") | {"history": "[]", "meta": "{}", "note": " ", "input": "q"}, set()),
    ],
)
def test_what_is_not_read_is_named(row, names):
    assert unread(row) == names


@pytest.mark.parametrize(
    ("row", "flags", "flag", "gained"),
    [
        (chat("q", "a") | {"answer": "b"}, [], "completion=answer", "b"),
        ({"body": chat("q", "a") | {"system": "s"}}, ["messages=body.messages"], "system=body.system", "s"),
        (chat("q") | {"system": "s", "instructions": "first"}, [], "system=instructions", "first"),
        ({"text": "q", "completion": "a"}, [], "prompt=text", "a"),
        (chat("q", "a") | {"request log": chat("deep", "a")}, [], "messages=request log.messages", "deep"),
    ],
)
def test_an_unread_column_can_be_mapped(row, flags, flag, gained):
    assert len(unread(row, columns=flags)) == 1 and gained not in texts(row, columns=flags)
    assert gained in texts(row, columns=[*flags, flag])


def test_an_option_that_the_template_lacks_is_named(tmp_path):
    model = model_with("qwen3", tmp_path)
    row = chat("q", "a") | {"chat_template_kwargs": {"enable_thinking": False, "effort": "low"}}
    warnings = Masker(model, chat_template_kwargs={"enable_thinkng": False}).encode(row).warnings
    assert {warning.pattern for warning in warnings} == {"effort", "enable_thinkng"}
    for ignored in ("effort", "chat_template_kwargs"):
        assert not Masker(model, ignore_columns=[ignored]).encode(row).warnings


def test_ignore_columns_takes_names_paths_and_wildcards():
    body = {"messages": [user("q") | {"Time": 3}], "model": "m", "n": 2}
    row = {"Row ID": 1, "body": body, "score_a": 1, "score_b": 2, "a,b": 1, "[x]": 1}
    mapped = {"columns": ["messages=body.messages"]}
    names = unread(row, **mapped)
    assert names == {"Row ID", "body.model", "body.n", "Time", "score_a", "score_b", "a?b", "[x]"}
    assert unread(row, ignore_columns=[",".join(names)], **mapped) == set()
    assert unread(row, ignore_columns=["row_id,body,time", "score_*"], **mapped) == {"a?b", "[x]"}
    assert texts(row, ignore_columns=["*"], **mapped) == ["q"]


def test_a_path_goes_through_objects_lists_and_json_text():
    reply = {"choices": [{"message": said("a"), "finish_reason": "length"}]}
    flags = {"columns": ["messages=request.messages,completion=reply.choices.0.message"]}
    for row in ({"request": chat("q"), "reply": reply}, {"Request": json.dumps(chat("q")), "reply": repr(reply)}):
        assert texts(row, **flags) == ["q", "a"]
        assert unread(row, **flags) == {"reply.choices.0.finish_reason"}
    log = [{"author": {"role": "user"}, "content": {"parts": ["q"]}}]
    assert texts({"messages": log}, columns=["role=author.role,content=content.parts"]) == ["q"]


def test_a_column_with_the_exact_name_wins_over_the_path():
    row = {"body": {"text": "nested"}, "body.text": "flat"}
    assert read(row, columns=["text=body.text"])[0] == "flat"
    assert unread(row, columns=["text=body.text"]) == {"body"}


def test_a_warning_survives_the_way_back_from_a_worker():
    (warning,) = pickle.loads(pickle.dumps(read(chat("q", "a") | {"id": 1})[1]))
    assert warning.pattern == "id"


TEXT = "some text"
CALL = {"name": "weather", "arguments": {"city": TEXT}}
ROWS = [
    chat(TEXT, TEXT, TEXT, TEXT),
    {"system": TEXT, "history": [[TEXT, TEXT]], "instruction": TEXT, "input": TEXT, "output": TEXT},
    {"prompt": [user(TEXT)], "completion": [said(TEXT)], "reasoning": TEXT},
    chat(TEXT) | {"response": TEXT, "system": [{"type": "text", "text": TEXT}]},
    {"messages": [user(TEXT), said(TEXT, cities=[TEXT]), result(TEXT), said(TEXT)], "tools": TOOLS},
    {"conversations": [{"from": "human", "value": TEXT}, {"from": "gpt", "value": TEXT}]},
    {
        "messages": [
            user([{"type": "text", "text": TEXT}]),
            said([{"type": "thinking", "thinking": TEXT}, {"type": "tool_use"} | CALL]),
            user([{"type": "tool_result", "content": TEXT}]),
            said(TEXT),
        ]
    },
    {
        "input": TEXT,
        "output": [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": TEXT}]}, said(TEXT)],
    },
    {"text": TEXT},
    {"input_ids": [5, 6], "loss_mask": [0, 1]},
]
KEYS = """system system_prompt instructions prompt instruction question input context completion output response answer
    reasoning reasoning_content thinking text content value parts refusal summary turns finish_reason weight loss
    labels arguments args type status index name origin regenerated enable_thinking note Content""".split()  # noqa: SIM905


def containers(value):
    """Every object and list in a value, except a tool's schema, which only the template reads."""
    if isinstance(value, dict | list) and value != TOOLS:
        yield value
        for member in value.values() if isinstance(value, dict) else value:
            yield from containers(member)


def test_any_text_in_any_field_reaches_the_document_or_a_warning(tmp_path):
    masker = Masker(model_with("qwen3", tmp_path))
    generator = random.Random(0)
    outcomes = {"document": 0, "remark": 0, "unusable": 0}
    for _ in range(600):
        row = copy.deepcopy(generator.choice(ROWS))
        holder = generator.choice([each for each in containers(row) if isinstance(each, dict)])
        key = generator.choice([*KEYS, *[key for key in holder if holder[key] == TEXT] * 8])
        if key == "name" and "tool" in (holder.get("role"), holder.get("type", "").removesuffix("_result")):
            continue  # like an id, it only ties a result to its call, and few templates write it
        holder[key] = generator.choice(["needle", "needle", " a needle\n", '["needle"]', ["needle"], {"k": "needle"}])
        encoded = masker.encode(row)
        if encoded.fault:
            outcomes["unusable"] += 1
        elif any("needle" in masker.pretrained.tokenizer.decode(each.ids) for each in encoded.documents):
            outcomes["document"] += 1
        else:
            named = [
                warning for warning in encoded.warnings if not isinstance(warning, Unread) or key in warning.pattern
            ]
            assert named, row
            outcomes["remark"] += 1
    assert min(outcomes["document"], outcomes["remark"]) > 2 * outcomes["unusable"]
    assert not any(masker.encode(row).warnings for row in ROWS)
