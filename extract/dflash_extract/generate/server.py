"""A client for an OpenAI-compatible server, which outlasts its restarts."""

import json
import os
import random
import re
import threading
import time
from collections.abc import Sequence
from typing import Any

import urllib3

from dflash_extract.chat.messages import Message
from dflash_extract.inputs.rows import Unusable
from dflash_extract.settings import GenerateSettings
from dflash_shared.errors import DFlashError, reason
from dflash_shared.terminal import note

_BUSY = (408, 425, 429, 503)
_OWN_FAULT_TRIES = 3
_PROBE_SECONDS = 60.0
_FIRST_CONTACT_SECONDS = 3.0
_LONGEST_WAIT = 30.0
# What the servers take beyond OpenAI's API: requests for token ids, and no penalty or cut of their own.
_EXTRAS = {"return_token_ids": True, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
_LLAMA_CPP_IDS = {"logprobs": True, "top_logprobs": 1}  # it gives them only with these, which slow other servers


class Server:
    def __init__(self, settings: GenerateSettings) -> None:
        self._settings = settings
        try:
            url = urllib3.util.parse_url(settings.server or "")
        except ValueError:
            url = urllib3.util.Url()
        if url.scheme not in ("http", "https") or not url.host or url.auth or url.query:
            raise DFlashError("--server takes an address such as http://localhost:8000, with any key in OPENAI_API_KEY")
        path = (url.path or "").rstrip("/").removesuffix("/chat/completions")
        self._url = f"{url.scheme}://{url.netloc}{path if re.search('/v[0-9]', path) else path + '/v1'}"
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise DFlashError("OPENAI_API_KEY holds characters that no key has; set it again")
        self._pool = urllib3.PoolManager(
            maxsize=settings.concurrency,
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            retries=False,
        )
        self._extras: dict[str, Any] = _EXTRAS
        self._stopped = threading.Event()
        self.model = self._served_model()

    def stop(self) -> None:
        """Requests that are waiting to try again give up."""
        self._stopped.set()

    def answer(self, history: Sequence[Message], tools: Any, options: dict[str, Any], seed: int) -> dict[str, Any]:
        """The answer as a message, with the token ids if the server gives them."""
        settings = self._settings
        body = {"model": self.model, "messages": list(map(on_the_wire, history)), "max_tokens": settings.max_new_tokens}
        body |= {"temperature": settings.temperature, "top_p": settings.top_p, "seed": seed}
        optional = {"tools": tools, "chat_template_kwargs": options, "top_k": settings.top_k}
        body |= {name: value for name, value in optional.items() if value}
        while True:
            extras = self._extras
            status, text = self._request("chat/completions", extras | body, settings.retry_seconds)
            refused = [name for name in extras if name not in body and re.search(rf"\b{name}\b", text)]
            if status not in (400, 422) or not refused:
                break
            self._extras = {name: value for name, value in extras.items() if name not in refused}
        if status != 200:
            raise Unusable(f"the server refused it with status {status}", "see the server's log", self._said(text))
        try:
            return _message(json.loads(text))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Unusable("the server's reply is not a chat completion", "check --server", self._said(text)) from None

    def _served_model(self) -> str:
        asked = self._settings.model
        status, text = self._request("models", None, _FIRST_CONTACT_SECONDS)
        try:
            names = [each["id"] for each in json.loads(text)["data"]] if status == 200 else []
        except (ValueError, LookupError, TypeError):
            names = []
        if '"llamacpp"' in text:
            self._extras = _EXTRAS | _LLAMA_CPP_IDS
        if asked in names or not names:
            return asked
        if len(names) > 1:
            raise DFlashError(f"{self._url} does not serve --model {asked}; give one of {', '.join(names):.200}")
        note(f"{self._url} calls its only model {names[0]}, which is taken to be {asked}")
        return names[0]

    def _request(self, path: str, body: Any, patience: float) -> tuple[int, str]:
        """Tries again, with growing waits, until the server has been away for `patience` seconds."""
        since, wait, faults = None, 0.25, 0
        while True:
            status, text, asked_wait = self._once(path, body)
            if status and status not in _BUSY and (status < 500 or body is None):
                return status, text
            cause = f"status {status}" if status else text
            if status:  # it is there, perhaps still loading its model
                patience = self._settings.retry_seconds
            # A failure is the prompt's own only if the server can answer another.
            if body is not None and status not in _BUSY and self._is_well():
                faults, since = faults + 1, None
                if faults == _OWN_FAULT_TRIES:
                    raise Unusable(
                        "the server fails on it", "see its log, or raise --timeout", self._said(text or cause)
                    )
            since = since or time.monotonic()
            left = since + patience - time.monotonic()
            if left <= 0 or self._stopped.wait(min(left, max(asked_wait, wait * random.uniform(0.5, 1)))):
                raise DFlashError(f"{self._url} does not answer ({cause}); start it and repeat the command")
            wait = min(2 * wait, _LONGEST_WAIT)

    def _is_well(self) -> bool:
        body = {"model": self.model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        return self._once("chat/completions", body, _PROBE_SECONDS)[0] == 200

    def _once(self, path: str, body: Any, seconds: float | None = None) -> tuple[int, str, float]:
        """The status, the text and the wait that the server asks for. Without a reply, 0 and the cause."""
        timeout = urllib3.Timeout(connect=10, read=seconds or (self._settings.timeout if body else _PROBE_SECONDS))
        payload, method = (json.dumps(body, default=str).encode(), "POST") if body else (None, "GET")
        try:
            reply = self._pool.request(method, f"{self._url}/{path}", body=payload, timeout=timeout, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            return 0, reason(error.__cause__ or error), 0
        status, text, after = reply.status, reply.data.decode(errors="replace"), reply.headers.get("Retry-After", "")
        if status in (401, 403):
            raise DFlashError(f"{self._url} refuses the key (status {status}); set it in OPENAI_API_KEY")
        if body and (status in (404, 405) or 300 <= status < 400):
            raise DFlashError(f"{self._url}/{path} gives status {status} ({self._said(text)}); check --server")
        if re.search(r'"finish_reason"\s*:\s*"(abort|error)"', text):
            return 0, "the answer was aborted", 0
        return status, text, float(after) if after.isdecimal() else 0

    def _said(self, text: str) -> str:
        text = text.replace(self._key, "***") if self._key else text
        found = re.search(r'"(?:message|detail|error)"\s*:\s*"((?:[^"\\]|\\.)*)', text)
        return reason(ValueError(found[1] if found else text or "no text"))


def on_the_wire(message: Message) -> dict[str, Any]:
    """OpenAI's API holds a call's arguments as JSON text."""
    sent = message.as_openai(as_parts=bool(message.parts))
    for call in sent.get("tool_calls", ()):
        if not isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False, default=str)
    return sent


def _message(reply: dict[str, Any]) -> dict[str, Any]:
    choice = reply["choices"][0]
    said = choice["message"]
    listed = [each.get("id") for each in (choice.get("logprobs") or {}).get("content") or ()]
    # llama.cpp lists no token that ends inside a character.
    is_whole = None not in listed and len(listed) == (reply.get("usage") or {}).get("completion_tokens")
    kept = {
        "reasoning_content": said.get("reasoning_content") or said.get("reasoning"),
        "tool_calls": said.get("tool_calls"),
        "finish_reason": choice.get("finish_reason"),
        # Where vLLM, SGLang and llama.cpp put them.
        "token_ids": choice.get("token_ids") or choice.get("response_token_ids") or (is_whole and listed),
        "prompt_token_ids": reply.get("prompt_token_ids") or choice.get("prompt_token_ids"),
    }
    return {"role": "assistant", "content": said.get("content") or ""} | {k: v for k, v in kept.items() if v}
