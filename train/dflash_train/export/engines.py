"""Which drafters each inference engine serves as they were trained, and the flags that make it draft.

These facts come from reading the releases that `dflash_shared.engines` names. That module knows the targets.
"""

import json
from typing import NamedTuple

from dflash_shared.engines import RELEASES, Family
from dflash_shared.store.layout import TargetInfo
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.lilicorr import sizes_of
from dflash_train.evaluation.speed_up import MTP, NGRAM, NO_DRAFTER

# The engines that load each `--format`.
ENGINES: dict[str, tuple[str, ...]] = {
    "dflash": ("vllm", "sglang", "llama.cpp", "tensorrt-llm", "dflash"),
    "transformers": ("transformers",),
}
# The flags below that give the number of speculative tokens, and what each adds to it.
COUNT_FLAGS = {
    "vllm": {'"num_speculative_tokens":': 0},
    "sglang": {"--speculative-dspark-block-size": 0, "--speculative-num-draft-tokens": 1},
    "llama.cpp": {"--spec-draft-n-max": 0},
}
_NGRAM_LOOKUP = 3  # tokens that must match earlier text; llama.cpp's default of 12 would rarely draft


class DraftVocab(NamedTuple):
    size: int
    # llama.cpp's converter reads one only under DSpark's architecture, though a DFlash then still runs as itself.
    named_as_dspark: bool


def why_engine_refuses(
    engine: str, drafter: DrafterConfig, target: TargetInfo, vocab: DraftVocab | None = None
) -> str | None:
    """Say why the engine would not serve the drafter as it was trained, or return None if it would."""
    return why_drafter_is_unfit(engine, drafter, target, vocab) or why_release_lacks_it(engine, drafter, target)


def why_release_lacks_it(engine: str, drafter: DrafterConfig, target: TargetInfo) -> str | None:
    """Engines add targets and kernels in every release, so a later one may serve what this refuses."""
    if engine == "vllm" and (drafter.head_dim % 8 or not 32 <= drafter.head_dim <= 256):
        return f"its attention kernels lack the head size {drafter.head_dim}"
    family = Family(target.model, target.model_type, target.architectures)
    if family.is_listed(engine) or family.only_kind(engine) == drafter.drafter:
        return None
    return f"{RELEASES[engine]} is not known to give a {drafter.drafter} this target's stored states"


def why_drafter_is_unfit(
    engine: str, drafter: DrafterConfig, target: TargetInfo, vocab: DraftVocab | None = None
) -> str | None:
    """Give the reasons that would hold even if the engine had the target's family and the kernels."""
    kind = DRAFTERS[drafter.drafter].kind
    is_causal = [pattern.causal for pattern in drafter.attention_patterns]
    is_plain = not any(drafter.windows) and not any(is_causal)
    if engine == "tensorrt-llm" and not (engine in kind.engines and is_plain):
        return "it is known to read only dflash and dflash2, without sliding or causal layers"
    if engine not in kind.engines:
        return f"it has no {drafter.drafter}"
    if vocab and (engine not in ("vllm", "llama.cpp") or drafter.drafter not in ("dflash", "dspark")):
        return f"it reads no --draft-vocab for {drafter.drafter}"
    if vocab and drafter.drafter == "dflash" and vocab.named_as_dspark != (engine == "llama.cpp"):
        return f"a dflash with --draft-vocab needs an export of its own, with --engine {engine}"
    if target.head_bias and engine not in ("dflash", "transformers"):
        return "it leaves out the bias of the target's LM head"
    if drafter.attention_bias and engine not in ("vllm", "sglang", "dflash"):
        return "it is not known to read a drafter's attention biases"
    if drafter.sample_from_anchor and kind.method != "dspark" and (engine != "vllm" or kind.drafts_lattice):
        return f"it drafts nothing from the anchor's slot of a {drafter.drafter}, so every token would be one slot off"

    if engine == "transformers" and not is_plain:
        return "it has no causal layers, and counts a sliding window differently"
    if engine == "sglang" and target.embedding_scale != 1:
        if kind.method == "dspark":
            return "it scales dspark's embedding a second time"
        if kind.drafts_lattice:
            return "it may scale the candidates' embeddings, which the reranker learned to read unscaled"
    if engine == "llama.cpp":
        if any(is_causal) and not all(is_causal):
            return "it cannot mix causal sliding layers with full ones"
        candidates = drafter.selector_top_k if drafter.drafter == "dflash2" else 0
        if drafter.drafter == "lilicorr":
            sizes = sizes_of(drafter)
            candidates = sizes.candidate_topk
            if sizes.num_layers > len(drafter.windows):
                return f"it needs as many draft layers as the reranker has, which is {sizes.num_layers}"
        if drafter.width < candidates * (candidates + 1):  # it returns a slot's scores in place of its hidden state
            return f"it needs a hidden size of {candidates * (candidates + 1)} for {candidates} candidates"
    return None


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
