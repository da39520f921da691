"""What each engine can serve, and the command that serves an export in it.

These facts come from reading vLLM 0.35 and 0.36, SGLang 1.0, llama.cpp and transformers 5.27.
"""

import json
import re
from dataclasses import dataclass
from shlex import join, quote
from typing import NamedTuple

from dflash_shared.store.layout import TargetInfo
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.formats.costs import MTP, NGRAM, NO_DRAFTER

# The engines that load each `--format`.
ENGINES: dict[str, tuple[str, ...]] = {
    "dflash": ("vllm", "sglang", "llama.cpp", "dflash"),
    "transformers": ("transformers",),
}
# The oldest releases that an export has been run in or checked against.
MINIMUM_VERSIONS = {"vllm": "0.32", "sglang": "1.0"}
VERSIONS = {
    "vllm": f"vLLM {MINIMUM_VERSIONS['vllm']} or later",
    "sglang": f"SGLang {MINIMUM_VERSIONS['sglang']} or later",
    "llama.cpp": "llama.cpp at commit f5e6915 or later",
    "dflash": "dflash 0.1.0",
    "transformers": "transformers 5.27 or later",
}
ADVICE = {
    "vllm": 'To quantise the drafter, add `"quantization": "fp8"` to the speculative config.',
    "sglang": "To quantise the drafter, add `--speculative-draft-model-quantization fp8`.",
    "llama.cpp": (
        "`convert_hf_to_gguf.py` is at the top of its source tree. To quantise the drafter, add `--outtype q8_0`. "
        "On a CPU the build must be native (`cmake -B build -DGGML_NATIVE=ON`): with a generic one, verifying a draft "
        "can cost more than it saves."
    ),
}
_NGRAM_LOOKUP = 3  # tokens that must match earlier text; llama.cpp's default of 12 would rarely draft
# These engines run the target with code of their own, which gives no anchor-layer states for the model types that
# match. The lists are not complete.
_IN_NEITHER_VLLM_NOR_SGLANG = (
    "gemma|gemma2|gemma3n?(_text)?|inkling.*|mixtral|glm4|glm4_moe|cohere|cohere2|ernie4_5_moe|exaone4|exaone_moe"
    "|falcon_h1|gpt2|mamba2?"
)
_TARGETS_WITHOUT_STATES = {
    "vllm": f"{_IN_NEITHER_VLLM_NOR_SGLANG}|granitemoehybrid|qwen4.*|glm4_moe_lite|lfm2(_moe)?",
    "sglang": (
        f"{_IN_NEITHER_VLLM_NOR_SGLANG}|granite.*|qwen2(_moe)?|phi|phimoe|olmo[23e]?|minimax_m2|cohere2_moe|qwen3_vl"
        "|qwen2(_5)?_vl|llama4|glm4v(_moe)?|ernie4_5|hunyuan_v1_(dense|moe)|apertus|arcee|starcoder2|falcon_mamba"
    ),
    "llama.cpp": "gemma|gemma2|gemma3(_text)?|qwen2|phi",
}
_TARGETS_WITH_SEVERAL_STREAMS = "deepseek_v4|glm5_next.*|qwen4.*"
# SGLang picks another class for a Mistral 3 target by its name, and only that one gives states.
_MISTRAL_NAMES_IN_SGLANG = "mistral-small-4|mistral-large-3|leanstral"


class DraftVocab(NamedTuple):
    """An export's reduced vocabulary."""

    size: int
    # llama.cpp's converter reads one only under DSpark's architecture, though a DFlash then still runs as itself.
    named_as_dspark: bool


