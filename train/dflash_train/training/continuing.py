"""`--from-checkpoint`: a new run that goes on from another's weights, optimiser and step count.

It takes all the settings of that run, its *parent*, but for those that are given. Its schedules are those of a run that
was planned at the new length, except that the ramps keep their number of steps and the noise never climbs back. Where
that would leave the learning rate near 0, as after a finished decay, the rate's schedule covers just the new steps.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_shared.drafter_files import RUN_FILE
from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag, shown
from dflash_shared.storage.json_text import from_json
from dflash_shared.storage.location import Location
from dflash_shared.storage.s3_mirror import for_reading
from dflash_shared.store.planned import open_planned
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.data.noise import noise_level, noise_ramp_steps
from dflash_train.data.selection import Constraints, Selection
from dflash_train.drafter.config import DrafterConfig
from dflash_train.formats import checkpoints
from dflash_train.formats.choosing import chosen_step
from dflash_train.formats.fit import require_same_shape
from dflash_train.formats.history import History, read_history
from dflash_train.formats.run_folder import METRICS_FILE, Parent, read_run, run_at
from dflash_train.formats.run_stores import find_store
from dflash_train.settings import DERIVED, Continuation, ResolvedSettings, TrainSettings
from dflash_train.training.resolve import resolve, select
from dflash_train.training.schedules import learning_rate, warmup_steps

_FIXED = ("drafter", "rank", "optimizer", "control")  # beside the shape, which `resolve` checks
_DECIDING_THE_DRAW = ("seed", "mix", "fraction")
_DECIDING_THE_ROWS = (*_DECIDING_THE_DRAW, "token_budget", "max_batch_size", "rows_per_step")
_NOISE = ("noise_start", "noise_end", "noise_schedule")
_NOTABLE_RISE = 2  # of the learning rate, from one step to the next


@dataclass(frozen=True)
class ParentRun:
    """The run of `--from-checkpoint`, opened."""

    folder: Path  # on this machine
    record: Parent
    drafter: DrafterConfig
    history: History
    has_recorded_draw: bool


def with_earlier_stores(asked: TrainSettings) -> TrainSettings:
    """Put the parent's added stores before those of `--add-store`, unless they are given."""
    if not asked.from_checkpoint:
        return asked
    run = str(asked.out)  # a resumed run has recorded which it kept, and its parent may be gone
    info = run_at(run)
    if info is None and asked.keep_stores:
        run = _run_and_checkpoint(asked.from_checkpoint)[0]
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


@contextmanager
def opened_parent(asked: TrainSettings, store: Store, step: int | None = None) -> Iterator[ParentRun]:
    """Open and check the parent. `step` is the one that an earlier command chose, if any did."""
    assert asked.from_checkpoint
    name, checkpoint = _run_and_checkpoint(asked.from_checkpoint)
    with for_reading(name, [RUN_FILE]) as folder:
        if not (folder / RUN_FILE).is_file():
            raise DFlashError(
                f"--from-checkpoint {name} is no run; give the --out of `dflash-train run`, or an export as --init"
            )
        info = read_run(folder)
        subject = f"--from-checkpoint {name}"
        require_same_shape((info.target.width, info.target.vocab_size, info.target.num_layers), store, subject)
        if store.manifest.target.has_weights(info.target.fingerprint) is False and not asked.other_target:
            raise DFlashError(
                f"{subject} was trained for other weights than {store.manifest.target.model}, the store's target; "
                "add --other-target if that is a fine-tune of its own"
            )
        if info.warning:
            note(f"warning: {subject}: {info.warning}")
        step = _whole_step(folder, str(step or checkpoint), name)
        record = Parent(
            step=step,
            tokens_seen=_tokens_seen(folder, step),
            store_ids=info.store_ids,
            settings=info.settings,
            continuation=info.continuation,
        )
        yield ParentRun(folder, record, info.drafter, read_history(folder, info.stages(step)), info.has_recorded_draw)


