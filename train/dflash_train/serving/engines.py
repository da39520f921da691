"""Finds llama.cpp, vLLM or SGLang, runs it as a server on loopback, and times requests to its OpenAI completions API.

The server is stopped whatever happens to this process. The flags that make it draft are in `export/engines.py`, since
the model card shows the same ones.
"""

import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import urllib3

from dflash_shared.engines import RELEASES, counter_totals
from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.location import is_remote
from dflash_shared.store.layout import TargetInfo
from dflash_train.export.engines import drafting_flags
from dflash_train.serving.model_files import require_gguf
from dflash_train.settings import BenchSettings

# The number, then a suffix and a build's id. The rest of the line may name a host or a path, and the version is public.
_VERSION = re.compile(r"(?:^|version: )(\d[\w.+-]*(?: \((?:build|commit|[\da-f, ])+\))?)", re.MULTILINE)
_HOST = "127.0.0.1"
_STOP_SECONDS = 20
# The engine leads a process group of its own, beside a watcher that reads a pipe from this process. If we are killed,
# the pipe closes, and the watcher ends the group.
_WATCHED = f"""
exec 3<&0 </dev/null
(trap '' TERM; read _ <&3; kill -TERM 0; sleep {_STOP_SECONDS}; kill -KILL 0) &
exec "$@" 3<&-
"""


@dataclass(frozen=True)
class EngineSpec:
    """What differs from one engine to the next."""

    command: str  # up to the target's name
    concurrency_flag: str  # that sets how many requests it runs at once
    # For timing alone. Prompts are sent more than once, so no prefix may be cached.
    timing_flags: str
    drafts_counter: str  # in Prometheus: the passes of the target that verified a draft
    accepted_counter: str | None  # the drafted tokens that they accepted
    version_flag: str = "--version"
    reset_path: str | None = None  # that clears what it remembers of earlier answers
    environment: dict[str, str] = field(default_factory=dict)  # the user's own variables override these


_SPECS = {
    "llama.cpp": EngineSpec(
        command="llama-server -m",
        concurrency_flag="--parallel",
        timing_flags="--metrics --no-cache-prompt --cache-ram 0 --ctx-size {all_tokens}",
        drafts_counter="llamacpp:spec_decode_num_drafts_total",
        accepted_counter="llamacpp:spec_decode_num_accepted_tokens_total",
    ),
    "vllm": EngineSpec(
        command="vllm serve",
        concurrency_flag="--max-num-seqs",
        timing_flags="--no-enable-prefix-caching --max-model-len {tokens}",
        drafts_counter="vllm:spec_decode_num_drafts_total",
        accepted_counter="vllm:spec_decode_num_accepted_tokens_total",
        environment={"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"},
    ),
    "sglang": EngineSpec(
        command="sglang serve --model-path",
        version_flag="version",
        concurrency_flag="--max-running-requests",
        timing_flags="--enable-metrics --disable-radix-cache",
        drafts_counter="sglang:spec_verify_calls_total",
        accepted_counter=None,
        reset_path="/flush_cache?timeout=60",
    ),
}


class EngineFailure(DFlashError):
    """The engine would not start, or failed a request."""


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int


class Timing(NamedTuple):
    """The answers to each prompt. Those to a repeated prompt are joined, since they are not independent samples."""

    texts: list[str]
    tokens: list[int]
    seconds: list[float]  # each prompt's share of the time that all took together
    drafts: float
    decoded: int  # all tokens but each answer's first, which comes with prefill
    steps: float  # the passes of the target that those took, summed over the requests


