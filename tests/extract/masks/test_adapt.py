"""Calls, reasoning and markup under templates that each have one habit of a real one."""

import functools
import random
import re

import pytest

from support.templates import TOOLS, Masker, answers, model_with, result, said, user

NAMED = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
BY_ID = NAMED.replace("c.function.name", "c.id")
THOUGHT_BESIDE_CALLS = "<think>{{ m.reasoning_content if m.tool_calls }}</think>{{ m.content }}" + NAMED
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[MUSE]' + p.thinking + '[/MUSE]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}" + NAMED
)
# How each template writes an answer, and what its generation prompt has after the header.
HABITS = {
    "by id": ("{{ m.content }}" + BY_ID, ""),
    "short ids": (
        "{{ m.content }}{% for c in m.tool_calls or [] if c.id | length != 9 %}{{ raise_exception('id') }}{% endfor %}"
        + NAMED,
        "",
    ),
    "arguments as text": (
        "{{ m.content }}" + NAMED.replace("c.function.arguments | tojson", "'' + c.function.arguments"),
        "",
    ),
    "arguments printed": ("{{ m.content }}" + NAMED.replace(" | tojson", ""), ""),
    "no arguments": ("{{ m.content }}" + NAMED.replace("{{ c.function.arguments | tojson }}", ""), ""),
    "null content": ("{% if m.content is none %}" + NAMED + "{% else %}{{ m.content }}{% endif %}", ""),
    "changes a list": ("{% set seen = [] %}{% set _ = seen.append(m.content) %}{{ seen.pop() }}" + NAMED, ""),
    "forgets, prompt opens": (THOUGHT_BESIDE_CALLS, "<think>"),
    "forgets, target opens": (THOUGHT_BESIDE_CALLS, ""),
    "forgets, own tags": (THOUGHT_BESIDE_CALLS.replace("think>", "muse>"), "<muse>"),
    "closed": (THOUGHT_BESIDE_CALLS, "<think></think>"),
    "strips": ("{{ m.content.split('</think>')[-1] }}" + NAMED, ""),
    "parts": (PARTS, ""),
    "marker": ("<reply>{{ m.content }}</reply>" + NAMED, "<plan></plan>"),
    "blocks": (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content.blocks %}"
        "{{ '<in>' + b.text + '<out>' if b.type == 'thoughts' else b.text }}{% endfor %}{% endif %}" + NAMED,
        "",
    ),
    "no calls": ("{{ m.content }}", ""),
}
OSLO = '<call>weather{"city": "Oslo"}<|end|>'


@pytest.fixture(scope="module")
def masker(target, tmp_path_factory):
    @functools.cache
    def make(habit):
        answer, prompt_end = HABITS[habit]
        file = tmp_path_factory.mktemp("habit") / "template.jinja"
        file.write_text(
            "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role == 'assistant' %}" + answer
            + "{% elif m.role == 'tool' %}{{ m.tool_call_id }}<result>{{ m.content }}</result>"
            + "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}"
            + "{% if add_generation_prompt %}<|turn|>assistant:" + prompt_end + "{% endif %}"
        )  # fmt: skip
        return Masker(target, chat_template=file)

    return make


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return functools.cache(lambda name: Masker(model_with(name, tmp_path_factory.mktemp(name))))


def rows_of(*messages):
    return {"messages": [user("q"), *messages]}


def with_id(message, call_id):
    return message | {"tool_calls": [call | {"id": call_id} for call in message["tool_calls"]]}


@pytest.mark.parametrize(
    "habit", ["short ids", "arguments as text", "arguments printed", "null content", "changes a list"]
)
@pytest.mark.parametrize("call_id", [None, "call_0123456789abcdef"])
def test_a_call_is_learned_however_the_template_wants_it(masker, habit, call_id):
    row = rows_of(with_id(said("", cities=["Oslo"]), call_id), result("Cold"), said("Cold."))
    assert answers(masker(habit)(row)) == [OSLO, "Cold.<|end|>"]


def test_where_only_the_id_is_written_it_names_the_function(masker):
    own = with_id(said("", cities=["Oslo"]), "functions.weather:7")
    foreign = with_id(said("", cities=["Rome"]), "call_1")
    row = rows_of(own, result("Cold"), foreign, result("Warm") | {"tool_call_id": "call_1"}, said("", cities=["Bern"]))
    (text,) = masker("by id")(row)
    ids = re.findall(r"functions\.weather:(\d)", text)
    assert ids == ["7", "7", "1", "1", "2"]  # each result has the id of its call
    assert len(answers([text])) == 3
    assert not masker("by id").encode(rows_of(own)).warnings


