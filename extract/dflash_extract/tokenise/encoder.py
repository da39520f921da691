"""Turns one record into documents: token ids with a loss mask.

- Token ids and a mask, as `generate` writes them, are used as they are. This is the recommended path.
- Messages with a server's token ids use those, since text often tokenises differently from how it was generated.
- Other messages are adapted to the chat template, rendered and masked (`masks.answers`).
- A prompt and a completion are treated as messages, or are joined if there is no template to apply.
- Plain text is supervised in full, unless it is a rendered chat (`masks.prerendered`).
"""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from dflash_extract.checkpoint.pretrained import PretrainedTarget, placeholder_tokens
from dflash_extract.conversations.columns import parse_record, source_of
from dflash_extract.conversations.fields import unread_warning
from dflash_extract.conversations.types import (
    Conversation,
    Message,
    Tokens,
    Tools,
    Warn,
    as_integers,
    images_of,
)
from dflash_extract.images import keys
from dflash_extract.images.files import read_image
from dflash_extract.inputs.records import Record, Unusable, is_ignored
from dflash_extract.masks import probes
from dflash_extract.masks.adapt import adapt_message, adapt_messages
from dflash_extract.masks.answers import MarkedText, mark_answers, tokenise
from dflash_extract.masks.prerendered import ANY_HEADER, UNANSWERED_END, ChatMarkup
from dflash_extract.masks.rendering import TemplateLimitError, variables_used
from dflash_extract.masks.special_tokens import SpecialTokens, TurnEnds
from dflash_extract.masks.template import THINK, Template
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError
from dflash_shared.storage.sealed import to_json

# transformers uses these names itself when it renders a template.
_RESERVED = {"messages", "tools", "conversations", "chat_template", "add_generation_prompt", "continue_final_message"}


@dataclass
class Encoded:
    """What became of one record: its documents, or the fault that makes it unusable."""

    record: Record  # without its content, which a worker process need not send back
    documents: list[Tokens] = field(default_factory=list)
    source: str = ""  # its name
    opening: bytes = b""  # a hash of the conversation's first messages, which all its records share
    sampling: dict[str, Any] | None = None  # how the answers were generated, if the record says
    warnings: set[str] = field(default_factory=set)  # about what was changed or not read
    fault: Unusable | None = None
    conversation: Conversation | None = None  # for `generate`, which answers its follow-ups too


