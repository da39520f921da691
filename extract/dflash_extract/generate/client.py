"""Asks an OpenAI-compatible server for one answer, and checks that it is the answer to what was asked."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from dflash_extract.chat.messages import Message
from dflash_extract.chat.turn_ends import TurnEnds
from dflash_extract.generate.connection import GREETING, Connection, Reply
from dflash_extract.generate.conversation import Row, wire_message
from dflash_extract.generate.dialects import IDS_FIELDS, dialect_of
from dflash_extract.inputs.rows import Unusable
from dflash_extract.settings import GenerateSettings
from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag
from dflash_shared.terminal import note

_BAD_REQUEST_STATUSES = (400, 422)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # what reading JSON of another shape raises
_FILLER = " and"  # at least one token in any vocabulary


class Client:
    """A served target. `model` is the name that the server knows it by. Any number of threads may share it.

    A request has two kinds of settings. The user's own are always sent, and a server that cannot take them ends the
    job. The *extras* ask for token ids and stops, and turn off the cuts and penalties that a server might apply.
    """

    def __init__(self, connection: Connection, settings: GenerateSettings) -> None:
        self._connection = connection
        self._max_tokens = settings.max_new_tokens
        self.model = settings.model
        owners = {}
        with suppress(*_MALFORMED):
            owners = {str(each["id"]): str(each.get("owned_by")) for each in connection.request(None).body["data"]}
        if owners and self.model not in owners:
            names = ", ".join(owners)
            if len(owners) > 1:
                raise DFlashError(f"{connection.url} does not serve --model {self.model}; give one of {names:.200}")
            note(f"{connection.url} calls its only model {names}, which is taken to be {self.model}")
            self.model = names

        self._dialect = dialect_of(self.model, owners.get(self.model, ""))
        optional = settings.model_dump(include={"top_p", "top_k", "chat_template_kwargs"}, exclude_defaults=True)
        self._asked = {"temperature": settings.temperature} | {name: value for name, value in optional.items() if value}
        self._dialect.check(self._asked)
        self._extras = {name: value for name, value in self._dialect.extras.items() if name not in self._asked}
        self.refused_extras: list[str] = []
        self._ends: TurnEnds | None = None
        self._takes_settings = False  # whether the server has answered a request that had them all
        self._has_warned_of_counts = False
        self._trial_lock = threading.Lock()

    def stop_at(self, ends: TurnEnds) -> None:
        """Have answers end at tags that the server would not stop at. Some servers ignore one field, and some both."""
        if ends.tags:
            self._ends = ends
            self._extras |= {"stop": ends.tags, "stop_token_ids": ends.tag_ids}

    def answer(self, history: Sequence[Message], fields: Row, seed: int) -> Row:
        """Return the answer as an OpenAI message, with the token ids if the server gives them."""
        self._dialect.check_row(fields)
        messages = [self._dialect.respelt(wire_message(message)) for message in history]
        request = fields | {"messages": messages, "max_tokens": self._max_tokens, "seed": seed}
        reply = self._complete(request)
        if reply.status != 200:
            detail = self._connection.error_message(reply.text)
            raise Unusable(f"the server refused it with status {reply.status}", "see the server's log", detail)
        try:
            message = _ended(_assistant_message(reply), self._ends)
        except _MALFORMED:
            detail = self._connection.error_message(reply.text)
            raise Unusable("the server's reply is not a chat completion", "check --server", detail) from None
        if "prompt_token_ids" not in message:  # which would be stored in place of our prompt
            self._require_whole_prompt(request, reply)
        return message

    def _require_whole_prompt(self, request: Row, reply: Reply) -> None:
        """Refuse an answer for which the server dropped the start of the prompt, beforehand or while it answered.

        Only the server knows its tokenizer, template and context length, so it is asked again, with the first message
        longer by as many tokens as the answer has. If both fit, its count of the prompt grows by as many.
        """
        counted = reply.usage("prompt_tokens")
        room = max(1, reply.usage("completion_tokens"))
        if len(str(request).encode()) + room <= self._dialect.safe_tokens:
            return
        if counted:
            messages = [dict(message) for message in request["messages"]]
            first = next(each for each in messages if each["role"] not in ("system", "developer"))  # those are kept
            filler = _FILLER * (room + 1)  # one may merge with the text's last token
            is_text = isinstance(first["content"], str)
            first["content"] = first["content"] + (filler if is_text else [{"type": "text", "text": filler}])
            longer = self._prompt_tokens(request | {"messages": messages})
            if longer is None or longer >= counted + room:  # a server that refuses a long prompt drops nothing
                return
            # Some servers leave out of the count what they have cached, and others make it up.
            if self._prompt_tokens(request) == counted != self._prompt_tokens(GREETING):
                cure = "raise that (OLLAMA_CONTEXT_LENGTH in Ollama), or lower --max-new-tokens"
                cause = "the server drops the start of the prompt, since prompt and answer exceed its context length"
                raise Unusable(cause, cure, f"it read {counted:,} tokens")
        if not self._has_warned_of_counts:
            self._has_warned_of_counts = True
            url = self._connection.url
            note(f"warning: {url} does not count prompt tokens in full, so it may truncate prompts unnoticed")

    def _prompt_tokens(self, request: Row) -> int | None:
        """Return the server's count of a prompt, or None if it refuses that prompt or fails on it."""
        try:
            reply = self._complete(request | {"max_tokens": 1})
        except Unusable:
            return None
        return reply.usage("prompt_tokens") if reply.status == 200 else None

    def _complete(self, fields: Row) -> Reply:
        """Send a conversation. Until the server has taken the settings once, they may be the cause of a refusal."""
        extras = self._extras  # another thread's trial may replace them meanwhile
        reply = self._send(extras | self._asked | fields)
        if reply.status == 200:
            self._takes_settings = True
        if reply.status not in _BAD_REQUEST_STATUSES:
            return reply
        with self._trial_lock:
            self._takes_settings = self._takes_settings or self._try_settings()
        return reply if self._extras == extras else self._send(self._extras | self._asked | fields)

    def _try_settings(self) -> bool:
        """Leave out the extras that the server refuses even with a greeting, and say whether it takes the rest.

        The words of a refusal would prove nothing, since a server may quote the whole request in them.
        """
        url = self._connection.url

        def refusal_of(fields: Row) -> str:
            reply = self._send(GREETING | fields)
            return "" if reply.status == 200 else self._connection.error_message(reply.text)

        if not refusal_of(self._extras | self._asked):
            return True
        if refusal_of({}):  # it refuses greetings, so nothing can be learned from them
            return False
        for name, value in self._asked.items():
            if refusal := refusal_of({name: value}):
                raise DFlashError(f"{url} refuses {flag(name)} ({refusal}); change that flag or use another server")
        refused = [name for name, value in self._extras.items() if refusal_of({name: value})]
        kept = {name: value for name, value in self._extras.items() if name not in refused}
        if refusal_of(kept | self._asked):
            return False

        if switches := ", ".join(f"{name} {self._extras[name]}" for name in refused if name not in IDS_FIELDS):
            note(f"warning: {url} refuses {switches}, so any default that it has for them shapes the answers")
        if set(refused) & set(IDS_FIELDS):
            note(f"warning: {url} refuses the request for token ids, so its answers will be tokenised from their text")
        self.refused_extras = refused
        self._extras = kept
        return True

    def _send(self, fields: Row) -> Reply:
        return self._connection.request({"model": self.model} | fields)


