"""Turns one row into documents: token ids with a loss mask.

The mask follows one rule for any chat template. An answer's context is the prompt that an engine would render for
it, and its supervised tokens are what the target would generate after that prompt. For a user's "Hi" and the answer
"Hello.", a small template might give:

    the prompt            <user>Hi<end><assistant>
    with the answer       <user>Hi<end><assistant>Hello.<end>
    so the completion is                          Hello.<end>

A conversation goes through these steps, each in the module of that name:

1. `shapes` reads the row, in whichever layout it has, as messages.
2. `adapt` rewrites the messages that the `template` cannot express.
3. `turns` chooses the answers to learn.
4. `answers` renders the text and marks where each answer lies in it, with `completions` to say what to mark.
5. `masks` tokenises the text and turns the marked characters into a mask.

Token rows, plain text and answers that come with a server's token ids (`served_ids`) need fewer steps.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dflash_extract.chat.adapt import Remark, adapt_messages
from dflash_extract.chat.answers import CharSpan, MarkedText, mark_answers
from dflash_extract.chat.masks import tokenise, tokenise_unmarked
from dflash_extract.chat.served_ids import documents_from_served_ids
from dflash_extract.chat.shapes import Conversation, Shape, recognise
from dflash_extract.chat.special_tokens import SpecialTokens
from dflash_extract.chat.template_cache import TemplateCache
from dflash_extract.chat.tokens import Tokens, require_in_vocabulary
from dflash_extract.chat.turns import choose_answers
from dflash_extract.inputs.rows import InputRow, Unusable
from dflash_extract.settings import DataSettings
from dflash_extract.target.pretrained import PretrainedTarget


@dataclass
class Encoded:
    """What became of one row: its documents, or the fault that makes it unusable."""

    row: InputRow  # without its content, which a worker process need not send back
    documents: list[Tokens] = field(default_factory=list)
    sampling: dict[str, Any] | None = None  # how the answers were generated, if the row says
    remarks: set[str] = field(default_factory=set)  # the changes that the user is told of
    fault: Unusable | None = None


class Encoder:
    """Encodes rows for one target. A fault of a row is returned; one that would hit every row is raised."""

    def __init__(self, pretrained: PretrainedTarget, settings: DataSettings, max_length: int) -> None:
        self.pretrained = pretrained
        self.settings = settings
        self.max_length = max_length
        self._special = SpecialTokens(pretrained)
        self._templates = TemplateCache(pretrained, settings, self._special)

    def documents(self, row: InputRow) -> Encoded:
        """Encode a row for training, as documents of at most `max_length` tokens."""
        result = Encoded(replace(row, content=""))
        remark = result.remarks.add
        try:
            fields = row.fields()
            result.sampling = _sampling_record(fields)
            shape = recognise(fields, self.settings)
            uncut = self._uncut_documents(shape, remark)
            result.documents = self._cut_to_length(uncut, remark)
        except Unusable as fault:
            result.fault = fault
        return result

    def prompt(self, row: InputRow) -> Encoded:
        """Encode a row for `generate`, as one unsupervised document that the target is to answer."""
        result = Encoded(replace(row, content=""))
        remark = result.remarks.add
        try:
            shape = recognise(row.fields(), self.settings)
            ids = self._prompt_ids(shape, remark)
            if len(ids) == 0:
                raise Unusable("the prompt is empty", "give it unsupervised tokens to answer")
            if len(ids) >= self.max_length:
                raise Unusable(f"the prompt fills the target's {self.max_length:,} positions", "shorten it")
            result.documents = [self._checked_document(ids, np.zeros(len(ids), bool), remark)]
        except Unusable as fault:
            result.fault = fault
        return result

    def _uncut_documents(self, shape: Shape, remark: Remark) -> list[Tokens]:
        if isinstance(shape, Tokens):
            return [shape]
        if isinstance(shape, str):
            ids = self._ids(self._special.with_bos(shape))
            return [Tokens(ids, mask=np.arange(len(ids)) > 0)]  # nothing predicts the first token
        if self._skips_template(shape):
            return self._tokenise([self._marked_pair(shape)])
        return self._conversation_documents(shape, remark)

    def _conversation_documents(self, conversation: Conversation, remark: Remark) -> list[Tokens]:
        """Run steps 2 to 5 of the list at the top of this module."""
        completions = self._templates.completions_for(conversation)
        template = completions.template
        tools = conversation.tools
        if any(self._special.occur_in(message.content) for message in conversation.messages):
            remark("a special token's text in a message, read as that token as an engine would")
        if tools and not template.can.tools:
            remark("the list of tools left out, since the template does not write it")

        messages = adapt_messages(conversation.messages, template, remark)
        chosen = choose_answers(messages, template, self.max_length, remark)

        documents: list[Tokens] = []
        for turn, answer in chosen.regenerated.items():
            branch = [*messages[:turn], answer]
            documents += self._tokenise(mark_answers(branch, [turn], tools, completions, remark))
        documents += self._tokenise(mark_answers(messages, chosen.in_place, tools, completions, remark))

        def render_prompt(turn: int) -> np.ndarray:
            return self._ids(template.render(messages[:turn], tools, prompt=True))

        return documents + documents_from_served_ids(chosen.with_ids, render_prompt, self.pretrained)

    def _cut_to_length(self, uncut: list[Tokens], remark: Remark) -> list[Tokens]:
        """Cut the documents at `max_length`, and drop those that are left with no supervised token."""
        is_too_long = any(len(document.ids) > self.max_length for document in uncut)
        # The end of a very long text is never tokenised, so its empty mask does not prove that it has no answer.
        if not is_too_long and not any(document.mask.any() for document in uncut):
            raise Unusable("no supervised token", "give rows with answers, which `dflash-extract generate` writes")

        kept = []
        for document in uncut:
            mask = document.mask[: self.max_length]
            if mask.any():
                kept.append(self._checked_document(document.ids[: self.max_length], mask, remark))
        if not kept:
            remark(f"left out for having no supervised token within --max-length {self.max_length}")
        elif is_too_long:
            remark(f"cut at --max-length {self.max_length}")
        return kept

    def _checked_document(self, ids: np.ndarray, mask: np.ndarray, remark: Remark) -> Tokens:
        """Check the ids against the target, and narrow them to the int32 that a store holds."""
        require_in_vocabulary(ids, self.pretrained.vocab_size)
        bos_id = getattr(self.pretrained.text_config, "bos_token_id", None)
        if len(ids) > 1 and ids[0] == ids[1] == bos_id:
            remark("two BOS tokens at the start, which an engine's prompt would not have")
        return Tokens(ids.astype("<i4"), mask)

    def _prompt_ids(self, shape: Shape, remark: Remark) -> np.ndarray:
        if isinstance(shape, Tokens):
            if not shape.mask.any():
                return shape.ids
            first_supervised = shape.mask.argmax()
            return shape.ids[:first_supervised]
        if isinstance(shape, str):
            raise Unusable("plain text, which has no prompt", "to answer it, pass --columns prompt=text")
        if self._skips_template(shape):
            prompt = shape.unanswered().messages[0].content
            return self._ids(self._special.with_bos(prompt))
        template = self._templates.completions_for(shape).template
        messages = adapt_messages(shape.unanswered().messages, template, remark)
        return self._ids(template.render(messages, shape.tools, prompt=True))

    def _skips_template(self, conversation: Conversation) -> bool:
        """A prompt and completion go without a template if the target has none, or if it was applied already."""
        if not conversation.is_pair:
            return False
        return self.pretrained.template is None or self._special.begin(conversation.messages[0].content)

    def _marked_pair(self, pair: Conversation) -> MarkedText:
        """Join a prompt and its completion without a template, and end the completion with a stop token."""
        prompt = self._special.with_bos(pair.messages[0].content)
        text = prompt
        for completion in pair.messages[1:]:  # there is one, or none
            text += self._special.with_stop(completion.content, prompt)
        return MarkedText(text, [CharSpan(len(prompt), len(text))])

    def _tokenise(self, texts: list[MarkedText]) -> list[Tokens]:
        return tokenise(texts, self.pretrained.tokenizer, self.max_length)

    def _ids(self, text: str) -> np.ndarray:
        return tokenise_unmarked(text, self.pretrained.tokenizer, self.max_length)


def _sampling_record(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Return the `sampling` column that `generate` writes, with any value that JSON cannot hold turned into text."""
    sampling = fields.get("sampling")
    if not isinstance(sampling, dict):
        return None
    return json.loads(json.dumps(sampling, default=str))
