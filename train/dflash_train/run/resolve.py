"""Resolving a run: check the user's settings against the stores, and fill in every default that depends on them.

This happens once, before anything is written, and all later code takes the `ResolvedSettings`. No default depends on
the number of workers, so that number does not change a run's result.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag, shown
from dflash_shared.store.layout import NODE, TargetInfo
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.data.batches import SequenceOrder, sequences_before
from dflash_train.data.selection import UNCONSTRAINED, Constraints, Selection
from dflash_train.data.vocabulary import sample_size
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.schedules import default_noise
from dflash_train.settings import (
    ABSOLUTE_NOISE,
    DEFAULT_EPOCHS,
    MOMENTUM,
    SHORT_RUN,
    SHORT_RUN_MOMENTUM,
    SMALL_HIDDEN_SIZE,
    Continuation,
    ResolvedSettings,
    TrainSettings,
    defaults_for,
)

_MOST_COUNTED_DOCUMENTS = 500_000_000  # every epoch is packed to count its steps, and this many take minutes
_MAX_DEFAULT_BUDGET = 65_536  # a 27B target's states and their noise then take 13 GB
_MAX_HEADS = 32
_GPUS_IN_NODE = 8
# Settings that come from the drafter that a run starts from. Its weights fix the first group.
_FIXED = {"layers", "num_heads", "num_kv_heads", "head_dim", "intermediate_size", "rope_theta", "sample_from_anchor"}
_CHANGEABLE = ("block_size", "mask_token_id", "rope_scaling")


def select(stores: Sequence[Store], asked: TrainSettings, constraints: Constraints = UNCONSTRAINED) -> Selection:
    """Check that each store has something to train on and the teacher that the loss needs. Select their documents."""
    for store in stores:
        name = f"the store {store.path}"
        if not store.manifest.splits["train"].documents:
            raise DFlashError(f"{name} has no training documents; extract one with --val-fraction below 1")
        if not store.index("train")["anchors"].any():
            raise DFlashError(f"{name} never has two supervised tokens in a row; extract longer answers")
        if asked.loss == "ce":
            continue
        if asked.teacher == "top-k" and not store.manifest.top_k:
            raise DFlashError(f"{name} has no top-k teacher for --loss {asked.loss}; use --loss ce")
        if asked.teacher == "exact" and not store.manifest.final_hidden:
            raise DFlashError(
                f"--teacher exact needs a store extracted with --final-hidden, which {store.path} was not"
            )
        if asked.teacher == "exact" and asked.train_vocab:
            raise DFlashError("--teacher exact needs the full vocabulary; set --train-vocab 0")
    return Selection(stores, asked, constraints)


def resolve(asked: TrainSettings, store: Store, start: DrafterConfig | None = None) -> ResolvedSettings:
    """`resolve_run` for a single store."""
    return resolve_run(asked, select([store], asked), start)[0]


def resolve_run(
    asked: TrainSettings, selection: Selection, start: DrafterConfig | None
) -> tuple[ResolvedSettings, SequenceOrder]:
    """Return the complete settings, and the order of the run's data.

    start: the shape of the drafter of `--init` or `--from-checkpoint`.
    """
    if asked.steps and asked.epochs:
        raise DFlashError("--steps and --epochs both set the run's length; give one of them")
    store = selection.stores[0]
    if start:
        asked = _with_shape_of(start, asked)

    defaults = _defaults(asked, selection)
    values = defaults | asked.model_dump(exclude_none=True)
    layers = values["layers"] = sorted(set(asked.layers or store.layers))
    for each in selection.stores:
        each.require_layers(layers, "--layers")

    values |= _noise_settings(asked, layers)
    values |= layer_sizes(asked, store.manifest.target)
    values["mask_token_id"] = _mask_token(asked, selection.token_counts(), store)
    values |= _settings_of_kind(asked, values["rank"])
    if asked.init and asked.local_start:
        note("warning: --local-start has no effect with --init, which gives the first weights")
    values["local_start"] = not asked.init and asked.local_start is not False
    if start:  # the parts of its shape that neither a setting nor the store's target can give
        names = set(DrafterConfig.model_fields) - set(TrainSettings.model_fields) - {"width", "vocab_size"}
        values["inherited"] = start.model_dump(include=names)

    # Epochs become steps last, since the number of sequences in one depends on the other settings.
    settings = ResolvedSettings.model_validate(values | {"steps": asked.steps or 1, "epochs": None})
    _require_consistent(settings, selection)
    _warn_of_unused_settings(settings, defaults)
    order = SequenceOrder(selection, settings)
    if not asked.steps:
        epochs = asked.epochs or DEFAULT_EPOCHS
        max_epochs = max(DEFAULT_EPOCHS, _MOST_COUNTED_DOCUMENTS // len(selection.chosen))
        if epochs > max_epochs:
            raise DFlashError(f"--epochs {epochs} is more than the {max_epochs:,} that this store allows; give --steps")
        settings = settings.model_copy(update={"steps": math.ceil(order.sequences_in(epochs) / settings.rows_per_step)})

    if asked.muon_momentum is None and asked.optimizer == "muon" and settings.steps <= SHORT_RUN:
        settings = settings.model_copy(update={"muon_momentum": SHORT_RUN_MOMENTUM})
    return with_default_noise(settings, order), order


def with_default_noise(settings: ResolvedSettings, order: SequenceOrder) -> ResolvedSettings:
    """Unless a level was given, choose it by the number of times that the run sees its data."""
    if not settings.continuation.has_default_noise:
        return settings
    level = default_noise(sequences_before(settings.steps + 1, settings) / order.sequences_in(1))
    return settings.model_copy(update={"noise_start": level, "noise_end": level / 2})


def _noise_settings(asked: TrainSettings, layers: list[int]) -> dict[str, Any]:
    is_default = asked.noise_start is None and asked.noise_end is None and asked.noise_scale != "absolute"
    start = ABSOLUTE_NOISE if asked.noise_start is None else asked.noise_start
    noise_layers = layers[:-1] if asked.noise_layers is None else sorted(set(asked.noise_layers))
    if asked.noise_layers is None and start and not noise_layers:
        note(f"there is no noise, because the deepest layer gets none by default; --noise-layers {layers[0]} adds it")
    if not set(noise_layers) <= set(layers):
        raise DFlashError(
            f"--noise-layers {shown(noise_layers)} are not all read by this run; choose among {shown(layers)}"
        )
    return {
        "noise_start": start,
        "noise_end": start / 5 if asked.noise_end is None or not start else asked.noise_end,
        "noise_scale": asked.noise_scale or ("relative" if is_default else "absolute"),
        "noise_layers": noise_layers,
        "continuation": Continuation(has_default_noise=is_default),
    }


def drafter_config(settings: ResolvedSettings, target: TargetInfo) -> DrafterConfig:
    """Return the shape of the drafter that these settings train."""
    full_layers = settings.num_draft_layers - settings.sliding_layers
    fields: dict[str, Any] = {
        "width": target.width,
        "vocab_size": target.vocab_size,
        "windows": [settings.sliding_window] * settings.sliding_layers + [None] * full_layers,
        "is_causal": DRAFTERS[settings.drafter].kind.is_causal,
    }
    if settings.sliding_layers and not settings.causal_sliding:
        fields["is_causal"] = False
    fields |= settings.model_dump(include=set(DrafterConfig.model_fields))
    return DrafterConfig(**fields | settings.inherited)


def _with_shape_of(start: DrafterConfig, asked: TrainSettings) -> TrainSettings:
    """Return the settings with the starting drafter's shape filled in, and refuse any that contradict it."""
    kind = DRAFTERS[start.drafter].kind
    names = set(_FIXED)
    if start.drafter != "dflash":  # only a plain DFlash may become another kind
        names |= {"drafter", "rank"}
    if kind.optional_convolutions:
        names.add("convolutions")
    if kind.weights_fix_block_size:
        names.add("block_size")
    fixed = {name: getattr(start, name) for name in sorted(names)}
    sliding_windows = [window for window in start.windows if window]
    fixed |= {"num_draft_layers": len(start.windows), "sliding_layers": len(sliding_windows)}
    if sliding_windows:
        fixed |= {"sliding_window": sliding_windows[0], "causal_sliding": start.is_causal is not False}

    given = asked.model_dump(exclude_unset=True, exclude_none=True)
    if asked.layers:
        given["layers"] = sorted(set(asked.layers))
    for name, value in fixed.items():
        if given.get(name, value) != value:
            whose = f"--init {asked.init}" if asked.init else f"--from-checkpoint {asked.from_checkpoint}"
            raise DFlashError(f"{whose} has {flag(name)} {shown(value)}, not {shown(given[name])}; leave that out")
    unchanged = {name: getattr(start, name) for name in _CHANGEABLE if name not in given}
    return asked.model_copy(update=fixed | unchanged)


