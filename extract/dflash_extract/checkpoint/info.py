"""Describing the target: its record in a store's manifest, and the GPU memory and time that extracting it will take.

That record is all that training knows of the target besides its hidden states.
"""

import re
from typing import Any

import numpy as np
import torch

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_shared.engines import architectures_of
from dflash_shared.store.layout import TargetInfo, config_hash
from dflash_shared.store.lookup import own_lengths, teacher_tokens
from dflash_shared.target_head import Embedding, LMHead

_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_MAX_SPARE_TOKENS = 64
# Such as image_token_id, video_token_index and img_context_token_id, but not image_start_token_id.
_PLACEHOLDER_KEY = re.compile(
    r"(image|img|video|audio|sound|speech|vision|media)_((context_|placeholder_|patch_|latent_)?token|patch)_(id|index)"
)
_ASSUMED_TFLOPS = 500  # assumed, not measured; a trace of the 27B recipe gives an H100 nearly 600 at best
_LOGIT_BYTES = 2 << 30  # a chunk of the teacher's logits, and their temporaries


def target_info(
    pretrained: PretrainedTarget, stop_ids: list[int], dtype: torch.dtype, embedding: Embedding, lm_head: LMHead
) -> TargetInfo:
    """Describe the target, whatever runs it. `dtype` is the precision that it runs in."""
    from_weights = {
        "fingerprint": pretrained.fingerprint,
        "dtype": str(dtype).removeprefix("torch."),
        "width": embedding.weight.shape[1],
        "embedding_scale": embedding.scale,
        "logit_scale": lm_head.scale,
        "logit_cap": lm_head.cap,
        "tied_head": torch.equal(lm_head.weight.cpu(), embedding.weight.cpu()),
        "head_bias": lm_head.bias is not None,
    }
    return TargetInfo.model_validate(provisional_target(pretrained, stop_ids).model_dump() | from_weights)


def provisional_target(pretrained: PretrainedTarget, stop_ids: list[int]) -> TargetInfo:
    """Describe the target from its config and tokenizer. What only the weights can tell has a placeholder."""
    config = pretrained.text_config
    has_experts = any(getattr(config, key, None) for key in _EXPERT_COUNT_KEYS)
    # A target that mixes sliding and full attention may have a RoPE for each kind of layer.
    rope = pretrained.rope.get("full_attention") or pretrained.rope
    return TargetInfo(
        model=pretrained.name,
        revision=pretrained.revision,
        fingerprint="",
        model_type=pretrained.config.model_type,
        architectures=architectures_of(pretrained.config_values),
        dtype=pretrained.dtype,
        num_layers=pretrained.num_layers,
        width=config.hidden_size,
        vocab_size=pretrained.vocab_size,
        intermediate_size=None if has_experts else _intermediate_size(config),
        max_positions=pretrained.max_positions,
        rope_theta=rope.get("rope_theta"),
        bos_token_id=getattr(config, "bos_token_id", None),
        stop_token_ids=stop_ids,
        spare_token_ids=_spare_token_ids(pretrained),
        embedding_scale=1.0,
        logit_scale=1.0,
        logit_cap=None,
        tied_head=bool(getattr(pretrained.config, "tie_word_embeddings", False)),
        head_bias=False,
        config_hash=config_hash(pretrained.config_values),
        remote_code=pretrained.remote_code,
        base_model=pretrained.base_model,
        base_revision=pretrained.base_revision,
        tokenizer_size=len(pretrained.optional_tokenizer or ()) or None,
    )


def placeholder_tokens(pretrained: PretrainedTarget) -> dict[int, str]:
    """Return the ids whose embeddings a multimodal target replaces by an image's or a sound's, each with its key."""
    found: dict[int, str] = {}
    configs: list[dict[str, Any]] = [(pretrained.thinker_config or pretrained.config).to_dict()]
    while configs:
        for key, value in configs.pop(0).items():
            if isinstance(value, dict):
                configs.append(value)
            elif isinstance(value, int) and 0 <= value < pretrained.vocab_size and _PLACEHOLDER_KEY.fullmatch(str(key)):
                found.setdefault(value, key)
    return found


def gpu_needs(
    pretrained: PretrainedTarget,
    index: np.ndarray,
    anchor_layers: int,
    batch_tokens: int,
    top_k: int,
    shares_work: bool,
) -> dict[str, Any]:
    """Estimate from the config and the plan, under the keys of `--dry-run --json`. index: of `layout.DOCUMENT`.

    shares_work: whether the engine has a prefix cache, and so computes a shared prefix once.
    """
    hidden_size = pretrained.text_config.hidden_size
    computed = own_lengths(index) if shares_work else index["length"]
    multiply_adds = _active_weights(pretrained) * int(computed.sum())
    if top_k:  # the LM head runs only for the teacher, and so only on supervised tokens
        multiply_adds += pretrained.vocab_size * hidden_size * teacher_tokens(index)
    flops = 2 * multiply_adds

    # A batch holds its states, plus the larger of what a layer and the codec need. These are bytes for one token.
    intermediate_size = _intermediate_size(pretrained.text_config) or 4 * hidden_size
    states = 2 * anchor_layers * hidden_size * pretrained.value_bytes  # once as they are captured, and once stacked
    in_a_layer = (3 * intermediate_size + 8 * hidden_size) * pretrained.value_bytes
    in_the_codec = 3 * anchor_layers * hidden_size * torch.float32.itemsize
    largest_batch = batch_tokens if shares_work else max(batch_tokens, int(index["length"].max()))
    batch_bytes = largest_batch * (states + max(in_a_layer, in_the_codec)) + _LOGIT_BYTES
    return {
        "weight_bytes": pretrained.weight_bytes(),
        "device_memory_bytes": pretrained.weight_bytes() + batch_bytes,
        "flops": flops,
        "assumed_tflops": _ASSUMED_TFLOPS,
        "gpu_hours": flops / (_ASSUMED_TFLOPS * 1e12) / 3600,
    }


def _active_weights(pretrained: PretrainedTarget) -> int:
    """Count the decoder's weights that multiply one token. Only the experts that it is routed to do so."""
    config = pretrained.text_config
    experts_per_token = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    count = 0
    for name, weight in pretrained.meta_model.get_decoder().named_parameters():
        is_embedding = weight.shape[:1] == (config.vocab_size,)
        is_stack_of_experts = ".experts." in name and weight.ndim == 3
        if not is_embedding:
            count += (weight[:experts_per_token] if experts_per_token and is_stack_of_experts else weight).numel()
    return count


def _intermediate_size(config: Any) -> int | None:
    """Some configs have none, and some a list with one for each layer."""
    size = getattr(config, "intermediate_size", None)
    return size if isinstance(size, int) else None


def _spare_token_ids(pretrained: PretrainedTarget) -> list[int]:
    """Ids that ordinary text never yields, in order of preference as a drafter's mask token."""
    tokenizer = pretrained.optional_tokenizer
    if tokenizer is None:
        return []
    first_unassigned = len(tokenizer)  # an embedding often has more rows than the tokenizer has tokens
    special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    candidates = [tokenizer.mask_token_id, first_unassigned, *sorted(special, reverse=True)]
    in_use = {*pretrained.stop_ids, tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    spare = [
        token for token in candidates if token is not None and token not in in_use and token < pretrained.vocab_size
    ]
    return spare[:_MAX_SPARE_TOKENS]
