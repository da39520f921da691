"""Check the settings against the store, and fill in the defaults that depend on it."""

import math
from typing import Any

from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag, shown
from dflash_shared.store.layout import TargetInfo
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.data.packing import RowOrder
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.settings import (
    DEFAULT_EPOCHS,
    LARGE_DEFAULTS,
    SMALL_DEFAULTS,
    SMALL_WIDTH,
    ResolvedSettings,
    TrainSettings,
)
from dflash_train.training.warm_start import with_shape_of


def resolve(asked: TrainSettings, store: Store, start: DrafterConfig | None = None) -> ResolvedSettings:
    """start: the shape of --init."""
    _check_store(asked, store)
    if asked.steps and asked.epochs:
        raise DFlashError("--steps and --epochs both set the run's length; give one of them")
    target = store.manifest.target
    asked, inherited = with_shape_of(start, asked) if start else (asked, {})
    values: dict[str, Any] = _sized_defaults(target) | ({"lr": 6e-4} if asked.optimizer == "adamw" else {})
    if asked.teacher == "exact" or values["train_vocab"] >= target.vocab_size:
        values["train_vocab"] = 0
    values["token_budget"] = max(values["token_budget"], int(store.index("train")["length"].max()))
    values |= asked.model_dump(exclude_none=True) | _layers(asked, store) | _sizes(asked, target)
    values["vocab_correction"] = _vocab_correction(asked, values["train_vocab"], target)
    values.setdefault("gamma", _usual_gamma(values["block_size"]))
    values["noise_end"] = values.get("noise_end", asked.noise_start / 5) if asked.noise_start else 0.0
    values |= {"steps": asked.steps or 1, "epochs": None, "mask_token_id": _mask_token(asked.mask_token_id, store)}
    settings = ResolvedSettings.model_validate(values | _by_kind(values) | {"inherited": inherited})
    if settings.sliding_layers > settings.num_draft_layers:
        raise DFlashError(f"--sliding-layers is more than the drafter's {settings.num_draft_layers} layers; lower it")
    if why := DRAFTERS[settings.drafter].why_shape_is_invalid(drafter_config(settings, target)):
        raise DFlashError(f"{settings.drafter} {why}; choose another --drafter")
    _warn_of_idle(settings)
    if asked.steps:
        return settings
    rows = RowOrder(store.index("train"), settings).rows_in(asked.epochs or DEFAULT_EPOCHS)
    return settings.model_copy(update={"steps": -(-rows // settings.rows_per_step)})


def rows_per_step(settings: TrainSettings, target: TargetInfo) -> int:
    return settings.rows_per_step or _sized_defaults(target)["rows_per_step"]


def _sized_defaults(target: TargetInfo) -> dict[str, Any]:
    """By the target and not by the devices, which must not change the result."""
    return dict(SMALL_DEFAULTS if target.width < SMALL_WIDTH else LARGE_DEFAULTS)


def _vocab_correction(asked: TrainSettings, train_vocab: int, target: TargetInfo) -> bool:
    if not train_vocab:
        if asked.vocab_correction:
            note("warning: --vocab-correction has no effect without --train-vocab")
        return False
    if asked.vocab_correction is not None:
        return asked.vocab_correction
    # A small target's short runs accept more without it.
    return train_vocab != _sized_defaults(target)["train_vocab"]


def _by_kind(values: dict[str, Any]) -> dict[str, Any]:
    name, kind = values["drafter"], DRAFTERS[values["drafter"]]
    from_anchor = values.get("sample_from_anchor", kind.drafts_from_anchor)
    if from_anchor and not kind.drafts_from_anchor:
        cure = "--init was trained so, and can become a --drafter dspark" if values.get("init") else "leave it out"
        raise DFlashError(f"engines do not serve {name} with --sample-from-anchor; {cure}")
    if kind.rank_key and not values["rank"]:
        raise DFlashError(f"{name} needs a --rank of 1 or more; give one, or remove rank = 0 from the config")
    return {"sample_from_anchor": from_anchor, "rank": values["rank"] if kind.rank_key else 0}


def _usual_gamma(block_size: int) -> float:
    return 1 + 0.375 * block_size  # the line through the published (8, 4) and (16, 7)


def _warn_of_idle(settings: ResolvedSettings) -> None:
    usual = {name: field.default for name, field in TrainSettings.model_fields.items()}
    usual["gamma"] = _usual_gamma(settings.block_size)
    for name, is_read, needed in (
        ("sliding_window", settings.sliding_layers, "--sliding-layers"),
        ("gamma", settings.weighting == "decay", "--weighting decay"),
        ("streak_alpha", settings.weighting != "decay", "--weighting streak or tree"),
        ("tree_budget", settings.weighting == "tree", "--weighting tree"),
        ("ce_share", settings.loss != "ce", "--loss kl or tv"),
        ("teacher", settings.loss != "ce", "--loss kl or tv"),
    ):
        if not is_read and getattr(settings, name) != usual[name]:
            note(f"warning: {flag(name)} has no effect without {needed}")


def _layers(settings: TrainSettings, store: Store) -> dict[str, list[int]]:
    layers = sorted(set(settings.layers or store.layers))
    store.require_layers(layers, "--layers")
    noise_layers = layers[:-1] if settings.noise_layers is None else sorted(set(settings.noise_layers))
    if not set(noise_layers) <= set(layers):
        raise DFlashError(
            f"--noise-layers {shown(noise_layers)} are not all read by this run; choose among {shown(layers)}"
        )
    if settings.noise_start and settings.noise_layers is None and not noise_layers:
        note(f"there is no noise, because the deepest layer gets none by default; --noise-layers {layers[0]} adds it")
    return {"layers": layers, "noise_layers": noise_layers}


def drafter_config(settings: ResolvedSettings, target: TargetInfo) -> DrafterConfig:
    sliding = settings.sliding_layers
    windows = [settings.sliding_window] * sliding + [None] * (settings.num_draft_layers - sliding)
    shape: dict[str, Any] = {"width": target.width, "vocab_size": target.vocab_size, "windows": windows}
    return DrafterConfig(**shape | settings.model_dump(include=set(DrafterConfig.model_fields)) | settings.inherited)


def _check_store(settings: TrainSettings, store: Store) -> None:
    manifest = store.manifest
    if not manifest.splits["train"].documents:
        raise DFlashError(f"the store {store.path} has no training documents; extract one with --val-fraction below 1")
    index = store.index("train")
    if not index["anchors"].any():
        raise DFlashError(f"the store {store.path} never has two supervised tokens in a row; extract longer answers")
    longest = index[index["length"].argmax()]
    if settings.token_budget and longest["length"] > settings.token_budget:
        raise DFlashError(
            f"{manifest.name_of(longest)} in the store {store.path} has "
            f"{longest['length']} tokens, more than --token-budget {settings.token_budget}; raise it to that"
        )
    if settings.loss != "ce" and settings.teacher == "top-k" and not manifest.top_k:
        raise DFlashError(f"the store {store.path} has no top-k teacher for --loss {settings.loss}; use --loss ce")
    if settings.loss != "ce" and settings.teacher == "exact" and not manifest.final_hidden:
        raise DFlashError(f"--teacher exact needs a store extracted with --final-hidden, which {store.path} was not")
    if settings.loss != "ce" and settings.teacher == "exact" and settings.train_vocab:
        raise DFlashError("--teacher exact needs the whole head; set --train-vocab 0")


def _sizes(settings: TrainSettings, target: TargetInfo) -> dict[str, Any]:
    head_dim = settings.head_dim or (128 if target.width >= 2048 else 64)
    heads = settings.num_heads or max(1, min(32, target.width // head_dim))
    if target.width >= SMALL_WIDTH and not settings.num_heads and not settings.num_kv_heads:
        # An engine splits both kinds of head over its GPUs, of which a node has up to 8.
        heads = heads - heads % 8 or heads
        settings = settings.model_copy(update={"num_kv_heads": math.gcd(heads, 8 if heads == 32 else 4)})
    kv_heads = settings.num_kv_heads or min(n for n in range(1, heads + 1) if heads % n == 0 and 4 * n >= heads)
    if heads % kv_heads:
        raise DFlashError(f"--num-kv-heads {kv_heads} does not divide the {heads} query heads; choose a divisor")
    return {
        "head_dim": head_dim,
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "intermediate_size": settings.intermediate_size or target.intermediate_size or 3 * target.width,
        "rope_theta": settings.rope_theta or target.rope_theta or 1e6,
    }


def _mask_token(asked: int | None, store: Store) -> int:
    counts = store.token_counts()
    if asked is not None and asked >= len(counts):
        raise DFlashError(f"--mask-token-id {asked} is outside the vocabulary; give an id below {len(counts)}")
    spare = [token for token in store.manifest.target.spare_token_ids if counts[token] == 0]
    rarest = len(counts) - 1 - int(counts.flip(0).argmin())
    token = asked if asked is not None else spare[0] if spare else rarest
    if counts[token]:
        note(f"warning: the mask token {token} also occurs in the data, {int(counts[token]):,} times")
    return token
