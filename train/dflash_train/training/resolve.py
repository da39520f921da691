"""From the settings that the user gave to a complete set, with every default that depends on the store filled in.

No default here depends on the number of workers, so that number does not change a run's result.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.settings import shown
from dflash_shared.store.layout import NODE, TargetInfo
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.data.packing import RowOrder
from dflash_train.data.selection import UNCONSTRAINED, Constraints, Selection
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.settings import (
    ADAMW_LR,
    DEFAULT_EPOCHS,
    LARGE_DEFAULTS,
    SMALL_DEFAULTS,
    SMALL_WIDTH,
    ResolvedSettings,
    TrainSettings,
    default_gamma,
)
from dflash_train.training.setting_checks import (
    require_room_for_longest,
    require_trainable_store,
    require_valid_shape,
    warn_of_unused_settings,
)
from dflash_train.training.warm_start import inherited_fields, with_shape_of

_MOST_COUNTED_DOCUMENTS = 500_000_000  # every epoch is packed to count its steps, and this many take minutes
_HEADROOM = 1.25  # rows differ in their supervised tokens, and are not quite full
_LARGEST_FILLING_BUDGET = 65_536  # a 27B target's states and their noise then take 13 GB
_MOST_HEADS = 32
_GPUS_IN_NODE = 8
_HEADS_PER_KV_HEAD = 4
_TYPICAL_TOKENS = 5  # the commonest, whose embeddings were surely trained
_ALMOST_ZERO = 0.05  # as a share of their median norm


def select(stores: Sequence[Store], asked: TrainSettings, constraints: Constraints = UNCONSTRAINED) -> Selection:
    """Check that the stores can be trained on, and choose their documents."""
    for store in stores:
        require_trainable_store(asked, store)
    return Selection(stores, asked, constraints)


def resolve(
    asked: TrainSettings, store: Store, start: DrafterConfig | None = None, selection: Selection | None = None
) -> ResolvedSettings:
    """Check the settings against the stores, and fill in the rest.

    start: the shape of the drafter of `--init` or `--from-checkpoint`.
    selection: by default that of the store alone.
    """
    selection = selection or select([store], asked)
    if asked.steps and asked.epochs:
        raise DFlashError("--steps and --epochs both set the run's length; give one of them")
    target = store.manifest.target
    if start:
        asked = with_shape_of(start, asked)

    values = _defaults(asked, selection) | asked.model_dump(exclude_none=True)
    values["layers"] = _anchor_layers(asked, selection.stores)
    values["noise_layers"] = _noise_layers(asked, values["layers"])
    values["noise_end"] = _noise_end(asked)
    values |= layer_sizes(asked, target)
    values.setdefault("gamma", default_gamma(values["block_size"]))
    values["mask_token_id"] = _mask_token(asked, selection.token_counts(), store)
    values["sample_from_anchor"] = _sample_from_anchor(asked)
    values["local_start"] = _local_start(asked)
    values["rank"] = _table_rank(asked.drafter, values["rank"])
    values["inherited"] = inherited_fields(start) if start else {}
    # Epochs become steps last, since the number of rows in one depends on the other settings.
    values["steps"] = asked.steps or 1
    values["epochs"] = None
    settings = ResolvedSettings.model_validate(values)

    require_room_for_longest(settings, selection)
    require_valid_shape(settings, drafter_config(settings, target))
    warn_of_unused_settings(settings)
    if asked.steps:
        return settings
    return settings.model_copy(update={"steps": _steps_in(asked.epochs or DEFAULT_EPOCHS, selection, settings)})


def rows_per_step(settings: TrainSettings, target: TargetInfo) -> int:
    """Resolve this one setting, which decides how many workers are started."""
    return settings.rows_per_step or _defaults_for_size(target)["rows_per_step"]


def drafter_config(settings: ResolvedSettings, target: TargetInfo) -> DrafterConfig:
    """Return the shape of the drafter that these settings train."""
    full_layers = settings.num_draft_layers - settings.sliding_layers
    fields: dict[str, Any] = {
        "width": target.width,
        "vocab_size": target.vocab_size,
        "windows": [settings.sliding_window] * settings.sliding_layers + [None] * full_layers,
    }
    if settings.sliding_layers and not settings.causal_sliding:
        fields["is_causal"] = False
    fields |= settings.model_dump(include=set(DrafterConfig.model_fields))
    fields |= settings.inherited
    return DrafterConfig(**fields)


def _steps_in(epochs: int, selection: Selection, settings: ResolvedSettings) -> int:
    most_epochs = max(DEFAULT_EPOCHS, _MOST_COUNTED_DOCUMENTS // len(selection.chosen))
    if epochs > most_epochs:
        raise DFlashError(f"--epochs {epochs} is more than the {most_epochs:,} that this store allows; give --steps")
    rows = RowOrder(selection, settings).rows_in(epochs)
    return math.ceil(rows / settings.rows_per_step)


def _defaults_for_size(target: TargetInfo) -> dict[str, Any]:
    return dict(SMALL_DEFAULTS if target.width < SMALL_WIDTH else LARGE_DEFAULTS)


def _defaults(asked: TrainSettings, selection: Selection) -> dict[str, Any]:
    """Return the defaults for the target's size, adjusted to the store and to the settings that were given."""
    target = selection.stores[0].manifest.target
    defaults = _defaults_for_size(target)
    if target.width >= SMALL_WIDTH:
        defaults |= DRAFTERS[asked.drafter].kind.large_defaults
    if asked.optimizer == "adamw":
        defaults["lr"] = ADAMW_LR
    if asked.teacher == "exact" or defaults["train_vocab"] >= target.vocab_size:
        defaults["train_vocab"] = 0  # the whole head
    max_anchors = asked.max_anchors or defaults["max_anchors"]
    defaults["token_budget"] = _token_budget(defaults["token_budget"], max_anchors, selection)
    return defaults


