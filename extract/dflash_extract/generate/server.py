"""Asks an OpenAI-compatible server for answers, and smooths over how servers differ."""

import json
import threading
from collections.abc import Sequence
from typing import Any

from dflash_extract.chat.messages import Message
from dflash_extract.generate.connection import GREETING, Connection, Reply
from dflash_extract.generate.dialects import IDS_FIELDS, dialect_of
from dflash_extract.generate.speculation import Speculation
from dflash_extract.inputs.rows import Unusable
from dflash_extract.settings import GenerateSettings
from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag
from dflash_shared.storage.json_text import to_json
from dflash_shared.terminal import note

_BAD_REQUEST_STATUSES = (400, 422)


class Server:
    """A served target. `model` is the name that the server knows it by. Any number of threads may share it.

    A request has two kinds of settings. The user's own are always sent, and a server that cannot take them ends the
    job. The *extras* ask for token ids, and turn off the cuts and penalties that a server might apply by itself.
    """

    def __init__(self, settings: GenerateSettings) -> None:
        self._settings = settings
        self._connection = Connection(settings)
        owners = _model_owners(self._connection.list_models())
        self.model = self._served_name(list(owners))
        self._dialect = dialect_of(self.model, owners.get(self.model, ""))
        self._asked = _asked_fields(settings)
        self._dialect.check(self._asked)
        self._extras = {name: value for name, value in self._dialect.extras.items() if name not in self._asked}
        self.refused_extras: list[str] = []
        self._takes_settings = False  # whether the server has answered a request that had them all
        self._trial_lock = threading.Lock()
        self.speculation = Speculation(self._connection.metrics)

    def stop(self) -> None:
        """Make the requests that are waiting to try again give up."""
        self._connection.stop()

    def answer(self, history: Sequence[Message], tools: Any, options: dict[str, Any], seed: int) -> dict[str, Any]:
        """Return the answer as an OpenAI message, with the token ids if the server gives them."""
        optional = {"tools": tools, "chat_template_kwargs": options}
        fields = {name: value for name, value in optional.items() if value}
        self._dialect.check_row(fields)
        messages = [self._dialect.respelt(wire_message(message)) for message in history]
        reply = self._complete(
            fields | {"messages": messages, "max_tokens": self._settings.max_new_tokens, "seed": seed}
        )
        if reply.status != 200:
            detail = self._connection.error_message(reply.text)
            raise Unusable(f"the server refused it with status {reply.status}", "see the server's log", detail)
        try:
            completion = json.loads(reply.text)
            message = _assistant_message(completion)
            self.speculation.count_own_tokens(_completion_tokens(completion))
        except (ValueError, LookupError, TypeError, AttributeError):
            detail = self._connection.error_message(reply.text)
            raise Unusable("the server's reply is not a chat completion", "check --server", detail) from None
        return message

    def _served_name(self, names: list[str]) -> str:
        asked = self._settings.model
        url = self._connection.url
        if asked in names or not names:
            return asked
        if len(names) > 1:
            raise DFlashError(f"{url} does not serve --model {asked}; give one of {', '.join(names):.200}")
        note(f"{url} calls its only model {names[0]}, which is taken to be {asked}")
        return names[0]

    def _complete(self, fields: dict[str, Any]) -> Reply:
        """Send a conversation. Until the server has taken the settings once, they may be the cause of a refusal."""
        extras = self._extras  # another thread's trial may replace them meanwhile
        reply = self._send(extras | self._asked | fields)
        if reply.status == 200:
            self._takes_settings = True
        if reply.status not in _BAD_REQUEST_STATUSES:
            return reply
        with self._trial_lock:
            if not self._takes_settings:
                self._try_settings()
        if self._extras == extras:
            return reply
        return self._send(self._extras | self._asked | fields)

    def _try_settings(self) -> None:
        """Find the settings that the server refuses even with a greeting.

        The words of a refusal would prove nothing, since a server may quote the whole request in them.
        """
        if self._refusal_of(self._extras | self._asked) is None:
            self._takes_settings = True
            return
        if self._refusal_of({}) is not None:  # it refuses greetings, so nothing can be learned from them
            return
        for name, value in self._asked.items():
            refusal = self._refusal_of({name: value})
            if refusal is not None:
                url = self._connection.url
                raise DFlashError(f"{url} refuses {flag(name)} ({refusal}); change that flag or use another server")

        refused = [name for name, value in self._extras.items() if self._refusal_of({name: value}) is not None]
        kept = {name: value for name, value in self._extras.items() if name not in refused}
        if self._refusal_of(kept | self._asked) is None:
            self._warn_of(refused)
            self.refused_extras = refused
            self._extras = kept
            self._takes_settings = True

    def _refusal_of(self, fields: dict[str, Any]) -> str | None:
        """Send a greeting with these fields. Return the server's objection, if it has one."""
        reply = self._send(GREETING | fields)
        if reply.status == 200:
            self.speculation.count_own_tokens(GREETING["max_tokens"])
            return None
        return self._connection.error_message(reply.text)

    def _warn_of(self, refused: list[str]) -> None:
        url = self._connection.url
        switches = [f"{name} {self._extras[name]}" for name in refused if name not in IDS_FIELDS]
        if switches:
            note(
                f"warning: {url} refuses {', '.join(switches)}, so any default that it has for them shapes the answers"
            )
        if len(switches) < len(refused):
            note(f"warning: {url} refuses the request for token ids, so its answers will be tokenised from their text")

    def _send(self, fields: dict[str, Any]) -> Reply:
        return self._connection.complete({"model": self.model} | fields)


