"""`--init`: a run that begins with another drafter's shape and weights."""

from dataclasses import replace
from typing import Any

import torch

from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag, shown
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.drafter.model import Drafter
from dflash_train.formats.fit import adapted_to_store, is_same_target, own_tables
from dflash_train.formats.loading import SavedDrafter, load_drafter
from dflash_train.formats.readings import other_readings
from dflash_train.settings import TrainSettings

# Settings that come from the starting drafter. Its weights fix the first group, and the user may change the second.
_FIXED = {"layers", "num_heads", "num_kv_heads", "head_dim", "intermediate_size", "rope_theta", "sample_from_anchor"}
_CHANGEABLE = ("block_size", "mask_token_id", "rope_scaling")


def starting_drafter(asked: TrainSettings, store: Store) -> SavedDrafter | None:
    """Load the drafter of `--init`, if there is one, and fit it to the store."""
    if not asked.init:
        return None
    name = f"--init {asked.init}"
    saved = load_drafter(asked.init)
    drafter = adapted_to_store(saved, store, name)
    if drafter.config.mask_token_id >= store.manifest.target.vocab_size and asked.mask_token_id is None:
        raise DFlashError(f"{name} has a mask token that only its own embedding has; give another --mask-token-id")
    if drafter.config.control:
        raise DFlashError(f"{name} is a control, which never saw real states; give a run trained without --control")
    tables = own_tables(saved, store) if saved.foreign_keys and not asked.other_target else {}
    if tables:
        raise DFlashError(
            f"{name} has another {' and '.join(tables)} than the store's target, whose own are used in training; "
            "add --other-target to start from its other weights"
        )
    if not asked.other_target and is_same_target(saved, store, tables) is False:
        raise DFlashError(
            f"{name} was trained for other weights than {store.manifest.target.model}, the store's target; "
            "add --other-target if that is a fine-tune of its own"
        )
    for reading in other_readings(saved, drafter, store.manifest.target):
        note(f"warning: {name} is read {reading.ours}; it could also be read {reading.other}")
    return replace(saved, drafter=drafter)


def with_shape_of(start: DrafterConfig, asked: TrainSettings) -> TrainSettings:
    """Return the settings with the starting drafter's shape filled in, and refuse any that contradict it."""
    given = asked.model_dump(exclude_unset=True, exclude_none=True)
    if asked.layers:
        given["layers"] = sorted(set(asked.layers))

    fixed = _fixed_settings(start)
    for name, value in fixed.items():
        if name in given and given[name] != value:
            whose = f"--init {asked.init}" if asked.init else f"--from-checkpoint {asked.from_checkpoint}"
            raise DFlashError(f"{whose} has {flag(name)} {shown(value)}, not {shown(given[name])}; leave that out")
    unchanged = {name: getattr(start, name) for name in _CHANGEABLE if name not in given}
    return asked.model_copy(update=fixed | unchanged)


def _fixed_settings(start: DrafterConfig) -> dict[str, Any]:
    names = set(_FIXED)
    if start.drafter != "dflash":  # only a plain DFlash may become another kind
        names |= {"drafter", "rank"}
    kind = DRAFTERS[start.drafter].kind
    if kind.optional_convolutions:
        names.add("convolutions")
    if kind.weights_fix_block_size:
        names.add("block_size")
    fixed = {name: getattr(start, name) for name in sorted(names)}
    sliding_windows = [window for window in start.windows if window]
    fixed["num_draft_layers"] = len(start.windows)
    fixed["sliding_layers"] = len(sliding_windows)
    if sliding_windows:
        fixed["sliding_window"] = sliding_windows[0]
        fixed["causal_sliding"] = start.is_causal is not False
    return fixed


def inherited_fields(start: DrafterConfig) -> dict[str, Any]:
    """Return the parts of the starting drafter's shape that neither a setting nor the store's target can give."""
    names = set(DrafterConfig.model_fields) - set(TrainSettings.model_fields) - {"width", "vocab_size"}
    return start.model_dump(include=names)


@torch.no_grad()
def take_weights(drafter: Drafter, start: Drafter) -> None:
    """Copy the starting drafter's weights in. Those that it lacks, such as a successor's tables, stay as drawn."""
    # The drafter keeps this store's scale of the inputs, and `fc` is divided by that. Rounded to powers of two, the
    # scale cancels exactly, so no bit of the drafter's function changes.
    drafter.input_scale.log2_().round_().exp2_()
    weights = start.served_weights()
    weights["fc.weight"] /= drafter.input_scale.flatten()
    drafter.load_state_dict(weights, strict=False)
