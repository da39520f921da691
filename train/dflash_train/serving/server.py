"""One running engine: started on loopback, sent requests, and stopped whatever happens to this process."""

import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import urllib3

from dflash_shared.errors import DFlashError, reason
from dflash_shared.prometheus import counter_totals
from dflash_train.serving.engines import Engine, cause_in

_HOST = "127.0.0.1"
_STOP_SECONDS = 20
# The engine leads a process group of its own, beside a watcher that reads a pipe from this process. If we are killed,
# the pipe closes, and the watcher ends the whole group.
_WATCHED = f"""
exec 3<&0 </dev/null
(trap '' TERM; read _ <&3; kill -TERM 0; sleep {_STOP_SECONDS}; kill -KILL 0) &
exec "$@" 3<&-
"""


class EngineFailure(DFlashError):
    """The engine would not start, or failed a request."""


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Timing:
    """The answers to some requests, in their order."""

    texts: list[str]
    tokens: list[int]
    seconds: list[float]  # each request's share of the time that all took together
    drafts: float
    decoded: int  # all tokens but each answer's first, which comes with prefill
    steps: float  # the passes of the target that those took, summed over the requests


class Server:
    def __init__(self, engine: Engine, port: int, key: str, timeout: float) -> None:
        self._dialect = engine.dialect
        headers = {"Authorization": f"Bearer {key}"}
        self._pool = urllib3.HTTPConnectionPool(
            _HOST, port, timeout=timeout, maxsize=1024, headers=headers, retries=False
        )

    def is_ready(self) -> bool:
        with suppress(urllib3.exceptions.HTTPError):
            return self._pool.request("GET", "/health", timeout=30).status == 200
        return False

    def time(self, requests: Sequence[Request], concurrency: int) -> Timing:
        """Keep that many requests in flight until all are answered, as `vllm bench serve` does."""
        if self._dialect.reset_path:
            self._request("POST", self._dialect.reset_path)
        before = self._counters()
        threads = ThreadPoolExecutor(concurrency)
        began = time.perf_counter()
        try:
            texts, tokens, latencies = zip(*threads.map(self._complete, requests), strict=True)
        finally:  # after Ctrl-C the requests in flight end with the engine
            threads.shutdown(wait=False, cancel_futures=True)
        share = (time.perf_counter() - began) / sum(latencies)
        counted = self._counters() - before

        drafts = counted[self._dialect.drafts_counter]
        decoded = steps = sum(tokens) - len(requests)
        if self._dialect.accepted_counter:
            # Some steps have no draft, and vLLM counts tokens that are accepted past an answer's end.
            steps = max(drafts, steps - counted[self._dialect.accepted_counter])
        elif drafts:
            steps = drafts
        return Timing(list(texts), list(tokens), [latency * share for latency in latencies], drafts, decoded, steps)

    def _complete(self, request: Request) -> tuple[str, int, float]:
        began = time.perf_counter()
        reply = self._request("POST", "/v1/completions", json=request._asdict() | {"temperature": 0}).json()
        return reply["choices"][0]["text"], reply["usage"]["completion_tokens"], time.perf_counter() - began

    def _counters(self) -> Counter[str]:
        metrics = self._request("GET", "/metrics").data.decode()
        return counter_totals(metrics, (self._dialect.drafts_counter, self._dialect.accepted_counter))

    def _request(self, method: str, path: str, **options: Any) -> urllib3.BaseHTTPResponse:
        response = self._pool.request(method, path, **options)
        if response.status != 200:
            text = " ".join(response.data.decode(errors="replace").split())
            raise urllib3.exceptions.HTTPError(f"{path} gave status {response.status}, {text}")
        return response


@contextmanager
def serving(engine: Engine, arguments: list[str], timeout: float, label: str) -> Iterator[Server]:
    """Run the engine's command, and yield it once it is ready. `label` is for errors, which alone keep its log."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    key = secrets.token_hex()  # in place of any that the user's environment sets
    environment = engine.dialect.environment | dict(os.environ) | {"LLAMA_API_KEY": key, "VLLM_API_KEY": key}
    command = ["sh", "-c", _WATCHED, "sh", *arguments, "--host", _HOST, "--port", str(port)]
    server = Server(engine, port, key, timeout)

    with tempfile.NamedTemporaryFile(prefix="dflash-bench-", suffix=".log", delete=False) as output:
        log = Path(output.name)
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
    problem = ""
    try:
        deadline = time.monotonic() + timeout
        while not server.is_ready():
            if process.poll() is not None:
                problem = f"would not start {label} ({cause_in(log.read_text(errors='replace'))})"
            elif time.monotonic() > deadline:
                problem = f"was not ready {label} after --timeout {timeout:g} seconds"
            if problem:
                break
            time.sleep(0.1)
        else:
            yield server
    except urllib3.exceptions.HTTPError as error:
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)  # the connection of an engine that has crashed closes just before it ends
        cause = reason(error) if process.poll() is None else cause_in(log.read_text(errors="replace"))
        problem = f"failed {label} ({cause})"
    finally:
        _stop(process)
        if not problem:
            log.unlink()
    if problem:
        raise EngineFailure(f"{engine.name} {problem}; its output is in {log}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ask first, since an engine that is killed leaves its shared memory behind."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    with suppress(ProcessLookupError):  # while the watcher lives, no other group can have this id
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
