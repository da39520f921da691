"""The config.json and weights of an export, in the published DFlash layout or in transformers' own."""

from typing import Any

import torch
from torch import Tensor

from dflash_shared.drafter_files import TRANSFORMERS_TYPE
from dflash_shared.store.layout import TargetInfo
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.dspark import W2
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import INITIAL_STD, Drafter

EXPORT_VERSION = 1
VERSION_KEY = "dflash_offline_format_version"
LINEAGE_KEY = "dflash_offline_lineage"
DESCRIBES_DATA_KEY = "dflash_offline_describes_data"
FINGERPRINT_KEY = "dflash_offline_target_fingerprint"
CONFIG_HASH_KEY = "dflash_offline_target_config_hash"
TRANSFORMERS_ARCHITECTURE = "MuseGlimmerAssistantModel"
# The weights that transformers names otherwise, by our names.
TRANSFORMERS_NAMES = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
_DEFAULT_MAX_POSITIONS = 262144  # for a target that states no limit
# A layer's modules whose output goes into a norm, directly or through the residual stream.
_FEEDING_A_NORM = ("q_proj", "k_proj", "o_proj", "down_proj")


def exported(drafter: Drafter, target: TargetInfo, layout: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the bfloat16 weights in the layout that `--format` names."""
    if layout == "transformers":  # it embeds with the target's own module, scale and all
        config = to_transformers(drafter.config, target)
        new_names = TRANSFORMERS_NAMES
    else:  # these engines leave the embedding's scale out
        drafter = for_smaller_embedding(drafter, target.embedding_scale)
        config = to_published(drafter.config, target)
        new_names = {}
    weights = {new_names.get(name, name): weight.bfloat16() for name, weight in drafter.served_weights().items()}
    return config, weights


def for_smaller_embedding(drafter: Drafter, factor: float) -> Drafter:
    """Return a drafter that computes the same from an embedding that is divided by `factor`.

    All else that feeds a norm is divided too, and the norms' epsilon to match, so no norm's output changes.
    """
    weights = dict(drafter.state_dict())
    for name, weight in weights.items():
        if name == "fc.weight" or (name.startswith("layers.") and name.split(".")[-2] in _FEEDING_A_NORM):
            weights[name] = weight / factor
    config = drafter.config.model_copy(update={"norm_eps": drafter.config.norm_eps / factor**2})
    return drafter.from_weights(config, weights)


def with_draft_vocab(weights: dict[str, Tensor], lm_head: Tensor, tokens: Tensor) -> dict[str, Tensor]:
    """Add an LM head that has only these tokens' rows. The config must then give their number as `draft_vocab_size`."""
    weights = weights | {"lm_head.weight": lm_head.bfloat16(), "d2t": tokens - torch.arange(len(tokens))}
    if W2 in weights:
        weights[W2] = weights[W2][tokens]
    return weights


def to_published(drafter: DrafterConfig, target: TargetInfo) -> dict[str, Any]:
    """Return the config.json of a drafter that takes the embedding without its scale, as vLLM and SGLang give it."""
    kind = DRAFTERS[drafter.drafter].kind
    own_keys = kind.to_keys(drafter)
    dflash_config = own_keys.pop("dflash_config", {}) | {
        "mask_token_id": drafter.mask_token_id,
        "target_layer_ids": drafter.layers,
        "mask_token": "<|dflash mask, by id|>",  # SGLang refuses a name that the tokenizer has at another id
    }
    if drafter.sample_from_anchor:
        dflash_config["sample_from_anchor"] = True
    if target.embedding_scale != 1:
        dflash_config["input_embedding_scale"] = 1.0  # or llama.cpp would supply Gemma's
    if target.logit_scale != 1:
        dflash_config["output_multiplier"] = target.logit_scale
    if target.logit_cap:
        dflash_config["final_logit_softcapping"] = target.logit_cap

    window = max((window for window in drafter.windows if window), default=None)
    config = {
        "architectures": [kind.architecture],
        "model_type": "qwen3",
        "dflash_config": dflash_config,
        "block_size": drafter.block_size,
        "num_target_layers": target.num_layers,
        "vocab_size": target.vocab_size,
        "hidden_size": drafter.width,
        "intermediate_size": drafter.intermediate_size,
        "num_hidden_layers": len(drafter.windows),
        "num_attention_heads": drafter.num_heads,
        "num_key_value_heads": drafter.num_kv_heads,
        "head_dim": drafter.head_dim,
        "layer_types": ["sliding_attention" if window else "full_attention" for window in drafter.windows],
        "sliding_window": window,
        "use_sliding_window": window is not None,  # without it, Qwen3's config drops the window
        "max_window_layers": len(drafter.windows),
        "max_position_embeddings": target.max_positions or _DEFAULT_MAX_POSITIONS,
        # transformers 4 reads the first of these and transformers 5 the second.
        "rope_theta": drafter.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": drafter.rope_theta},
        "rms_norm_eps": drafter.norm_eps,
        "hidden_act": "silu",
        "attention_bias": drafter.attention_bias,
        "attention_dropout": 0.0,
        "initializer_range": INITIAL_STD,
        "tie_word_embeddings": False,
        "use_cache": True,
        "dtype": "bfloat16",
        "bos_token_id": target.bos_token_id,
        "eos_token_id": target.stop_token_ids[0] if target.stop_token_ids else None,
        VERSION_KEY: EXPORT_VERSION,
        FINGERPRINT_KEY: target.fingerprint,
        CONFIG_HASH_KEY: target.config_hash,
    }
    config |= own_keys
    if drafter.rope_scaling:
        config["rope_parameters"] |= drafter.rope_scaling.model_dump()
        config["rope_scaling"] = config["rope_parameters"]  # transformers 4's name, which wins in 5 if it is there
        config["max_position_embeddings"] = drafter.rope_scaling.positions
    if drafter.is_causal is not None:
        config["is_causal"] = drafter.is_causal
    elif all(drafter.windows):  # sliding layers are causal by default, but llama.cpp knows that only from this key
        config["is_causal"] = True
    return config


def to_transformers(drafter: DrafterConfig, target: TargetInfo) -> dict[str, Any]:
    """Return the config.json for transformers. Its class has the defaults of one model, so every key is given."""
    config = to_published(drafter, target)
    for name in ("dflash_config", "use_sliding_window", "max_window_layers", "rope_theta", "is_causal"):
        config.pop(name, None)
    return config | {
        "architectures": [TRANSFORMERS_ARCHITECTURE],
        "model_type": TRANSFORMERS_TYPE,
        "mask_token_id": drafter.mask_token_id,
        "target_layer_ids": drafter.layers,
        "sliding_window": config["max_position_embeddings"],  # it is unused, but must be a number
        "pad_token_id": None,
    }