def _asked_fields(settings: GenerateSettings) -> dict[str, Any]:
    """Return the user's settings that are the same in every request. Each field is named like its flag."""
    fields: dict[str, Any] = {"temperature": settings.temperature}
    if settings.top_p < 1:
        fields["top_p"] = settings.top_p
    if settings.top_k:
        fields["top_k"] = settings.top_k
    if settings.chat_template_kwargs:
        fields["chat_template_kwargs"] = settings.chat_template_kwargs
    return fields


def wire_message(message: Message) -> dict[str, Any]:
    """Return the message as OpenAI's API takes it, where a call's arguments are JSON text."""
    sent = message.as_openai(as_parts=bool(message.parts))
    for call in sent.get("tool_calls", ()):
        function = call["function"]
        if not isinstance(function["arguments"], str):
            function["arguments"] = to_json(function["arguments"], ensure_ascii=False, default=str)
    return sent


def _model_owners(listing: Reply) -> dict[str, str]:
    """Return the `owned_by` of each served model, by the model's name."""
    if listing.status != 200:
        return {}
    try:
        return {str(model["id"]): str(model.get("owned_by")) for model in json.loads(listing.text)["data"]}
    except (ValueError, LookupError, TypeError):
        return {}


def _completion_tokens(completion: dict[str, Any]) -> int:
    usage = completion.get("usage") or {}
    return int(usage.get("completion_tokens") or 0)


def _assistant_message(completion: dict[str, Any]) -> dict[str, Any]:
    choice = completion["choices"][0]
    given = choice["message"]
    optional = {
        "reasoning_content": given.get("reasoning_content") or given.get("reasoning"),
        "tool_calls": given.get("tool_calls"),
        "finish_reason": choice.get("finish_reason"),
        # These are where vLLM, SGLang and llama.cpp put the ids, in that order.
        "token_ids": choice.get("token_ids") or choice.get("response_token_ids") or _ids_in_logprobs(completion),
        "prompt_token_ids": completion.get("prompt_token_ids") or choice.get("prompt_token_ids"),
    }
    message = {"role": "assistant", "content": given.get("content") or ""}
    return message | {name: value for name, value in optional.items() if value}


def _ids_in_logprobs(completion: dict[str, Any]) -> list[int] | None:
    """Return the ids that llama.cpp lists, unless some are missing: it lists no token that ends inside a character."""
    logprobs = completion["choices"][0].get("logprobs") or {}
    ids = [token.get("id") for token in logprobs.get("content") or ()]
    if None in ids or len(ids) != _completion_tokens(completion):
        return None
    return ids