def _token_budget(usual: int, max_anchors: int, selection: Selection) -> int:
    """A row must hold the longest document, and should hold enough supervised tokens for all its anchors."""
    budget = max(usual, int(selection.index["length"][selection.longest]))
    needed = max_anchors / selection.anchors_per_token
    if needed <= budget:
        return budget
    with_headroom = usual * math.ceil(_HEADROOM * needed / usual)
    return max(budget, min(with_headroom, _LARGEST_FILLING_BUDGET))


def _anchor_layers(asked: TrainSettings, stores: Sequence[Store]) -> list[int]:
    layers = sorted(set(asked.layers or stores[0].layers))
    for store in stores:
        store.require_layers(layers, "--layers")
    return layers


def _noise_layers(asked: TrainSettings, layers: list[int]) -> list[int]:
    if asked.noise_layers is None:
        if asked.noise_start and len(layers) == 1:
            note(
                f"there is no noise, because the deepest layer gets none by default; --noise-layers {layers[0]} adds it"
            )
        return layers[:-1]
    noise_layers = sorted(set(asked.noise_layers))
    if not set(noise_layers) <= set(layers):
        raise DFlashError(
            f"--noise-layers {shown(noise_layers)} are not all read by this run; choose among {shown(layers)}"
        )
    return noise_layers


def _noise_end(asked: TrainSettings) -> float:
    if not asked.noise_start:  # which turns the noise off for the whole run
        return 0.0
    if asked.noise_end is None:
        return asked.noise_start / 5
    return asked.noise_end


def layer_sizes(asked: TrainSettings, target: TargetInfo) -> dict[str, Any]:
    default_head_dim = 128 if target.width >= 2048 else 64
    head_dim = asked.head_dim or default_head_dim
    heads, kv_heads = _head_counts(asked, target.width, head_dim)
    if heads % kv_heads:
        raise DFlashError(f"--num-kv-heads {kv_heads} does not divide the {heads} query heads; choose a divisor")
    return {
        "head_dim": head_dim,
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "intermediate_size": asked.intermediate_size or target.intermediate_size or 3 * target.width,
        "rope_theta": asked.rope_theta or target.rope_theta or 1e6,
    }