class Engine:
    """An installed engine, with the target that it is to load. `time` sends requests while it is `serving`."""

    def __init__(self, settings: BenchSettings, target: TargetInfo, kind: str) -> None:
        """Check that the engine is there and can take the settings, without starting a server."""
        self.name = name = settings.engine
        self.spec = _SPECS[name]
        self._timeout = settings.timeout
        self.model = _model(settings, target)  # the target's name, and perhaps the flag for its revision
        try:
            self._user_flags = shlex.split(settings.engine_args)
        except ValueError as error:
            raise DFlashError(f"--engine-args cannot be split ({reason(error)}); quote it as in a shell") from None
        is_trusted = any(word.replace("_", "-") == "--trust-remote-code" for word in self._user_flags)
        if target.remote_code and name != "llama.cpp" and not is_trusted:
            raise DFlashError("the target needs code of its own; read it, and add --engine-args=--trust-remote-code")
        if not settings.model and any(word.startswith("--trust") for word in self._user_flags):
            raise DFlashError(f"a store does not choose whose code runs; give --model, which it calls {target.model}")
        set_by_bench = {word for word in drafting_flags(name, kind, 1, "path") if word.startswith("-")}
        for word in self._user_flags:
            if re.split("[=.]", word)[0].replace("_", "-") in set_by_bench:
                raise DFlashError(f"--engine-args has {word}, which `bench` sets for each method; leave it out")

        usual_program, *self._before_model = self.spec.command.split()
        wanted = settings.engine_path or usual_program
        is_file_here = settings.engine_path and settings.engine_path.is_file()  # a Path has dropped any "./"
        self._program = program = str(shutil.which(Path(wanted).absolute() if is_file_here else wanted) or "")
        if not program:
            raise DFlashError(f"there is no program {wanted}; install {RELEASES[name]}, or give its --engine-path")

        try:
            asked = [program, self.spec.version_flag]
            done = subprocess.run(asked, input="", capture_output=True, errors="replace", timeout=self._timeout)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise DFlashError(f"{program} does not run ({reason(error)}); check --engine-path") from None
        output = done.stdout + done.stderr
        found = None if done.returncode else _VERSION.search(output)
        if found is None:
            raise DFlashError(f"{program} prints no version of {name} ({_cause_in(output)}); check --engine-path")
        self.version = found[1]

    def command(self, concurrency: int, flags: list[str]) -> list[str]:
        """The user's flags come last, so that they win."""
        flags = [self.spec.concurrency_flag, str(concurrency), *flags]
        return [self._program, *self._before_model, *self.model, *flags, *self._user_flags]

    @contextmanager
    def serving(self, arguments: list[str], label: str) -> Iterator[None]:
        """Run the command, and enter the block once it is ready. `label` is for errors, which alone keep its log."""
        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        key = secrets.token_hex()  # in place of any that the user's environment sets
        environment = self.spec.environment | dict(os.environ) | {"LLAMA_API_KEY": key, "VLLM_API_KEY": key}
        command = ["sh", "-c", _WATCHED, "sh", *arguments, "--host", _HOST, "--port", str(port)]
        headers = {"Authorization": f"Bearer {key}"}
        self._pool = urllib3.HTTPConnectionPool(_HOST, port, maxsize=1024, headers=headers, retries=False)

        with tempfile.NamedTemporaryFile(prefix="dflash-bench-", suffix=".log", delete=False) as output:
            log = Path(output.name)
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
        problem = ""
        try:
            deadline = time.monotonic() + self._timeout
            is_ready = False
            while not is_ready and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.1)
                with suppress(urllib3.exceptions.HTTPError):
                    is_ready = self._pool.request("GET", "/health", timeout=30).status == 200
            if is_ready:
                yield
            elif process.poll() is None:
                problem = f"was not ready {label} after --timeout {self._timeout:g} seconds"
            else:
                problem = f"would not start {label} ({_cause_in(log.read_text(errors='replace'))})"
                problem += f"; check that it is {RELEASES[self.name]} or later"
        except urllib3.exceptions.HTTPError as error:
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)  # the connection of an engine that has crashed closes just before it ends
            cause = reason(error) if process.poll() is None else _cause_in(log.read_text(errors="replace"))
            problem = f"failed {label} ({cause})"
        finally:
            process.terminate()  # ask first, since an engine that is killed leaves its shared memory behind
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            with suppress(ProcessLookupError):  # while the watcher lives, no other group can have this id
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            if not problem:
                log.unlink()
        if problem:
            raise EngineFailure(f"{self.name} {problem}; its output is in {log}")

    def time(self, requests: Sequence[Request], concurrency: int) -> Timing:
        """Keep that many requests in flight until all are answered, as `vllm bench serve` does."""
        if self.spec.reset_path:
            self._request("POST", self.spec.reset_path)
        before = self._counters()
        threads = ThreadPoolExecutor(concurrency)
        began = time.perf_counter()
        try:
            texts, tokens, latencies = zip(*threads.map(self._complete, requests), strict=True)
        finally:  # after Ctrl-C the requests in flight end with the engine
            threads.shutdown(wait=False, cancel_futures=True)
        share = (time.perf_counter() - began) / sum(latencies)
        counted = self._counters() - before

        drafts = counted[self.spec.drafts_counter]
        decoded = steps = sum(tokens) - len(requests)
        if self.spec.accepted_counter:
            # Some steps have no draft, and vLLM counts tokens that are accepted past an answer's end.
            steps = max(drafts, steps - counted[self.spec.accepted_counter])
        elif drafts:
            steps = drafts

        copies = defaultdict(list)
        for number, request in enumerate(requests):
            copies[tuple(request.prompt)].append(number)
        joined_texts = ["".join(texts[n] for n in numbers) for numbers in copies.values()]
        joined_tokens = [sum(tokens[n] for n in numbers) for numbers in copies.values()]
        seconds = [share * sum(latencies[n] for n in numbers) for numbers in copies.values()]
        return Timing(joined_texts, joined_tokens, seconds, drafts, decoded, steps)

    def _complete(self, request: Request) -> tuple[str, int, float]:
        began = time.perf_counter()
        reply = self._request("POST", "/v1/completions", json=request._asdict() | {"temperature": 0}).json()
        return reply["choices"][0]["text"], reply["usage"]["completion_tokens"], time.perf_counter() - began

    def _counters(self) -> Counter[str]:
        metrics = self._request("GET", "/metrics").data.decode()
        return counter_totals(metrics, (self.spec.drafts_counter, self.spec.accepted_counter))

    def _request(self, method: str, path: str, **options: Any) -> urllib3.BaseHTTPResponse:
        response = self._pool.request(method, path, timeout=self._timeout, **options)
        if response.status != 200:
            text = " ".join(response.data.decode(errors="replace").split())
            raise urllib3.exceptions.HTTPError(f"{path} gave status {response.status}, {text}")
        return response


