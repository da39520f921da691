"""A template's limits of time and size, and that within them it renders as in transformers."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from dflash_extract.chat import sandbox
from dflash_shared import DFlashError
from support.helpers import TEMPLATE, chat
from support.templates import CONVERSATIONS, Masker, text_of

ENDLESS = [
    "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
    "{% set s = 'x' * 100000 %}{% for a in s %}{% for b in s if not b %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
]
HUGE = [
    "{{ 'x' * 10 ** 12 }}",
    "{{ [0] * 10 ** 12 }}",
    "{{ 9 ** (9 ** 12) }}",
    "{{ 'x'.ljust(10 ** 12) }}",
    "{{ 'x' | center(1000000000000) }}",
    "{{ ('x' * 900000) | replace('x', 'y' * 900000) }}",
    "{{ range(100000) | join('x' * 900000) }}",
    "{% set n = namespace(s='x') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    "{% set n = namespace(s='x') %}{% for _ in range(60) %}{% set n.s %}{{ n.s }}{{ n.s }}{% endset %}{% endfor %}",
    "{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('x') }}",
    "{% for i in range(100000) %}{{ 'x' * 900000 }}{% endfor %}",
]


@pytest.mark.parametrize("text", ENDLESS)
def test_a_template_that_does_not_end_is_stopped(text, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 0.02)
    with pytest.raises(sandbox.Overrun, match="takes more than"):
        sandbox.render(text, {"messages": []})


@pytest.mark.parametrize("text", HUGE)
def test_a_huge_value_is_refused(text):
    with pytest.raises(sandbox.Overrun, match="builds more than"):
        sandbox.render(text, {"messages": []})


def test_a_huge_range_is_refused():
    with pytest.raises(sandbox.Overrun, match="loops over more than"):
        sandbox.render("{% for i in range(10 ** 12) %}{% endfor %}", {"messages": []})


def test_the_size_limit_grows_with_the_row():
    content = "a b " * sandbox.CHARACTERS
    text = "{% set s = messages[0].replace(' ', '__') %}{{ s }}{{ s | tojson }}"
    assert len(sandbox.render(text, {"messages": [content]})) == 3 * len(content) + 2


def test_an_overrun_names_the_template_and_the_row(target, tmp_path):
    file = tmp_path / "greedy.jinja"
    file.write_text("{% if messages[0].content == 'more' %}" + HUGE[0] + "{% endif %}" + TEMPLATE)
    masker = Masker(target, chat_template=file)
    assert masker(chat("q", "a"))
    with pytest.raises(DFlashError, match=r"chats.jsonl line 7: --chat-template \S+greedy.jinja builds more than"):
        masker(chat("more", "a"))


def test_a_template_that_recurses_for_ever_is_named_with_the_row(target, tmp_path):
    file = tmp_path / "deep.jinja"
    file.write_text("{% macro f(m) %}{{ f(m) }}{% endmacro %}{{ f(messages) }}")
    with pytest.raises(DFlashError, match=r"chats.jsonl line 7: --chat-template \S+deep.jinja calls itself"):
        Masker(target, chat_template=file)(chat("q", "a"))


def test_a_template_cannot_change_the_rows_lists():
    variables = {"messages": ["a"]}
    assert sandbox.render("{{ messages.pop() }}", variables) == "a"
    assert variables == {"messages": ["a"]}


@pytest.mark.parametrize("name", ["qwen3_6", "qwen3_training", "gemma4_v10", "llama3_1", "glm4_7"])
def test_a_real_template_renders_as_in_transformers(name):
    row = CONVERSATIONS["tools and reasoning"]
    variables = {"tools": row["tools"], "add_generation_prompt": True, "bos_token": "<s>"}
    (expected,), _ = render_jinja_template([row["messages"]], chat_template=text_of(name), **variables)
    assert sandbox.render(text_of(name), variables | {"messages": row["messages"]}) == expected
