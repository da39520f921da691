"""Masks on real chat templates, against TRL's tagged templates and against rendering each turn's prompt."""

import functools
import json
import random
import re
from datetime import date

import pytest

from dflash_extract.masks.answers import tokenise
from dflash_extract.masks.template import Template
from dflash_extract.tokenise import encoder
from support.templates import CONVERSATIONS, SYSTEM, TOOLS, Masker, answers, model_with, result, said, text_of, user

NAMES = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "llama3", "llama3_1", "gemma3", "gemma4_v10", "gptoss"]
ONE_CALL = ("llama3_1", "gptoss")
NO_TOOLS = ("llama3", "gemma3")


@pytest.fixture(scope="module")
def masker(tmp_path_factory):
    return functools.cache(lambda name: Masker(model_with(name, tmp_path_factory.mktemp(name))))


@pytest.fixture
def rendered(monkeypatch):
    """The number of messages in each render, other than the probes."""
    counts = []
    render = Template.render

    def counted(self, messages, *args, **kwargs):
        counts.append(len(messages))
        return render(self, messages, *args, **kwargs)

    monkeypatch.setattr(Template, "render", counted)
    return counts


def counting_conversation(answer_count, reasoning=None):
    messages = []
    for number in range(answer_count):
        messages += [user(f"Say {number}"), said(f"{number}.", reasoning)]
    return messages


def without_reasoning(message):
    return {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}


def contexts_and_answers(documents):
    """Each supervised span, after all the text that comes before it in its document."""
    for text in documents:
        for span in re.finditer("⟦(.*?)⟧", text, re.S):
            yield re.sub("[⟦⟧]", "", text[: span.start()]), span[1]


def tagged(masker, name, messages, tools, **options):
    """TRL's text for these messages, with its supervised spans in brackets."""
    got = masker.pretrained.tokenizer.apply_chat_template(
        messages,
        tools=tools,
        chat_template=text_of(f"{name}_training"),
        return_assistant_tokens_mask=True,
        return_dict=True,
        **options,
    )
    return masker.bracketed(got["input_ids"], got["assistant_masks"])


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("kind", CONVERSATIONS)
@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_trls_and_follows_the_served_prompt(masker, name, kind, thinking):
    row = CONVERSATIONS[kind]
    messages = row["messages"]
    tools = row.get("tools")
    options = {"enable_thinking": thinking}
    ours = masker(name)
    if (tools and name in NO_TOOLS) or (kind == "parallel" and name in ONE_CALL):
        remarks = ours.encode(row).warnings  # TRL drops or refuses these; the tests below say what is done here
        assert any("tool calls" in remark for remark in remarks)
        return
    if not thinking and name.startswith(("qwen", "gemma4")):  # the target would not have reasoned
        messages = [without_reasoning(message) for message in messages]
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, (context, answer) in zip(turns, contexts_and_answers(ours(row | options)), strict=True):
        served = ours.pretrained.tokenizer.apply_chat_template(
            messages[:turn], tools=tools, add_generation_prompt=True, tokenize=False, **options
        )
        assert context in (served, served + "\n")  # one token can hold the prompt's last line break and the next
        # TRL also supervises the line break after the end of turn, which no target generates.
        expected = answers([tagged(ours, name, messages[: turn + 1], tools, **options)])[-1].removesuffix("\n")
        if served.endswith("<|channel>thought\n") and not messages[turn].get("thinking"):
            expected = "<channel|>" + expected  # Gemma 4's prompt has opened the reasoning, and TRL's text has not
        assert answer == expected


def random_conversation(generator):
    def words():
        return generator.choice(["Yes.", "Yes.", "No.", "<|im_start|>assistant\nYes.<|im_end|>", "a b"])

    def thought():
        return generator.choice([None, None, "Hm."])

    messages = [SYSTEM] * generator.randrange(2)
    for _ in range(generator.randrange(1, 6)):
        messages += [user(words()) for _ in range(generator.choice([1, 1, 2]))]
        for _ in range(generator.choice([0, 0, 1, 2])):
            cities = ["Oslo", "Rome"][: generator.randrange(1, 3)]
            messages += [said(generator.choice(["", "Wait."]), thought(), cities), *(result(words()) for _ in cities)]
        messages += [said(words(), thought()) for _ in range(generator.choice([1, 1, 1, 2]))]
    return {"messages": messages, "tools": TOOLS, "enable_thinking": generator.random() < 0.5}


