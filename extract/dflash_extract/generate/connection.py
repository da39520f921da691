"""Sends HTTP requests to an OpenAI-compatible server, and repeats them while it is busy or restarting."""

import os
import re
import resource
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NoReturn

import tenacity
import urllib3

from dflash_extract.inputs.rows import Unusable
from dflash_extract.settings import GenerateSettings
from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.json_text import to_json
from dflash_shared.terminal import note

# A request that any server can answer.
GREETING: dict[str, Any] = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}

_BUSY_STATUSES = (408, 425, 429, 503)
_TRIES_ON_A_WORKING_SERVER = 3
_SPARE_FILES = 64  # for the data, the answers and the libraries
_CONNECT_SECONDS = 10.0
_SHORT_REQUEST_SECONDS = 60.0
_FIRST_CONTACT_SECONDS = 3.0  # a wrong address should not take --retry-seconds to show
# Waits double from 0.25 s to 30 s. Half of each is random, so that the threads do not all come back at once.
_BACKOFF = tenacity.wait_exponential(0.125, max=15) + tenacity.wait_random_exponential(0.125, max=15)

_ABORTED_ANSWER = re.compile(r'"finish_reason"\s*:\s*"(abort|error)"')
_ERROR_MESSAGE = re.compile(r'"(?:message|detail|error)"\s*:\s*"((?:[^"\\]|\\.)*)')


@dataclass(frozen=True)
class Reply:
    """What one try of a request brought."""

    status: int | None  # None if no usable reply came, in which case `text` says why
    text: str
    retry_after: float = 0.0  # the seconds that the server asks us to wait

    @property
    def is_busy(self) -> bool:
        return self.status in _BUSY_STATUSES

    @property
    def is_failure(self) -> bool:
        return self.status is None or self.status >= 500

    @property
    def cause(self) -> str:
        return self.text if self.status is None else f"status {self.status}"


@dataclass
class _Patience:
    """How long one request may go on failing. The clock starts at a failure, since an answer may itself take long."""

    seconds: float
    failing_since: float | None = None

    def seconds_left(self) -> float:
        if self.failing_since is None:
            self.failing_since = time.monotonic()
        return self.failing_since + self.seconds - time.monotonic()


class Connection:
    """The address, key and pool of sockets for one server. Any number of threads may share it."""

    def __init__(self, settings: GenerateSettings) -> None:
        self.url = _api_root(settings.server or "")
        self._settings = settings
        self._key = _api_key()
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        self._pool = urllib3.PoolManager(maxsize=settings.concurrency, headers=headers, retries=False)
        self._stopped = threading.Event()

    def stop(self) -> None:
        """Make the requests that are waiting to try again give up."""
        self._stopped.set()

    def list_models(self) -> Reply:
        """Ask for the served models. A server that has no such list still counts as having replied."""
        patience = _Patience(_FIRST_CONTACT_SECONDS)

        def should_retry(reply: Reply) -> bool:
            if reply.is_busy:  # it is there, perhaps still loading its model
                patience.seconds = self._settings.retry_seconds
            return reply.is_busy or reply.status is None

        return self._retried(lambda: self._send("models", None, _SHORT_REQUEST_SECONDS), should_retry, patience)

    def complete(self, body: dict[str, Any]) -> Reply:
        """Ask for a chat completion. Raise `Unusable` if the server keeps failing on it while it answers others."""
        patience = _Patience(self._settings.retry_seconds)
        own_failures = 0

        def should_retry(reply: Reply) -> bool:
            nonlocal own_failures
            if reply.is_failure and not reply.is_busy and self._answers_a_greeting(body["model"]):
                own_failures += 1
                patience.failing_since = None  # the server is not away
                if own_failures == _TRIES_ON_A_WORKING_SERVER:
                    detail = self.error_message(reply.text or reply.cause)
                    raise Unusable("the server fails on it", "see its log, or raise --timeout", detail)
            return reply.is_busy or reply.is_failure

        return self._retried(
            lambda: self._send("chat/completions", body, self._settings.timeout), should_retry, patience
        )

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
        message = _ERROR_MESSAGE.search(text)
        if message:
            one_line = re.sub(r"\\n\s*", " ", message[1])  # it is still JSON text, in which a line break is escaped
            return reason(ValueError(one_line))
        return reason(ValueError(text or "no text"))

    def _retried(self, send: Callable[[], Reply], should_retry: Callable[[Reply], bool], patience: _Patience) -> Reply:
        def last_reply(state: tenacity.RetryCallState) -> Reply:
            assert state.outcome
            return state.outcome.result()

        def wait_seconds(state: tenacity.RetryCallState) -> float:
            wanted = max(_BACKOFF(state), last_reply(state).retry_after)
            return min(wanted, patience.seconds_left())

        def give_up(state: tenacity.RetryCallState) -> NoReturn:
            cause = last_reply(state).cause
            raise DFlashError(f"{self.url} does not answer ({cause}); start it and repeat the command")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(should_retry),
            wait=wait_seconds,
            sleep=self._sleep,
            stop=lambda _: patience.seconds_left() <= 0,
            retry_error_callback=give_up,
        )
        return retrying(send)

    def _sleep(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise CancelledError

    def _answers_a_greeting(self, model: str) -> bool:
        return self._send("chat/completions", {"model": model} | GREETING, _SHORT_REQUEST_SECONDS).status == 200

    def _send(self, path: str, body: dict[str, Any] | None, read_seconds: float) -> Reply:
        """Try once: a POST with a body, and a GET without. Raise for the replies that no later try could change."""
        method = "GET"
        payload = None
        if body is not None:
            method = "POST"
            payload = to_json(body, default=str).encode()
        timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=read_seconds)
        try:
            response = self._pool.request(method, f"{self.url}/{path}", body=payload, timeout=timeout, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            return Reply(None, reason(error.__cause__ or error))

        status = response.status
        text = response.data.decode(errors="replace")
        if status in (401, 403):
            raise DFlashError(f"{self.url} refuses the key (status {status}); set it in OPENAI_API_KEY")
        is_wrong_address = status in (404, 405) or 300 <= status < 400
        if method == "POST" and is_wrong_address:
            raise DFlashError(f"{self.url}/{path} gives status {status} ({self.error_message(text)}); check --server")
        if _ABORTED_ANSWER.search(text):
            return Reply(None, "the answer was aborted")
        retry_after = response.headers.get("Retry-After", "")
        if retry_after.isdecimal():
            return Reply(status, text, float(retry_after))
        return Reply(status, text)


def allowed_concurrency(asked: int) -> int:
    """Each request holds a socket open. Raise this process's limit on open files to fit, as far as it may be raised."""
    needed = asked + _SPARE_FILES
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= needed:
        return asked
    if hard_limit == resource.RLIM_INFINITY or hard_limit >= needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard_limit))
        return asked
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    allowed = max(1, hard_limit - _SPARE_FILES)
    note(f"--concurrency {asked} is lowered to {allowed}, since `ulimit -Hn` allows only {hard_limit} open files")
    return allowed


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


def _api_key() -> str:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise DFlashError("OPENAI_API_KEY holds characters that no key has; set it again")
    return key
