"""Writes an export in the published DFlash layout or in transformers' own, and reads those of any trainer.

Other trainers are speculators, SpecForge, TorchSpec and more. Every key of a config that is read is either used, or
must have the one value that we implement, or is known to have no effect. Any other is refused by name, as is an unknown
architecture: a drafter that is misread still scores, only lower.
"""

import math
import re
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from dflash_shared.drafter_files import CONFIG_FILE, TRANSFORMERS_TYPE
from dflash_shared.errors import DFlashError
from dflash_shared.store.layout import TargetInfo
from dflash_shared.terminal import note
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.dspark import W2
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import INITIAL_STD, Drafter
from dflash_train.run.checkpoints import MODEL, read_tensors
from dflash_train.settings import Yarn

EXPORT_VERSION = 1
VERSION_KEY = "dflash_offline_format_version"
STAGES_KEY = "dflash_offline_lineage"
DESCRIBES_DATA_KEY = "dflash_offline_describes_data"
FINGERPRINT_KEY = "dflash_offline_target_fingerprint"
CONFIG_HASH_KEY = "dflash_offline_target_config_hash"
TRANSFORMERS_ARCHITECTURE = "MuseGlimmerAssistantModel"
# The weights that transformers names otherwise, by our names.
TRANSFORMERS_NAMES = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
# A layer's modules whose output goes into a norm, directly or through the residual stream.
_FEEDING_A_NORM = ("q_proj", "k_proj", "o_proj", "down_proj")

# These have Qwen3's layers too, like the architectures that our kinds are published under.
_OTHER_ARCHITECTURES = (TRANSFORMERS_ARCHITECTURE, "DSparkDraftModel", "Qwen3OmniDSparkModel")
# The keys that every kind uses. A kind's further ones are those that it writes.
_USED_KEYS = {
    *("architectures", "model_type", "speculators_model_type", "num_target_layers", "target_layer_ids"),
    *("block_size", "sample_from_anchor", "mask_token_id", "vocab_size", "markov_rank", "selector_rank"),
    *("hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "is_causal", "causal"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers", "use_swa", "swa_window_size"),
    *("rope_parameters", "rope_scaling", "rope_theta", "type", *Yarn.model_fields),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
}
# Keys that change what an engine computes, with the values that we implement.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "quantization_config": (),
    "attention_mode": ("gqa", "mha"),
    "markov_head_type": ("vanilla",),
    "rope_type": ("default", "yarn"),
    **dict.fromkeys(["is_neox_style", "rope_is_neox_style", "use_aux_hidden_state", "lilicorr_enabled"], (True,)),
    **dict.fromkeys(["mlp_bias", "use_gemma_norm", "attention_sink_bias", "add_swa_attention_sink_bias"], (False,)),
    "known_anchor_injection": (True,),
    **dict.fromkeys(["fc_norm", "pure_draft_prefix_len"], (False,)),
    **dict.fromkeys(["partial_rotary_factor", "attention_value_scale", "logit_scale"], (1,)),
    # The engines do not read these keys of YaRN alike.
    **dict.fromkeys(["attn_factor", "extrapolation_factor"], (1,)),
    "attention_factor": (),
}
_KEYS_WITHOUT_EFFECT = re.compile(
    # Who saved it, and how it is run or was trained.
    r"_.*|dflash_offline_.*|\w+_version|auto_map|speculators_config|has_no_defaults_at_init|base_model_\w+_plan"
    r"|(torch_)?dtype|use_cache|pretraining_tp|output_(attentions|hidden_states)|return_dict|id2label|label2id"
    r"|attention_dropout|initializer_range|(num|max)_anchors|confidence_head_alpha|target_(text_)?model_type"
    r"|base_model(_revision)?|loss_decay_gamma|chunk_size_feed_forward|is_encoder_decoder"
    # The weights show these, and only a scheduler reads the confidence head.
    r"|tie_word_embeddings|has_embed_tokens|(enable|use)_confidence_head|confidence_head_with_markov"
    # Only MLA reads these, and its `attention_mode` and tensors are refused.
    r"|(q|kv)_lora_rank|(qk_nope|qk_rope|v)_head_dim|mla_use_output_gate"
    # Copied from the target. On text, mRoPE is plain RoPE.
    r"|(bos|eos|pad)_token_id|mask_token|max_position_embeddings|initial_context_length|mrope_(section|interleaved)"
    r"|swiglu_limit|output_router_logits|router_aux_loss_coef|num_local_experts|(num_)?experts_per_tok(en)?"
)

