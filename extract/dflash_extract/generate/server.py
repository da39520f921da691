"""Asks an OpenAI-compatible server for answers, and smooths over how vLLM, SGLang and llama.cpp differ."""

import json
import re
from collections.abc import Sequence
from typing import Any

from dflash_extract.chat.messages import Message
from dflash_extract.generate.connection import Connection, Reply
from dflash_extract.inputs.rows import Unusable
from dflash_extract.settings import GenerateSettings
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note

# What the servers take beyond OpenAI's API: requests for token ids, and no penalty or cut of their own.
_EXTRAS = {"return_token_ids": True, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
# llama.cpp gives token ids only with these fields, which slow other servers.
_LLAMA_CPP_EXTRAS = {"logprobs": True, "top_logprobs": 1}
_BAD_REQUEST_STATUSES = (400, 422)


class Server:
    """A served target. `model` is the name that the server knows it by."""

    def __init__(self, settings: GenerateSettings) -> None:
        self._settings = settings
        self._connection = Connection(settings)
        listing = self._connection.list_models()
        self._extras: dict[str, Any] = _EXTRAS
        if '"llamacpp"' in listing.text:
            self._extras = _EXTRAS | _LLAMA_CPP_EXTRAS
        self.model = self._served_name(_model_names(listing))

    def stop(self) -> None:
        """Make the requests that are waiting to try again give up."""
        self._connection.stop()

    def answer(self, history: Sequence[Message], tools: Any, options: dict[str, Any], seed: int) -> dict[str, Any]:
        """Return the answer as an OpenAI message, with the token ids if the server gives them."""
        reply = self._complete_with_extras(self._request_body(history, tools, options, seed))
        if reply.status != 200:
            detail = self._connection.error_message(reply.text)
            raise Unusable(f"the server refused it with status {reply.status}", "see the server's log", detail)
        try:
            return _assistant_message(json.loads(reply.text))
        except (ValueError, LookupError, TypeError, AttributeError):
            detail = self._connection.error_message(reply.text)
            raise Unusable("the server's reply is not a chat completion", "check --server", detail) from None

    def _served_name(self, names: list[str]) -> str:
        asked = self._settings.model
        url = self._connection.url
        if asked in names or not names:
            return asked
        if len(names) > 1:
            raise DFlashError(f"{url} does not serve --model {asked}; give one of {', '.join(names):.200}")
        note(f"{url} calls its only model {names[0]}, which is taken to be {asked}")
        return names[0]

    def _request_body(
        self, history: Sequence[Message], tools: Any, options: dict[str, Any], seed: int
    ) -> dict[str, Any]:
        settings = self._settings
        body = {
            "model": self.model,
            "messages": [wire_message(message) for message in history],
            "max_tokens": settings.max_new_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "seed": seed,
        }
        optional = {"tools": tools, "chat_template_kwargs": options, "top_k": settings.top_k}
        return body | {name: value for name, value in optional.items() if value}

    def _complete_with_extras(self, body: dict[str, Any]) -> Reply:
        """Send the extra fields too. If the server rejects some by name, leave those out from then on."""
        while True:
            extras = self._extras  # other threads may replace it meanwhile
            reply = self._connection.complete(extras | body)
            if reply.status not in _BAD_REQUEST_STATUSES:
                return reply
            # A field that is also in `body` is the user's wish, and is never dropped.
            rejected = [name for name in extras if name not in body and re.search(rf"\b{name}\b", reply.text)]
            if not rejected:
                return reply
            self._extras = {name: value for name, value in extras.items() if name not in rejected}


def wire_message(message: Message) -> dict[str, Any]:
    """Return the message as OpenAI's API takes it, where a call's arguments are JSON text."""
    sent = message.as_openai(as_parts=bool(message.parts))
    for call in sent.get("tool_calls", ()):
        function = call["function"]
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False, default=str)
    return sent


def _model_names(listing: Reply) -> list[str]:
    if listing.status != 200:
        return []
    try:
        return [model["id"] for model in json.loads(listing.text)["data"]]
    except (ValueError, LookupError, TypeError):
        return []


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
    usage = completion.get("usage") or {}
    ids = [token.get("id") for token in logprobs.get("content") or ()]
    if None in ids or len(ids) != usage.get("completion_tokens"):
        return None
    return ids