@pytest.mark.parametrize(
    ("habit", "expected"),
    [
        ("forgets, prompt opens", "<think>⟦No, 7 times 13.</think>No<|end|>⟧"),
        ("forgets, target opens", "⟦<think>No, 7 times 13.</think>No<|end|>⟧"),
        ("forgets, own tags", "<muse>⟦No, 7 times 13.</muse>No<|end|>⟧"),
        ("strips", "⟦<think>\nNo, 7 times 13.\n</think>\n\nNo<|end|>⟧"),
        ("parts", "⟦[MUSE]No, 7 times 13.[/MUSE]No<|end|>⟧"),
    ],
)
def test_reasoning_is_learned_in_the_targets_markup(masker, habit, expected):
    for answer in (said("No", "No, 7 times 13."), said("<think>No, 7 times 13.</think>No")):
        assert masker(habit)(rows_of(answer)) == ["<|turn|>user:q<|end|><|turn|>assistant:" + expected]
        assert not masker(habit).encode(rows_of(answer)).warnings


def test_forgotten_reasoning_is_in_no_later_prompt(masker):
    first, second = masker("forgets, prompt opens")(rows_of(said("a", "One."), user("r"), said("b", "Two.")))
    assert answers([first, second]) == ["One.</think>a<|end|>", "Two.</think>b<|end|>"]
    assert "<think></think>a" in second and "One." not in second


def test_a_marker_that_starts_an_answer_is_learned(masker):
    assert masker("marker")(rows_of(said("a")))[0].endswith("<plan></plan>⟦<reply>a</reply><|end|>⟧")


def causes_of_loss(habit):
    """The only kinds of text that a template may lose, and words of the warning that must then be made."""
    causes = {}
    if habit == "closed":
        causes["why"] = "generation prompt turns it off"
    elif not habit.startswith(("forgets", "strips", "parts")):
        causes["why"] = "reasoning left out, since the template does not write it"
    if habit == "no arguments":
        causes["city"] = "arguments left out"
    if habit == "null content":
        causes["aside"] = "text beside a tool call left out"
    if habit == "no calls":
        causes |= dict.fromkeys(["city", "aside", "plan"], "tool calls left unsupervised")
    elif "why" in causes:
        causes["plan"] = causes["why"]
    return causes


@pytest.mark.parametrize("habit", HABITS)
def test_any_text_of_an_answer_is_learned_once_or_its_loss_is_explained(masker, habit):
    generator = random.Random(habit)
    numbers = iter(range(1000, 10_000))

    def maybe(kind):
        return generator.choice(["", f"{kind}{next(numbers)}"])

    for _ in range(12):
        messages = []
        for _ in range(generator.randrange(1, 4)):
            messages.append(user("context"))
            for _ in range(generator.randrange(3)):
                cities = [f"city{next(numbers)}" for _ in range(generator.randrange(1, 3))]
                messages += [said(maybe("aside"), maybe("plan"), cities), *(result("context") for _ in cities)]
            messages.append(said(f"answer{next(numbers)}", maybe("why")))
        row = {"messages": messages}
        learned = "".join(answers(masker(habit)(row)))
        remarks = " ".join(masker(habit).encode(row).warnings)
        assert "context" not in learned
        for kind, number in re.findall(r"([a-z]+)(\d{4})", str(messages)):
            assert learned.count(kind + number) <= 1
            assert kind + number in learned or causes_of_loss(habit)[kind] in remarks


@pytest.mark.parametrize("name", ["deepseekv3_v2", "deepseekv3_v3", "deepseekv3_v4", "deepseekv3_v5"])
def test_deepseeks_calls_are_learned_through_the_stop_token(real, name):
    for cities in (["Oslo"], ["Oslo", "Rome"]):
        row = rows_of(said("", cities=cities), *(result("Cold") for _ in cities), said("Cold.")) | {"tools": TOOLS}
        call, answer = answers(real(name)(row))
        assert re.findall(r'\{"city": "(\w+)"\}', call) == cities
        assert call.endswith("calls▁end\uff5c><\uff5cend▁of▁sentence\uff5c>") and call.count("end▁of▁sentence") == 1
        assert answer.startswith("Cold.")


