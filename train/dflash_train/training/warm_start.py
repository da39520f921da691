"""`--init`: a run that begins with another drafter's shape and weights."""

from typing import Any

import torch

from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag, shown
from dflash_shared.store.reader import Store
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter
from dflash_train.formats.fit import adapted_to_store, is_same_target
from dflash_train.formats.loading import load_drafter
from dflash_train.settings import TrainSettings

_FIXED = ("layers", "num_heads", "num_kv_heads", "head_dim", "intermediate_size", "rope_theta", "sample_from_anchor")
_UNSAYABLE = {*DrafterConfig.model_fields} - {*TrainSettings.model_fields, "width", "vocab_size"}


def starting_drafter(asked: TrainSettings, store: Store) -> Drafter | None:
    if not asked.init:
        return None
    saved, name = load_drafter(asked.init), f"--init {asked.init}"
    drafter = adapted_to_store(saved, store, name)
    if drafter.config.control:
        raise DFlashError(f"{name} is a control, which never saw real states; give a run trained without --control")
    if is_same_target(saved, store) is False and not asked.other_target:
        raise DFlashError(
            f"{name} was trained for other weights than {store.manifest.target.model}, the store's target; "
            "add --other-target if that is a fine-tune of its own"
        )
    return drafter


def with_shape_of(start: DrafterConfig, asked: TrainSettings) -> tuple[TrainSettings, dict[str, Any]]:
    """The settings, and the rest of the shape. A plain DFlash may become one of its successors."""
    given = asked.model_dump(exclude_unset=True, exclude_none=True)
    given |= {"layers": sorted(set(asked.layers))} if asked.layers else {}
    windows = list(filter(None, start.windows))
    fixed = start.model_dump(include={*_FIXED, *(("drafter", "rank") if start.rank else ())})
    fixed |= {"num_draft_layers": len(start.windows), "sliding_layers": len(windows)}
    fixed |= {"sliding_window": windows[0]} if windows else {}
    for name in (name for name in fixed if given.get(name, fixed[name]) != fixed[name]):
        raise DFlashError(
            f"--init {asked.init} has {flag(name)} {shown(fixed[name])}, not {shown(given[name])}; leave that out"
        )
    free = {name: getattr(start, name) for name in ("block_size", "mask_token_id") if name not in given}
    return asked.model_copy(update=fixed | free), start.model_dump(include=_UNSAYABLE)


@torch.no_grad()
def take_weights(drafter: Drafter, start: Drafter) -> None:
    """The drafter keeps this store's scale of the inputs, as powers of two so that no bit of its function changes."""
    drafter.input_scale.log2_().round_().exp2_()
    weights = start.served_weights()
    weights["fc.weight"] /= drafter.input_scale.flatten()
    drafter.load_state_dict(weights, strict=False)
