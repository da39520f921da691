"""Quantised checkpoints. Those that transformers can expand to plain weights work, and the rest are refused."""

import json
from typing import Any

import transformers

from dflash_extract.target.repository import Repository
from dflash_shared.errors import DFlashError

_CONFIG_CLASS_BY_METHOD = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
# transformers needs a package for this one that only vLLM's environment is sure to have.
_VLLM_CONFIG_CLASS_BY_METHOD = _CONFIG_CLASS_BY_METHOD | {"compressed-tensors": "CompressedTensorsConfig"}
# Where ModelOpt, AutoGPTQ, AutoAWQ and AutoRound may declare a quantisation that config.json does not.
_SIDECARS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")


def quantisation_config(config_values: dict[str, Any]) -> dict[str, Any]:
    """What config.json says of quantisation, which is empty for plain weights. A multimodal model may nest it."""
    if config_values.get("quantization_config"):
        return config_values["quantization_config"]
    return (config_values.get("text_config") or {}).get("quantization_config") or {}


def require_no_sidecar(repository: Repository) -> None:
    """Refuse a quantisation that is declared only beside config.json. transformers would load it as plain weights."""
    for name in _SIDECARS:
        if file := repository.optional_file(name):
            values = json.loads(file.read_bytes())
            values = values.get("quantization") or values
            method = values.get("quant_algo") or values.get("quant_method") or "some method"
            raise DFlashError(
                f"{repository.name} is quantised with {method}, declared only in {name}, and cannot be "
                "dequantised; give the checkpoint that it was made from, or remove that file if the weights are plain"
            )


def require_known_method(quantisation: dict[str, Any], model: str, engine: str, base_model: str | None) -> None:
    """Refuse what transformers cannot dequantise. vLLM's states could not be checked without that."""
    if not quantisation:
        return
    known = _VLLM_CONFIG_CLASS_BY_METHOD if engine == "vllm" else _CONFIG_CLASS_BY_METHOD
    method = quantisation.get("quant_method")
    if not method:
        method = "bitsandbytes" if "load_in_4bit" in quantisation else "unnamed"
    if method not in known:
        cure = "give the checkpoint that it was made from"
        if base_model:
            model += f" has the base {base_model}, which"
            cure += " as base_model_name_or_path in adapter_config.json"
        elif method in _VLLM_CONFIG_CLASS_BY_METHOD:
            cure += ", or extract with --engine vllm"
        if algorithm := quantisation.get("quant_algo"):
            method += f" ({algorithm})"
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