def _defaults(asked: TrainSettings, selection: Selection) -> dict[str, Any]:
    """Return the defaults for the target's size, adjusted to the data and to the settings that were given."""
    target = selection.stores[0].manifest.target
    defaults = defaults_for(target.width, asked.optimizer)
    if target.width >= SMALL_HIDDEN_SIZE:
        defaults |= DRAFTERS[asked.drafter].kind.large_defaults
    if asked.teacher == "exact" or defaults["train_vocab"] >= target.vocab_size:
        defaults["train_vocab"] = 0  # the full vocabulary
    # The line through the published (8, 4) and (16, 7).
    defaults["gamma"] = 1 + 0.375 * (asked.block_size or defaults["block_size"])

    # A packed sequence must hold the longest document, and should hold enough supervised tokens for all its anchors.
    usual = defaults["token_budget"]
    budget = max(usual, selection.max_length)
    anchors = sum(source.passes * selection.index["anchors"][source.documents].sum() for source in selection.sources)
    tokens = sum(source.passes * selection.index["length"][source.documents].sum() for source in selection.sources)
    needed = (asked.max_anchors or defaults["max_anchors"]) / float(anchors / tokens)
    if needed > budget:
        with_headroom = usual * math.ceil(1.25 * needed / usual)  # sequences differ, and are not quite full
        budget = max(budget, min(with_headroom, _MAX_DEFAULT_BUDGET))
    return defaults | {"token_budget": budget, "muon_momentum": MOMENTUM, "strict_selector": asked.drafter == "dflash2"}


