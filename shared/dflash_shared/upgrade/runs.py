"""Backward compatibility for the runs, checkpoints, configs, scores and sweeps of earlier releases.

Each `upgraded_` function takes the values of a stored file, and returns them as this release would have written them.
The others match a sweep's earlier runs, and read checkpoints that lack a file or have a sharded optimiser state.
"""

import hashlib
import math
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open

from dflash_shared.drafter_files import RUN_FILE, RUN_VERSION
from dflash_shared.settings import shown
from dflash_shared.storage.location import with_nfs_retries, write_atomically
from dflash_shared.storage.sealed import from_json, has_seal, sealed, unsealed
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
# The values above were also the defaults of these, after they had become settings.
_ONCE_AS_ADDED = ("muon_momentum", "strict_selector")
# An earlier release had another default for each of these, so the command that began a run may not give its value.
_CHANGED_DEFAULTS = ("train_vocab", "muon_ns_steps", "local_start", "token_budget", "mask_token_id", *_ONCE_AS_ADDED)
_EARLIER_NOISE: Values = {"noise_start": 0.05, "noise_end": 0.01, "noise_scale": "absolute"}  # whatever the epochs
# In format 1, the sampled softmax of `--train-vocab` was importance-weighted only if this setting was true.
_CORRECTION = "vocab_correction"
# Under --fsdp, a checkpoint had this folder in place of optimizer.safetensors, with a file for each rank's shards.
_SHARDED = "optimizer"


def upgraded_run(run: Values) -> Values:
    """run: the content of `run.json`."""
    upgraded = run | {"settings": _upgraded_settings(run["settings"])}
    if run.get("parent"):
        upgraded["parent"] = run["parent"] | {"settings": _upgraded_settings(run["parent"]["settings"])}
    if run["format_version"] > 1:
        return upgraded
    upgraded["has_recorded_draw"] = upgraded["settings"]["fraction"] < 1  # it drew documents, and not conversations
    if _was_uncorrected(run["settings"]):
        upgraded["warning"] = (
            "the run began with an uncorrected sampled softmax, which is biased; it now trains with the corrected "
            "one, so its training loss steps up once"
        )
    return upgraded


def _upgraded_settings(settings: Values) -> Values:
    """settings: those of a run, as `run.json` and `sweep.json` record them."""
    ns_steps = 5 if settings.get("optimizer") == "muon" else 3  # under AdamW, only the default draws no warning
    upgraded = _ADDED_SETTINGS | {"muon_ns_steps": ns_steps} | settings
    upgraded.pop(_CORRECTION, None)
    return upgraded


def kept_on_resume(settings: Values, has_default_noise: bool) -> Values:
    """Return those of a run's recorded settings that hold wherever the resuming command is silent."""
    return {name: settings[name] for name in (*_CHANGED_DEFAULTS, *(() if has_default_noise else _EARLIER_NOISE))}


def _was_uncorrected(settings: Values) -> bool:
    """Did a run of format 1 with these settings train on the biased sampled softmax?"""
    return bool(settings.get("train_vocab")) and not settings.get(_CORRECTION)


def upgraded_record(record: Values) -> Values:
    """record: the content of a checkpoint's `record.json` and `scores.json`."""
    if "pending_validation" in record:
        record["metrics_line"] = record["pending_validation"]["line"]
    if record.get("val_loss") is None:  # a diverged drafter got a perfect score, and only its NaN loss shows that
        record.pop("val_acceptance_length", None)
    return record


def upgraded_metrics(line: Values) -> Values:
    """line: of `metrics.jsonl`. Earlier releases logged an acceptance length even if the drafter's outputs were NaN."""
    has_diverged = "val_loss" in line and line["val_loss"] is None
    return line | {"val_acceptance_length": None} if has_diverged else line


def upgraded_config(config: Values) -> Values:
    """config: a TOML file for `dflash-train run`, such as a run's own `config.toml`."""
    if config.get(_CORRECTION) is False:
        note(f"warning: {_CORRECTION} = false is ignored, because the sampled softmax is always corrected")
    return {name: value for name, value in config.items() if name != _CORRECTION}


def upgraded_scores(scores: Values) -> Values:
    """scores: the content of a run's `validation.json`, or of a file in a sweep's `scores/`."""
    # Earlier releases scored a drafter whose outputs were NaN. Only a loss of null shows that.
    if any(document["loss"] is None for document in scores["documents"]):
        return scores | {"documents": [], "diverged": "the drafter's outputs are not finite; lower --lr"}
    # They knew no source names, and took each document for a conversation of its own.
    documents = [{"conversation": -1 - n, "source_name": ""} | each for n, each in enumerate(scores["documents"])]
    return scores | {"documents": documents}


def earlier_sweep_runs(known: dict[str, Values]) -> dict[str, Values]:
    """Pick the runs that an earlier release planned out of `known` in `sweep.json`. A corrected twin comes first."""
    earlier = [name for name, run in known.items() if _upgraded_settings(run["settings"]) != run["settings"]]
    return {name: known[name] for name in sorted(earlier, key=lambda name: _was_uncorrected(known[name]["settings"]))}


