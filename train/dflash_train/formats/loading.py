"""Loading a trained drafter: a run's checkpoint, an export, or what another trainer saved."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from dflash_shared.drafter_files import RUN_FILE, TRANSFORMERS_TYPE, drafter_folder, published_keys
from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version
from dflash_shared.terminal import note
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import Drafter
from dflash_train.formats import checkpoints, published, run_folder
from dflash_train.formats.foreign import config_from, read_weights

_OF_THE_TARGET = ("embed_tokens.weight", "lm_head.weight")


@dataclass(frozen=True)
class SavedDrafter:
    drafter: Drafter
    vocab_size: int | None
    num_target_layers: int | None
    target_fingerprint: str | None
    embedding_scale: float | None = None  # that it expects, if that is not the target's own
    vocabulary: Tensor | None = None  # the tokens that it can draft, if not all
    copies: dict[str, Tensor] = field(default_factory=dict)  # of the target's embedding and head, if it has them


def load_drafter(name: str | Path, checkpoint: str = "last") -> SavedDrafter:
    with drafter_folder(name, checkpoints.is_not_optimizer) as folder:
        if (folder / RUN_FILE).is_file():
            info, drafter, _ = load_run(folder, checkpoint)
            return SavedDrafter(drafter, info.target.vocab_size, info.target.num_layers, info.target.fingerprint)
        if checkpoint != "last":
            raise DFlashError(f"{name} is an export, which has no checkpoints to choose from; leave out --checkpoint")
        keys = published_keys(folder)
        require_version(keys.get(published.VERSION_KEY, published.EXPORT_VERSION), published.EXPORT_VERSION, name)
        weights = read_weights(folder)
        config = config_from(keys, weights, folder)
        copies = {each: weights.pop(each) for each in _OF_THE_TARGET if each in weights}
        offsets = weights.pop("d2t", None)
        weights["input_scale"] = torch.ones(len(config.layers), config.width)
        return SavedDrafter(
            _build(config, weights, folder / checkpoints.MODEL),
            config.vocab_size or None,
            keys.get("num_target_layers"),
            keys.get(published.FINGERPRINT_KEY),
            None if keys.get("model_type") == TRANSFORMERS_TYPE else keys.get("input_embedding_scale") or 1.0,
            None if offsets is None else offsets + torch.arange(len(offsets)),
            copies,
        )


def load_run(run: Path, checkpoint: str) -> tuple[run_folder.RunInfo, Drafter, int]:
    if not (run / RUN_FILE).is_file():
        raise DFlashError(f"there is no run at {run}; give the --out of `dflash-train run`")
    info, step = run_folder.read_run(run), _chosen_step(run, checkpoint)
    if checkpoint == "last" and step != info.settings["steps"]:
        note(f"{run} is unfinished: using step {step} of {info.settings['steps']}")
    file = checkpoints.folder_of(run, step) / checkpoints.MODEL
    return info, _build(info.drafter, checkpoints.read_tensors(file), file), step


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


def _build(config: DrafterConfig, weights: dict[str, Tensor], file: Path) -> Drafter:
    with torch.device("meta"):
        expected = {name: each.shape for name, each in DRAFTERS[config.drafter](config).state_dict().items()}
    for name in sorted({*expected, *weights}):
        if name not in weights or weights[name].shape != expected.get(name):
            fault = "is missing" if name not in weights else "has another shape" if name in expected else "is unknown"
            raise DFlashError(
                f"the weights in {file} do not fit the config beside them ({name} {fault}); restore the original files"
            )
    return DRAFTERS[config.drafter].from_weights(config, {name: each.float() for name, each in weights.items()})
