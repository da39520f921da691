"""Reading an exported drafter, whoever wrote it. What our model cannot compute exactly is refused by name."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import Tensor

from dflash_shared.drafter_files import CONFIG_FILE
from dflash_shared.errors import DFlashError
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.formats.checkpoints import MODEL, read_tensors
from dflash_train.formats.published import TRANSFORMERS_NAMES
from dflash_train.settings import Yarn

# Keys that change what an engine computes, with the one value that we implement.
_SUPPORTED_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "is_neox_style": True,
    "rope_is_neox_style": True,
    "use_gemma_norm": False,
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "use_aux_hidden_state": True,
    "has_own_lm_head": False,
    "quantization_config": None,
    "markov_head_type": "vanilla",
    # These are YaRN's, and the engines do not read them alike.
    "attention_factor": None,
    "attn_factor": 1,
    "extrapolation_factor": 1,
    "mscale": None,
    "mscale_all_dim": None,
    "truncate": True,
}
# speculators saves these beside a drafter, but drafting does not need them.
_UNUSED_WEIGHTS = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")
_OUR_NAMES = {theirs: ours for ours, theirs in TRANSFORMERS_NAMES.items()}


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Read the folder's weights, from one file or from several shards, and give them our names."""
    if (folder / "mask_embedding.pt").exists():
        raise DFlashError(f"{folder} has a mask embedding of its own, which is not supported; choose another drafter")
    files = sorted(folder.glob("model-*.safetensors"))
    if (folder / MODEL).exists() or not files:  # with neither, `read_tensors` reports the one file as missing
        files = [folder / MODEL]

    cure = "give a whole drafter in safetensors, or export the run again with --overwrite"
    weights = {}
    for file in files:
        for name, tensor in read_tensors(file, cure).items():
            if name not in _UNUSED_WEIGHTS:
                our_name = _OUR_NAMES.get(name, name.removeprefix("model."))
                weights[our_name] = tensor
    return weights


def config_from(keys: dict[str, Any], weights: dict[str, Tensor], folder: Path) -> DrafterConfig:
    """Turn the keys that `published_keys` gives into our config. The drafter's kind may adjust `weights` in place."""
    file = folder / CONFIG_FILE
    try:
        keys = _with_rope_keys(keys)
        _require_supported(keys, file)
        name = _kind_name(keys)
        fields = _backbone_fields(keys) | DRAFTERS[name].kind.from_keys(keys, weights)
        return DrafterConfig.model_validate(fields | {"drafter": name})
    except KeyError as missing:
        raise DFlashError(f"{file} has no {missing}; give a drafter in the DFlash or speculators layout") from None
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise DFlashError(f"{file} gives no valid {field}; restore the original file") from None
    except (TypeError, AttributeError, ArithmeticError, IndexError, RuntimeError):  # any key may hold any JSON value
        raise DFlashError(f"{file} is not a drafter's config; restore the original file") from None


def _with_rope_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """Lift the RoPE settings to the top level. Older configs have `rope_scaling`, and `type` for `rope_type`.

    If a config has both, transformers takes `rope_scaling`, and so do the engines that read configs through it.
    """
    rope = keys.get("rope_scaling") or keys.get("rope_parameters") or {}
    return keys | {"rope_type": rope.get("type")} | rope


def _require_supported(keys: dict[str, Any], file: Path) -> None:
    rope_type = "yarn" if keys["rope_type"] == "yarn" else "default"
    for name, supported in (_SUPPORTED_VALUES | {"rope_type": rope_type}).items():
        if keys.get(name) not in (None, supported):
            raise DFlashError(f"{file} has {name} {keys[name]!r:.40}, which is not supported; choose another drafter")
    if keys["target_layer_ids"] != sorted(set(keys["target_layer_ids"])):
        raise DFlashError(f"{file} lists its layers out of order, which engines ignore; choose another drafter")


def _kind_name(keys: dict[str, Any]) -> str:
    for name, drafter in DRAFTERS.items():
        marker = drafter.kind.marker_key
        if marker and keys.get(marker):
            return name
    return "dflash"


def _backbone_fields(keys: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `DrafterConfig` that every kind has."""
    layer_types = keys.get("layer_types") or ["full_attention"] * keys["num_hidden_layers"]
    is_sliding = [layer_type == "sliding_attention" for layer_type in layer_types]
    is_causal = keys.get("is_causal")
    if is_causal is None:
        is_causal = keys.get("causal")
    if keys.get("use_swa") and not any(is_sliding):  # this makes every layer slide, but not causal unless stated
        is_sliding = [True] * len(layer_types)
        is_causal = bool(is_causal)
    return {
        "width": keys["hidden_size"],
        "vocab_size": keys.get("vocab_size") or 0,
        "layers": keys["target_layer_ids"],
        "block_size": keys["block_size"],
        "sample_from_anchor": keys.get("sample_from_anchor", False),
        "mask_token_id": keys["mask_token_id"],
        "windows": [_sliding_window(keys) if slides else None for slides in is_sliding],
        "is_causal": is_causal,
        "num_heads": keys["num_attention_heads"],
        "num_kv_heads": keys["num_key_value_heads"],
        "head_dim": keys.get("head_dim") or keys["hidden_size"] // keys["num_attention_heads"],
        "intermediate_size": keys["intermediate_size"],
        "rope_theta": keys["rope_theta"],
        "rope_scaling": _yarn_keys(keys),
        "norm_eps": keys["rms_norm_eps"],
    }


def _yarn_keys(keys: dict[str, Any]) -> dict[str, Any] | None:
    if keys["rope_type"] != "yarn":
        return None
    given = {name: keys[name] for name in Yarn.model_fields if keys.get(name) is not None}
    # vLLM needs this key, where transformers would guess it.
    return given | {"original_max_position_embeddings": keys["original_max_position_embeddings"]}


def _sliding_window(keys: dict[str, Any]) -> int:
    """A null window becomes 0, which our config refuses. Left as None, it would mean full attention."""
    return keys.get("swa_window_size") or keys["sliding_window"] or 0
