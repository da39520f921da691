"""The formats of other APIs and trainers give the same conversation as OpenAI's messages."""

import json

import pyarrow as pa
import pytest

from dflash_extract.conversations.columns import parse_record
from dflash_extract.inputs.records import Unusable
from dflash_extract.settings import DataSettings
from support.helpers import chat
from support.templates import TOOLS, said, user

SYSTEM = {"role": "system", "content": "s"}
FUNCTION = TOOLS[0]["function"]
CITY = {"city": "Oslo"}


def read(row, **flags):
    warnings = set()
    shape = parse_record(row, DataSettings(model="unused", data=["unused"], **flags), warnings.add)
    return shape, warnings


def messages(row, **flags):
    """The messages of a row that draws no warning."""
    conversation, warnings = read(row, **flags)
    assert not warnings
    return conversation.messages


def calling(arguments, name="weather"):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def part(text, kind="text"):
    return {"type": kind, "text": text}


WITH_CALL = [
    user("q"),
    calling(CITY) | {"reasoning_content": "r"},
    {"role": "tool", "tool_call_id": "c1", "content": "cold"},
    said("a"),
]


@pytest.mark.parametrize(
    "entries",
    [
        [
            said(
                [
                    {"type": "thinking", "thinking": "r"},
                    {"type": "tool_use", "id": "c1", "name": "weather", "input": CITY},
                ]
            ),
            user([{"type": "tool_result", "tool_use_id": "c1", "content": [part("cold")], "is_error": False}]),
        ],
        [
            {"type": "reasoning", "summary": [], "content": [part("r", "reasoning_text")]},
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": json.dumps(CITY)},
            {"type": "function_call_output", "call_id": "c1", "output": "cold", "status": "completed"},
        ],
        [
            {
                "role": "model",
                "parts": [
                    {"text": "r", "thought": True},
                    {"functionCall": {"id": "c1", "name": "weather", "args": CITY}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"id": "c1", "response": "cold"}}]},
        ],
        [
            said(
                [
                    {"type": "thinking", "thinking": [part("r")]},
                    {"toolUse": {"toolUseId": "c1", "name": "weather", "input": CITY}},
                ]
            ),
            user([{"toolResult": {"toolUseId": "c1", "content": [{"text": "cold"}]}}]),
        ],
        [calling(json.dumps(json.dumps(CITY))) | {"thinking": "r"}, WITH_CALL[2]],
    ],
    ids=["anthropic", "responses", "gemini", "bedrock", "encoded twice"],
)
def test_each_format_of_a_call_and_its_result(entries):
    row = {"messages": [user("q"), *entries, said("a")]}
    assert messages(row) == messages({"messages": WITH_CALL})
    assert [message.role for message in messages(row)] == ["user", "assistant", "tool", "assistant"]


def test_text_beside_a_result_stays_the_users():
    row = {"messages": [calling(CITY), user([{"type": "tool_result", "content": {"c": 4}}, part("and Rome?")])]}
    assert [(each.role, each.content) for each in messages(row)[1:]] == [("tool", '{"c": 4}'), ("user", "and Rome?")]


@pytest.mark.parametrize(
    "row",
    [
        chat("q", "a") | {"system": [part("s")], "reasoning_content": "r"},
        chat("q") | {"system": json.dumps([part("s")]), "response": "a", "thinking": "r"},
        {"instructions": "s", "input": "q", "output": [{"type": "reasoning", "content": [part("r")]}, said("a")]},
        {"instructions": "s", "input": [user("q")], "output": [said("a", "r") | {"type": "message"}]},
        {"system": "s", "prompt": "q", "completion": [user("q"), said("a", "r")]},
        {"prompt": "q\n", "completion": json.dumps([SYSTEM, user("q"), said("a", "r")])},
        {"prompt": [SYSTEM, user("q")], "completion": [user("q"), said("a", "r")]},
        {"prompt": [SYSTEM, user("q")], "completion": [SYSTEM, user("q"), said("a")], "reasoning": "r"},
        {"messages": [user("q"), said("")], "system": ["s"], "response": "a", "reasoning": "r"},
        {"messages": [user("q"), said("a", "r")], "system": SYSTEM},
        {"messages": [user("q"), said("a", "r")], "system": {"parts": [{"text": "s"}]}},
        {"turns": [SYSTEM, user("q"), said("a", "r")]},
    ],
)
def test_columns_join_the_conversation_once(row):
    found = [(message.role, message.content, message.reasoning) for message in messages(row)]
    assert found == [("system", "s", ""), ("user", "q", ""), ("assistant", "a", "r")]


def test_answers_in_a_repeated_prompt_stay_context():
    row = {"prompt": chat("q", "old", "r")["messages"], "chosen": chat("q", "old", "r", "new")["messages"]}
    answers = messages(row, columns=["completion=chosen"])[1::2]
    assert [(answer.content, answer.supervised) for answer in answers] == [("old", False), ("new", True)]


@pytest.mark.parametrize(
    "data",
    [
        [{"name": "Ann", "role": "manager"}],
        [{"name": "Ann", "role": "user"}, {"name": "Bo", "role": "assistant"}],
        [{"from": "Oslo", "value": 3}],
        [{"name": "Ann", "role": "assistant", "value": 3}],
        [{"type": "reasoning", "score": 3}],
        [{"type": "function_call", "name": "f", "arguments": {}}],
        [{"type": "text", "text": "a"}],
        {"role": "assistant", "content": "a"},
    ],
)
def test_json_that_is_not_messages_is_text(data):
    text = json.dumps(data)
    assert [message.content for message in messages({"prompt": text, "completion": text[:-1] + " " + text[-1]})] == [
        text,
        text[:-1] + " " + text[-1],
    ]


