"""What each engine can serve, and the command that serves an export in it.

These facts come from reading vLLM 0.35 and 0.36, SGLang 1.0, llama.cpp and transformers 5.27.
"""

import json
import re
from dataclasses import dataclass
from shlex import quote

from dflash_shared.store.layout import TargetInfo
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS

# The engines that load each `--format`.
ENGINES: dict[str, tuple[str, ...]] = {
    "dflash": ("vllm", "sglang", "llama.cpp", "dflash"),
    "transformers": ("transformers",),
}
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


def why_engine_refuses(engine: str, drafter: DrafterConfig, target: TargetInfo) -> str | None:
    """Say why the engine would not serve the drafter as it was trained, or return None if it would."""
    kind = DRAFTERS[drafter.drafter].kind
    if engine not in kind.engines:
        return f"it has no {drafter.drafter}"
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


def _vllm(drafter: DrafterConfig, target: TargetInfo, path: str) -> Usage:
    method = DRAFTERS[drafter.drafter].kind.method
    config = json.dumps({"method": method, "model": path, "num_speculative_tokens": drafter.drafted})
    return Usage("sh", f"vllm serve {_target_arguments(target)} \\\n  --speculative-config {quote(config)}")


def _sglang(drafter: DrafterConfig, target: TargetInfo, path: str) -> Usage:
    method = DRAFTERS[drafter.drafter].kind.method
    return Usage(
        "sh",
        f"python -m sglang.launch_server --model-path {_target_arguments(target)} \\\n"
        f"  --speculative-algorithm {method.upper()} --speculative-draft-model-path {quote(path)} \\\n"
        f"  --speculative-num-draft-tokens {drafter.drafted + 1}",
    )


def _llama_cpp(drafter: DrafterConfig, target: TargetInfo, path: str) -> Usage:
    lines = []
    folder = quote(target.model)
    if target.revision:  # the target is on the Hub, and the converter needs a folder
        folder = "target"
        lines.append(f"hf download {_target_arguments(target)} --local-dir {folder}")
    lines += [
        f"python convert_hf_to_gguf.py {folder} --outfile target.gguf",
        f"python convert_hf_to_gguf.py {quote(path)} --target-model-dir {folder} --outfile drafter.gguf",
        f"llama-server -m target.gguf -md drafter.gguf --spec-type draft-{drafter.drafter} "
        f"--spec-draft-n-max {drafter.drafted}",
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