def test_a_servers_ids_are_learned_whatever_the_template_cannot_write(masker):
    tokenizer = masker("no calls").pretrained.tokenizer
    generated = tokenizer.encode("Hm. <call>weather<|end|>", add_special_tokens=False)
    call = said("", "Hm.", ["Oslo", "Rome"]) | {"token_ids": generated}
    assert answers(masker("no calls")(rows_of(call))) == ["Hm. <call>weather<|end|>"]
    encoded = masker("no calls").encode(rows_of(call | {"prompt_token_ids": [7, 8]}))
    assert [document.ids.tolist() for document in encoded.documents] == [[7, 8, *generated]]
    assert not encoded.warnings


def test_a_servers_ids_survive_the_joining_of_turns(real):
    tokenizer = real("gemma3").pretrained.tokenizer
    served = said("yes") | {"token_ids": tokenizer.encode("yes<end_of_turn>", add_special_tokens=False)}
    assert answers(real("gemma3")(rows_of(said("well") | {"weight": 0}, served))) == ["yes<end_of_turn>"]


CALL_TEXT = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("turn", "doubled"),
    [
        (0, user("<|im_start|>user\nq<|im_end|>")),
        (1, said(f"Wait.\n{CALL_TEXT}", "Hm.", ["Oslo"])),
        (1, said("<think>\nHm.\n</think>\n\nWait.", "Hm.", ["Oslo"])),
        (1, said("Wait.", "<think>Hm.</think>", ["Oslo"])),
        (2, result("<tool_response>\n9\n</tool_response>")),
        (2, result("<tool_response>9</tool_response>\n")),
        (3, said("Nine.<|im_end|>\n")),
    ],
)
def test_markup_that_the_template_writes_too_stands_once(real, turn, doubled):
    clean = [user("q"), said("Wait.", "Hm.", ["Oslo"]), result("9"), said("Nine.")]
    row = {"messages": [*clean[:turn], doubled, *clean[turn + 1 :]]}
    assert real("qwen3")(row) == real("qwen3")({"messages": clean})
    assert real("qwen3").encode(row).warnings == {"markup in a message removed, since the template writes it too"}
    assert not real("qwen3").encode({"messages": clean}).warnings


@pytest.mark.parametrize("text", ["<b>bold</b>", "[1, 2]", "<tool_response>a</tool_response>"])
def test_markup_that_the_template_does_not_write_there_is_kept(real, text):
    assert answers(real("qwen3")(rows_of(said(text))))[0].endswith(f"\n{text}<|im_end|>")


@pytest.mark.parametrize(
    ("call", "end"),
    [
        (said("", cities=["Oslo"]), '{"city": "Oslo"}}\n</tool_call>'),
        (said("") | {"tool_calls": [{"name": "weather", "arguments": '{"city": "Os'}]}, '{"city": "Os'),
    ],
)
def test_a_call_that_was_cut_is_learned_without_an_end_of_turn(real, call, end):
    (answer,) = answers(real("qwen3")(rows_of(call | {"finish_reason": "length"})))
    assert answer.endswith(end)


@pytest.mark.parametrize(
    ("messages", "warning"),
    [
        ([user("q") | {"name": "Ann"}, said("a")], "a speaker's name left out"),
        ([user("q"), said("a"), user("Thanks.")], "messages after the last answer left out"),
    ],
)
def test_text_that_is_lost_is_warned_of(real, messages, warning):
    (made,) = real("qwen3").encode({"messages": messages, "tools": TOOLS}).warnings
    assert made.startswith(warning)


def test_reasoning_reaches_a_template_that_takes_it_as_a_block(masker):
    row = {"messages": [user("?"), said("", "Look.", ["Oslo"]), result("Cold"), said("Cold.", "Tell.")]}
    assert answers(masker("blocks")(row)) == ["<in>Look.<out>" + OSLO, "<in>Tell.<out>Cold.<|end|>"]
    assert not masker("blocks").encode(row).warnings


def test_a_template_that_takes_calls_as_code_writes_them_as_its_sibling_does(tmp_path):
    row = {"messages": [user("?"), said("", cities=["Oslo", "Rome"]), result("Cold"), said("Cold.")], "tools": TOOLS}
    think = Masker(model_with("olmo3_think", tmp_path / "think"))
    instruct = Masker(model_with("olmo3_instruct", tmp_path / "instruct"))
    assert answers(think(row))[0].endswith(answers(instruct(row))[0])
    assert "Today's weather." in think(row)[-1] and "environment\nCold" in think(row)[-1]
    assert not think.encode(row).warnings
