"""A template's limits of time and memory, and that within them it renders as in transformers."""

import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import jinja2
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from dflash_extract.masks import rendering
from dflash_shared import DFlashError
from support.helpers import TEMPLATE, chat, extract, write_rows
from support.templates import CONVERSATIONS, Masker, text_of, user

ENDLESS = [
    "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
    "{% set s = 'x' * 100000 %}{% for a in s %}{% for b in s if not b %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{{ 9 ** (9 ** 12) }}" * 1000,  # Jinja works these out while it compiles
]
HUGE = [
    "{{ 'x' * 10 ** 12 }}",
    "{{ [0] * 10 ** 12 }}",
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
    monkeypatch.setattr(rendering, "CPU_SECONDS", 0.02)
    with pytest.raises(rendering.TemplateLimitError, match="takes more than"):
        rendering.render(text, {"messages": []})


@pytest.mark.parametrize("text", HUGE)
def test_a_huge_value_is_refused(text, monkeypatch):
    monkeypatch.setattr(rendering, "MEMORY_BYTES", 1 << 26)
    with pytest.raises(rendering.TemplateLimitError, match="builds more than"):
        rendering.render(text, {"messages": []})


def test_a_huge_range_is_refused(target, tmp_path):
    file = tmp_path / "long.jinja"
    file.write_text("{% for i in range(10 ** 12) %}{% endfor %}" + TEMPLATE)
    with pytest.raises(DFlashError, match=r"long.jinja cannot render even one message \(Range too big\)"):
        Masker(target, chat_template=file)(chat("q", "a"))


@pytest.mark.parametrize("text", ["fine", ENDLESS[0], HUGE[0], "{{ raise_exception('no') }}"])
def test_the_limits_end_with_the_render(text, monkeypatch):
    monkeypatch.setattr(rendering, "CPU_SECONDS", 0.02)
    before = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(DFlashError, jinja2.TemplateError):
        rendering.render(text, {"messages": []})
    assert resource.getrlimit(resource.RLIMIT_AS) == before
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_a_template_renders_on_another_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rendering.render, "{{ 1 + 1 }}", {"messages": []}).result() == "2"


def test_a_huge_output_is_refused():
    with pytest.raises(rendering.TemplateLimitError, match=r"builds more than its limit of \S+ characters"):
        rendering.render("{% for i in range(3) %}{{ 'x' * 900000 }}{% endfor %}", {"messages": []})


def test_the_size_limits_grow_with_the_record(monkeypatch):
    monkeypatch.setattr(rendering, "MEMORY_BYTES", 1 << 20)
    content = "a b " * rendering.OUTPUT_CHARACTERS
    text = "{% set s = messages[0].content.replace(' ', '__') %}{{ s }}{{ s | tojson }}"
    assert len(rendering.render(text, {"messages": [user(content)]})) == 3 * len(content) + 2


def test_an_exceeded_limit_names_the_record(target, tmp_path):
    file = tmp_path / "greedy.jinja"
    file.write_text("{% if messages[0].content == 'more' %}" + HUGE[0] + "{% endif %}" + TEMPLATE)
    masker = Masker(target, chat_template=file)
    assert masker(chat("q", "a"))
    with pytest.raises(DFlashError, match=r"chats.jsonl line 7: the chat template builds more than"):
        masker(chat("more", "a"))


@pytest.mark.parametrize("command", ["preview", "generate"])
@pytest.mark.parametrize(("start", "excess"), [(ENDLESS[0], "takes more"), ("{{ 'x' * 2 * 10 ** 9 }}", "builds more")])
def test_a_command_that_renders_in_its_own_process_is_stopped(target, command, start, excess, tmp_path, monkeypatch):
    monkeypatch.setattr(rendering, "CPU_SECONDS", 0.2)
    (tmp_path / "t.jinja").write_text(start + TEMPLATE)
    flags = {"data": write_rows(tmp_path / "d.jsonl", [chat("q", "a")]), "chat_template": tmp_path / "t.jinja"}
    if command == "generate":
        flags["out"] = tmp_path / "o.jsonl"
    assert excess in extract.refusal(command, model=target, **flags)


def test_a_template_that_recurses_for_ever_is_named(target, tmp_path):
    file = tmp_path / "deep.jinja"
    file.write_text("{% macro f(m) %}{{ f(m) }}{% endmacro %}{{ f(messages) }}")
    with pytest.raises(DFlashError, match=r"deep.jinja cannot render even one message \(maximum recursion"):
        Masker(target, chat_template=file)(chat("q", "a"))


def test_a_template_cannot_change_the_records_lists():
    variables = {"messages": [user("a")]}
    assert rendering.render("{{ messages.pop().content }}", variables) == "a"
    assert variables == {"messages": [user("a")]}


@pytest.mark.parametrize("name", ["qwen3_6", "qwen3_training", "gemma4_v10", "llama3_1", "glm4_7"])
def test_a_real_template_renders_as_in_transformers(name):
    row = CONVERSATIONS["tools and reasoning"]
    variables = {"tools": row["tools"], "add_generation_prompt": True, "bos_token": "<s>"}
    (expected,), _ = render_jinja_template([row["messages"]], chat_template=text_of(name), **variables)
    assert rendering.render(text_of(name), variables | {"messages": row["messages"]}) == expected
