"""Rows whose `text` is a chat that was rendered already, and pairs whose prompt is."""

import functools
import re

import pytest

from dflash_extract.inputs.rows import InputRow, Unusable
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
    encoded = masker("qwen2_5").encoder.prompt(InputRow("chats.jsonl", 1, {"text": PROMPT + "Sphagnum.<|im_end|>"}))
    assert masker("qwen2_5").pretrained.tokenizer.decode(encoded.documents[0].ids) == PROMPT


@pytest.mark.parametrize(
    ("text", "is_remarked_on"),
    [
        ("The user asks, and the assistant answers.<|im_end|>", False),
        (f"A prompt looks like this:\n{PROMPT}and so on.", True),
        ("[INST] Name a moss. [/INST] Sphagnum.", True),
    ],
)
def test_other_text_is_learned_whole(masker, text, is_remarked_on):
    encoded = masker("qwen2_5").encode({"text": text})
    assert encoded.documents[0].mask[1:].all()
    assert bool(encoded.remarks) == is_remarked_on


def test_a_pair_with_a_rendered_prompt_keeps_its_cut_and_its_reasoning(masker):
    def learned(prompt, **answer):
        return answers(masker("qwen3")({"prompt": prompt, "completion": [{"role": "assistant"} | answer]}))

    assert learned(PROMPT, content="Sph", finish_reason="length") == ["Sph"]
    assert learned(PROMPT + "<think>\n", content="a", reasoning="Hm.") == ["Hm.\n</think>\n\na<|im_end|>"]
    with pytest.raises(Unusable, match="no supervised token"):
        learned(PROMPT, content="a", weight=0)