class Encoder:
    """Encodes records for one target. A fault of one record is returned; one that would hit them all is raised."""

    def __init__(self, pretrained: PretrainedTarget, settings: DataSettings, max_length: int) -> None:
        self.pretrained = pretrained
        self.settings = settings
        self.max_length = max_length
        self.placeholders = placeholder_tokens(pretrained)
        self._special = SpecialTokens(pretrained)
        self._flag_options = settings.chat_template_kwargs or {}
        self._templates: dict[tuple[str, bool], Template] = {}

    def documents(self, record: Record, *, as_prompt: bool = False) -> Encoded:
        """Encode a record as documents of at most `max_length` tokens, or `as_prompt` as one to be answered."""
        result = Encoded(replace(record, content=""))
        warn = result.warnings.add
        if record.stored:
            self.pretrained.require_vocabulary_of(record.stored.target, record.file)
        try:
            fields = record.fields()
            result.source = source_of(record, fields, self.settings, warn)
            read = partial(self._read_image, record)
            example = parse_record(fields, self.settings, warn, read, self.pretrained.image_token_id)
            if isinstance(example, Tokens):
                example = self._with_images(example, example.images)
            if as_prompt:
                result.documents = [self.prompt_document(example, warn)]
                result.conversation = example if isinstance(example, Conversation) else None
                return result

            if record.stored:
                result.sampling = record.stored.sampling
            elif isinstance(fields.get("sampling"), dict):  # any value that JSON cannot hold becomes text
                result.sampling = json.loads(to_json(fields["sampling"], default=str))
            if isinstance(example, Conversation):
                documents = self._conversation_documents(example, warn)
            else:
                documents = self._text_documents(example, warn) if isinstance(example, str) else [example]
            if result.sampling and "model" in result.sampling and any(each.images for each in documents):
                kwargs = result.sampling.get("processor_kwargs") or {}
                if kwargs != (self.settings.processor_kwargs or {}):
                    cause = "answers to images under other --processor-kwargs"
                    raise Unusable(cause, "repeat those of `generate`", f"it had {to_json(kwargs):.100}")
            result.documents = self._truncate(documents, warn)

            # Later records of a log may rewrite or mask the earlier answers, but they begin with the same question.
            if isinstance(example, Conversation):
                roles = [message.role for message in example.messages]
                opening = example.messages[: roles.index("user") + 1] if "user" in roles else example.messages
                result.opening = hashlib.sha256(json.dumps([each.content for each in opening]).encode()).digest()
            elif self._answer_header:
                question, header, _ = result.documents[0].ids.tobytes().partition(self._answer_header)
                result.opening = hashlib.sha256(question).digest() if header else b""
        except Unusable as fault:
            result.fault = fault
        except TemplateLimitError as error:
            raise DFlashError(f"{record.place}: {error}") from None
        return result

    def _read_image(self, record: Record, reference: Any) -> str:
        _ = self.pretrained.processor  # a target without one is the first thing to know of
        return read_image(self.settings, record.folder, reference)

    def _with_images(self, document: Tokens, urls: Sequence[str]) -> Tokens:
        """Key a document whose images are the first few of these, and leave their tokens unsupervised."""
        if not urls:
            return document
        if document.ids.min() < 0:
            self._require_in_vocabulary(document.ids)
        ids, mask = self.pretrained.processor.keyed(document.ids, urls), document.mask.copy()
        for begin, end, _ in keys.images_in(ids):
            mask[begin:end] = False
        return Tokens(ids, mask, urls)

    def _conversation_documents(self, conversation: Conversation, warn: Warn) -> list[Tokens]:
        # A document ends with a supervised answer, so whatever follows the last one is in none.
        for message in reversed(conversation.messages):
            if _is_supervised(message) and (_has_content(message.regenerated or message) or message.token_ids):
                break
            if _has_content(message):
                warn(UNANSWERED_END)
                break

        # Answers with a server's ids come before any adapting, so that nothing which the template lacks costs one.
        messages = list(conversation.messages)
        served = {}  # by turn, the answers that a server has tokenised
        for turn, message in enumerate(messages[: self._turns_within_max_length(messages)]):
            answer = message.regenerated or message
            if _is_supervised(message) and answer.token_ids and (turn > 0 or answer.prompt_token_ids):
                served[turn] = answer
                messages[turn] = replace(message, supervised=False, regenerated=None)
        served_documents = self._served_documents(served, replace(conversation, messages=messages), warn)
        if served and not any(map(_is_supervised, messages)):
            return served_documents
        if self._skips_template(conversation):
            return self._tokenise([self._marked_pair(conversation, warn)])

        tools = conversation.tools
        template, messages = self._adapt(conversation, messages, warn)
        if any(self._special.pattern.search(message.text) for message in messages):
            warn("a special token's text in a message, read as that token as an engine would")
        documents, turns = [], []
        for turn, message in enumerate(messages[: self._turns_within_max_length(messages)]):
            answer = adapt_message(message.regenerated, template, warn) if message.regenerated else message
            if turn == 0 or answer.role != "assistant" or not answer.supervised or not _has_content(answer):
                continue
            if message.regenerated:  # the conversation continued from another answer, so this one is its own document
                documents += self._tokenise(mark_answers([*messages[:turn], answer], [turn], tools, template, warn))
            else:
                turns.append(turn)
        documents += self._tokenise(mark_answers(messages, turns, tools, template, warn))
        urls = images_of(messages)
        return [self._with_images(document, urls) for document in documents] + served_documents

    def _turns_within_max_length(self, messages: list[Message]) -> int:
        """Count the messages through the first answer that lies far beyond `max_length`. No later one is rendered."""
        if len(messages) > 32:  # with fewer, counting words is not worth its time
            words = 0  # a word is at least one token, and so is a message's header
            for turn, message in enumerate(messages):
                if words > 2 * self.max_length and (message.regenerated or message).role == "assistant":
                    return turn + 1
                # Reasoning is not counted, since a template may drop it from earlier turns.
                words += 1 + len(message.split_inline_reasoning().content.split())
        return len(messages)

    def _served_documents(self, answers: dict[int, Message], conversation: Conversation, warn: Warn) -> list[Tokens]:
        """Make a document of each answer's ids, and merge it with the one before if that is the start of its prompt."""
        documents: list[Tokens] = []
        for turn, answer in answers.items():
            answer_ids, history = as_integers(answer.token_ids, "token_ids"), conversation.messages[:turn]
            if answer.prompt_token_ids:
                prompt = self._prompt(as_integers(answer.prompt_token_ids, "prompt_token_ids"), history)
            else:
                prompt = self._rendered_prompt(conversation, history, warn)
            self._require_in_vocabulary(answer_ids)

            # Catch the ids of another tokenizer. One long word is compared, since a server strips markup from content.
            # Where it has skipped a special token, the words on that token's two sides may have become one.
            words = re.findall(r"\w+", answer.content)[:50]
            texts = (self.pretrained.tokenizer.decode(answer_ids, skip_special_tokens=skip) for skip in (False, True))
            if words and not any(max(words, key=len) in text for text in texts):
                raise Unusable("token_ids that do not spell the answer", "give the --model that the server ran")
            if self.turn_ends.tags:  # the server may have run past the end of the turn
                answer_ids = answer_ids[: self.turn_ends.length_through_tag(answer_ids.tolist())]

            ids = np.concatenate([prompt.ids, answer_ids])
            mask = np.arange(len(ids)) >= len(prompt.ids)
            if documents and np.array_equal(documents[-1].ids, prompt.ids[: len(documents[-1].ids)]):
                earlier = documents.pop()
                mask[: len(earlier.mask)] = earlier.mask
            documents.append(Tokens(ids, mask, prompt.images))
        return documents

    def _skips_template(self, conversation: Conversation) -> bool:
        """A prompt and completion go without a template if the target has none, or if it was applied already."""
        if not conversation.is_pair:
            return False
        return self.pretrained.template is None or bool(self._special.pattern.match(conversation.messages[0].content))

    def _marked_pair(self, pair: Conversation, warn: Warn) -> MarkedText:
        """Join a prompt and its completion without a template, and end the completion with a stop token."""
        prompt = self._special.with_bos(pair.messages[0].content)
        answer = pair.messages[-1]
        if len(pair.messages) == 1 or not answer.supervised:
            return MarkedText(prompt, [])

        completion = answer.content
        if answer.reasoning and THINK.is_open(prompt):
            is_cut_while_reasoning = answer.is_truncated and not completion
            completion = answer.reasoning if is_cut_while_reasoning else answer.reasoning + THINK.closing + completion
        elif answer.reasoning:
            warn("reasoning left out, since no template is applied to the pair")
        if answer.calls or pair.tools:
            warn("tools and their calls left out, since no template is applied to the pair")
        if not answer.is_truncated:
            # The stop token is its own, or the one that ends the prompt's turns, or else EOS. One at the very start
            # ends no turn, since BOS may be a stop token too.
            stops, eos = self._special.stops, self.pretrained.tokenizer.eos_token or ""
            stop = next((stop for stop in stops if stop in prompt[1:]), eos)
            completion = completion.rstrip() if completion.rstrip().endswith(stops) else completion + stop
        return MarkedText(prompt + completion, [(len(prompt), len(prompt) + len(completion))])

    def _text_documents(self, text: str, warn: Warn) -> list[Tokens]:
        if chat := self._marked_chat(text, warn):
            return self._tokenise([chat])
        if ANY_HEADER.search(text):
            warn("text with chat markup supervised in full, since it is not a chat in the template's own markup")
        ids = self._ids(self._special.with_bos(text))
        return [Tokens(ids, mask=np.arange(len(ids)) > 0)]  # nothing predicts the first token

    def _marked_chat(self, text: str, warn: Warn) -> MarkedText | None:
        """Mark the answers in a text and end it with the last, or return None if it is not a chat."""
        answers = self._chat_markup.find_answers(text, warn) if self._chat_markup else None
        if answers is None:
            return None
        with_bos = self._special.with_bos(text)
        shift = len(with_bos) - len(text)
        spans = [(start + shift, end + shift) for start, end in answers]
        return MarkedText(with_bos[: spans[-1][1]] if spans else with_bos, spans)

    def _truncate(self, documents: list[Tokens], warn: Warn) -> list[Tokens]:
        """Truncate the documents at `max_length`, and drop those that are left with no supervised token."""
        length = self.max_length
        kept = []
        for document in documents:
            if len(supervised := np.flatnonzero(document.mask[:length])):
                # With images it ends at a supervised token, and so never within an image or the tokens that frame it.
                kept.append(self._checked(document, supervised[-1] + 1 if document.images else length, warn))
        is_too_long = any(len(document.ids) > length for document in documents)
        if is_too_long and not kept:
            fix = "raise --max-length, as far as the target's limit (max_position_embeddings), or shorten the prompt"
            raise Unusable(f"no supervised token in the first {length:,} tokens", fix)
        if not kept:
            raise Unusable("no supervised token", "give records with answers, which `dflash-extract generate` writes")
        if is_too_long:
            warn(f"cut at {length:,} tokens, by --max-length or the target's max_position_embeddings")
        return kept

    def _checked(self, document: Tokens, length: int, warn: Warn) -> Tokens:
        """Check the first ids against the target, and narrow them to the int32 that a store holds."""
        ids = document.ids[:length]
        self._require_in_vocabulary(keys.plain(ids, 0) if document.images else ids)
        self.require_no_placeholder(ids)
        if len(ids) > 1 and ids[0] == ids[1] == getattr(self.pretrained.text_config, "bos_token_id", None):
            warn("two BOS tokens at the start, which an engine's prompt would not have")
        image_count = len(list(keys.images_in(ids))) if document.images else 0
        return Tokens(ids.astype("<i4"), document.mask[:length], document.images[:image_count])

    def _require_in_vocabulary(self, ids: np.ndarray) -> None:
        size = self.pretrained.vocab_size
        if ids.min() < 0 or ids.max() >= size:
            detail = f"{ids[(ids < 0) | (ids >= size)][0]} is not from 0 to {size - 1}"
            raise Unusable("a token id outside the vocabulary", "use the target's own tokenizer", detail)

    def require_no_placeholder(self, ids: np.ndarray) -> None:
        """Without its pixels or audio, a placeholder gives hidden states that the target never has in serving."""
        for token, key in self.placeholders.items():
            if token in ids:
                cause = "an image, video or audio placeholder token without its input"
                fix = "give each image with the --processor-kwargs that made its tokens, and no video or audio"
                raise Unusable(cause, fix, f"{token} is the target's {key}")

    def prompt_document(self, example: Conversation | Tokens | str, warn: Warn) -> Tokens:
        """Return the tokens that the target is to answer, or raise `Unusable`."""
        if isinstance(example, Tokens):
            prompt = example
        elif isinstance(example, Conversation):
            prompt = self._rendered_prompt(example, example.unanswered().messages, warn)
        elif (chat := self._marked_chat(example, warn)) and chat.spans:
            prompt = self._prompt(self._ids(chat.text[: chat.spans[-1][0]]))
        else:
            raise Unusable("plain text, which has no prompt", "to answer it, pass --columns prompt=text")
        length = int(prompt.mask.argmax()) if prompt.mask.any() else len(prompt.ids)
        if length == 0:
            raise Unusable("the prompt is empty", "give it unsupervised tokens to answer")
        if length >= self.max_length:
            raise Unusable(f"the prompt fills the target's {self.max_length:,} positions", "shorten it")
        return self._checked(prompt, length, warn)

    def _rendered_prompt(self, conversation: Conversation, history: list[Message], warn: Warn) -> Tokens:
        """Render the prompt that asks for an answer to `history`, which is the start of the conversation."""
        if self._skips_template(conversation):
            return self._prompt(self._ids(self._special.with_bos(history[0].content)))
        template, messages = self._adapt(conversation, history, warn)
        return self._prompt(self._ids(template.render(messages, conversation.tools, prompt=True)), messages)

    def _prompt(self, ids: np.ndarray, messages: Sequence[Message] = ()) -> Tokens:
        return self._with_images(Tokens(ids, np.zeros(len(ids), bool)), images_of(messages))

    def _adapt(self, conversation: Conversation, messages: list[Message], warn: Warn) -> tuple[Template, list[Message]]:
        """Return the conversation's template, and these of its messages in a form that the template can express."""
        template = self.template(conversation.options, conversation.tools)
        for name in map(str, conversation.options):
            paths = (name, f"chat_template_kwargs.{name}")
            if name not in variables_used(template.text) and not any(is_ignored(path, self.settings) for path in paths):
                warn(unread_warning("template option", name))
        return template, adapt_messages(messages, conversation.tools, template, warn)

    def template(self, options: dict[str, Any], tools: Tools = None) -> Template:
        """Return the target's chat template under these options. It is cached, since probing takes many renders."""
        # Some targets have a second template for tools.
        key = (json.dumps(options, sort_keys=True, default=str) if options else "", bool(tools))
        if key in self._templates:
            return self._templates[key]
        pretrained = self.pretrained
        # The template's clock stands still, so that a resumed run renders the same.
        variables = {"strftime_now": pretrained.today.strftime} | pretrained.tokenizer.special_tokens_map | options
        if pretrained.template is None:
            raise DFlashError(f"{pretrained.name} has no chat template; pass --chat-template FILE or give token ids")
        if reserved := _RESERVED & set(options):
            raise Unusable("a template option with a reserved name", "remove it", min(reserved))

        template = Template(pretrained.template_for(tools), variables, self._special.stops)
        template.expand_images = lambda rendered, urls: pretrained.processor.expanded(rendered, urls)
        try:
            if not template.probe(probes.USER, prompt=True):
                template.render([probes.USER], prompt=True)  # for the reason
        except Unusable as refusal:
            if options != self._flag_options:  # a record's own options spoil only that record
                fix = "correct or remove them"
                raise Unusable("the chat template refuses its options", fix, refusal.detail) from None
            owner = self.settings.chat_template or self.settings.model
            cause = f"the chat template of {owner} cannot render even one message ({refusal.detail})"
            raise DFlashError(f"{cause}; correct it or its options") from None
        if len(self._templates) == 256:  # every record may bring options of its own
            self._templates.clear()
        self._templates[key] = template
        return template

    @cached_property
    def turn_ends(self) -> TurnEnds:
        """Where answers end. Without a template that works, only the listed stop tokens end them."""
        tags = []
        if self.pretrained.optional_tokenizer and self.pretrained.template:
            for tools in (None, [probes.TOOL]):
                with suppress(DFlashError, Unusable):  # the records that need the template report its fault
                    tags += self._special.unlisted_end_tags(self.template(self._flag_options, tools))
        return TurnEnds(self.pretrained, list(dict.fromkeys(tags)))

    @cached_property
    def _chat_markup(self) -> ChatMarkup | None:
        """None if no template works, since plain text needs none."""
        try:
            return ChatMarkup(self.template(self._flag_options))
        except TemplateLimitError:
            raise
        except (DFlashError, Unusable):
            return None

    @cached_property
    def _answer_header(self) -> bytes:
        """The token ids that the template puts between a question and its answer, if there is a template."""
        markup = self._chat_markup if self.pretrained.template else None
        return self._ids(markup.answer_header).astype("<i4").tobytes() if markup else b""

    def _tokenise(self, texts: list[MarkedText]) -> list[Tokens]:
        return tokenise(texts, self.pretrained.tokenizer, self.max_length)

    def _ids(self, text: str) -> np.ndarray:
        return self._tokenise([MarkedText(text, [])])[0].ids


def _is_supervised(message: Message) -> bool:
    answer = message.regenerated or message
    return answer.role == "assistant" and answer.supervised


def _has_content(message: Message) -> bool:
    return bool(message.content.strip() or message.reasoning or message.calls)
