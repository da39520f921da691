"""Asks an OpenAI-compatible server for one answer, and checks that it is the answer to what was asked.

Servers differ in the sampling defaults that they apply, the fields that they ignore, and whether they truncate prompts.
Any of these would silently give answers that the target, as it will be served, does not.
"""

import json
import math
import os
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import urllib3

from dflash_extract.conversations.types import Message
from dflash_extract.generate.conversation import Json, openai_message
from dflash_extract.inputs.records import Unusable
from dflash_extract.masks.special_tokens import TurnEnds
from dflash_extract.settings import GenerateSettings
from dflash_shared.engines import counter_totals
from dflash_shared.errors import DFlashError, reason
from dflash_shared.settings import flag
from dflash_shared.storage.sealed import to_json
from dflash_shared.terminal import note

# A request that any server can answer.
_GREETING: Json = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30.0  # in seconds
_CONNECT_SECONDS = 10.0
_SHORT_REQUEST_SECONDS = 60.0
_FIRST_CONTACT_SECONDS = 3.0  # a wrong address should not take --retry-seconds to show
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # what reading JSON of another shape raises

# By default, servers apply the checkpoint's top-k, top-p and penalties, or their own. These turn them off.
_NO_FILTERS = {"top_p": 1.0, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "repeat_penalty": 1}
# These go only to servers that are known to read 0 as none. TGI makes of it a repetition penalty of 2.
_NO_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0}


@dataclass(frozen=True)
class _ServerKind:
    """One kind of server: what it takes beyond OpenAI's API, and what it would silently ignore."""

    name: str
    extras: Json = field(default_factory=dict)  # for every request, unless the user has set them
    ignores: tuple[str, ...] = ()  # fields that it accepts and does not follow
    safe_tokens: float = math.inf  # beyond so many it may truncate a prompt, where others refuse it


_UNKNOWN = _ServerKind("the server", {"return_token_ids": True} | _NO_FILTERS, safe_tokens=512)
_BY_OWNER = {
    "vllm": _ServerKind("vLLM", _UNKNOWN.extras | _NO_PENALTIES),
    "sglang": _ServerKind("SGLang", _UNKNOWN.extras | _NO_PENALTIES),
    # It gives token ids only among log-probabilities, which would slow other servers.
    "llamacpp": _ServerKind("llama.cpp", {"logprobs": True, "top_logprobs": 1} | _NO_FILTERS | _NO_PENALTIES),
}
# TGI has no such defaults, and refuses a top_p of 1. For tools, it writes a prompt of its own and forces a grammar.
_TGI = _ServerKind("TGI", ignores=("top_k", "chat_template_kwargs", "tools"))
_OLLAMA = _ServerKind("Ollama", {"top_p": 1.0} | _NO_PENALTIES, ("top_k", "chat_template_kwargs"), safe_tokens=0)


@dataclass
class Reply:
    """What one try of a request brought."""

    status: int | None  # None if no usable reply came, in which case `text` says why
    text: str
    retry_after: float = 0.0  # the seconds that the server asks us to wait
    body: Any = field(default_factory=dict)  # the text, if it is JSON and no refusal

    def usage(self, name: str) -> int:
        """Return the count of `prompt_tokens` or `completion_tokens`, or 0 if the server gives none."""
        try:
            return int(self.body["usage"][name])
        except (ValueError, LookupError, TypeError, OverflowError):
            return 0