# speculators saves these beside a drafter, but drafting does not need them.
_UNUSED_WEIGHTS = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")
_TORCHSPEC_NAMES = {"fc.weight": "context_proj.weight", "hidden_norm.weight": "context_norm.weight"}
_TORCHSPEC_NAMES |= {"norm.weight": "final_norm.weight"}
_OUR_NAMES = {theirs: ours for names in (TRANSFORMERS_NAMES, _TORCHSPEC_NAMES) for ours, theirs in names.items()}
# Model-Optimizer's names in a DSpark.
_OUR_NAMES |= {f"markov_{table}.weight": f"markov_head.markov_{table}.weight" for table in ("w1", "w2")}
_OUR_NAMES |= {f"confidence_proj.{part}": f"confidence_head.proj.{part}" for part in ("weight", "bias")}


def exported(drafter: Drafter, target: TargetInfo, layout: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the bfloat16 weights in the layout that `--format` names."""
    if layout != "transformers":  # which embeds with the target's own module. The other engines leave its scale out
        drafter = for_smaller_embedding(drafter, target.embedding_scale)
    config = to_published(drafter.config, target)
    weights = {name: weight.bfloat16() for name, weight in drafter.served_weights().items()}
    if layout == "transformers":  # its class has the defaults of one model, so every key is given
        for name in ("dflash_config", "use_sliding_window", "max_window_layers", "rope_theta", "is_causal"):
            config.pop(name, None)
        config |= {
            "architectures": [TRANSFORMERS_ARCHITECTURE],
            "model_type": TRANSFORMERS_TYPE,
            "mask_token_id": drafter.config.mask_token_id,
            "target_layer_ids": drafter.config.layers,
            "sliding_window": config["max_position_embeddings"],  # it is unused, but must be a number
            "pad_token_id": None,
        }
        weights = {TRANSFORMERS_NAMES.get(name, name): weight for name, weight in weights.items()}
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


def add_draft_vocab(config: dict[str, Any], weights: dict[str, Tensor], lm_head: Tensor, tokens: Tensor) -> None:
    """Give an export an LM head that has only these tokens' rows."""
    config["draft_vocab_size"] = len(tokens)
    weights |= {"lm_head.weight": lm_head.bfloat16(), "d2t": tokens - torch.arange(len(tokens))}
    if W2 in weights:
        weights[W2] = weights[W2][tokens]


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
        "max_position_embeddings": target.max_positions or 262_144,  # for a target that states no limit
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


def read_export(folder: Path, keys: dict[str, Any]) -> tuple[DrafterConfig, dict[str, Tensor]]:
    """Return our config for the folder's `published_keys`, and its weights."""
    file = folder / CONFIG_FILE
    kinds = [drafter.kind for drafter in DRAFTERS.values()]
    architecture = keys["architectures"][0]
    if architecture not in (*_OTHER_ARCHITECTURES, *(kind.architecture for kind in kinds)):
        raise DFlashError(
            f"{file} describes a {architecture:.60}, an architecture that is not supported; "
            f"choose a drafter with Qwen3's layers, of one of the kinds {', '.join(kind.title for kind in kinds)}"
        )
    weights = read_weights(folder)
    try:
        return _checked_config(keys, weights, file), weights
    except KeyError as missing:
        raise DFlashError(f"{folder} has no {missing}; add the value that the drafter was trained with") from None
    except ValidationError as error:
        raise DFlashError(f"{file} gives no valid {error.errors()[0]['loc'][0]}; restore the original file") from None
    except (TypeError, AttributeError, ArithmeticError, IndexError, RuntimeError):  # any key may hold any JSON value
        raise DFlashError(f"{file} is not a drafter's config; restore the original file") from None


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Read the folder's weights, from one file or from several shards, and give them our names."""
    if any(folder.glob("mask_embedding.*")):
        raise DFlashError(f"{folder} has a mask embedding of its own, which is not supported; choose another drafter")
    fix = "give a complete drafter in safetensors, or export the run again with --overwrite"
    weights: dict[str, Tensor] = {}
    for file in sorted(folder.glob("model[.-]*safetensors")) or [folder / MODEL]:
        for name, tensor in read_tensors(file, fix).items():
            our_name = _OUR_NAMES.get(name, name.removeprefix("model.").removeprefix("logit_head."))  # SpecForge's
            if our_name in weights:
                raise DFlashError(f"{folder} has {our_name} twice, once in {file.name}; remove the stale files")
            if name not in _UNUSED_WEIGHTS:
                weights[our_name] = tensor
    return weights


def _checked_config(keys: dict[str, Any], weights: dict[str, Tensor], file: Path) -> DrafterConfig:
    """Turn the keys into our config. It may adjust `weights` in place."""
    # Lift the RoPE settings to the top level. Older configs have `rope_scaling`, and `type` for `rope_type`.
    # If a config has both, transformers takes `rope_scaling`, and so do the engines that read configs through it.
    rope = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    rope = {name: value for name, value in rope.items() if value is not None}
    keys = keys | {"rope_type": rope.get("type", "default")} | rope
    if "block_size" not in keys:  # TorchSpec saves none. This is its default, and that of SGLang and llama.cpp
        keys["block_size"] = 16
        note(f"warning: {file} has no block_size, so 16 is assumed; add the one that it was trained with")
    marked = (name for name, drafter in DRAFTERS.items() if keys.get(drafter.kind.marker_key or ""))
    name = next(marked, "dflash")

    # These keys repeat what other keys or the weights say, and so must agree with them.
    supported = _SUPPORTED_VALUES | {
        "projector_type": (name, "dspark") if name == "dflash" else (name,),  # DSpark of rank 0
        "target_hidden_size": (keys["hidden_size"],),
        "eagle_aux_hidden_state_layer_ids": ([layer + 1 for layer in keys["target_layer_ids"]],),
        "shift_label": (False, keys["sample_from_anchor"]),  # SpecForge's DSpark ignores it
        "dspark_bonus_anchor": (not keys["sample_from_anchor"],),
        "draft_vocab_size": (len(weights["d2t"]) if "d2t" in weights else keys.get("vocab_size"),),
        "has_own_lm_head": (False, "lm_head.weight" in weights),
        "mscale": (keys.get("mscale_all_dim") or None,),
        "mscale_all_dim": (keys.get("mscale"),),
    }
    for key, values in supported.items():
        if key in keys and keys[key] not in values:
            raise DFlashError(f"{file} has {key} {keys[key]!r:.40}, which is not supported; choose another drafter")
    if others := set(keys.get("layer_types", ())) - {"full_attention", "sliding_attention"}:
        raise DFlashError(f"{file} has {min(others):.40} layers, which are not supported; choose another drafter")
    if keys["target_layer_ids"] != sorted(set(keys["target_layer_ids"])):
        raise DFlashError(f"{file} lists its layers out of order, which engines ignore; choose another drafter")

    kind = DRAFTERS[name].kind
    config = DrafterConfig.model_validate(_backbone_fields(keys) | kind.from_keys(keys, weights) | {"drafter": name})
    if config.rope_scaling and "mscale" in keys:  # two equal scales turn the sharpening off; the norms undo ours
        for norm in [each for each in weights if each.endswith(("q_norm.weight", "k_norm.weight"))]:
            weights[norm] = weights[norm].float() / config.rope_scaling.sharpening
    written = kind.to_keys(config)
    unknown = keys.keys() - _USED_KEYS - supported.keys() - written.keys() - written.get("dflash_config", {}).keys()
    if key := min((key for key in unknown if not _KEYS_WITHOUT_EFFECT.fullmatch(key)), default=""):
        raise DFlashError(
            f"{file} has {key:.60} {keys[key]!r:.40}, which is not supported in a {kind.title}; "
            "remove that key if it does not change what the drafter computes"
        )
    return config


def _backbone_fields(keys: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `DrafterConfig` that every kind has."""
    if keys.get("layer_types"):
        is_sliding = [layer_type == "sliding_attention" for layer_type in keys["layer_types"]]
    else:  # Qwen3's config then derives them
        first_sliding = keys.get("max_window_layers", math.inf) if keys.get("use_sliding_window") else math.inf
        is_sliding = [layer >= first_sliding for layer in range(keys["num_hidden_layers"])]
    is_causal = keys.get("is_causal", keys.get("causal"))
    if keys.get("use_swa") and not any(is_sliding):  # this makes every layer slide, but not causal unless stated
        is_sliding = [True] * len(is_sliding)
        is_causal = bool(is_causal)
    # An absent window becomes 0, which our config refuses. Left as None, it would mean full attention.
    window = keys.get("swa_window_size") or keys.get("sliding_window") or 0

    yarn = None
    if keys["rope_type"] == "yarn":  # vLLM needs the original length, where transformers would guess it
        yarn = {name: keys[name] for name in Yarn.model_fields if name in keys}
        yarn["original_max_position_embeddings"] = keys["original_max_position_embeddings"]
    return {
        "width": keys["hidden_size"],
        "vocab_size": keys.get("vocab_size") or 0,
        "layers": keys["target_layer_ids"],
        "block_size": keys["block_size"],
        "sample_from_anchor": keys["sample_from_anchor"],
        "mask_token_id": keys["mask_token_id"],
        "windows": [window if slides else None for slides in is_sliding],
        "is_causal": is_causal,
        "num_heads": keys["num_attention_heads"],
        "num_kv_heads": keys["num_key_value_heads"],
        "head_dim": keys.get("head_dim") or keys["hidden_size"] // keys["num_attention_heads"],
        "attention_bias": keys.get("attention_bias", False),
        "intermediate_size": keys["intermediate_size"],
        "rope_theta": keys["rope_theta"],
        "rope_scaling": yarn,
        "norm_eps": keys["rms_norm_eps"],
    }
