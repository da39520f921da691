"""Quantised checkpoints. Those that transformers can expand to plain weights work, and the rest are refused."""

import re
from collections.abc import Iterable
from typing import Any

import transformers

from dflash_shared.errors import DFlashError

_CONFIG_CLASS_BY_METHOD = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
# transformers needs a package for this one that only vLLM's environment is sure to have.
_VLLM_CONFIG_CLASS_BY_METHOD = _CONFIG_CLASS_BY_METHOD | {"compressed-tensors": "CompressedTensorsConfig"}
_SCALE_NAME = re.compile(r"(weight|proj)_scale|\.scales$")
_OTHER_TOWER_NAME = re.compile(r"mtp|visual|vision|audio")  # mtp is a head for multi-token prediction
_LAYER_NUMBER = re.compile(r"layers\.(\d+)\.")


def quantisation_config(config_values: dict[str, Any]) -> dict[str, Any]:
    """What config.json says of quantisation, which is empty for plain weights. A multimodal model may nest it."""
    if config_values.get("quantization_config"):
        return config_values["quantization_config"]
    return (config_values.get("text_config") or {}).get("quantization_config") or {}


def require_known_method(quantisation: dict[str, Any], model: str, engine: str) -> None:
    """Refuse what transformers cannot dequantise. vLLM's states could not be checked without that."""
    if not quantisation:
        return
    known = _VLLM_CONFIG_CLASS_BY_METHOD if engine == "vllm" else _CONFIG_CLASS_BY_METHOD
    method = quantisation.get("quant_method")
    if not method:
        method = "bitsandbytes" if "load_in_4bit" in quantisation else "unnamed"
    if method not in known:
        cure = "give the checkpoint that it was made from"
        if method in _VLLM_CONFIG_CLASS_BY_METHOD:
            cure += ", or extract with --engine vllm"
        supported = " and ".join(known)
        raise DFlashError(
            f"--model {model} is quantised with {method}, and only {supported} can be dequantised; {cure}"
        )


def dequantising_options(quantisation: dict[str, Any]) -> dict[str, Any]:
    """Options that make `from_pretrained` dequantise. Otherwise it would fetch and run kernels from the Hub."""
    if not quantisation:
        return {}
    config_class = getattr(transformers, _VLLM_CONFIG_CLASS_BY_METHOD[quantisation["quant_method"]])
    return {"quantization_config": config_class(**quantisation | {"dequantize": True})}


def require_scales_used(unused_weights: Iterable[str], num_layers: int, model: str) -> None:
    """Refuse a checkpoint whose scales were left over: transformers has then cast its weights without them."""
    for name in sorted(unused_weights):
        if _SCALE_NAME.search(name) and _belongs_to_decoder(name, num_layers):
            raise DFlashError(
                f"--model {model} is quantised in a layout that cannot be dequantised (it has {name}); "
                "give the checkpoint that it was made from"
            )


def _belongs_to_decoder(weight_name: str, num_layers: int) -> bool:
    """A checkpoint may also hold other towers, and layers past the decoder's last, which are never run."""
    if _OTHER_TOWER_NAME.search(weight_name):
        return False
    layer = _LAYER_NUMBER.search(weight_name)
    return layer is None or int(layer[1]) < num_layers
