"""Loading a trained drafter from a run's latest checkpoint or from an export."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train import published, run_folder
from dflash_train.model import Drafter, DrafterConfig


@dataclass(frozen=True)
class SavedDrafter:
    drafter: Drafter
    vocab_size: int
    num_target_layers: int
    target_fingerprint: str | None


def load_drafter(path: Path) -> SavedDrafter:
    if (path / run_folder.RUN_FILE).is_file():
        info, drafter = load_run(path)
        return SavedDrafter(drafter, info.target.vocab_size, info.target.num_layers, info.target.fingerprint)
    file = path / published.CONFIG_FILE
    if not file.is_file():
        raise DFlashError(f"there is no run or drafter at {path}; give the --out of `dflash-train run` or `export`")
    try:
        values = json.loads(file.read_bytes())
        require_version(values[published.VERSION_KEY], published.EXPORT_VERSION, path)
        config, shape = published.from_published(values), (values["vocab_size"], values["num_target_layers"])
    except (ValueError, LookupError, TypeError):
        raise DFlashError(f"{file} is not a config that `dflash-train export` wrote; give a run or an export") from None
    unscaled = {"input_scale": torch.ones(len(config.layers), config.width)}
    weights = run_folder.read_tensors(path / run_folder.MODEL, "export the run again with --overwrite")
    drafter = _build(config, weights | unscaled, path / run_folder.MODEL)
    return SavedDrafter(drafter, *shape, values.get(published.FINGERPRINT_KEY))


def load_run(run: Path) -> tuple[run_folder.RunInfo, Drafter]:
    if not (run / run_folder.RUN_FILE).is_file():
        raise DFlashError(f"there is no run at {run}; give the --out of `dflash-train run`")
    info, steps = run_folder.read_run(run), run_folder.checkpoint_steps(run)
    if not steps:
        raise DFlashError(f"the run {run} has no checkpoint yet; repeat its `dflash-train run` command")
    if steps[-1] != info.settings["steps"]:
        note(f"{run} is unfinished: using step {steps[-1]} of {info.settings['steps']}")
    file = run_folder.checkpoint_folder(run, steps[-1]) / run_folder.MODEL
    return info, _build(info.drafter, run_folder.read_checkpoint(file), file)


def require_fit(saved: SavedDrafter, store: Store, path: str) -> None:
    target, config = store.manifest.target, saved.drafter.config
    for what, own, stored in (
        ("width", config.width, target.width),
        ("vocabulary size", saved.vocab_size, target.vocab_size),
        ("depth", saved.num_target_layers, target.num_layers),
    ):
        if own != stored:
            raise DFlashError(
                f"{path} drafts for a target of {what} {own} and the store {store.path} has {stored}; "
                "give a store of the drafter's own target"
            )
    store.require_layers(config.layers, path)


def _build(config: DrafterConfig, weights: dict[str, Tensor], file: Path) -> Drafter:
    with torch.device("meta"):
        drafter = Drafter(config)
    try:
        drafter.load_state_dict({name: each.float() for name, each in weights.items()}, assign=True)
    except RuntimeError:
        raise DFlashError(
            f"the weights in {file} do not fit the config beside them; restore the original files"
        ) from None
    return drafter
