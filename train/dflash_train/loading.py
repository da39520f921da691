"""Loading a trained drafter from a run's checkpoint or from an export."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train import checkpoints, published, run_folder
from dflash_train.model import Drafter, DrafterConfig


@dataclass(frozen=True)
class SavedDrafter:
    drafter: Drafter
    vocab_size: int
    num_target_layers: int
    target_fingerprint: str | None


def load_drafter(path: Path, checkpoint: str = "last") -> SavedDrafter:
    if (path / run_folder.RUN_FILE).is_file():
        info, drafter = load_run(path, checkpoint)
        return SavedDrafter(drafter, info.target.vocab_size, info.target.num_layers, info.target.fingerprint)
    file = path / published.CONFIG_FILE
    if not file.is_file():
        raise DFlashError(f"there is no run or drafter at {path}; give the --out of `dflash-train run` or `export`")
    if checkpoint != "last":
        raise DFlashError(f"{path} is an export, which has no checkpoints to choose from; leave out --checkpoint")
    try:
        values = json.loads(file.read_bytes())
        require_version(values[published.VERSION_KEY], published.EXPORT_VERSION, path)
        config, shape = published.from_published(values), (values["vocab_size"], values["num_target_layers"])
    except (ValueError, LookupError, TypeError):
        raise DFlashError(f"{file} is not a config that `dflash-train export` wrote; give a run or an export") from None
    unscaled = {"input_scale": torch.ones(len(config.layers), config.width)}
    weights = checkpoints.read_tensors(path / checkpoints.MODEL, "export the run again with --overwrite")
    drafter = _build(config, weights | unscaled, path / checkpoints.MODEL)
    return SavedDrafter(drafter, *shape, values.get(published.FINGERPRINT_KEY))


def load_run(run: Path, checkpoint: str) -> tuple[run_folder.RunInfo, Drafter]:
    if not (run / run_folder.RUN_FILE).is_file():
        raise DFlashError(f"there is no run at {run}; give the --out of `dflash-train run`")
    info, step = run_folder.read_run(run), _chosen_step(run, checkpoint)
    if checkpoint == "last" and step != info.settings["steps"]:
        note(f"{run} is unfinished: using step {step} of {info.settings['steps']}")
    file = checkpoints.folder_of(run, step) / checkpoints.MODEL
    return info, _build(info.drafter, checkpoints.read_tensors(file), file)


def _chosen_step(run: Path, checkpoint: str) -> int:
    steps, best = checkpoints.steps_of(run), checkpoints.best_of(run)
    if not steps:
        raise DFlashError(f"the run {run} has no checkpoint yet; repeat its `dflash-train run` command")
    if checkpoint == "last":
        return checkpoints.latest_whole(run, weights_only=True)
    choices = ({"best": best[1]} if best else {}) | {str(step): step for step in steps}
    if checkpoint not in choices:
        raise DFlashError(f"{run} has no --checkpoint {checkpoint}; give one of last, {', '.join(choices)}")
    if fault := checkpoints.damaged_file(run, choices[checkpoint], weights_only=True):
        raise DFlashError(f"{fault} is missing or damaged; choose another --checkpoint")
    return choices[checkpoint]


def require_fit(saved: SavedDrafter, store: Store, path: str) -> None:
    require_same_shape((saved.drafter.config.width, saved.vocab_size, saved.num_target_layers), store, path)
    store.require_layers(saved.drafter.config.layers, path)


def require_same_shape(shape: tuple[int, int, int], store: Store, path: str) -> None:
    """shape: the width, vocabulary size and depth of the drafter's target."""
    target = store.manifest.target
    stored_shape = target.width, target.vocab_size, target.num_layers
    for what, own, stored in zip(("width", "vocabulary size", "depth"), shape, stored_shape, strict=True):
        if own != stored:
            raise DFlashError(
                f"{path} drafts for a target of {what} {own} and the store {store.path} has {stored}; "
                "give a store of the drafter's own target"
            )


def _build(config: DrafterConfig, weights: dict[str, Tensor], file: Path) -> Drafter:
    try:
        return Drafter.from_weights(config, {name: each.float() for name, each in weights.items()})
    except RuntimeError:
        raise DFlashError(
            f"the weights in {file} do not fit the config beside them; restore the original files"
        ) from None