def why_engine_refuses(
    engine: str, drafter: DrafterConfig, target: TargetInfo, vocab: DraftVocab | None = None
) -> str | None:
    """Say why the engine would not serve the drafter as it was trained, or return None if it would."""
    kind = DRAFTERS[drafter.drafter].kind
    if engine not in kind.engines:
        return f"it has no {drafter.drafter}"
    if vocab and (why := _why_no_draft_vocab(engine, drafter.drafter, vocab)):
        return why
    if engine in _TARGETS_WITHOUT_STATES:
        if re.fullmatch(_TARGETS_WITHOUT_STATES[engine], target.model_type):
            return f"it cannot take states from a {target.model_type} target"
        if target.head_bias:
            return "it leaves out the bias of the target's head"

    is_causal = [pattern.causal for pattern in drafter.attention_patterns]
    if engine == "transformers" and (any(drafter.windows) or any(is_causal)):
        return "it has no causal layers, and counts a sliding window differently"
    if engine == "llama.cpp" and any(is_causal) and not all(is_causal):
        return "it cannot mix causal sliding layers with full ones"
    if engine == "sglang" and (why := _why_sglang_refuses(drafter.drafter, target)):
        return why
    if engine not in ("vllm", "sglang") and re.fullmatch(_TARGETS_WITH_SEVERAL_STREAMS, target.model_type):
        return "it does not reduce this target's residual streams to the stored states"
    if engine == "vllm" and (drafter.head_dim % 8 or not 32 <= drafter.head_dim <= 256):
        return f"its attention kernels lack the head size {drafter.head_dim}"
    return None


def _why_no_draft_vocab(engine: str, kind_name: str, vocab: DraftVocab) -> str | None:
    if engine not in ("vllm", "llama.cpp") or kind_name not in ("dflash", "dspark"):
        return f"it reads no --draft-vocab for {kind_name}"
    if kind_name == "dflash" and vocab.named_as_dspark != (engine == "llama.cpp"):
        return f"a dflash with --draft-vocab needs an export of its own, with --engine {engine}"
    return None


def _why_sglang_refuses(kind_name: str, target: TargetInfo) -> str | None:
    is_dspark = DRAFTERS[kind_name].kind.method == "dspark"
    if is_dspark and target.embedding_scale != 1:
        return "it scales dspark's embedding a second time"
    if DRAFTERS[kind_name].kind.drafts_lattice and target.embedding_scale != 1:
        return "it may scale the candidates' embeddings, which the reranker learned to read unscaled"
    if target.model_type.startswith("muse_glimmer") and kind_name != "dflash2":
        return "it counts this target's layers from another start, except for dflash2"
    if target.model_type in ("deepseek_v4", "kimi_linear") and not is_dspark:
        return "it takes this target's states only for dspark"
    if target.model_type == "mistral3" and not re.search(_MISTRAL_NAMES_IN_SGLANG, target.model.lower()):
        return "it cannot take states from a mistral3 target in transformers' layout"
    return None


@dataclass(frozen=True)
class Usage:
    """Code for the user to run, and its language as a Markdown code block names it."""

    language: str
    code: str


def usage(engine: str, drafter: DrafterConfig, target: TargetInfo, path: str) -> Usage:
    """Return the code that serves the drafter at `path` in this engine."""
    by_engine = {
        "vllm": _vllm,
        "sglang": _sglang,
        "llama.cpp": _llama_cpp,
        "dflash": _dflash_package,
        "transformers": _transformers,
    }
    return by_engine[engine](drafter, target, path)


def drafting_flags(engine: str, method: str, speculative_tokens: int, path: str = "") -> list[str]:
    """Return the flags that make a server draft. `method` is as in the costs file, and `path` is our drafter's."""
    if method == NO_DRAFTER:
        return []
    count = str(speculative_tokens)
    if engine == "llama.cpp":
        if method == NGRAM:
            lookup = ["--spec-ngram-simple-size-n", str(_NGRAM_LOOKUP), "--spec-ngram-simple-size-m", count]
            return ["--spec-type", "ngram-simple", *lookup]
        return [*(["-md", path] if path else []), "--spec-type", f"draft-{method}", "--spec-draft-n-max", count]

    name = DRAFTERS[method].kind.method if path else method
    if engine == "vllm":
        source = {"model": path} if path else {"prompt_lookup_max": _NGRAM_LOOKUP} if method == NGRAM else {}
        config = {"method": name, **source, "num_speculative_tokens": speculative_tokens}
        return ["--speculative-config", json.dumps(config)]

    flags = ["--speculative-algorithm", "NEXTN" if method == MTP else name.upper()]
    if path:
        flags += ["--speculative-draft-model-path", path]
    if method == MTP:
        flags += ["--speculative-eagle-topk", "1", "--speculative-num-steps", count]
    if name == "dspark":  # or it takes the config's, and refuses another number of draft tokens
        flags += ["--speculative-dspark-block-size", count]
    return [*flags, "--speculative-num-draft-tokens", str(speculative_tokens + 1)]