def layer_sizes(asked: TrainSettings, target: TargetInfo) -> dict[str, Any]:
    """Return the sizes of a drafter layer's attention and MLP."""
    head_dim = asked.head_dim or (128 if target.width >= 2048 else 64)
    heads = asked.num_heads or max(1, min(_MAX_HEADS, target.width // head_dim))
    if asked.num_kv_heads:
        kv_heads = asked.num_kv_heads
    elif asked.num_heads or target.width < SMALL_HIDDEN_SIZE:
        fewest = math.ceil(heads / 4)
        kv_heads = min(count for count in range(fewest, heads + 1) if heads % count == 0)
    else:  # a large target is served with tensor parallelism, which splits both kinds of head over the GPUs
        if heads >= _GPUS_IN_NODE:
            heads -= heads % _GPUS_IN_NODE
        kv_heads = math.gcd(heads, 8 if heads == _MAX_HEADS else 4)
    if heads % kv_heads:
        raise DFlashError(f"--num-kv-heads {kv_heads} does not divide the {heads} query heads; choose a divisor")
    return {
        "head_dim": head_dim,
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "intermediate_size": asked.intermediate_size or target.intermediate_size or 3 * target.width,
        "rope_theta": asked.rope_theta or target.rope_theta or 1e6,
    }


def _settings_of_kind(asked: TrainSettings, rank: int) -> dict[str, Any]:
    """Resolve the settings that only some kinds of drafter have."""
    kind = DRAFTERS[asked.drafter].kind
    if asked.sample_from_anchor and kind.sample_from_anchor is None:
        fix = "leave it out"
        if asked.init:
            able = [name for name, drafter in DRAFTERS.items() if drafter.kind.sample_from_anchor is not None]
            fix = f"--init was trained so, and can become a --drafter {' or '.join(able)}"
        raise DFlashError(f"engines do not serve {asked.drafter} with --sample-from-anchor; {fix}")
    if kind.uses_rank and not rank:
        raise DFlashError(f"{asked.drafter} needs a --rank of 1 or more; give one, or remove rank = 0 from the config")
    if asked.convolutions and not kind.optional_convolutions:
        able = [name for name, drafter in DRAFTERS.items() if drafter.kind.optional_convolutions]
        raise DFlashError(
            f"--convolutions is only for --drafter {' or '.join(able)}, not {asked.drafter}; leave it out"
        )
    from_anchor = kind.sample_from_anchor if asked.sample_from_anchor is None else asked.sample_from_anchor
    return {"sample_from_anchor": bool(from_anchor), "rank": rank if kind.uses_rank else 0}


def _mask_token(asked: TrainSettings, counts: Tensor, store: Store) -> int:
    """Prefer a spare token that the data never uses, then the last of the rarest, but none whose embedding is zero.

    With a zero embedding, a block's slots all enter the first layer as zeros, which RoPE cannot tell apart.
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
        # Compare with the commonest tokens, whose embeddings were surely trained. A large embedding takes gigabytes,
        # so all of it is read only if the first choice fails.
        wanted = [token, *counts.argsort(descending=True, stable=True)[:5].tolist()]
        embeddings = torch.cat([part.read_range("target", ["embedding"], each, 1)["embedding"] for each in wanted])
        norms = embeddings.float().norm(dim=1)
        least_norm = 0.05 * norms[1:].median()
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


def _require_consistent(settings: ResolvedSettings, selection: Selection) -> None:
    length = selection.max_length
    has_length = f"{selection.name_of(selection.longest)} has {length} tokens"
    if length > settings.token_budget:
        raise DFlashError(f"{has_length}, more than --token-budget {settings.token_budget}; raise it to that")
    if settings.rope_scaling and length > settings.rope_scaling.positions:
        note(f"warning: {has_length}, and with this --rope-scaling engines serve {settings.rope_scaling.positions}")

    if settings.sliding_layers > settings.num_draft_layers:
        raise DFlashError(f"--sliding-layers is more than the drafter's {settings.num_draft_layers} layers; lower it")
    if settings.rope_scaling and settings.rope_theta <= 1:
        raise DFlashError("--rope-scaling needs a --rope-theta above 1; raise that")
    config = drafter_config(settings, selection.stores[0].manifest.target)
    size = sample_size(settings, config.vocab_size) or config.vocab_size  # a size of 0 stands for the full vocabulary
    if 0 < settings.train_vocab < size:
        note(f"--train-vocab {settings.train_vocab} cannot hold a packed sequence's labels, so {size} tokens are used")
    if config.has_convolutions and config.width % config.conv_group_size:
        raise DFlashError(
            f"{settings.drafter}{' with --convolutions' if config.convolutions else ''} needs a hidden size that is a "
            f"multiple of {config.conv_group_size}, not {config.width}; choose another --drafter"
        )


def _warn_of_unused_settings(settings: ResolvedSettings, defaults: dict[str, Any]) -> None:
    """Warn of each setting that differs from its default although this run does not read it."""
    requirements = [  # the settings, what they need, and whether this run has that
        (["sliding_window", "causal_sliding"], "--sliding-layers", settings.sliding_layers > 0),
        (["streak_alpha"], "--weighting streak or tree", settings.weighting != "decay"),
        (["gamma"], "--weighting decay", settings.weighting == "decay"),
        (["tree_budget"], "--weighting tree", settings.weighting == "tree"),
        (["lr_decay"], "--lr-schedule wsd", settings.lr_schedule == "wsd"),
        (["muon_momentum", "muon_ns_steps"], "--optimizer muon", settings.optimizer == "muon"),
        (["ce_share", "teacher"], "--loss kl, tv or l1", settings.loss != "ce"),
        (["strict_selector"], "--drafter dflash2", settings.drafter == "dflash2"),
    ]
    for names, needed, is_met in requirements:
        for name in names:
            if not is_met and getattr(settings, name) != defaults.get(name, TrainSettings.model_fields[name].default):
                note(f"warning: {flag(name)} has no effect without {needed}")
