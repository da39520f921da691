"""Reading a drafter's folder, whoever wrote it. What our model cannot compute exactly is refused by name."""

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

# Keys that change what an engine computes, with the one value that we implement.
_ONLY = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_type": "default",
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
}
_UNUSED = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Under our names."""
    if (folder / "mask_embedding.pt").exists():
        raise DFlashError(f"{folder} has a mask embedding of its own, which is not supported; choose another drafter")
    files = [folder / MODEL] if (folder / MODEL).exists() else sorted(folder.glob("model-*.safetensors"))
    cure = "give a whole drafter in safetensors, or export the run again with --overwrite"
    ours = {theirs: name for name, theirs in TRANSFORMERS_NAMES.items()}
    return {
        ours.get(name, name.removeprefix("model.")): each
        for file in files or [folder / MODEL]
        for name, each in read_tensors(file, cure).items()
        if name not in _UNUSED
    }


def config_from(keys: dict[str, Any], weights: dict[str, Tensor], folder: Path) -> DrafterConfig:
    """keys: as `published_keys` gives them."""
    file = folder / CONFIG_FILE
    try:
        rope = keys.get("rope_parameters") or keys.get("rope_scaling") or {}
        keys = keys | {"rope_type": rope.get("type")} | rope
        for name in (name for name, only in _ONLY.items() if keys.get(name) not in (None, only)):
            raise DFlashError(f"{file} has {name} {keys[name]!r:.40}, which is not supported; choose another drafter")
        if keys["target_layer_ids"] != sorted(set(keys["target_layer_ids"])):
            raise DFlashError(f"{file} lists its layers out of order, which engines ignore; choose another drafter")
        kind = next((name for name, each in DRAFTERS.items() if keys.get(each.rank_key or "")), "dflash")
        values = _backbone(keys) | DRAFTERS[kind].from_keys(keys, weights)
        return DrafterConfig.model_validate(values | {"drafter": kind})
    except KeyError as missing:
        raise DFlashError(f"{file} has no {missing}; give a drafter in the DFlash or speculators layout") from None
    except ValidationError as error:
        raise DFlashError(f"{file} gives no valid {error.errors()[0]['loc'][0]}; restore the original file") from None
    except (TypeError, AttributeError, ArithmeticError, IndexError, RuntimeError):
        raise DFlashError(f"{file} is not a drafter's config; restore the original file") from None


def _backbone(keys: dict[str, Any]) -> dict[str, Any]:
    kinds = keys.get("layer_types") or ["full_attention"] * keys["num_hidden_layers"]
    sliding, causal = [each == "sliding_attention" for each in kinds], keys.get("is_causal")
    causal = keys.get("causal") if causal is None else causal
    if keys.get("use_swa") and not any(sliding):
        sliding, causal = [True] * len(kinds), bool(causal)
    return {
        "width": keys["hidden_size"],
        "vocab_size": keys.get("vocab_size") or 0,
        "layers": keys["target_layer_ids"],
        "block_size": keys["block_size"],
        "sample_from_anchor": keys.get("sample_from_anchor", False),
        "mask_token_id": keys["mask_token_id"],
        "windows": [keys.get("swa_window_size") or keys["sliding_window"] or 0 if each else None for each in sliding],
        "is_causal": causal,
        "num_heads": keys["num_attention_heads"],
        "num_kv_heads": keys["num_key_value_heads"],
        "head_dim": keys.get("head_dim") or keys["hidden_size"] // keys["num_attention_heads"],
        "intermediate_size": keys["intermediate_size"],
        "rope_theta": keys["rope_theta"],
        "norm_eps": keys["rms_norm_eps"],
    }
