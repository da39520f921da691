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

Token rows, plain text, chats that are `rendered` already and answers that come with a server's token ids
(`served_ids`) need fewer steps.
"""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from dflash_extract.chat.adapt import Remark, adapt_messages, remark_on_tools
from dflash_extract.chat.answers import CharSpan, MarkedText, mark_answers
from dflash_extract.chat.masks import tokenise, tokenise_unmarked
from dflash_extract.chat.messages import Message
from dflash_extract.chat.reading import unread
from dflash_extract.chat.reasoning import THINK
from dflash_extract.chat.rendered import looks_like_a_chat
from dflash_extract.chat.sandbox import Overrun
from dflash_extract.chat.served_ids import documents_from_served_ids
from dflash_extract.chat.shapes import Conversation, Shape, recognise
from dflash_extract.chat.special_tokens import SpecialTokens
from dflash_extract.chat.template import Template
from dflash_extract.chat.template_cache import TemplateCache
from dflash_extract.chat.tokens import Tokens, require_in_vocabulary
from dflash_extract.chat.turn_ends import TurnEnds
from dflash_extract.chat.turns import (
    UNANSWERED_END,
    choose_answers,
    is_to_learn,
    remark_on_unanswered_end,
    take_served_answers,
)
from dflash_extract.inputs.naming import source_of
from dflash_extract.inputs.rows import InputRow, Unusable, is_ignored
from dflash_extract.settings import DataSettings
from dflash_extract.target.info import placeholder_tokens
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError
from dflash_shared.storage.json_text import to_json


@dataclass
class Encoded:
    """What became of one row: its documents, or the fault that makes it unusable."""

    row: InputRow  # without its content, which a worker process need not send back
    documents: list[Tokens] = field(default_factory=list)
    source: str = ""  # its name
    opening: bytes = b""  # a digest that is the same for all rows of one conversation, if this is one
    sampling: dict[str, Any] | None = None  # how the answers were generated, if the row says
    remarks: set[str] = field(default_factory=set)  # the changes that the user is told of
    fault: Unusable | None = None
    conversation: Conversation | None = None  # for `generate`, which answers its follow-ups too


class Encoder:
    """Encodes rows for one target. A fault of a row is returned; one that would hit every row is raised."""

    def __init__(self, pretrained: PretrainedTarget, settings: DataSettings, max_length: int) -> None:
        self.pretrained = pretrained
        self.settings = settings
        self.max_length = max_length
        self.placeholders = placeholder_tokens(pretrained)
        self._special = SpecialTokens(pretrained)
        self._templates = TemplateCache(pretrained, settings, self._special)

    @property
    def turn_ends(self) -> TurnEnds:
        return self._templates.turn_ends

    def documents(self, row: InputRow) -> Encoded:
        """Encode a row for training, as documents of at most `max_length` tokens."""
        result = Encoded(replace(row, content=""))
        remark = result.remarks.add
        try:
            fields = row.fields()
            result.source = source_of(row, fields, self.settings, remark)
            result.sampling = _sampling_record(fields)
            shape = recognise(fields, self.settings, remark)
            uncut = self._uncut_documents(shape, remark)
            result.documents = self._cut_to_length(uncut, remark)
            result.opening = self._opening(shape, result.documents[0].ids)
        except Unusable as fault:
            result.fault = fault
        except Overrun as overrun:
            raise self._overrun_error(row, overrun) from None
        return result

    def prompt(self, row: InputRow) -> Encoded:
        """Encode a row for `generate`, as one unsupervised document that the target is to answer."""
        result = Encoded(replace(row, content=""))
        remark = result.remarks.add
        try:
            fields = row.fields()
            result.source = source_of(row, fields, self.settings, remark)
            shape = recognise(fields, self.settings, remark)
            result.documents = [self.prompt_document(shape, remark)]
            if isinstance(shape, Conversation):
                result.conversation = shape
        except Unusable as fault:
            result.fault = fault
        except Overrun as overrun:
            raise self._overrun_error(row, overrun) from None
        return result

    def prompt_document(self, shape: Shape, remark: Remark) -> Tokens:
        """Return the tokens that the target is to answer, or raise `Unusable`."""
        ids = self._prompt_ids(shape, remark)
        if len(ids) == 0:
            raise Unusable("the prompt is empty", "give it unsupervised tokens to answer")
        if len(ids) >= self.max_length:
            raise Unusable(f"the prompt fills the target's {self.max_length:,} positions", "shorten it")
        return self._checked_document(ids, np.zeros(len(ids), bool), remark)

    def require_no_placeholder(self, ids: np.ndarray) -> None:
        """Without its pixels or audio, a placeholder gives states that the target never has in serving."""
        for token, key in self.placeholders.items():
            if token in ids:
                cause = "an image, video or audio placeholder token without its input"
                raise Unusable(cause, "only text can be used", f"{token} is the target's {key}")

    def _opening(self, shape: Shape, ids: np.ndarray) -> bytes:
        """Later rows of a log may rewrite or mask the earlier answers, but they begin with the same question."""
        if isinstance(shape, Conversation):
            roles = [message.role for message in shape.messages]
            opening = shape.messages[: roles.index("user") + 1] if "user" in roles else shape.messages
            return hashlib.sha256(json.dumps([message.content for message in opening]).encode()).digest()
        if not self._answer_header:
            return b""
        question, header, _ = ids.tobytes().partition(self._answer_header)
        return hashlib.sha256(question).digest() if header else b""

    @cached_property
    def _answer_header(self) -> bytes:
        """The token ids that the template puts between a question and its answer, if there is a template."""
        chats = self._templates.rendered_chats if self.pretrained.template else None
        return self._ids(chats.answer_header).astype("<i4").tobytes() if chats else b""

    def _overrun_error(self, row: InputRow, overrun: Overrun) -> DFlashError:
        """An overrun stops the command, since each further row could cost as much."""
        cause = f"{self._templates.name} {overrun.excess} on this row"
        return DFlashError(f"{row.place}: {cause}; correct the template, or give another")

    def _uncut_documents(self, shape: Shape, remark: Remark) -> list[Tokens]:
        if isinstance(shape, Tokens):
            return [shape]
        if isinstance(shape, str):
            return self._text_documents(shape, remark)

        remark_on_unanswered_end(shape.messages, remark)
        served, messages = take_served_answers(shape.messages, self.max_length)
        context = replace(shape, messages=messages)

        def render_prompt(turn: int) -> np.ndarray:
            return self._ids(self._prompt_text(context, messages[:turn], remark))

        documents = documents_from_served_ids(served, render_prompt, self.pretrained, self.turn_ends) if served else []
        if served and not any(is_to_learn(message) for message in messages):
            return documents
        if self._skips_template(shape):
            return self._tokenise([self._marked_pair(shape, remark)])
        return self._conversation_documents(context, remark) + documents

    def _text_documents(self, text: str, remark: Remark) -> list[Tokens]:
        """Learn the answers of a chat that is rendered already, and all of any other text."""
        chat = self._as_rendered_chat(text, remark)
        if chat:
            return self._tokenise([chat])
        chats = self._templates.rendered_chats
        if looks_like_a_chat(text) or (chats and chats.occurs_in(text)):
            remark("text with chat markup learned whole, since it is not a chat in the template's own markup")
        ids = self._ids(self._special.with_bos(text))
        return [Tokens(ids, mask=np.arange(len(ids)) > 0)]  # nothing predicts the first token

    def _as_rendered_chat(self, text: str, remark: Remark) -> MarkedText | None:
        """Mark the answers in a text and end it with the last, or return None if it is not a chat."""
        chats = self._templates.rendered_chats
        answers = chats.find_answers(text) if chats else None
        if chats is None or answers is None:
            return None
        if chats.goes_on_after(text, answers):
            remark(UNANSWERED_END)
        if chats.misses_answers(text, answers):
            remark("answers to tool results left unsupervised, since no markup shows their start; give messages")
        whole = self._special.with_bos(text)
        shift = len(whole) - len(text)
        spans = [CharSpan(answer.start + shift, answer.end + shift) for answer in answers]
        return MarkedText(whole[: spans[-1].end] if spans else whole, spans)

    def _conversation_documents(self, conversation: Conversation, remark: Remark) -> list[Tokens]:
        """Run steps 2 to 5 of the list at the top of this module."""
        completions = self._templates.completions_for(conversation)
        template = completions.template
        tools = conversation.tools
        self._name_unread_options(conversation, template, remark)
        messages = adapt_messages(conversation.messages, template, remark)
        if any(self._special.occur_in(message.content) for message in messages):
            remark("a special token's text in a message, read as that token as an engine would")
        remark_on_tools(messages, tools, template, remark)
        chosen = choose_answers(messages, template, self.max_length, remark)

        documents: list[Tokens] = []
        for turn, answer in chosen.regenerated.items():
            branch = [*messages[:turn], answer]
            documents += self._tokenise(mark_answers(branch, [turn], tools, completions, remark))
        return documents + self._tokenise(mark_answers(messages, chosen.in_place, tools, completions, remark))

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
        limit, cure = f"--max-length {self.max_length}", "raise --max-length"
        if self.max_length == self.pretrained.max_positions:
            limit = f"the target's limit, max_position_embeddings {self.max_length}"
            cure = "that is the target's limit (max_position_embeddings), so shorten the prompt"
        if not kept:
            raise Unusable(f"no supervised token in the first {self.max_length:,} tokens", cure)
        if is_too_long:
            remark(f"cut at {limit}")
        return kept

    def _checked_document(self, ids: np.ndarray, mask: np.ndarray, remark: Remark) -> Tokens:
        """Check the ids against the target, and narrow them to the int32 that a store holds."""
        require_in_vocabulary(ids, self.pretrained.vocab_size)
        self.require_no_placeholder(ids)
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
        if isinstance(shape, Conversation):
            return self._ids(self._prompt_text(shape, shape.unanswered().messages, remark))
        chat = self._as_rendered_chat(shape, remark)
        if not chat or not chat.spans:
            raise Unusable("plain text, which has no prompt", "to answer it, pass --columns prompt=text")
        return self._ids(chat.text[: chat.spans[-1].start])

    def _prompt_text(self, conversation: Conversation, history: list[Message], remark: Remark) -> str:
        """Render the prompt that asks for an answer to `history`, which is the start of the conversation."""
        if self._skips_template(conversation):
            return self._special.with_bos(history[0].content)
        template = self._templates.completions_for(conversation).template
        self._name_unread_options(conversation, template, remark)
        messages = adapt_messages(history, template, remark)
        remark_on_tools(messages, conversation.tools, template, remark)
        return template.render(messages, conversation.tools, prompt=True)

    def _name_unread_options(self, conversation: Conversation, template: Template, remark: Remark) -> None:
        for name in map(str, conversation.options):
            paths = (name, f"chat_template_kwargs.{name}")
            if not template.reads(name) and not any(is_ignored(path, self.settings) for path in paths):
                remark(unread(name, f"template option {name!a:.80} not read, since the template has none of that name"))

    def _skips_template(self, conversation: Conversation) -> bool:
        """A prompt and completion go without a template if the target has none, or if it was applied already."""
        if not conversation.is_pair:
            return False
        return self.pretrained.template is None or self._special.begin(conversation.messages[0].content)

    def _marked_pair(self, pair: Conversation, remark: Remark) -> MarkedText:
        """Join a prompt and its completion without a template, and end the completion with a stop token."""
        prompt = self._special.with_bos(pair.messages[0].content)
        answer = pair.messages[-1]
        if len(pair.messages) == 1 or not answer.supervised:
            return MarkedText(prompt, [])

        completion = answer.content
        if answer.reasoning and THINK.is_open(prompt):
            is_cut_while_reasoning = answer.served.cut and not completion
            completion = answer.reasoning if is_cut_while_reasoning else answer.reasoning + THINK.closing + completion
        elif answer.reasoning:
            remark("reasoning left out, since no template is applied to the pair")
        if answer.calls or pair.tools:
            remark("tools and their calls left out, since no template is applied to the pair")
        if not answer.served.cut:
            completion = self._special.with_stop(completion, prompt)
        return MarkedText(prompt + completion, [CharSpan(len(prompt), len(prompt) + len(completion))])

    def _tokenise(self, texts: list[MarkedText]) -> list[Tokens]:
        return tokenise(texts, self.pretrained.tokenizer, self.max_length)

    def _ids(self, text: str) -> np.ndarray:
        return tokenise_unmarked(text, self.pretrained.tokenizer, self.max_length)


def _sampling_record(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Return the `sampling` column that `generate` writes, with any value that JSON cannot hold turned into text."""
    sampling = fields.get("sampling")
    if not isinstance(sampling, dict):
        return None
    return json.loads(to_json(sampling, default=str))