def _head_counts(asked: TrainSettings, width: int, head_dim: int) -> tuple[int, int]:
    """Return the numbers of query heads and of KV heads."""
    heads = asked.num_heads or max(1, min(_MOST_HEADS, width // head_dim))
    if asked.num_kv_heads:
        return heads, asked.num_kv_heads
    if asked.num_heads or width < SMALL_WIDTH:
        fewest = math.ceil(heads / _HEADS_PER_KV_HEAD)
        return heads, min(count for count in range(fewest, heads + 1) if heads % count == 0)

    # A large target is served on several GPUs, and an engine splits both kinds of head over them.
    if heads >= _GPUS_IN_NODE:
        heads -= heads % _GPUS_IN_NODE
    most_kv_heads = 8 if heads == _MOST_HEADS else 4
    return heads, math.gcd(heads, most_kv_heads)


def _mask_token(asked: TrainSettings, counts: Tensor, store: Store) -> int:
    """Prefer a spare token that the data never uses, then the last of the rarest, but none whose embedding is zero.

    With such a row, a block's slots all enter the first layer as zeros, which RoPE cannot tell apart.
    """
    token = asked.mask_token_id
    if token is None:
        unused = [spare for spare in store.manifest.target.spare_token_ids if counts[spare] == 0]
        rarest_first = len(counts) - 1 - counts.flip(0).argsort(stable=True)
        candidates = torch.cat([torch.tensor(unused, dtype=torch.long), rarest_first])
        token = int(candidates[0])
    elif token >= len(counts):
        raise DFlashError(f"--mask-token-id {token} is outside the vocabulary; give an id below {len(counts)}")

    part = store.parts[0]
    if f"target/embedding/{NODE}" in part.plan_stamps:  # a store that is only planned has none
        # A large embedding takes gigabytes, so it is read whole only if the first choice fails.
        wanted = [token, *counts.argsort(descending=True, stable=True)[:_TYPICAL_TOKENS].tolist()]
        norms = (
            torch.cat([part.rows("target", ["embedding"], row, 1)["embedding"] for row in wanted]).float().norm(dim=1)
        )
        least_norm = _ALMOST_ZERO * norms[1:].median()
        if norms[0] <= least_norm and asked.mask_token_id is None:
            is_usable = part.tensor("target/embedding").norm(dim=1)[candidates] > least_norm
            token = int(candidates[is_usable.byte().argmax()])
        elif norms[0] <= least_norm:
            note(
                f"warning: the mask token {token} has an embedding of (almost) zero, so the first layer cannot tell a "
                "block's slots apart; a new run can take another --mask-token-id"
            )
    if counts[token]:
        note(f"warning: the mask token {token} also occurs in the data, {int(counts[token]):,} times")
    return token


def _sample_from_anchor(asked: TrainSettings) -> bool:
    kind = DRAFTERS[asked.drafter].kind
    if asked.sample_from_anchor is None:
        return bool(kind.sample_from_anchor)
    if asked.sample_from_anchor and kind.sample_from_anchor is None:
        cure = "leave it out"
        if asked.init:
            able = [name for name, drafter in DRAFTERS.items() if drafter.kind.sample_from_anchor is not None]
            cure = f"--init was trained so, and can become a --drafter {' or '.join(able)}"
        raise DFlashError(f"engines do not serve {asked.drafter} with --sample-from-anchor; {cure}")
    return asked.sample_from_anchor


def _local_start(asked: TrainSettings) -> bool:
    if asked.init:
        if asked.local_start:
            note("warning: --local-start has no effect with --init, which gives the first weights")
        return False
    return asked.local_start is not False


def _table_rank(drafter: str, rank: int) -> int:
    if not DRAFTERS[drafter].kind.uses_rank:
        return 0
    if not rank:
        raise DFlashError(f"{drafter} needs a --rank of 1 or more; give one, or remove rank = 0 from the config")
    return rank
