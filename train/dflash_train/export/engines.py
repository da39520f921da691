"""What each engine makes of an export, from reading vLLM 0.35, SGLang 1.0, llama.cpp and transformers 5.27."""

import json
import re
from collections.abc import Iterator
from shlex import quote

from dflash_shared.store.layout import TargetInfo
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS

ENGINES = {"dflash": ("vllm", "sglang", "llama.cpp", "dflash"), "transformers": ("transformers",)}  # by format
_KINDS = {"dflash": ("dflash", "dflash2"), "transformers": ("dflash",)}  # the other engines have all
# Model types from which an engine cannot take anchor-layer states. The lists are not complete.
_NO_STATES = {
    "vllm": "gemma|gemma2|gemma3(_text)?|granitemoehybrid",
    "sglang": "gemma|gemma2|gemma3(_text)?|granite.*|qwen2|phi",
    "llama.cpp": "gemma|gemma2|gemma3(_text)?|qwen2|phi",
}


def why_engine_refuses(engine: str, drafter: DrafterConfig, target: TargetInfo) -> str | None:
    """Why the engine would not serve the drafter as it was trained."""
    return next(_reasons_to_refuse(engine, drafter, target), None)


def _reasons_to_refuse(engine: str, drafter: DrafterConfig, target: TargetInfo) -> Iterator[str]:
    causal = {pattern.causal for pattern in drafter.attention_patterns}
    if drafter.drafter not in _KINDS.get(engine, DRAFTERS):
        yield f"it has no {drafter.drafter}"
    if engine == "transformers" and (any(drafter.windows) or True in causal):
        yield "it has no causal layers, and counts a sliding window differently"
    if engine in _NO_STATES:
        if re.fullmatch(_NO_STATES[engine], target.model_type):
            yield f"it cannot take states from a {target.model_type} target"
        if target.head_bias:
            yield "it leaves out the bias of the target's head"
    if engine == "llama.cpp" and len(causal) > 1:
        yield "it cannot mix causal sliding layers with full ones"
    if engine == "sglang" and drafter.drafter == "dspark" and target.embedding_scale != 1:
        yield "it scales dspark's embedding a second time"
    if engine == "sglang" and target.model_type.startswith("muse_glimmer"):
        yield "it counts this target's layers from another start"
    if engine == "vllm" and (drafter.head_dim % 8 or not 32 <= drafter.head_dim <= 256):
        yield f"its attention kernels lack the head size {drafter.head_dim}"


def usage(engine: str, drafter: DrafterConfig, target: TargetInfo, path: str) -> tuple[str, str]:
    """A language, and the code that serves the drafter at `path`."""
    model, revision = quote(target.model), f" --revision {quote(target.revision)}" if target.revision else ""
    method = DRAFTERS[drafter.drafter].method
    if engine == "vllm":
        config = json.dumps({"method": method, "model": path, "num_speculative_tokens": drafter.drafted})
        return "sh", f"vllm serve {model}{revision} \\\n  --speculative-config {quote(config)}"
    if engine == "sglang":
        return "sh", (
            f"python -m sglang.launch_server --model-path {model}{revision} \\\n"
            f"  --speculative-algorithm {method.upper()} --speculative-draft-model-path {quote(path)} \\\n"
            f"  --speculative-num-draft-tokens {drafter.drafted + 1}"
        )
    if engine == "llama.cpp":
        fetch, folder = (f"hf download {model}{revision} --local-dir target\n", "target") if revision else ("", model)
        return "sh", (
            f"{fetch}python convert_hf_to_gguf.py {folder} --outfile target.gguf\n"
            f"python convert_hf_to_gguf.py {quote(path)} --target-model-dir {folder} --outfile drafter.gguf\n"
            f"llama-server -m target.gguf -md drafter.gguf --spec-type draft-{drafter.drafter} "
            f"--spec-draft-n-max {drafter.drafted}"
        )
    source = f"{target.model!r}, revision={target.revision!r}" if target.revision else repr(target.model)
    opening = f"target = AutoModelForCausalLM.from_pretrained({source}, use_kernels=False)\n"
    if engine == "transformers":
        return "python", (
            f"from transformers import AutoModel, AutoModelForCausalLM\n\n{opening}"
            f"drafter = AutoModel.from_pretrained({path!r}, dtype=target.dtype)\n"
            'output = target.generate(input_ids, assistant_model=drafter, speculation_type="dflash", max_new_tokens=32)'
        )
    kind = DRAFTERS[drafter.drafter].architecture
    return "python", (
        f"from dflash.model import {kind}\nfrom transformers import AutoModelForCausalLM\n\n{opening}"
        f"drafter = {kind}.from_pretrained({path!r}, dtype=target.dtype)\n"
        f"output = drafter.spec_generate(target, input_ids, 32, stop_token_ids={target.stop_token_ids})"
    )