class Connection:
    """Sends requests to one server, and retries while it is busy or restarting. Any number of threads may share it.

    The `openai` client retries by count and not by time, cannot tell a server that is down from a prompt that crashes
    it, and takes three times the CPU. tenacity would need a callback for each of those rules, longer than our loop.
    """

    def __init__(self, settings: GenerateSettings) -> None:
        try:
            url = urllib3.util.parse_url(settings.server or "")
        except ValueError:
            url = urllib3.util.Url()
        if url.scheme not in ("http", "https") or not url.host or url.auth or url.query:
            raise DFlashError("--server takes an address such as http://localhost:8000, with any key in OPENAI_API_KEY")
        # The user may give a bare host, the API's root (which ends in /v1 or the like), or the endpoint's own address.
        path = (url.path or "").rstrip("/").removesuffix("/chat/completions")
        self.url = f"{url.scheme}://{url.netloc}{path}" + ("" if re.search("/v[0-9]", path) else "/v1")

        self.generated_tokens = 0  # for all its requests
        self._settings = settings
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise DFlashError("OPENAI_API_KEY holds characters that no key has; set it again")
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        self._pool = urllib3.PoolManager(maxsize=settings.concurrency, headers=headers, retries=False)
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def close(self) -> None:
        """Make the requests that are waiting to try again give up."""
        self._closed.set()

    def request(self, body: Json | None) -> Reply:
        """Ask for a chat completion, or without a body for the served models, until the server answers or refuses.

        Raise `Unusable` if it keeps failing on this body while it answers others.
        """
        seconds = self._settings.retry_seconds if body else _FIRST_CONTACT_SECONDS
        failing_since = None  # the clock starts at a failure, since an answer may itself take long
        own_failures = 0
        backoff = _FIRST_WAIT
        while True:
            reply = self._send(body, self._settings.timeout if body else _SHORT_REQUEST_SECONDS)
            cause = reply.text if reply.status is None else f"status {reply.status}"
            if reply.status in (408, 425, 429, 503):  # it is there but busy, perhaps still loading its model
                seconds = self._settings.retry_seconds
            elif reply.status is not None and (reply.status < 500 or not body):  # a server need not list its models
                return reply
            elif body and self._send({"model": body["model"]} | _GREETING, _SHORT_REQUEST_SECONDS).status == 200:
                own_failures += 1
                failing_since = None
                if own_failures == 3:
                    detail = self.error_message(reply.text or cause)
                    raise Unusable("the server fails on it", "see its log, or raise --timeout", detail)

            failing_since = failing_since or time.monotonic()
            seconds_left = failing_since + seconds - time.monotonic()
            if seconds_left <= 0:
                raise DFlashError(f"{self.url} does not answer ({cause}); start it and repeat the command")
            # Half of a wait is random, so that the threads do not all come back at once.
            if self._closed.wait(min(seconds_left, max(reply.retry_after, random.uniform(backoff / 2, backoff)))):
                raise CancelledError
            backoff = min(2 * backoff, _LONGEST_WAIT)

    def counters(self, names: Sequence[str]) -> Counter[str]:
        """Return the server's Prometheus counters, or none if it does not give them. No job depends on them."""
        url = re.sub(r"/v[0-9][^/]*$", "", self.url) + "/metrics"
        with suppress(urllib3.exceptions.HTTPError, ValueError, LookupError, OverflowError):  # it may be any page
            response = self._pool.request("GET", url, timeout=_CONNECT_SECONDS, redirect=False)
            return counter_totals(response.data.decode(errors="replace"), names)
        return Counter()

    def error_message(self, text: str) -> str:
        """Cut a reply's text down to the server's message, with the key hidden in case it was echoed."""
        if self._key:
            text = text.replace(self._key, "***")
        if message := re.search(r'"(?:message|detail|error)"\s*:\s*"((?:[^"\\]|\\.)*)', text):
            text = re.sub(r"\\n\s*", " ", message[1])  # it is still JSON text, in which a line break is escaped
        return reason(ValueError(text or "no text"))

    def _send(self, body: Json | None, read_seconds: float) -> Reply:
        """Try once. Raise for the replies that no later try could change."""
        method, url = ("POST", f"{self.url}/chat/completions") if body else ("GET", f"{self.url}/models")
        payload = to_json(body, default=str).encode() if body else None
        timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=read_seconds)
        try:
            response = self._pool.request(method, url, body=payload, timeout=timeout, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            return Reply(None, reason(error.__cause__ or error))

        status = response.status
        text = response.data.decode(errors="replace")
        if status in (401, 403):
            raise DFlashError(f"{self.url} refuses the key (status {status}); set it in OPENAI_API_KEY")
        if body and (status in (404, 405) or 300 <= status < 400):
            raise DFlashError(f"{url} gives status {status} ({self.error_message(text)}); check --server")
        if re.search(r'"finish_reason"\s*:\s*"(abort|error)"', text):
            return Reply(None, "the answer was aborted")
        retry_after = response.headers.get("Retry-After", "")
        reply = Reply(status, text, float(retry_after) if retry_after.isdecimal() else 0.0)
        with suppress(ValueError, RecursionError):
            reply.body = json.loads(text) if status == 200 else {}
        with self._lock:
            self.generated_tokens += reply.usage("completion_tokens")
        return reply


class Client:
    """A served target. `model` is the name that the server knows it by. Any number of threads may share it.

    A request has two kinds of settings. The user's own are always sent, and a server that cannot take them ends the
    job. The *extras* ask for token ids and stops, and turn off the server's own sampling defaults.
    """

    def __init__(self, connection: Connection, settings: GenerateSettings, ends: TurnEnds | None) -> None:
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

        # The `owned_by` of a listed model tells the server's kind. TGI repeats the model's name. Ollama's names are
        # NAMESPACE/MODEL:TAG, and the owner is the namespace, which is left unsaid if it is "library".
        owner = owners.get(self.model, "")
        is_ollama = ":" in self.model and owner in ["library", *self.model.split("/")[:-1]]
        by_owner = {self.model: _TGI} | _BY_OWNER
        self._kind = kind = by_owner.get(owner, _OLLAMA if is_ollama else _UNKNOWN)
        optional = settings.model_dump(include={"top_p", "top_k", "chat_template_kwargs"}, exclude_defaults=True)
        self._asked = {"temperature": settings.temperature} | {name: value for name, value in optional.items() if value}
        for name in kind.ignores:
            if name in self._asked:
                raise DFlashError(f"{kind.name} ignores {flag(name)}; leave it out, or use vLLM, SGLang or llama.cpp")
        if kind is _OLLAMA and settings.temperature:  # no request can turn these off
            note("warning: Ollama samples with the top_k (by default 40), min_p and repeat_penalty of its Modelfile")
        self._extras = {name: value for name, value in kind.extras.items() if name not in self._asked}
        self._ends = ends if ends and ends.tags else None  # the tags that the server would not stop at by itself
        if self._ends:  # some servers ignore one field, and some both
            self._extras |= {"stop": self._ends.tags, "stop_token_ids": self._ends.tag_ids}
        self._has_warned_of_counts = False
        self.refused_extras = self._probe_settings()
        if self.refused_extras:
            effect = "its own defaults decide how it samples and whether it gives token ids"
            note(f"warning: {connection.url} refuses {', '.join(self.refused_extras)}, so {effect}")
            self._extras = {name: value for name, value in self._extras.items() if name not in self.refused_extras}

    def _probe_settings(self) -> list[str]:
        """Return the extras that the server refuses even with a greeting. Raise if it refuses a setting of the user's.

        The words of a refusal would prove nothing, since a server may quote all of the request in them.
        """

        def refusal_of(fields: Json) -> str:
            try:
                reply = self._connection.request({"model": self.model} | _GREETING | fields)
            except Unusable as fault:
                return fault.detail
            return "" if reply.status == 200 else self._connection.error_message(reply.text)

        # If it refuses a bare greeting too, nothing can be learned from greetings.
        if not refusal_of(self._extras | self._asked) or refusal_of({}):
            return []
        for name, value in self._asked.items():
            if refusal := refusal_of({name: value}):
                raise DFlashError(f"--server refuses {flag(name)} ({refusal}); change that flag or use another server")
        return [name for name, value in self._extras.items() if refusal_of({name: value})]

    def answer(self, history: Sequence[Message], fields: Json, seed: int) -> Json:
        """Return the answer as an OpenAI message, with the token ids if the server gives them."""
        kind = self._kind
        for name in kind.ignores:
            if name in fields:
                raise Unusable(f"{kind.name} does not pass on its {name}", "use vLLM, SGLang or llama.cpp")
        messages = [openai_message(each, for_ollama=kind is _OLLAMA) for each in history]
        request = fields | {"messages": messages, "max_tokens": self._max_tokens, "seed": seed}
        reply = self._complete(request)
        try:
            message = _assistant_message(reply, self._ends)
        except _MALFORMED:
            detail = self._connection.error_message(reply.text)
            raise Unusable(f"the server gave status {reply.status} and no answer", "see its log", detail) from None
        if "prompt_token_ids" not in message:  # which would be stored in place of our prompt
            self._require_untruncated_prompt(request, reply)
        return message

    def _require_untruncated_prompt(self, request: Json, reply: Reply) -> None:
        """Refuse an answer for which the server dropped the start of the prompt, beforehand or while it answered.

        Only the server knows its tokenizer, template and context length, so it is asked again, with the first message
        longer by as many tokens as the answer has. If both fit, its count of the prompt grows by as many.
        """
        counted = reply.usage("prompt_tokens")
        room = max(1, reply.usage("completion_tokens"))
        if len(str(request).encode()) + room <= self._kind.safe_tokens:
            return
        if counted:
            messages = [dict(message) for message in request["messages"]]
            first = next(each for each in messages if each["role"] not in ("system", "developer"))  # those are kept
            filler = " and" * (room + 1)  # each is at least one token, and one may merge with the text's last
            is_text = isinstance(first["content"], str)
            first["content"] = first["content"] + (filler if is_text else [{"type": "text", "text": filler}])
            longer = self._prompt_tokens(request | {"messages": messages})
            if longer is None or longer >= counted + room:  # a server that refuses a long prompt drops nothing
                return
            # Some servers leave out of the count what they have cached, and others make it up.
            if self._prompt_tokens(request) == counted != self._prompt_tokens(_GREETING):
                fix = "raise that (OLLAMA_CONTEXT_LENGTH in Ollama), or lower --max-new-tokens"
                cause = "the server drops the start of the prompt, since prompt and answer exceed its context length"
                raise Unusable(cause, fix, f"it read {counted:,} tokens")
        if not self._has_warned_of_counts:
            self._has_warned_of_counts = True
            url = self._connection.url
            note(f"warning: {url} does not count prompt tokens in full, so it may truncate prompts unnoticed")

    def _prompt_tokens(self, request: Json) -> int | None:
        """Return the server's count of a prompt, or None if it refuses that prompt or fails on it."""
        try:
            reply = self._complete(request | {"max_tokens": 1})
        except Unusable:
            return None
        return reply.usage("prompt_tokens") if reply.status == 200 else None

    def _complete(self, fields: Json) -> Reply:
        return self._connection.request({"model": self.model} | self._extras | self._asked | fields)


def _assistant_message(reply: Reply, ends: TurnEnds | None) -> Json:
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
    content = given.get("content") or ""

    if ends:  # cut an answer that ran past its turn's end
        ids = optional["token_ids"] or []
        length = ends.length_through_tag(ids) or len(ids)
        if length < len(ids):  # what the server parsed out of it may be from the invented turns
            content = ends.text_of(ids[:length])
            optional.update(reasoning_content=None, tool_calls=None, finish_reason="stop", token_ids=ids[:length])
        elif ends.before_tag(content) != content:
            content = ends.before_tag(content)
            optional["finish_reason"] = "stop"
    return {"role": "assistant", "content": content} | {name: value for name, value in optional.items() if value}
