"""`--from-checkpoint`: the settings of a new run that continues another's weights, optimiser state and step count.

It inherits all the settings of that run, its *parent*, except those that are given. Its schedules are those of a run
that was planned at the new length, except that the warmups keep their number of steps and the noise rises only if its
level does. Where that would leave the learning rate near 0, as after a finished decay, its schedule covers just the new
steps.
"""

from collections.abc import Sequence
from pathlib import Path

from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag, shown
from dflash_shared.store.reader import Store, open_planned
from dflash_shared.terminal import note
from dflash_train.data.batches import SequenceOrder
from dflash_train.data.selection import Constraints
from dflash_train.drafter.config import DrafterConfig
from dflash_train.run.folder import Parent, find_store, recorded_settings, run_at
from dflash_train.run.resolve import resolve_run, select, with_default_noise
from dflash_train.schedules import learning_rate, noise_level, noise_ramp_steps, warmup_steps
from dflash_train.settings import DERIVED, ResolvedSettings, TrainSettings

_FIXED = ("drafter", "rank", "optimizer", "control")  # beside the shape, which `resolve_run` checks
_DECIDING_THE_SELECTION = ("seed", "mix", "fraction")
_DECIDING_THE_ORDER = (*_DECIDING_THE_SELECTION, "token_budget", "max_batch_size", "rows_per_step")
_NOISE = ("noise_start", "noise_end", "noise_schedule")


def run_and_checkpoint(text: str) -> tuple[str, str]:
    """Parse `RUN` or `RUN:STEP`."""
    run, _, checkpoint = text.rpartition(":")
    if run and (checkpoint.isdecimal() or checkpoint in ("last", "best")) and not Path(text).is_dir():
        return run, checkpoint
    return text, "last"


def with_earlier_stores(asked: TrainSettings) -> TrainSettings:
    """Put the parent's added stores before those of `--add-store`, unless they are given."""
    if not asked.from_checkpoint:
        return asked
    run = str(asked.out)  # a resumed run has recorded which it kept, and its parent may be gone
    info = run_at(run)
    if info is None and asked.keep_stores:
        run = run_and_checkpoint(asked.from_checkpoint)[0]
        info = run_at(run)
    if info is None or not info.added_store_ids:
        return asked

    given = [open_planned(path) for path in (asked.store, *(asked.add_store or ()))]
    if given[0].manifest.target.has_weights(info.target.fingerprint) is False:
        return asked  # under --other-target, those stores hold another model's states
    given_ids = {store_id for store in given for store_id in store.ids}
    fix = "give its present path as --add-store, or else --no-keep-stores and each store to train on"
    kept = [find_store(run, info, store_id, fix).path for store_id in info.added_store_ids if store_id not in given_ids]
    if not kept:
        return asked
    note(f"keeping the added stores of {asked.from_checkpoint}: {', '.join(map(str, kept))}")
    return asked.model_copy(update={"add_store": [*kept, *(asked.add_store or ())]})


def resolve_continued(
    asked: TrainSettings, parent: Parent, shape: DrafterConfig, stores: Sequence[Store], constraints: Constraints
) -> tuple[ResolvedSettings, SequenceOrder]:
    """Fill in the settings from the parent's, and then from the stores."""
    before = recorded_settings(parent)
    given = asked.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    if given.pop("local_start", before.local_start) != before.local_start:
        note("warning: --local-start has no effect with --from-checkpoint, which gives the first weights")
    changed = {name for name, value in given.items() if parent.settings.get(name) != value}
    if "init" in changed:
        raise DFlashError("--init and --from-checkpoint both give the first weights; leave one of them out")
    for name in changed.intersection(_FIXED):
        raise DFlashError(
            f"--from-checkpoint {asked.from_checkpoint} has {flag(name)} {shown(parent.settings[name])}, "
            f"not {shown(given[name])}; leave that out, or take only its weights with --init"
        )

    # Inherit the parent's settings, less those that follow from one that is changed.
    dropped = {derived for source, derived in DERIVED.items() if source in changed}
    if "epochs" in given:
        dropped.add("steps")
    if parent.continuation.has_default_noise:
        dropped |= {"noise_start", "noise_end", "noise_scale"}
    inherited = {name: value for name, value in parent.settings.items() if name not in dropped}
    mix = {} if "mix" in given else dict.fromkeys(parent.continuation.excluded_sources, 0.0) | (before.mix or {})
    if mix:
        sources = {source.source_name for store in stores for source in store.manifest.sources}
        if absent := [name for name in mix if name not in sources]:
            note(f"the new data has no source {', '.join(absent)}, so that run's --mix applies without it")
        inherited["mix"] = {name: weight for name, weight in mix.items() if name in sources} or None
    merged = TrainSettings.model_validate(inherited | given | {"init": None})

    has_same_stores = [store.manifest.id for store in stores] == parent.store_ids
    if not (has_same_stores and _are_equal(before, merged, _DECIDING_THE_SELECTION)):
        constraints = constraints._replace(subset=None)
    selection = select(stores, merged, constraints)
    if not asked.token_budget:
        merged = merged.model_copy(update={"token_budget": max(before.token_budget, selection.max_length)})
    settings, order = resolve_run(merged, selection, shape)

    if asked.epochs:  # which are further epochs, whereas --steps is the count at the end
        settings = settings.model_copy(update={"steps": parent.step + settings.steps})
    if settings.steps <= parent.step:
        raise DFlashError(
            f"--from-checkpoint {asked.from_checkpoint} is at step {parent.step}, and the count continues from there; "
            "give more --steps than that, or further --epochs"
        )
    settings = _with_continuation(settings, order, parent, before, has_same_stores)
    settings.continuation.excluded_sources = [name for name, weight in mix.items() if not weight]
    return settings, order