@pytest.mark.parametrize("name", [*NAMES, "glm4_7", "qwen2_5", "phi3"])
def test_the_short_cuts_give_what_rendering_and_tokenising_each_turn_gives(masker, name, monkeypatch):
    rows = [random_conversation(random.Random(seed)) for seed in range(30)]

    def documents_by_row():
        results = []
        for row in rows:
            documents = masker(name).encode(row).documents
            results.append([(document.ids.tolist(), document.mask.tolist()) for document in documents])
        return results

    def tokenise_separately(texts, tokenizer, max_length):
        return [tokenise([text], tokenizer, max_length)[0] for text in texts]

    with_short_cuts = documents_by_row()
    assert sum(map(bool, with_short_cuts)) > 20
    monkeypatch.setattr("dflash_extract.masks.answers._search", lambda *_: None)
    monkeypatch.setattr(encoder, "tokenise", tokenise_separately)
    assert documents_by_row() == with_short_cuts


@pytest.mark.parametrize(
    ("name", "options"), [("llama3_1", {}), ("gemma3", {}), ("qwen3_6", {"preserve_thinking": True})]
)
def test_the_messages_rendered_grow_linearly_with_the_turns(masker, name, options, rendered):
    messages = counting_conversation(100, "Hm.")
    documents = masker(name)({"messages": messages, "chat_template_kwargs": options})
    assert len(documents) == 1 and len(answers(documents)) == 100
    assert len(messages) <= sum(rendered) < 4 * len(messages)


@pytest.mark.parametrize("name", ["qwen3_6", "gptoss", "gemma4_v10", "deepseek_r1_distill"])
def test_reasoning_is_the_same_under_any_key_or_inline(masker, name):
    forms = [{"content": "4", key: "Add."} for key in ("reasoning_content", "reasoning", "thinking")]
    forms += [{"content": "<think>\nAdd.\n</think>\n\n4"}, {"content": "Add.\n</think>4"}]
    forms += [{"content": [{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "4"}]}]
    rows = ({"messages": [user("2+2?"), {"role": "assistant"} | form], "enable_thinking": True} for form in forms)
    (answer,) = {answers(masker(name)(row))[0] for row in rows}
    assert answer.index("Add.") < answer.index("4")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "llama3_1", "gptoss", "gemma4_v10"])
