"""Estimating the GPU memory and time of an extraction, from the target's config and the plan alone."""

from typing import Any

import numpy as np

from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.store.lookup import own_lengths, taught_rows

# This rate is assumed, not measured. A trace of the 27B recipe gives an H100 nearly 600 at best.
ASSUMED_TFLOPS = 500
_FLOPS_PER_WEIGHT = 2  # a multiplication and an addition, for each token
_FLOAT32_BYTES = 4
_LOGIT_BYTES = 2 << 30  # a chunk of the teacher's logits, and their temporaries


def gpu_needs(
    pretrained: PretrainedTarget,
    index: np.ndarray,
    anchor_layers: int,
    batch_tokens: int,
    top_k: int,
    shares_work: bool,
) -> dict[str, Any]:
    """Return the estimates under the keys of `--dry-run --json`. `index` is an array of `layout.DOCUMENT`.

    shares_work: whether the engine can go on from a prefix that it has computed.
    """
    computed = own_lengths(index) if shares_work else index["length"]
    flops = _FLOPS_PER_WEIGHT * _active_weights(pretrained) * int(computed.sum())
    if top_k:  # the head runs only for the teacher, and so only on supervised tokens
        head_weights = pretrained.vocab_size * pretrained.text_config.hidden_size
        flops += _FLOPS_PER_WEIGHT * head_weights * taught_rows(index)
    largest_batch = batch_tokens if shares_work else max(batch_tokens, int(index["length"].max()))
    weight_bytes = pretrained.packed_weight_bytes() if pretrained.engine == "vllm" else pretrained.weight_bytes()
    return {
        "weight_bytes": weight_bytes,
        "device_memory_bytes": weight_bytes + _batch_bytes(pretrained, anchor_layers, largest_batch),
        "flops": flops,
        "assumed_tflops": ASSUMED_TFLOPS,
        "gpu_hours": flops / (ASSUMED_TFLOPS * 1e12) / 3600,
    }


def _active_weights(pretrained: PretrainedTarget) -> int:
    """Count the decoder's weights that multiply one token. Only the experts that it is routed to do so."""
    config = pretrained.text_config
    experts_per_token = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    count = 0
    for name, weight in pretrained.without_weights.get_decoder().named_parameters():
        is_embedding = weight.shape[:1] == (config.vocab_size,)
        if is_embedding:
            continue
        is_stack_of_experts = ".experts." in name and weight.ndim == 3
        if experts_per_token and is_stack_of_experts:
            count += weight[:experts_per_token].numel()
        else:
            count += weight.numel()
    return count


def _batch_bytes(pretrained: PretrainedTarget, anchor_layers: int, tokens: int) -> int:
    """The memory for a batch's states, plus the larger of what a layer and the codec hold while they work."""
    width = pretrained.text_config.hidden_size
    mlp_width = getattr(pretrained.text_config, "intermediate_size", None)
    if not isinstance(mlp_width, int):
        mlp_width = 4 * width
    # These three are bytes for one token.
    states = 2 * anchor_layers * width * pretrained.value_bytes  # once as they are captured, and once stacked
    in_a_layer = (3 * mlp_width + 8 * width) * pretrained.value_bytes
    in_the_codec = 3 * anchor_layers * width * _FLOAT32_BYTES
    return tokens * (states + max(in_a_layer, in_the_codec)) + _LOGIT_BYTES