def _model(settings: BenchSettings, target: TargetInfo) -> list[str]:
    """A store is data. It can name a model, but never a flag, and nothing here asks an engine to trust remote code."""
    if settings.engine == "llama.cpp":
        require_gguf(settings.model, "--model", "the target")
    given = settings.model or target.model
    if target.base_model and {given, str(Path(given).resolve())} & {target.model, target.base_model}:
        raise DFlashError("the target is a PEFT adapter; merge it as an export's card shows, and give that as --model")
    if settings.model:
        return [settings.model]
    if is_remote(str(settings.store)):
        raise DFlashError(f"a remote store does not choose what is loaded; give --model, which it calls {target.model}")
    if target.model.startswith("-") or (target.revision or "").startswith("-"):
        raise DFlashError(f"the store {settings.store} names its target like a flag; give --model")
    return [target.model, "--revision", target.revision] if target.revision else [target.model]


def _cause_in(log: str) -> str:
    """Pick the line of an engine's output that says why it failed. The first error is the cause of the later ones."""
    lines = [line for line in log.splitlines() if line.strip() and "WARNING" not in line]
    errors = (re.search(r"\b(\w+Error: |Exception: |error\b|GGML_ASSERT).*|(?<=\d E ).*", line) for line in lines)
    line = next((found[0] for found in errors if found), lines[-1] if lines else "it printed nothing")
    return reason(Exception(" ".join(line.split())))