def resolve_continued(
    asked: TrainSettings, parent: Parent, shape: DrafterConfig, stores: Sequence[Store], constraints: Constraints
) -> tuple[ResolvedSettings, Selection]:
    """Fill in the settings from the parent's, and then from the stores."""
    before = _settings_of(parent, asked)
    given = asked.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    if given.pop("local_start", before.local_start) != before.local_start:
        note("warning: --local-start has no effect with --from-checkpoint, which gives the first weights")
    inherited = _inherited(parent, given)
    earlier_mix = (
        {} if "mix" in given else dict.fromkeys(parent.continuation.excluded_sources, 0.0) | (before.mix or {})
    )
    if earlier_mix:
        inherited["mix"] = _mix_of_present_sources(earlier_mix, stores)
    values = TrainSettings.model_validate(inherited | given | {"init": None})
    store_ids = [each.manifest.id for each in stores]
    if store_ids != parent.store_ids or any(
        getattr(values, name) != getattr(before, name) for name in _DECIDING_THE_DRAW
    ):
        constraints = constraints._replace(subset=None)
    selection = select(stores, values, constraints)
    if not asked.token_budget:
        budget = max(before.token_budget, int(selection.index["length"][selection.longest]))
        values = values.model_copy(update={"token_budget": budget})

    settings = resolve(values, stores[0], shape, selection)
    steps = parent.step + settings.steps if asked.epochs else settings.steps
    if steps <= parent.step:
        raise DFlashError(
            f"--from-checkpoint {asked.from_checkpoint} is at step {parent.step}, and the count goes on; "
            "give more --steps than that, or further --epochs"
        )
    settings = settings.model_copy(update={"steps": steps})
    continuation = _continuation(parent, before, settings, store_ids)
    ramps = _ramps_of_same_length(before, settings, continuation)
    continuation.derived_ramps = list(ramps)
    continuation.excluded_sources = [name for name, weight in earlier_mix.items() if not weight]
    return settings.model_copy(update=ramps | {"continuation": continuation}), selection


def note_changes(parent: Parent, settings: ResolvedSettings, stores: Sequence[Store]) -> None:
    """Tell the user of what they may not expect at the first step."""
    note(f"going on from step {parent.step:,} of {settings.from_checkpoint}")
    if not any(parent.store_ids[0] in store.ids for store in stores):
        note(f"{settings.store} takes the place of that run's --store; to train on both, give that as --add-store")
    if settings.continuation.rate_after_step == parent.step:
        note(f"the learning rate's schedule begins again, with a peak of --lr {settings.lr:g}")
        return
    before = _settings_of(parent, settings)
    last_rate = learning_rate(parent.step, before)
    next_rate = learning_rate(parent.step + 1, settings)
    if next_rate > _NOTABLE_RISE * last_rate:
        note(f"warning: the learning rate jumps from {last_rate:.2g} to {next_rate:.2g}; a lower --lr makes that less")


def _settings_of(parent: Parent, asked: TrainSettings) -> ResolvedSettings:
    unrecorded = {"store": asked.store, "out": asked.out, "continuation": parent.continuation}
    return ResolvedSettings.model_validate(parent.settings | unrecorded)


def _mix_of_present_sources(mix: dict[str, float], stores: Sequence[Store]) -> dict[str, float] | None:
    names = {source.source_name for store in stores for source in store.manifest.sources}
    absent = [name for name in mix if name not in names]
    if absent:
        note(f"the new data has no source {', '.join(absent)}, so that run's --mix applies without it")
    return {name: weight for name, weight in mix.items() if name in names} or None


def _run_and_checkpoint(text: str) -> tuple[str, str]:
    run, _, checkpoint = text.rpartition(":")
    if run and (checkpoint.isdecimal() or checkpoint in ("last", "best")) and not Path(text).is_dir():
        return run, checkpoint
    return text, "last"


