"""Records whose `text` is a chat that was rendered already, and pairs whose prompt is."""

import functools
import re

import pytest

from dflash_extract.inputs.records import Record, Unusable
from support.helpers import chat
from support.templates import CONVERSATIONS, Masker, answers, model_with

QUESTION = "<|im_start|>user\nName a moss.<|im_end|>\n"
PROMPT = QUESTION + "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def masker(tmp_path_factory):
    return functools.cache(lambda name: Masker(model_with(name, tmp_path_factory.mktemp(name))))


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma4_v10", "deepseekv3_v5", "mistral_medium_3_5"])
@pytest.mark.parametrize("kind", ["plain", "system", "tools"])
def test_a_rendered_chat_learns_what_its_messages_do(masker, name, kind):
    row = CONVERSATIONS[kind]
    documents = masker(name)(row)
    text = re.sub("[⟦⟧]", "", documents[-1])
    assert answers(masker(name)({"text": text + "\n"})) == answers(documents)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4_7"])
def test_a_rendered_chat_learns_every_answer_and_nothing_else_where_history_is_rewritten(masker, name):
    row = CONVERSATIONS["tools"]
    text = masker(name).pretrained.tokenizer.apply_chat_template(row["messages"], tools=row["tools"], tokenize=False)
    spans = answers(masker(name)({"text": text}))
    assert [re.findall(r"Oslo\??|Cold\.?|Ta\b|Bye\.", span) for span in spans] == [["Oslo"], ["Cold."], ["Bye."]]


def test_a_rendered_answer_may_be_cut_off_but_not_missing(masker):
    assert masker("qwen2_5")({"text": PROMPT + "Sphag"}) == [PROMPT + "⟦Sphag⟧"]
    with pytest.raises(Unusable, match="no supervised token"):
        masker("qwen2_5")({"text": QUESTION})


def test_the_prompt_of_a_rendered_chat_ends_before_its_last_answer(masker):
    record = Record("chats.jsonl", 1, {"text": PROMPT + "Sphagnum.<|im_end|>"})
    encoded = masker("qwen2_5").encoder.documents(record, as_prompt=True)
    assert masker("qwen2_5").pretrained.tokenizer.decode(encoded.documents[0].ids) == PROMPT


@pytest.mark.parametrize(
    ("text", "is_warned_of"),
    [
        ("The user asks, and the assistant answers.<|im_end|>", False),
        (f"A prompt looks like this:\n{PROMPT}and so on.", True),
        ("[INST] Name a moss. [/INST] Sphagnum.", True),
    ],
)
def test_other_text_is_supervised_in_full(masker, text, is_warned_of):
    encoded = masker("qwen2_5").encode({"text": text})
    assert encoded.documents[0].mask[1:].all()
    assert bool(encoded.warnings) == is_warned_of


def test_a_pair_with_a_rendered_prompt_keeps_its_cut_and_its_reasoning(masker):
    def learned(prompt, **answer):
        return answers(masker("qwen3")({"prompt": prompt, "completion": [{"role": "assistant"} | answer]}))

    assert learned(PROMPT, content="Sph", finish_reason="length") == ["Sph"]
    assert learned(PROMPT + "<think>\n", content="a", reasoning="Hm.") == ["Hm.\n</think>\n\na<|im_end|>"]
    with pytest.raises(Unusable, match="no supervised token"):
        learned(PROMPT, content="a", weight=0)


def test_a_rendered_question_without_an_answer_is_named(masker):
    answered = PROMPT + "Sphagnum.<|im_end|>\n"
    assert not masker("qwen2_5").encode({"text": answered}).warnings
    for end in (QUESTION, PROMPT):
        assert masker("qwen2_5")({"text": answered + end}) == [PROMPT + "⟦Sphagnum.<|im_end|>⟧"]
        assert masker("qwen2_5").encode({"text": answered + end}).warnings == {
            "messages after the last answer left out"
        }


def test_a_question_that_is_rendered_within_its_message_has_its_markup_once(masker):
    assert masker("qwen2_5")(chat(PROMPT, "a")) == masker("qwen2_5")(chat("Name a moss.", "a"))


def _masker_with(target, folder, call, result):
    (folder / "t.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'tool' %}" + result + "{% else %}"
        "{% if loop.first or loop.previtem.role != 'tool' or '<' in " + repr(result) + " %}<{{ m.role }}>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}" + call + "{{ c.function.name }}"
        "{{ c.function.arguments | tojson }}{% endfor %}<end>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )  # fmt: skip
    return Masker(target, chat_template=folder / "t.jinja")


def test_a_call_under_a_header_of_its_own_belongs_to_the_answer(target, tmp_path):
    masker = _masker_with(target, tmp_path, call="<end><call>", result="<result>{{ m.content }}<end>")
    text = "<user>q<end><assistant>Wait.<end><call>f{}<end><result>r<end><assistant>a<end>"
    assert answers(masker({"text": text})) == ["Wait.<end><call>f{}<end>", "a<end>"]


def test_an_answer_that_no_markup_parts_from_a_result_is_named(target, tmp_path):
    masker = _masker_with(target, tmp_path, call="<call>", result="({{ m.content }})")
    assert not masker.encode({"text": "<user>q<end><assistant>a<end>" * 2}).warnings
    (remark,) = masker.encode({"text": "<user>q<end><assistant><call>f{}<end>(r)a<end>"}).warnings
    assert "answers to tool results left unsupervised" in remark
