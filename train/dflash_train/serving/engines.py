"""How llama.cpp, vLLM and SGLang are found and started. All three answer OpenAI's completions and count drafts.

The flags that make them draft are in `export/engines.py`, since the model card shows the same ones.
"""

import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from dflash_shared.engine_targets import RELEASES
from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.local import is_remote
from dflash_shared.store.layout import TargetInfo
from dflash_train.export.engines import drafting_flags
from dflash_train.serving.gguf_files import require_gguf
from dflash_train.settings import BenchSettings

# The oldest releases that an export has been run in or checked against.
_MINIMUM_VERSIONS = {"vllm": "0.32", "sglang": "1.0"}
# The number, then a suffix and a build's id. The rest of the line may name a host or a path, and the version is public.
_VERSION = re.compile(r"(?:^|version: )(\d+(?:\.\d+)*)([\w.+-]*(?: \((?:build|commit|[\da-f, ])+\))?)", re.MULTILINE)


@dataclass(frozen=True)
class Dialect:
    """What differs from one engine to the next."""

    program: str
    before_model: str
    version_flag: str
    load_flag: str  # that sets how many requests it runs at once
    # For timing alone. Prompts are sent more than once, so no prefix may be cached.
    timing_flags: str
    drafts_counter: str  # in Prometheus: the passes of the target that verified a draft
    accepted_counter: str | None  # the drafted tokens that they accepted
    reset_path: str | None = None  # that clears what it remembers of earlier answers
    environment: dict[str, str] = field(default_factory=dict)  # the user's own variables override these


DIALECTS = {
    "llama.cpp": Dialect(
        program="llama-server",
        before_model="-m",
        version_flag="--version",
        load_flag="--parallel",
        timing_flags="--metrics --no-cache-prompt --cache-ram 0 --ctx-size {all_tokens}",
        drafts_counter="llamacpp:spec_decode_num_drafts_total",
        accepted_counter="llamacpp:spec_decode_num_accepted_tokens_total",
    ),
    "vllm": Dialect(
        program="vllm",
        before_model="serve",
        version_flag="--version",
        load_flag="--max-num-seqs",
        timing_flags="--no-enable-prefix-caching --max-model-len {tokens}",
        drafts_counter="vllm:spec_decode_num_drafts_total",
        accepted_counter="vllm:spec_decode_num_accepted_tokens_total",
        environment={"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"},
    ),
    "sglang": Dialect(
        program="sglang",
        before_model="serve --model-path",
        version_flag="version",
        load_flag="--max-running-requests",
        timing_flags="--enable-metrics --disable-radix-cache",
        drafts_counter="sglang:spec_verify_calls_total",
        accepted_counter=None,
        reset_path="/flush_cache?timeout=60",
    ),
}


@dataclass(frozen=True)
class Engine:
    """An engine that is installed, with the target that it is to load."""

    name: str
    program: str
    version: str
    model: list[str]  # the target's name, and perhaps the flag for its revision
    user_flags: list[str]

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.name]

    def command(self, concurrency: int, flags: list[str]) -> list[str]:
        """The user's flags come last, so that they win."""
        flags = [self.dialect.load_flag, str(concurrency), *flags]
        return [self.program, *self.dialect.before_model.split(), *self.model, *flags, *self.user_flags]


def find_engine(settings: BenchSettings, target: TargetInfo, kind: str) -> Engine:
    """Check that the engine is there and knows this kind of drafter, without starting a server."""
    name = settings.engine
    model = _model(settings, target)
    try:
        user_flags = shlex.split(settings.engine_args)
    except ValueError as error:
        raise DFlashError(f"--engine-args cannot be split ({reason(error)}); quote it as in a shell") from None
    is_trusted = any(word.replace("_", "-") == "--trust-remote-code" for word in user_flags)
    if target.remote_code and name != "llama.cpp" and not is_trusted:
        raise DFlashError("the target needs code of its own; read that code, and add --engine-args=--trust-remote-code")
    chosen_by_rows = {word for word in drafting_flags(name, kind, 1, "path") if word.startswith("-")}
    for word in user_flags:
        if re.split("[=.]", word)[0].replace("_", "-") in chosen_by_rows:
            raise DFlashError(f"--engine-args has {word}, which `bench` sets for each row; leave it out")

    wanted = settings.engine_path or DIALECTS[name].program
    is_file_here = settings.engine_path and settings.engine_path.is_file()  # a Path has dropped any "./"
    program = shutil.which(Path(wanted).absolute() if is_file_here else wanted)
    if program is None:
        raise DFlashError(f"there is no program {wanted}; install {RELEASES[name]}, or give its --engine-path")
    program = str(program)

    found = _VERSION.search(_output(program, DIALECTS[name].version_flag, settings))
    if found is None:
        raise DFlashError(f"{program} prints no version of {name}; give `{DIALECTS[name].program}` as --engine-path")
    if name in _MINIMUM_VERSIONS:
        # A build from source with no tags calls itself 0.0 or 0.1.
        is_too_old = Version("0.2") <= Version(found[1]) < Version(_MINIMUM_VERSIONS[name])
    else:  # llama.cpp's versions are in no order that we could compare
        is_too_old = f"draft-{kind}" not in _output(program, "--help", settings)
    version = found[1] + found[2]
    if is_too_old:
        raise DFlashError(f"{program} is version {version}, too old to serve {kind}; install {RELEASES[name]}")
    return Engine(name, program, version, model, user_flags)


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


def _output(program: str, argument: str, settings: BenchSettings) -> str:
    try:
        done = subprocess.run(
            [program, argument],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=settings.timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DFlashError(f"{program} does not run ({reason(error)}); check --engine-path") from None
    output = done.stdout + done.stderr
    if done.returncode:
        raise DFlashError(f"`{program} {argument}` fails ({cause_in(output)}); check that installation")
    return output


def cause_in(log: str) -> str:
    """Pick the line of an engine's output that says why it failed. The first error is the cause of the later ones."""
    lines = [line for line in log.splitlines() if line.strip() and "WARNING" not in line]
    errors = (re.search(r"\b(\w+Error: |Exception: |error\b|GGML_ASSERT).*|(?<=\d E ).*", line) for line in lines)
    line = next((found[0] for found in errors if found), lines[-1] if lines else "it printed nothing")
    return reason(Exception(" ".join(line.split())))