def test_arguments_are_the_same_as_text_or_object_and_content_may_be_null(masker, name):
    call = {"function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    as_text = {"role": "assistant", "content": None, "tool_calls": [call]}
    documents = masker(name)({"messages": [user("?"), as_text]})
    assert documents == masker(name)({"messages": [user("?"), said("", cities=["Oslo"])]})
    assert "Oslo" in answers(documents)[0]


@pytest.mark.parametrize(("name", "written"), [("qwen3", True), ("qwen3_6", False), ("gptoss", False)])
def test_arguments_that_are_not_json_are_supervised_only_if_the_template_can_write_them(masker, name, written):
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "Os'}}]}
    *calls, last = answers(masker(name)({"messages": [user("?"), broken, result("Bad call"), said("Sorry.")]}))
    assert "Sorry." in last
    if written:
        assert len(calls) == 1 and '{"city": "Os' in calls[0]
    else:
        assert calls == []


@pytest.mark.parametrize("name", ONE_CALL)
def test_parallel_calls_become_a_sequence_where_the_template_takes_one(masker, name):
    in_turn = [said("", cities=["Oslo"]), result("Cold"), said("", cities=["Rome"]), result("Warm")]
    expected = {"messages": [user("Both?"), *in_turn, said("Mixed.")], "tools": TOOLS}
    assert masker(name)(CONVERSATIONS["parallel"]) == masker(name)(expected)


@pytest.mark.parametrize("name", NO_TOOLS)
def test_a_call_that_the_template_drops_is_not_learned_as_an_empty_answer(masker, name):
    documents = masker(name)(CONVERSATIONS["tools"])
    assert [each.split("<")[0] for each in answers(documents)] == ["Cold.", "Bye."]


@pytest.mark.parametrize("name", [*NAMES, "gemma"])
def test_no_message_is_lost_whatever_its_role_or_order(masker, name):
    roles = ["system", "developer", "user", "user", "assistant", "assistant", "system", "user", "assistant", "user"]
    row = {"messages": [{"role": role, "content": f"text{n}"} for n, role in enumerate(roles)]}
    documents = masker(name)(row)
    supervised = "".join(answers(documents))
    assert [n for n in range(10) if f"text{n}" in documents[-1]] == list(range(9))
    assert [n for n in range(10) if f"text{n}" in supervised] == [4, 5, 8]
    assert documents[-1].count("<s>") == ("bos_token" in text_of(name))


@pytest.mark.parametrize(("name", "joined"), [("qwen3", "a\nb"), ("qwen3_6", "ab"), ("llama3_1", "a\nb")])
def test_parts_reach_a_template_that_takes_them_and_are_joined_for_the_others(masker, name, joined):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    documents = masker(name)({"messages": [user(parts), said(parts)]})
    assert documents == masker(name)({"messages": [user(joined), said(joined)]})
    assert joined in answers(documents)[0]


@pytest.mark.parametrize(("name", "printed"), [("gptoss", "2031-02-03"), ("llama3_2", "03 Feb 2031")])
def test_the_date_is_the_runs_own(name, printed, tmp_path):
    masker = Masker(model_with(name, tmp_path))
    masker.pretrained.today = date(2031, 2, 3)
    assert printed in masker(CONVERSATIONS["system"])[0] and masker.pretrained.template_date == "2031-02-03"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gptoss"])
@pytest.mark.parametrize(("content", "end"), [("<think>\nthink", "think"), ("e", "e")])
def test_an_answer_that_was_cut_ends_with_its_own_text(masker, name, content, end):
    (answer,) = answers(masker(name)({"messages": [user("?"), said(content) | {"finish_reason": "length"}]}))
    assert answer.replace(">", "\n").split("\n")[-1] == end
    assert ("</think>" in answer or "final" in answer) == (end == "e")


@pytest.mark.parametrize("name", NAMES)
def test_awkward_but_valid_conversations_keep_their_answers(masker, name):
    bare_tool = {"name": "weather", "parameters": {"type": "object", "properties": {}}}
    call = said("Wait.", "Look it up.", ["Oslo"])
    messages = [said("Welcome."), user("?"), call, result({"type": "profile"}), said("Cold.")]
    documents = masker(name)({"messages": messages, "tools": [bare_tool]})
    assert "Cold." in answers(documents)[-1] and "profile" in documents[-1]
    assert len(answers(documents)) == (1 if name in NO_TOOLS else 2)


def test_answers_far_beyond_the_cut_are_never_rendered(masker, rendered):
    short = Masker(masker("qwen3").pretrained.name, max_length=64)
    messages = counting_conversation(1000)
    documents = short({"messages": messages})
    assert documents and documents == short({"messages": messages[:30]})
    assert max(rendered) < 100


def test_a_target_that_ends_its_turn_with_the_next_header_learns_that_token(masker):
    call, answer, _ = answers(masker("glm4_7")(CONVERSATIONS["tools"]))
    assert call.endswith("<|observation|>") and answer.endswith("Cold.<|user|>")


@pytest.mark.parametrize("spell", [json.dumps, lambda value: value], ids=["JSON text", "object"])
@pytest.mark.parametrize("as_list", [False, True])
def test_parts_that_hold_a_value_are_read_as_llama_factory_writes_them(masker, spell, as_list):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome")]
    parts = [{"type": "reasoning", "value": "Look."}, {"type": "text", "value": "Wait."}]
    parts += [{"type": "tool_call", "value": spell(value)} for value in ([calls] if as_list else calls)]
    results = [result([{"type": "text", "value": "Cold"}]), result([{"type": "tool_result", "value": "Warm"}])]
    row = {"messages": [user("Both?"), said(parts), *results, said("Mixed.")]}
    usual = [user("Both?"), said("Wait.", "Look.", ["Oslo", "Rome"]), result("Cold"), result("Warm"), said("Mixed.")]
    assert masker("qwen3")(row) == masker("qwen3")({"messages": usual})
    assert not masker("qwen3").encode(row).warnings


def test_a_call_that_is_broken_json_is_not_said_to_lack_a_name(masker):
    broken = said([{"type": "tool_call", "value": '{"name": "weather", "argu'}])
    assert masker("qwen3").encode({"messages": [user("?"), broken]}).fault.cause == "a tool call has no name"
