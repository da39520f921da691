"""Sends HTTP requests to an OpenAI-compatible server, and retries them while it is busy or restarting.

The `openai` client would replace only `_send`. It retries by count and not by time, cannot tell a server that is down
from a prompt that crashes it, and takes three times the CPU for each answer. tenacity and urllib3's `Retry` would
need a callback for each of those rules, which is longer than the loop in `request`.
"""

import json
import os
import random
import re
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import urllib3

from dflash_extract.inputs.records import Unusable
from dflash_extract.settings import GenerateSettings
from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.sealed import to_json

# A request that any server can answer.
GREETING: dict[str, Any] = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}

_BUSY_STATUSES = (408, 425, 429, 503)
_TRIES_ON_A_WORKING_SERVER = 3
_CONNECT_SECONDS = 10.0
_SHORT_REQUEST_SECONDS = 60.0
_FIRST_CONTACT_SECONDS = 3.0  # a wrong address should not take --retry-seconds to show
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30.0  # in seconds

_ABORTED_ANSWER = re.compile(r'"finish_reason"\s*:\s*"(abort|error)"')
_ERROR_MESSAGE = re.compile(r'"(?:message|detail|error)"\s*:\s*"((?:[^"\\]|\\.)*)')


@dataclass
class Reply:
    """What one try of a request brought."""

    status: int | None  # None if no usable reply came, in which case `text` says why
    text: str
    retry_after: float = 0.0  # the seconds that the server asks us to wait
    body: Any = field(default_factory=dict)  # the text, if it is JSON

    def usage(self, name: str) -> int:
        """Return the count of `prompt_tokens` or `completion_tokens`, or 0 if the server gives none."""
        try:
            return int(self.body["usage"][name])
        except (ValueError, LookupError, TypeError, OverflowError):
            return 0


class Connection:
    """The address, key and pool of sockets for one server. Any number of threads may share it."""

    def __init__(self, settings: GenerateSettings) -> None:
        self.url = _api_root(settings.server or "")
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

    def request(self, body: dict[str, Any] | None) -> Reply:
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
            if reply.status in _BUSY_STATUSES:  # it is there, perhaps still loading its model
                seconds = self._settings.retry_seconds
            elif reply.status is not None and (reply.status < 500 or not body):  # a server need not list its models
                return reply
            elif body and self._send({"model": body["model"]} | GREETING, _SHORT_REQUEST_SECONDS).status == 200:
                own_failures += 1
                failing_since = None
                if own_failures == _TRIES_ON_A_WORKING_SERVER:
                    detail = self.error_message(reply.text or cause)
                    raise Unusable("the server fails on it", "see its log, or raise --timeout", detail)

            failing_since = failing_since or time.monotonic()
            seconds_left = failing_since + seconds - time.monotonic()
            if seconds_left <= 0:
                raise DFlashError(f"{self.url} does not answer ({cause}); start it and repeat the command")
            # Half of a wait is random, so that the threads do not all come back at once.
            self._sleep(min(seconds_left, max(reply.retry_after, random.uniform(backoff / 2, backoff))))
            backoff = min(2 * backoff, _LONGEST_WAIT)

    def metrics(self) -> str:
        """Return the server's Prometheus metrics, or no text if it does not give them. No job depends on them."""
        url = re.sub(r"/v[0-9][^/]*$", "", self.url) + "/metrics"
        try:
            response = self._pool.request("GET", url, timeout=_CONNECT_SECONDS, redirect=False)
        except urllib3.exceptions.HTTPError:
            return ""
        return response.data.decode(errors="replace") if response.status == 200 else ""

    def error_message(self, text: str) -> str:
        """Cut a reply's text down to the server's message, with the key hidden in case it was echoed."""
        if self._key:
            text = text.replace(self._key, "***")
        if message := _ERROR_MESSAGE.search(text):
            text = re.sub(r"\\n\s*", " ", message[1])  # it is still JSON text, in which a line break is escaped
        return reason(ValueError(text or "no text"))

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise CancelledError

    def _send(self, body: dict[str, Any] | None, read_seconds: float) -> Reply:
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
        if _ABORTED_ANSWER.search(text):
            return Reply(None, "the answer was aborted")
        retry_after = response.headers.get("Retry-After", "")
        reply = Reply(status, text, float(retry_after) if retry_after.isdecimal() else 0.0)
        with suppress(ValueError, RecursionError):
            reply.body = json.loads(text)
        with self._lock:
            self.generated_tokens += reply.usage("completion_tokens")
        return reply


def _api_root(server: str) -> str:
    """Return the address that ends in `/v1` or the like, from a bare host, that address, or the endpoint's own."""
    try:
        url = urllib3.util.parse_url(server)
    except ValueError:
        url = urllib3.util.Url()
    if url.scheme not in ("http", "https") or not url.host or url.auth or url.query:
        raise DFlashError("--server takes an address such as http://localhost:8000, with any key in OPENAI_API_KEY")
    path = (url.path or "").rstrip("/").removesuffix("/chat/completions")
    if not re.search("/v[0-9]", path):
        path += "/v1"
    return f"{url.scheme}://{url.netloc}{path}"