def match_earlier_run(earlier: dict[str, Values], wanted: Values, given: set[str]) -> tuple[str, Values] | None:
    """Find the earlier run with the identity `wanted`. Return its name, and its settings that are not today's defaults.

    A setting that is newer than that run, or whose default is, counts only if it is `given` in the sweep file.
    """
    today = wanted["settings"]
    for name, run in earlier.items():
        settings = _upgraded_settings(run["settings"])
        newer = settings.keys() - run["settings"].keys()
        if (settings["train_vocab"], today["train_vocab"]) == (0, 32_768):  # its default in format 1, and today's
            newer.add("train_vocab")
        newer |= {key for key in _ONCE_AS_ADDED if settings[key] == _ADDED_SETTINGS[key]}
        if _EARLIER_NOISE.items() <= settings.items() and not given & {"noise_start", "noise_end"}:
            newer |= _EARLIER_NOISE.keys()
        if run | {"settings": settings | {key: today[key] for key in newer - given}} == wanted:
            return name, {key: value for key, value in settings.items() if today[key] != value}
    return None


def warn_of_earlier_runs(earlier: dict[str, Values], kept_by_run: dict[str, Values]) -> None:
    """kept_by_run: what `match_earlier_run` found. Those runs may not be comparable with new ones."""
    if kept := {key: value for settings in kept_by_run.values() for key, value in settings.items()}:
        listed = " ".join(f"{key}={shown(value)}" for key, value in kept.items())
        note(f"warning: runs that an earlier release planned keep {listed}; put that under [base] for new runs too")
    if any(_was_uncorrected(earlier[name]["settings"]) for name in kept_by_run):
        note("warning: some runs began with the biased sampled softmax; to compare new runs, sweep into another --out")


def upgrade_checkpoints(run: Path, folders: Iterable[Path]) -> None:
    """Before a resume, add the files that these checkpoints lack, so that they verify and compare like later ones."""
    for folder in folders:
        if names := unrecorded_files(folder):
            checksums = {}
            for name in names:
                with suppress(FileNotFoundError), (folder / name).open("rb") as file:
                    checksums[name] = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
            write_atomically(folder / "record.json", sealed({"format_version": RUN_VERSION, "files": checksums}))

        with suppress(FileNotFoundError, ValueError, LookupError):  # damage is for the run's own checks to report
            record = unsealed((folder / "record.json").read_bytes())
            is_counted = "val_documents" in record or (folder / "scores.json").exists()
            if "val_acceptance_length" in record and not is_counted:
                documents = unsealed((run / "validation.json").read_bytes())["documents"]
                write_atomically(folder / "scores.json", sealed({"val_documents": len(documents)}))


def unrecorded_files(checkpoint: Path) -> Values:
    """If the first release wrote this checkpoint, without a record, return its files with None as their checksums."""
    run = checkpoint.parent.parent / RUN_FILE
    if (checkpoint / "record.json").exists() or has_seal(from_json(with_nfs_retries("read", run, run.read_bytes))):
        return {}
    shards = [f"{_SHARDED}/{file.name}" for file in (checkpoint / _SHARDED).glob("*")]
    return dict.fromkeys(["model.safetensors", *optimizer_files(shards)])


def optimizer_files(names: Iterable[str]) -> list[str]:
    """Return the files that must hold the optimiser's state, in a checkpoint that records these names."""
    return [name for name in names if name.startswith(f"{_SHARDED}/")] or ["optimizer.safetensors"]


def incomplete_sharded_optimizer(checkpoint: Path, names: Iterable[str]) -> Path | None:
    """Return the folder of shards if they do not add up to the weights' sizes. A gap would load as random memory.

    A release recorded whichever ranks' files it found, so one can be missing from the record's `names` too.
    """
    if not (checkpoint / _SHARDED).is_dir():
        return None
    held: Counter[str] = Counter()  # by keys such as `fc.weight/exp_avg`
    for name in optimizer_files(names):
        held.update(_sizes(checkpoint / name))
    weights = _sizes(checkpoint / "model.safetensors")
    is_complete = held and all(size == weights.get(key.partition("/")[0]) for key, size in held.items())
    return None if is_complete else checkpoint / _SHARDED


def _sizes(file: Path) -> dict[str, int]:
    """Return the number of values in each tensor of a file. Scalars are left out, since they are not sharded."""
    with safe_open(file, "pt") as tensors:
        names = tensors.keys()
        shapes = {name: tensors.get_slice(name).get_shape() for name in names}
    return {name: math.prod(shape) for name, shape in shapes.items() if shape}


def read_sharded_optimizer(checkpoint: Path) -> dict[str, torch.Tensor] | None:
    """Join the ranks' shards into full tensors, if the checkpoint has shards."""
    if not (checkpoint / _SHARDED).is_dir():
        return None
    import torch.distributed.checkpoint as dcp  # slow to import

    reader = dcp.HuggingFaceStorageReader(str(checkpoint / _SHARDED))  # it takes safetensors, and never a pickle
    entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    with warnings.catch_warnings():
        # torch warns that it is loading in one process, which is what we ask for.
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(state, storage_reader=reader, no_dist=True)
    return state
