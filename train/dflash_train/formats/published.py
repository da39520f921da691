"""The layouts that we write: the published DFlash layout, and transformers' own. docs/serving.md has the contract."""

from typing import Any

from dflash_shared.drafter_files import TRANSFORMERS_TYPE
from dflash_shared.store.layout import TargetInfo
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import Drafter

EXPORT_VERSION = 1
VERSION_KEY = "dflash_offline_format_version"
FINGERPRINT_KEY = "dflash_offline_target_fingerprint"
TRANSFORMERS_NAMES = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
_SHRINKING = ("fc.weight", *(f"{each}_proj.weight" for each in ("q", "k", "o", "down")))


def for_smaller_embedding(drafter: Drafter, factor: float) -> Drafter:
    """The same function of an embedding that is divided by `factor`. Every norm's input shrinks, and so its epsilon."""
    weights = {
        name: each / factor if name.endswith(_SHRINKING) else each for name, each in drafter.state_dict().items()
    }
    config = drafter.config.model_copy(update={"norm_eps": drafter.config.norm_eps / factor**2})
    return drafter.from_weights(config, weights)


def to_published(drafter: DrafterConfig, target: TargetInfo) -> dict[str, Any]:
    """For a drafter that takes the embedding without its scale, as vLLM and SGLang give it."""
    window, kind = max(filter(None, drafter.windows), default=None), DRAFTERS[drafter.drafter]
    own, causal = kind.to_keys(drafter), {pattern.causal for pattern in drafter.attention_patterns}
    dflash = own.pop("dflash_config", {}) | {"mask_token_id": drafter.mask_token_id, "target_layer_ids": drafter.layers}
    dflash["mask_token"] = "<|dflash mask, by id|>"  # SGLang refuses a name that the tokenizer has at another id
    if target.embedding_scale != 1:
        dflash["input_embedding_scale"] = 1.0  # or llama.cpp would supply Gemma's
    if drafter.is_causal is not None or causal == {True}:
        own["is_causal"] = causal.pop()  # llama.cpp knows no other way
    if target.logit_scale != 1:
        dflash["output_multiplier"] = target.logit_scale
    if target.logit_cap:
        dflash["final_logit_softcapping"] = target.logit_cap
    return {
        "architectures": [kind.architecture],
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
    } | own


def to_transformers(drafter: DrafterConfig, target: TargetInfo) -> dict[str, Any]:
    """Its class has the defaults of one model, so every key is given."""
    config = to_published(drafter, target)
    for name in ("dflash_config", "use_sliding_window", "max_window_layers", "rope_theta", "is_causal"):
        config.pop(name, None)
    return config | {
        "architectures": ["MuseGlimmerAssistantModel"],
        "model_type": TRANSFORMERS_TYPE,
        "mask_token_id": drafter.mask_token_id,
        "target_layer_ids": drafter.layers,
        "sliding_window": config["max_position_embeddings"],  # unused, and it must be a number
        "pad_token_id": None,
    }
