"""Choosing the anchor layers: the default ones, those of `--layers`, or those of the drafter that `--like` names."""

from dataclasses import dataclass
from pathlib import Path

from dflash_extract.target.pretrained import PretrainedTarget
from dflash_shared.drafter_files import (
    CONFIG_FILE,
    RUN_FILE,
    RUN_VERSION,
    drafter_folder,
    published_keys,
    require_shape,
    require_storable_layers,
    unless_padded,
)
from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version, shown
from dflash_shared.storage.sealed import unsealed

_DEFAULT_COUNT = 5


@dataclass(frozen=True)
class _DrafterInputs:
    """What an existing drafter reads. A published one need not record its target's vocabulary size and depth."""

    layers: list[int]
    target_shape: tuple[int, int | None, int | None]  # width, vocabulary size and depth


def anchor_layers(asked: list[int] | None, num_layers: int) -> list[int]:
    """Check and sort the layers that were asked for, or choose the default ones."""
    last = _last_usable(num_layers)
    if last < 0:
        raise DFlashError("the target has a single layer, and the last cannot be an anchor layer; give a deeper one")
    if asked is None:
        return _default_layers(num_layers)
    has_repeats = len(set(asked)) < len(asked)
    if not asked or has_repeats or not all(0 <= layer <= last for layer in asked):
        raise DFlashError(
            f"--layers {shown(asked)} does not fit a target of {num_layers} layers; "
            f"give different ids from 0 to {last} (the last layer cannot be used)"
        )
    return sorted(asked)


def layers_like(drafter: str, asked: list[int] | None, pretrained: PretrainedTarget) -> list[int]:
    """The layers that this drafter reads, together with those that were asked for."""
    with drafter_folder(drafter, lambda name: name in (RUN_FILE, CONFIG_FILE)) as folder:
        is_run = (folder / RUN_FILE).is_file()
        inputs = _inputs_of_run(folder, drafter) if is_run else _inputs_of_published(folder)
    own_shape = (pretrained.text_config.hidden_size, pretrained.vocab_size, pretrained.num_layers)
    width, vocab_size, depth = inputs.target_shape
    vocab_size = unless_padded(vocab_size, pretrained.vocab_size, len(pretrained.optional_tokenizer or ()))
    require_shape(f"--like {drafter}", (width, vocab_size, depth), pretrained.name, own_shape)
    require_storable_layers(f"--like {drafter}", inputs.layers, pretrained.num_layers)
    return sorted({*inputs.layers, *(asked or ())})


def _last_usable(num_layers: int) -> int:
    """transformers and the engines give the very last layer's output only after the final norm."""
    return num_layers - 2


def _default_layers(num_layers: int) -> list[int]:
    """Space five layers evenly from 1 to L-3, as the published drafters do. A shallow target gets fewer."""
    if num_layers >= 4:
        first = 1
        last = num_layers - 3
    else:
        first = 0
        last = _last_usable(num_layers)
    return sorted({round(first + step * (last - first) / (_DEFAULT_COUNT - 1)) for step in range(_DEFAULT_COUNT)})


def _inputs_of_run(folder: Path, drafter: str) -> _DrafterInputs:
    try:
        run = unsealed((folder / RUN_FILE).read_bytes())
        require_version(run["format_version"], RUN_VERSION, drafter)
        target = run["target"]
        return _DrafterInputs(run["drafter"]["layers"], (target["width"], target["vocab_size"], target["num_layers"]))
    except (ValueError, LookupError, TypeError):
        raise DFlashError(f"{folder / RUN_FILE} is damaged or does not describe a run; give another --like") from None


def _inputs_of_published(folder: Path) -> _DrafterInputs:
    keys = published_keys(folder)
    target_shape = (keys["hidden_size"], keys.get("vocab_size"), keys.get("num_target_layers"))
    return _DrafterInputs(keys["target_layer_ids"], target_shape)