@pytest.mark.parametrize(
    ("completion", "words"),
    [
        ([{"name": "Ann", "role": "manager"}], "read as its JSON text"),
        ('[{"role": "manager", "content": "a"}]', "--roles"),
        (json.dumps(chat("other", "a")["messages"]), "another conversation"),
    ],
)
def test_a_doubtful_completion_is_text_with_a_warning(completion, words):
    conversation, (warning,) = read({"prompt": "Name a cloud.", "completion": completion})
    assert words in warning
    assert conversation.messages[1].content in (completion, json.dumps(completion))


@pytest.mark.parametrize(
    ("keys", "is_learned"),
    [
        ({"loss_weight": 0.0}, False),
        ({"weight": "0"}, False),
        ({"Train": False}, False),
        ({"masked": True}, False),
        ({"weight": 1, "loss": "false"}, False),
        ({"masked": False, "weight": 1.0}, True),
    ],
)
def test_a_flag_makes_an_answer_context(keys, is_learned):
    assert messages({"messages": [user("q"), said("a") | keys]})[1].supervised == is_learned


@pytest.mark.parametrize(
    ("keys", "is_cut"),
    [
        ({"finish_reason": "length"}, True),
        ({"stop_reason": "MAX_TOKENS"}, True),
        ({"finish_reason": {"type": "length"}}, True),
        ({"status": "incomplete"}, True),
        ({"finish_reason": "stop"}, False),
    ],
)
def test_a_finish_reason_marks_the_last_answer(keys, is_cut):
    for row in (chat("q", "a", "q", "a") | keys, {"messages": [*chat("q", "a", "q")["messages"], said("a") | keys]}):
        assert [message.is_truncated for message in messages(row)] == [False, False, False, is_cut]
    assert messages({"prompt": "q", "completion": "a"} | keys)[1].is_truncated == is_cut


@pytest.mark.parametrize("row", [{"turns": ["a", "b", "c"]}, {"turns": '["a", "b", "c"]'}, {"prompt": ["a", "b", "c"]}])
def test_a_list_of_the_users_turns(row):
    conversation = read(row)[0].unanswered()
    assert ([message.content for message in conversation.messages], conversation.follow_ups) == (["a"], ("b", "c"))


@pytest.mark.parametrize(("given", "text"), [([1], "[1]"), (0, "0"), ('"Oslo"', '"Oslo"'), ('{"city": ', '{"city": ')])
def test_arguments_that_are_no_object_are_kept_and_warned_of(given, text):
    conversation, (warning,) = read({"messages": [user("q"), calling(given)]})
    assert conversation.messages[1].calls[0].arguments == text and "not a JSON object" in warning


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "weather", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]},
        {"type": "function"} | FUNCTION,
        {"type": "function", "function": FUNCTION | {"parameters": json.dumps(FUNCTION["parameters"]), "strict": None}},
        {"functionDeclarations": [FUNCTION]},
    ],
)
def test_each_format_of_a_tool(tool):
    assert json.dumps(read(chat("q", "a") | {"tools": [tool]})[0].tools) == json.dumps(TOOLS)


def test_the_nulls_of_a_round_trip_through_arrow_are_removed():
    properties = {"default": {"type": "string", "default": "x"}, "city": {"type": "string", "default": "Rome"}}
    other = {
        "type": "function",
        "function": {"name": "crop", "parameters": {"type": "object", "properties": properties}},
    }
    rows = [
        {"messages": [user("q"), calling(CITY)], "tools": TOOLS, "chat_template_kwargs": {"a": 1}},
        {
            "messages": [user("q"), calling(CITY | {"default": "y"}, "crop")],
            "tools": [other],
            "chat_template_kwargs": {"b": 1},
        },
    ]
    filled = pa.Table.from_pylist(rows).to_pylist()
    assert filled != rows
    assert [read(row) for row in filled] == [read(row) for row in rows]


def test_nulls_that_mean_something_stay():
    optional = {"type": ["string", "null"], "default": None, "enum": ["Oslo", None]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": optional}}}}]
    row = {"messages": [user("q"), calling({"city": None})]}
    assert read(row | {"tools": tools})[0].tools == tools
    assert messages(row | {"tools": tools})[1].calls[0].arguments == {"city": None}
    conversation, (warning,) = read(row)
    assert conversation.messages[1].calls[0].arguments == {"city": None} and "Arrow" in warning


def test_a_row_with_nested_messages_is_told_to_map_their_path():
    with pytest.raises(Unusable, match="--columns KIND=PATH"):
        read({"custom_id": "a", "body": chat("q")})


def test_a_call_may_be_a_part_or_a_mapped_column():
    call = calling(CITY)
    expected = messages({"messages": [user("q"), call]})
    assert messages({"messages": [user("q"), said(call["tool_calls"])]}) == expected
    assert messages({"prompt": "q", "calls": call["tool_calls"]}, columns=["tool_calls=calls"]) == expected


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_mapped_finish_reason_may_be_true_or_false(is_cut):
    row = chat("q", "a") | {"truncated": is_cut}
    assert messages(row, columns=["finish_reason=truncated"])[-1].is_truncated == is_cut
