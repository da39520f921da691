"""The published DFlash layout, which engines load: our config to theirs and back."""

from typing import Any

from dflash_shared.store.layout import TargetInfo
from dflash_train.model import DrafterConfig

EXPORT_VERSION = 1
VERSION_KEY = "dflash_offline_format_version"
FINGERPRINT_KEY = "dflash_offline_target_fingerprint"
CONFIG_FILE = "config.json"


def to_published(drafter: DrafterConfig, target: TargetInfo) -> dict[str, Any]:
    window = max(filter(None, drafter.windows), default=None)
    dflash: dict[str, Any] = {"mask_token_id": drafter.mask_token_id, "target_layer_ids": drafter.layers}
    if target.embedding_scale != 1:
        dflash["input_embedding_scale"] = target.embedding_scale
    if target.logit_scale != 1:
        dflash["output_multiplier"] = target.logit_scale
    if target.logit_cap:
        dflash["final_logit_softcapping"] = target.logit_cap
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dflash_config": dflash,
        "block_size": drafter.block_size,
        "num_target_layers": target.num_layers,
        "vocab_size": target.vocab_size,
        "hidden_size": drafter.width,
        "intermediate_size": drafter.intermediate_size,
        "num_hidden_layers": len(drafter.windows),
        "num_attention_heads": drafter.num_heads,
        "num_key_value_heads": drafter.num_kv_heads,
        "head_dim": drafter.head_dim,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in drafter.windows],
        "sliding_window": window,
        "use_sliding_window": window is not None,  # without it, Qwen3's config drops the window
        "max_window_layers": len(drafter.windows),
        "max_position_embeddings": target.max_positions or 262144,
        # transformers 4 reads the first of these and transformers 5 the second.
        "rope_theta": drafter.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": drafter.rope_theta},
        "rms_norm_eps": drafter.norm_eps,
        "hidden_act": "silu",
        "attention_bias": False,
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "tie_word_embeddings": False,
        "use_cache": True,
        "dtype": "bfloat16",
        "bos_token_id": target.bos_token_id,
        "eos_token_id": target.stop_token_ids[0] if target.stop_token_ids else None,
        VERSION_KEY: EXPORT_VERSION,
        FINGERPRINT_KEY: target.fingerprint,
    }


def from_published(config: dict[str, Any]) -> DrafterConfig:
    return DrafterConfig(
        width=config["hidden_size"],
        layers=config["dflash_config"]["target_layer_ids"],
        block_size=config["block_size"],
        mask_token_id=config["dflash_config"]["mask_token_id"],
        windows=[config["sliding_window"] if kind == "sliding_attention" else None for kind in config["layer_types"]],
        num_heads=config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        head_dim=config["head_dim"],
        intermediate_size=config["intermediate_size"],
        rope_theta=config["rope_theta"],
        norm_eps=config["rms_norm_eps"],
    )
