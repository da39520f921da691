"""Quantised checkpoints. Those that transformers can expand to plain weights work, and the rest are refused."""

import re
from collections.abc import Iterable
from typing import Any

import transformers

from dflash_shared.errors import DFlashError

_CONFIGS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def dequantised(quantisation: dict[str, Any] | None, model: str) -> dict[str, Any]:
    """Options for `from_pretrained`. On packed weights, transformers would fetch and run kernels from the Hub."""
    if not quantisation:
        return {}
    method = quantisation.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in quantisation else "unnamed")
    if method not in _CONFIGS:
        raise DFlashError(
            f"--model {model} is quantised with {method}, and only {' and '.join(_CONFIGS)} can be dequantised; "
            "give the checkpoint that it was made from"
        )
    return {"quantization_config": getattr(transformers, _CONFIGS[method])(**quantisation | {"dequantize": True})}


def require_scales_used(unused: Iterable[str], num_layers: int, model: str) -> None:
    """transformers casts a quantised weight that it does not recognise, and ignores its scale."""
    for name in sorted(unused):
        layer = re.search(r"layers\.(\d+)\.", name)
        is_loaded = not re.search(r"mtp|visual|vision|audio", name) and not (layer and int(layer[1]) >= num_layers)
        if is_loaded and re.search(r"(weight|proj)_scale|\.scales$", name):
            raise DFlashError(
                f"--model {model} is quantised in a layout that cannot be dequantised (it has {name}); "
                "give the checkpoint that it was made from"
            )