def _whole_step(run: Path, checkpoint: str, name: str) -> int:
    steps = checkpoints.steps_of(run)
    if checkpoint.isdecimal():
        if int(checkpoint) not in steps:
            raise DFlashError(f"{name} has no checkpoint at step {checkpoint}; choose among {shown(steps)}")
        step = int(checkpoint)
    else:
        step = chosen_step(run, checkpoint)
    damaged = checkpoints.damaged_file(run, step, weights_only=False)
    if damaged:
        raise DFlashError(f"{damaged} is missing or damaged; give another step, as --from-checkpoint RUN:STEP")
    return step


def _tokens_seen(run: Path, step: int) -> int:
    """Return the count in the last line of metrics up to that step."""
    tokens = 0
    for text in (Location(run).read(METRICS_FILE) or b"").splitlines():
        with suppress(ValueError, LookupError, TypeError):  # a line may be cut short, or from before that key
            line = from_json(text)
            if line["step"] <= step:
                tokens = line["tokens_seen"]
    return tokens


def _inherited(parent: Parent, given: dict[str, Any]) -> dict[str, Any]:
    changed = {name for name, value in given.items() if parent.settings.get(name) != value}
    if "init" in changed:
        raise DFlashError("--init and --from-checkpoint both give the first weights; leave one of them out")
    for name in changed.intersection(_FIXED):
        raise DFlashError(
            f"--from-checkpoint {given['from_checkpoint']} has {flag(name)} {shown(parent.settings[name])}, "
            f"not {shown(given[name])}; leave that out, or take only its weights with --init"
        )
    dropped = {derived for source, derived in DERIVED.items() if source in changed}
    if "epochs" in given:
        dropped.add("steps")
    return {name: value for name, value in parent.settings.items() if name not in dropped}


def _ramps_of_same_length(
    before: ResolvedSettings, settings: ResolvedSettings, continuation: Continuation
) -> dict[str, Any]:
    """A ramp is a share of the steps, so in a longer run the same share would start it again."""
    shares = {}
    if settings.steps != before.steps:
        shares["noise_warmup"] = noise_ramp_steps(before) / settings.steps
        shares["warmup"] = warmup_steps(before) / (settings.steps - continuation.rate_after_step)
    if continuation.rate_after_step == continuation.step:  # only a rate that has fallen needs to warm up again
        shares["warmup"] = before.warmup if _has_decayed(continuation.step, before) else 0.0
    return {name: min(1.0, share) for name, share in shares.items() if getattr(settings, name) == getattr(before, name)}


def _has_decayed(step: int, settings: ResolvedSettings) -> bool:
    return step == settings.steps and settings.lr_schedule != "constant"


def _continuation(
    parent: Parent, before: ResolvedSettings, settings: ResolvedSettings, store_ids: list[str]
) -> Continuation:
    def are_unchanged(names: Sequence[str]) -> bool:
        return all(getattr(before, name) == getattr(settings, name) for name in names)

    continuation = Continuation(step=parent.step, rows_after_step=parent.step, tokens_before=parent.tokens_seen)
    if store_ids == parent.store_ids and are_unchanged(_DECIDING_THE_ROWS):  # the order of the rows goes on
        continuation.rows_after_step = parent.continuation.rows_after_step
        continuation.tokens_before = parent.continuation.tokens_before
    begins_to_fall = settings.lr_schedule in ("cosine", "linear") and settings.lr_schedule != before.lr_schedule
    begins_again = begins_to_fall or _has_decayed(parent.step, before)
    continuation.rate_after_step = parent.step if begins_again else parent.continuation.rate_after_step
    is_falling = parent.step > noise_ramp_steps(before) and before.noise_end <= before.noise_start
    if is_falling and are_unchanged(_NOISE) and before.noise_schedule != "constant":
        continuation.highest_noise = noise_level(parent.step, before)
    return continuation
