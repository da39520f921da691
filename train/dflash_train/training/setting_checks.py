"""Refusals of settings that cannot train on a store, and warnings of settings that would have no effect."""

from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.data.selection import Selection
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.settings import ResolvedSettings, TrainSettings, default_gamma


def require_trainable_store(asked: TrainSettings, store: Store) -> None:
    """The store must have something to train on, and the teacher that the loss needs."""
    if not store.manifest.splits["train"].documents:
        raise DFlashError(f"the store {store.path} has no training documents; extract one with --val-fraction below 1")
    if not store.index("train")["anchors"].any():
        raise DFlashError(f"the store {store.path} never has two supervised tokens in a row; extract longer answers")
    if asked.loss != "ce":
        _require_teacher(asked, store)


def require_room_for_longest(settings: ResolvedSettings, selection: Selection) -> None:
    length = int(selection.index["length"][selection.longest])
    has_length = f"{selection.name_of(selection.longest)} has {length} tokens"
    if length > settings.token_budget:
        raise DFlashError(f"{has_length}, more than --token-budget {settings.token_budget}; raise it to that")
    if settings.rope_scaling and length > settings.rope_scaling.positions:
        note(f"warning: {has_length}, and with this --rope-scaling engines serve {settings.rope_scaling.positions}")


def _require_teacher(asked: TrainSettings, store: Store) -> None:
    if asked.teacher == "top-k" and not store.manifest.top_k:
        raise DFlashError(f"the store {store.path} has no top-k teacher for --loss {asked.loss}; use --loss ce")
    if asked.teacher == "exact" and not store.manifest.final_hidden:
        raise DFlashError(f"--teacher exact needs a store extracted with --final-hidden, which {store.path} was not")
    if asked.teacher == "exact" and asked.train_vocab:
        raise DFlashError("--teacher exact needs the whole head; set --train-vocab 0")


def require_valid_shape(settings: ResolvedSettings, config: DrafterConfig) -> None:
    if settings.sliding_layers > settings.num_draft_layers:
        raise DFlashError(f"--sliding-layers is more than the drafter's {settings.num_draft_layers} layers; lower it")
    if settings.rope_scaling and settings.rope_theta <= 1:
        raise DFlashError("--rope-scaling needs a --rope-theta above 1; raise that")
    kind = DRAFTERS[settings.drafter].kind
    if settings.convolutions and not kind.optional_convolutions:
        able = [name for name, drafter in DRAFTERS.items() if drafter.kind.optional_convolutions]
        raise DFlashError(
            f"--convolutions is only for --drafter {' or '.join(able)}, not {settings.drafter}; leave it out"
        )
    why = kind.why_shape_is_invalid(config)
    if why:
        raise DFlashError(f"{settings.drafter} {why}; choose another --drafter")


def warn_of_unused_settings(settings: ResolvedSettings) -> None:
    """Warn of each setting that differs from its default although this run does not read it."""
    defaults = {name: field.default for name, field in TrainSettings.model_fields.items()}
    defaults["gamma"] = default_gamma(settings.block_size)

    def warn_if_changed(name: str, needs: str) -> None:
        if getattr(settings, name) != defaults[name]:
            note(f"warning: {flag(name)} has no effect without {needs}")

    if not settings.sliding_layers:
        warn_if_changed("sliding_window", needs="--sliding-layers")
        warn_if_changed("causal_sliding", needs="--sliding-layers")
    if settings.weighting == "decay":
        warn_if_changed("streak_alpha", needs="--weighting streak or tree")
    else:
        warn_if_changed("gamma", needs="--weighting decay")
    if settings.weighting != "tree":
        warn_if_changed("tree_budget", needs="--weighting tree")
    if settings.lr_schedule != "wsd":
        warn_if_changed("lr_decay", needs="--lr-schedule wsd")
    if settings.optimizer != "muon":
        warn_if_changed("muon_momentum", needs="--optimizer muon")
        warn_if_changed("muon_ns_steps", needs="--optimizer muon")
    if settings.loss == "ce":
        warn_if_changed("ce_share", needs="--loss kl, tv or l1")
        warn_if_changed("teacher", needs="--loss kl, tv or l1")
    if settings.drafter != "dflash2":
        warn_if_changed("strict_selector", needs="--drafter dflash2")
