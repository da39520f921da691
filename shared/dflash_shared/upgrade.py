"""Upgrades what earlier releases stored, as it is read, so that no other code needs to know of format versions.

Each function takes the JSON or TOML values of a stored file, and returns them as this release would have written them.
"""

from typing import Any

from dflash_shared.terminal import note

Values = dict[str, Any]

# Runs gained these settings one by one, in either format. A run that lacks one was trained as with this value.
_ADDED_SETTINGS: Values = {
    "drafter": "dflash",
    "rank": 0,
    "sample_from_anchor": False,
    "init": None,
    "ce_share": 0.0,
    "tree_budget": 64,
    "train_vocab": 0,
    "mix": None,
    "fraction": 1.0,
    "from_checkpoint": None,
    "lr_schedule": "cosine",
    "lr_decay": 0.2,
    "rope_scaling": None,
    "convolutions": False,
    "strict_selector": False,
    "local_start": False,
    "muon_momentum": 0.95,
    "causal_sliding": True,
}
# The defaults of format 1 that have changed since: the value then, and the value now.
CHANGED_DEFAULTS = {"train_vocab": (0, 32_768)}
# An earlier release had another default for each of these, so the command that began a run may not give its value.
KEPT_ON_RESUME = ("train_vocab", "muon_ns_steps", "local_start", "token_budget", "mask_token_id")
# In format 1, the sampled softmax of `--train-vocab` was importance-weighted only if this setting was true.
_CORRECTION = "vocab_correction"


def upgraded_run(run: Values) -> Values:
    """run: the content of `run.json`."""
    upgraded = run | {"settings": upgraded_settings(run["settings"])}
    if run.get("parent"):
        upgraded["parent"] = run["parent"] | {"settings": upgraded_settings(run["parent"]["settings"])}
    if run["format_version"] > 1:
        return upgraded
    upgraded["has_recorded_draw"] = upgraded["settings"]["fraction"] < 1  # it drew rows, and not conversations
    if was_uncorrected(run["settings"]):
        upgraded["warning"] = (
            "the run began with an uncorrected sampled softmax, which is biased; it now trains with the corrected "
            "one, so its training loss steps up once"
        )
    return upgraded


def upgraded_settings(settings: Values) -> Values:
    """settings: those of a run, as `run.json` and `sweep.json` record them."""
    ns_steps = 5 if settings.get("optimizer") == "muon" else 3  # under AdamW, only the default draws no warning
    return _ADDED_SETTINGS | {"muon_ns_steps": ns_steps} | _without_correction(settings)


def was_uncorrected(settings: Values) -> bool:
    """Did a run of format 1 with these settings train on the biased sampled softmax?"""
    return bool(settings.get("train_vocab")) and not settings.get(_CORRECTION)


def upgraded_record(record: Values) -> Values:
    """record: the content of a checkpoint's `record.json`."""
    if "pending_validation" in record:
        return record | {"metrics_line": record["pending_validation"]["line"]}
    return record


def upgraded_metrics(line: Values) -> Values:
    """line: of `metrics.jsonl`. Earlier releases logged an acceptance length even if the drafter's outputs were NaN."""
    if "val_loss" in line and line["val_loss"] is None:
        return line | {"val_acceptance_length": None}
    return line


def upgraded_config(config: Values) -> Values:
    """config: a TOML file for `dflash-train run`, such as a run's own `config.toml`."""
    if config.get(_CORRECTION) is False:
        note(f"warning: {_CORRECTION} = false is ignored, because the sampled softmax is always corrected")
    return _without_correction(config)


def _without_correction(settings: Values) -> Values:
    return {name: value for name, value in settings.items() if name != _CORRECTION}