def _with_continuation(
    settings: ResolvedSettings, order: SequenceOrder, parent: Parent, before: ResolvedSettings, has_same_stores: bool
) -> ResolvedSettings:
    """Decide which of the data order, the learning rate schedule and the noise continue, and which start again."""
    continuation = settings.continuation
    continuation.step = continuation.rows_after_step = parent.step
    continuation.tokens_before = parent.tokens_seen
    if has_same_stores and _are_equal(before, settings, _DECIDING_THE_ORDER):
        continuation.rows_after_step = parent.continuation.rows_after_step
        continuation.tokens_before = parent.continuation.tokens_before
    settings = with_default_noise(settings, order)  # only now are its epochs known

    has_decayed = parent.step == before.steps and before.lr_schedule != "constant"
    begins_to_decay = settings.lr_schedule in ("cosine", "linear") and settings.lr_schedule != before.lr_schedule
    restarts = has_decayed or begins_to_decay
    continuation.rate_after_step = parent.step if restarts else parent.continuation.rate_after_step

    is_falling = parent.step > noise_ramp_steps(before) and before.noise_end <= before.noise_start
    if is_falling and _are_equal(before, settings, _NOISE) and before.noise_schedule != "constant":
        continuation.highest_noise = noise_level(parent.step, before)

    # A warmup is a share of the steps, so in a longer run the same share would start it again.
    shares = {}
    if settings.steps != before.steps:
        shares["noise_warmup"] = noise_ramp_steps(before) / settings.steps
        shares["warmup"] = warmup_steps(before) / (settings.steps - continuation.rate_after_step)
    if continuation.rate_after_step == parent.step:  # only a learning rate that has decayed warms up again
        shares["warmup"] = before.warmup if has_decayed else 0.0
    warmups = {name: min(1.0, share) for name, share in shares.items() if _are_equal(before, settings, [name])}
    continuation.derived_ramps = list(warmups)
    return settings.model_copy(update=warmups)


def _are_equal(before: TrainSettings, after: TrainSettings, names: Sequence[str]) -> bool:
    return all(getattr(before, name) == getattr(after, name) for name in names)


def note_changes(parent: Parent, settings: ResolvedSettings, stores: Sequence[Store]) -> None:
    """Tell the user of what they may not expect at the first step."""
    note(f"continuing from step {parent.step:,} of {settings.from_checkpoint}")
    if any(store.is_edited_since(*parent.store_ids) for store in stores):
        note("warning: that run may have learned documents that have been removed since, and this one will know them")
    elif not any(parent.store_ids[0] in store.ids for store in stores):
        note(f"{settings.store} takes the place of that run's --store; to train on both, give that as --add-store")
    if settings.continuation.rate_after_step == parent.step:
        note(f"the learning rate's schedule begins again, with a peak of --lr {settings.lr:g}")
        return
    last_lr = learning_rate(parent.step, recorded_settings(parent))
    next_lr = learning_rate(parent.step + 1, settings)
    if next_lr > 2 * last_lr:
        note(f"warning: the learning rate jumps from {last_lr:.2g} to {next_lr:.2g}; a lower --lr makes that less")
