import itertools
from pathlib import Path

import pytest

from dflash_extract.chat import supervised_tokens
from dflash_extract.checkpoint import Checkpoint
from dflash_extract.rows import Row
from dflash_extract.settings import TargetSettings
from dflash_shared import DFlashError
from helpers import REAL_MODEL, TEMPLATE, chat


def marked(model, row, template=None):
    """Each document as text, with its supervised spans in brackets."""
    checkpoint = Checkpoint(TargetSettings(model=str(model), data="unused", chat_template=template))
    texts = []
    for tokens, mask in supervised_tokens(Row(Path("chats.jsonl"), 7, row), checkpoint):
        spans = itertools.groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1])
        decoded = [(on, checkpoint.tokenizer.decode([token for token, _ in span])) for on, span in spans]
        texts.append("".join(f"[{text}]" if on else text for on, text in decoded))
    return texts


def template_file(folder, text):
    (folder / "template.jinja").write_text(text)
    return folder / "template.jinja"


def test_a_real_template_supervises_each_answer_through_its_end_token():
    (text,) = marked(REAL_MODEL, chat("Say yes", "yes", "Again", "Café ☕ yes", "Unanswered"))
    assert text.endswith(
        "<|im_start|>user\nSay yes<|im_end|>\n<|im_start|>assistant\n[yes<|im_end|>]\n"
        "<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n[Café ☕ yes<|im_end|>]\n"
    )
    assert text.count("[") == 2


def test_an_end_token_inside_an_answer_does_not_end_it(target):
    assert marked(target, chat("q", "a<|end|>b")) == ["<|turn|>user\nq<|end|>\n<|turn|>assistant\n[a<|end|>b<|end|>]\n"]


def test_a_template_that_rewrites_history_gives_a_document_for_each_context(target, tmp_path):
    forgetful = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('~')[-1]")
    assert marked(target, chat("q", "hm~a", "r", "so~b"), template_file(tmp_path, forgetful)) == [
        "<|turn|>user\nq<|end|>\n<|turn|>assistant\n[hm~a<|end|>]\n",
        "<|turn|>user\nq<|end|>\n<|turn|>assistant\na<|end|>\n<|turn|>user\nr<|end|>\n<|turn|>assistant\n[so~b<|end|>]\n",
    ]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (TEMPLATE.replace("assistant\n", "assistant\nthink:"), "without its own generation prompt"),
        ("{{ raise_exception('roles must alternate') }}" + TEMPLATE, "roles must alternate"),
        ("{% for %}" + TEMPLATE, "cannot render"),
    ],
)
def test_a_template_that_gives_no_sure_mask_is_an_error(target, template, words, tmp_path):
    with pytest.raises(DFlashError, match=f"chats.jsonl line 7: .*{words}"):
        marked(target, chat("q", "a"), template_file(tmp_path, template))
