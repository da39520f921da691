"""What an extraction will ask of GPUs, from the target's config and the plan alone."""

from typing import Any

import numpy as np

from dflash_extract.target.pretrained import PretrainedTarget

# Assumed, not measured. A trace of the 27B recipe gives an H100 nearly 600 at best.
ASSUMED_TFLOPS = 500
_LOGIT_BYTES = 2 << 30  # a chunk of the teacher's logits, and their temporaries


def gpu_needs(
    pretrained: PretrainedTarget, index: np.ndarray, layers: int, batch_tokens: int, top_k: int
) -> dict[str, Any]:
    """index: of `layout.DOCUMENT`. layers: how many are anchor layers."""
    config = pretrained.text_config
    head_flops = 2 * pretrained.vocab_size * config.hidden_size if top_k else 0
    flops = 2 * _active_weights(pretrained) * int(index["length"].sum()) + head_flops * int(index["supervised"].sum())
    largest_batch = max(batch_tokens, int(index["length"].max()))
    return {
        "weight_bytes": pretrained.weight_bytes(),
        "device_memory_bytes": pretrained.weight_bytes() + _batch_bytes(pretrained, layers, largest_batch),
        "flops": flops,
        "assumed_tflops": ASSUMED_TFLOPS,
        "gpu_hours": flops / (ASSUMED_TFLOPS * 1e12) / 3600,
    }


def _active_weights(pretrained: PretrainedTarget) -> int:
    """Those that multiply each token: not the embedding or the head, and only the experts that it is routed to."""
    config, model = pretrained.text_config, pretrained.without_weights
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    count = 0
    for name, weight in model.get_decoder().named_parameters():
        if weight.shape[:1] == (pretrained.vocab_size,):
            continue
        is_routed = chosen and ".experts." in name and weight.ndim == 3
        count += weight[:chosen].numel() if is_routed else weight.numel()
    return count


def _batch_bytes(pretrained: PretrainedTarget, layers: int, tokens: int) -> int:
    """A batch's states, and the larger of what a layer and the codec hold while they work."""
    width = pretrained.text_config.hidden_size
    inner = getattr(pretrained.text_config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    states = 2 * layers * width * pretrained.value_bytes  # as they are tapped, and stacked
    in_a_layer = (3 * inner + 8 * width) * pretrained.value_bytes
    in_the_codec = 3 * layers * width * 4
    return tokens * (states + max(in_a_layer, in_the_codec)) + _LOGIT_BYTES
