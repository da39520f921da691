"""Which tokens of a conversation are supervised, on small templates that each show one case."""

import pytest
import transformers

from dflash_extract.inputs.records import Unusable
from dflash_shared import DFlashError
from support.helpers import REAL_MODEL, TEMPLATE, chat, make_target
from support.templates import Masker, answers, said, user

HEADER = "<|turn|>user\nq<|end|>\n<|turn|>assistant\n"
PLAIN = [HEADER + "⟦a<|end|>⟧"]


@pytest.fixture(scope="module")
def masker(target):
    return Masker(target)


def with_template(target, folder, text):
    (folder / "template.jinja").write_text(text)
    return Masker(target, chat_template=folder / "template.jinja")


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
    assert "special token" in masker.encode(row).warnings.pop()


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


def test_an_empty_list_of_token_ids_means_none_also_where_a_table_holds_it_as_text(masker):
    for empty in ([], "[]"):
        assert masker({"messages": [user("q"), said("yes") | {"token_ids": empty}]}) == masker(chat("q", "yes"))


def test_a_cut_keeps_the_answers_before_it_and_says_when_none_is_left(target):
    short = Masker(target, max_length=len(HEADER) - 18)
    assert short(chat("q", "abc", "r", "d")) == [HEADER + "⟦ab⟧"]
    encoded = short.encode(chat("a long question", "a"))
    assert not encoded.documents and "raise --max-length" in encoded.fault.explained
