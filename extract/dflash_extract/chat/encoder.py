"""One row to its documents: token ids with a loss mask."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from dflash_extract.chat.adapt import Remark, adapted, adapted_message
from dflash_extract.chat.answers import Marked, marked_texts
from dflash_extract.chat.completions import Completions
from dflash_extract.chat.masks import tokenise
from dflash_extract.chat.messages import Message
from dflash_extract.chat.shapes import Conversation, Tokens, recognise, whole_numbers
from dflash_extract.chat.template import Template
from dflash_extract.inputs.rows import InputRow, Unusable
from dflash_extract.settings import DataSettings
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.errors import DFlashError

_RESERVED = {"messages", "tools", "conversations", "chat_template", "add_generation_prompt", "continue_final_message"}
_MOST_TEMPLATES = 256
_MANY_MESSAGES = 32


@dataclass
class Encoded:
    row: InputRow
    documents: list[Tokens] = field(default_factory=list)
    sampling: dict[str, Any] | None = None
    remarks: set[str] = field(default_factory=set)
    fault: Unusable | None = None


class Encoder:
    def __init__(self, pretrained: PretrainedTarget, settings: DataSettings, max_length: int) -> None:
        self._pretrained = pretrained
        self._settings = settings
        self._max_length = max_length
        self._completions: dict[str, Completions] = {}

    def documents(self, row: InputRow) -> Encoded:
        """Cut at the greatest length. One of which nothing supervised is left is dropped."""
        result = Encoded(replace(row, content=""))
        try:
            fields = row.fields()
            sampling = fields.get("sampling")
            result.sampling = json.loads(json.dumps(sampling, default=str)) if isinstance(sampling, dict) else None
            whole = list(self._whole(recognise(fields, self._settings), result.remarks.add))
            if not any(each.mask.any() or len(each.ids) > self._max_length for each in whole):
                raise Unusable("no supervised token", "give rows with answers, which `dflash-extract generate` writes")
            kept = [Tokens(each.ids[: self._max_length], each.mask[: self._max_length]) for each in whole]
            result.documents = [self._checked(each, result.remarks.add) for each in kept if each.mask.any()]
            if not result.documents:
                result.remarks.add(f"left out for having no supervised token within --max-length {self._max_length}")
            elif any(len(each.ids) > self._max_length for each in whole):
                result.remarks.add(f"cut at --max-length {self._max_length}")
        except Unusable as fault:
            result.fault = fault
        return result

    def prompt(self, row: InputRow) -> Encoded:
        """One document with nothing supervised: what the target is to answer."""
        result = Encoded(replace(row, content=""))
        try:
            shape = recognise(row.fields(), self._settings)
            if isinstance(shape, Tokens):
                ids = shape.ids[: shape.mask.argmax()] if shape.mask.any() else shape.ids
            elif isinstance(shape, str):
                raise Unusable("plain text, which has no prompt", "to answer it, pass --columns prompt=text")
            elif self._is_raw(shape):
                ids = self._tokenised(Marked(self._begun(shape.unanswered().messages[0].content), [])).ids
            else:
                template = self._completions_for(shape).template
                messages = adapted(shape.unanswered().messages, template, result.remarks.add)
                ids = self._ids(template.render(messages, shape.tools, prompt=True))
            if not len(ids):
                raise Unusable("the prompt is empty", "give it unsupervised tokens to answer")
            if len(ids) >= self._max_length:
                raise Unusable(f"the prompt fills the target's {self._max_length:,} positions", "shorten it")
            result.documents = [self._checked(Tokens(ids, np.zeros(len(ids), bool)), result.remarks.add)]
        except Unusable as fault:
            result.fault = fault
        return result

    def _whole(self, shape: Conversation | Tokens | str, remark: Remark) -> Iterator[Tokens]:
        if isinstance(shape, Tokens):
            yield shape
        elif isinstance(shape, str):
            document = self._tokenised(Marked(self._begun(shape), []))
            yield Tokens(document.ids, np.arange(len(document.ids)) > 0)
        elif self._is_raw(shape):
            prompt = self._begun(shape.messages[0].content)
            # The token that ends the prompt's turns ends this one too.
            end = next((stop for stop in self._stops if stop in prompt[1:]), self._pretrained.tokenizer.eos_token or "")
            said = [each.content for each in shape.messages[1:]]
            text = prompt + "".join(s.rstrip() if s.rstrip().endswith(self._stops) else s + end for s in said)
            yield self._tokenised(Marked(text, [(len(prompt), len(text))]))
        else:
            yield from self._conversation(shape, remark)

    def _conversation(self, conversation: Conversation, remark: Remark) -> Iterator[Tokens]:
        completions, tools = self._completions_for(conversation), conversation.tools
        template = completions.template
        if any(self._special.search(each.content) for each in conversation.messages):
            remark("a special token's text in a message, read as that token as an engine would")
        messages = adapted(conversation.messages, template, remark)
        if tools and not template.can.tools:
            remark("the list of tools left out, since the template does not write it")
        turns, with_ids, words, beyond, is_long = [], [], 0, False, len(messages) > _MANY_MESSAGES
        for turn, message in enumerate(messages):
            own = adapted_message(message.regenerated, template, remark) if message.regenerated else message
            if beyond:
                break
            # A word is at least one token. An answer beyond the cut is the last that need be looked at.
            beyond = words > 2 * self._max_length and own.role == "assistant"
            words += 1 + len(message.split_inline().content.split()) if is_long else 0
            if not turn or own.role != "assistant" or not own.supervised:
                continue
            if own.served.token_ids:
                with_ids.append((turn, own))
            elif own.content.strip() or own.reasoning or own.calls:
                if own is message:
                    turns.append(turn)
                else:
                    yield from self._texts(marked_texts([*messages[:turn], own], [turn], tools, completions, remark))
        yield from self._texts(marked_texts(messages, turns, tools, completions, remark))
        yield from self._from_ids([(messages[:turn], own) for turn, own in with_ids], template, tools)

    def _texts(self, texts: list[Marked]) -> Iterator[Tokens]:
        return tokenise(texts, self._pretrained.tokenizer, self._max_length)

    def _from_ids(self, answers: list[tuple[list[Message], Message]], template: Template, tools: Any) -> list[Tokens]:
        """Answers as a server generated them. One joins the next where it is the start of that one's prompt."""
        documents: list[Tokens] = []
        for history, answer in answers:
            given, ids = answer.served.prompt_token_ids, whole_numbers(answer.served.token_ids, "token_ids")
            prompt = (
                whole_numbers(given, "prompt_token_ids")
                if given
                else self._ids(template.render(history, tools, prompt=True))
            )
            text = self._pretrained.tokenizer.decode(self._checked(Tokens(ids, ids), lambda _: None).ids)
            words = re.findall(r"\w+", answer.content)
            if words and max(words[:50], key=len) not in text:
                raise Unusable("token_ids that do not spell the answer", "give the --model that the server ran")
            mask = np.arange(len(prompt) + len(ids)) >= len(prompt)
            if documents and np.array_equal(documents[-1].ids, prompt[: len(documents[-1].ids)]):
                earlier = documents.pop().mask
                mask[: len(earlier)] = earlier
            documents.append(Tokens(np.concatenate([prompt, ids]), mask))
        return documents

    def _tokenised(self, marked: Marked) -> Tokens:
        return next(self._texts([marked]))

    def _ids(self, text: str) -> np.ndarray:
        return self._tokenised(Marked(text, [])).ids

    def _checked(self, document: Tokens, remark: Remark) -> Tokens:
        ids, size = document.ids, self._pretrained.vocab_size
        if ids.min() < 0 or ids.max() >= size:
            detail = f"{ids[(ids < 0) | (ids >= size)][0]} is not from 0 to {size - 1}"
            raise Unusable("a token id outside the vocabulary", "use the target's own tokenizer", detail)
        if len(ids) > 1 and ids[0] == ids[1] == getattr(self._pretrained.text_config, "bos_token_id", None):
            remark("two BOS tokens at the start, which an engine's prompt would not have")
        return Tokens(ids.astype("<i4"), document.mask)

    def _is_raw(self, conversation: Conversation) -> bool:
        """Whether a prompt and completion go without a template: there is none, or it was applied already."""
        if not conversation.is_pair:
            return False
        return self._pretrained.template is None or bool(self._special.match(conversation.messages[0].content))

    def _begun(self, text: str) -> str:
        return text if text.startswith(self._start) else self._start + text

    @cached_property
    def _start(self) -> str:
        """The BOS token's text, if the tokenizer begins plain text with it."""
        tokenizer = self._pretrained.tokenizer
        return tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        return tuple(filter(None, (self._pretrained.tokenizer.decode([token]) for token in self._pretrained.stop_ids)))

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = self._pretrained.tokenizer.added_tokens_decoder.values()
        return re.compile("|".join(re.escape(token.content) for token in added if token.special) or "(?!)")

    def _completions_for(self, conversation: Conversation) -> Completions:
        key = json.dumps([conversation.options, bool(conversation.tools)], sort_keys=True, default=str)
        if key not in self._completions:
            pretrained, tokenizer = self._pretrained, self._pretrained.tokenizer
            if pretrained.template is None:
                raise DFlashError(
                    f"{pretrained.name} has no chat template; pass --chat-template FILE or give token rows"
                )
            if reserved := _RESERVED & set(conversation.options):
                raise Unusable("a template option with a reserved name", "remove it", min(reserved))
            if len(self._completions) == _MOST_TEMPLATES:
                self._completions.clear()
            text = pretrained.template_for(conversation.tools)
            template = Template(text, tokenizer.special_tokens_map | conversation.options, pretrained.today)
            if failure := template.failure():
                if conversation.options != (self._settings.chat_template_kwargs or {}):
                    raise Unusable("the chat template refuses its options", "correct or remove them", failure)
                raise DFlashError(
                    f"the chat template cannot render even one message ({failure}); correct it or its options"
                )
            self._completions[key] = Completions(template, self._stops)
        return self._completions[key]