def with_speculative_tokens(text: str, engine: str, count: int) -> str:
    """Change that number in the commands of one engine, wherever `text` has them."""
    numbers = {
        "vllm": {'"num_speculative_tokens":': count},
        "sglang": {"--speculative-dspark-block-size": count, "--speculative-num-draft-tokens": count + 1},
        "llama.cpp": {"--spec-draft-n-max": count},
    }
    for flag, number in numbers.get(engine, {}).items():
        text = re.sub(rf"{flag} \d+", f"{flag} {number}", text)
    return text


def _whole_block(engine: str, drafter: DrafterConfig, path: str) -> str:
    return join(drafting_flags(engine, drafter.drafter, drafter.drafted, path))


def _vllm(drafter: DrafterConfig, target: TargetInfo, path: str) -> Usage:
    return Usage("sh", f"vllm serve {_target_arguments(target)} \\\n  {_whole_block('vllm', drafter, path)}")


def _sglang(drafter: DrafterConfig, target: TargetInfo, path: str) -> Usage:
    flags = _whole_block("sglang", drafter, path)
    return Usage("sh", f"python -m sglang.launch_server --model-path {_target_arguments(target)} \\\n  {flags}")


def _llama_cpp(drafter: DrafterConfig, target: TargetInfo, path: str) -> Usage:
    lines = []
    folder = quote(target.model)
    if target.revision:  # the target is on the Hub, and the converter needs a folder
        folder = "target"
        lines.append(f"hf download {_target_arguments(target)} --local-dir {folder}")
    lines += [
        f"python convert_hf_to_gguf.py {folder} --outfile target.gguf",
        f"python convert_hf_to_gguf.py {quote(path)} --target-model-dir {folder} --outfile drafter.gguf",
        f"llama-server -m target.gguf {_whole_block('llama.cpp', drafter, 'drafter.gguf')}",
    ]
    return Usage("sh", "\n".join(lines))


def _dflash_package(drafter: DrafterConfig, target: TargetInfo, path: str) -> Usage:
    architecture = DRAFTERS[drafter.drafter].kind.architecture
    lines = [
        f"from dflash.model import {architecture}",
        "from transformers import AutoModelForCausalLM",
        "",
        _line_that_loads(target),
        f"drafter = {architecture}.from_pretrained({path!r}, dtype=target.dtype)",
        f"output = drafter.spec_generate(target, input_ids, 32, stop_token_ids={target.stop_token_ids})",
    ]
    return Usage("python", "\n".join(lines))


def _transformers(drafter: DrafterConfig, target: TargetInfo, path: str) -> Usage:
    lines = [
        "from transformers import AutoModel, AutoModelForCausalLM",
        "",
        _line_that_loads(target),
        f"drafter = AutoModel.from_pretrained({path!r}, dtype=target.dtype)",
        'output = target.generate(input_ids, assistant_model=drafter, speculation_type="dflash", max_new_tokens=32)',
    ]
    return Usage("python", "\n".join(lines))


def _target_arguments(target: TargetInfo) -> str:
    """Name the target on a shell's command line."""
    if target.revision:
        return f"{quote(target.model)} --revision {quote(target.revision)}"
    return quote(target.model)


def _line_that_loads(target: TargetInfo) -> str:
    arguments = repr(target.model)
    if target.revision:
        arguments += f", revision={target.revision!r}"
    return f"target = AutoModelForCausalLM.from_pretrained({arguments}, use_kernels=False)"