def _assistant_message(reply: Reply) -> Row:
    choice = reply.body["choices"][0]
    given = choice["message"]
    # llama.cpp gives ids among log-probabilities, but lists no token that ends inside a character.
    listed = [token.get("id") for token in (choice.get("logprobs") or {}).get("content") or ()]
    is_complete = None not in listed and len(listed) == reply.usage("completion_tokens")
    optional = {
        "reasoning_content": given.get("reasoning_content") or given.get("reasoning"),
        "tool_calls": given.get("tool_calls"),
        "finish_reason": choice.get("finish_reason"),
        # These are where vLLM, SGLang and llama.cpp put the ids, in that order.
        "token_ids": choice.get("token_ids") or choice.get("response_token_ids") or (is_complete and listed),
        "prompt_token_ids": reply.body.get("prompt_token_ids") or choice.get("prompt_token_ids"),
    }
    message = {"role": "assistant", "content": given.get("content") or ""}
    return message | {name: value for name, value in optional.items() if value}


def _ended(message: Row, ends: TurnEnds | None) -> Row:
    """Cut an answer that ran past its turn's end. What the server parsed out of it may be from the invented turns."""
    if not ends:
        return message
    ids = message.get("token_ids", [])
    length = ends.length_through_tag(ids) or len(ids)
    if length < len(ids):
        message = {name: message[name] for name in message if name not in ("reasoning_content", "tool_calls")}
        return message | {"content": ends.text_of(ids[:length]), "finish_reason": "stop", "token_ids": ids[:length]}
    if (content := ends.before_tag(message["content"])) != message["content"]:
        return message | {"content": content, "finish_reason": "stop"}
    return message
