"""Opening `--out` for a new or a resumed run. Only rank 0 does this, and the other ranks are sent the `Run`.

1. Open its `Origin`: random weights, another drafter (`--init`), or a checkpoint (`--from-checkpoint`).
2. Resolve the settings, which depend on the origin and on the stores.
3. Lock the folder, check that it is vacant or holds the same run, and find the checkpoint to resume from.
4. Once the trainer is built, write the files that describe the run. A refused command thus leaves nothing behind.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dflash_shared.drafter_files import RUN_FILE, drafter_files
from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_same, shown
from dflash_shared.storage.lease import sole_writer
from dflash_shared.storage.location import Location, is_remote, write_atomically
from dflash_shared.storage.permissions import restrict
from dflash_shared.storage.s3_mirror import Publish, for_reading, for_writing
from dflash_shared.storage.sealed import sealed
from dflash_shared.store.reader import Store, manifest_files
from dflash_shared.terminal import note
from dflash_shared.upgrade.runs import kept_on_resume, upgrade_checkpoints
from dflash_train.data.batches import SequenceOrder
from dflash_train.data.selection import Constraints, Selection, pinned_to
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.replay import Replayed, replayable, spread, with_trained_on
from dflash_train.run import checkpoints
from dflash_train.run.continuing import note_changes, resolve_continued, run_and_checkpoint
from dflash_train.run.folder import (
    DOCUMENTS_FILE,
    DataInfo,
    History,
    Parent,
    RunInfo,
    read_history,
    read_metrics,
    run_at,
    write_config,
    write_history,
)
from dflash_train.run.resolve import drafter_config, resolve_run, select
from dflash_train.run.resume import require_vacant_or_same_run, step_to_resume
from dflash_train.settings import ResolvedSettings, TrainSettings
from dflash_train.weights import loading


@dataclass
class Origin:
    """What a run starts from. With the defaults, that is random weights."""

    shape: DrafterConfig | None = None
    history: History = field(default_factory=History)
    parent: Parent | None = None  # of `--from-checkpoint`
    has_recorded_draw: bool = False  # see `RunInfo`
    # The weights, which a run that has a checkpoint of its own does not need.
    parent_folder: Path | None = None
    drafter: Drafter | None = None  # of `--init`

    @classmethod
    def open(cls, asked: TrainSettings, store: Store, held: ExitStack, step: int | None = None) -> "Origin":
        """held: keeps the local copy of a parent on S3. step: of the parent, if an earlier command has chosen it."""
        if not asked.from_checkpoint:
            saved = starting_drafter(asked, store) if asked.init else None
            return cls(saved.drafter.config, saved.history, drafter=saved.drafter) if saved else cls()

        name, checkpoint = run_and_checkpoint(asked.from_checkpoint)
        subject = f"--from-checkpoint {name}"
        folder = held.enter_context(for_reading(name, [RUN_FILE]))
        info = run_at(folder)
        if info is None:
            raise DFlashError(f"{subject} is no run; give the --out of `dflash-train run`, or an export as --init")
        loading.require_same_shape(info.target.shape, store, subject)
        if store.manifest.target.has_weights(info.target.fingerprint) is False and not asked.other_target:
            raise _other_target(subject, store)
        if info.warning:
            note(f"warning: {subject}: {info.warning}")

        step = step or (int(checkpoint) if checkpoint.isdecimal() else checkpoints.chosen_step(folder, checkpoint))
        steps = checkpoints.steps_of(folder)
        if step not in steps:
            raise DFlashError(f"{name} has no checkpoint at step {step}; choose among {shown(steps)}")
        if damaged := checkpoints.damaged_file(folder, step, weights_only=False):
            raise DFlashError(f"{damaged} is missing or damaged; give another step, as --from-checkpoint RUN:STEP")

        lines = [line for line in read_metrics(Location(folder)) if line["step"] <= step and "tokens_seen" in line]
        parent = Parent(
            step=step,
            tokens_seen=lines[-1]["tokens_seen"] if lines else 0,
            store_ids=info.store_ids,
            settings=info.settings,
            continuation=info.continuation,
        )
        return cls(info.drafter, read_history(folder, info.stages(step)), parent, info.has_recorded_draw, folder)

    def resolve(self, asked: TrainSettings, stores: Sequence[Store]) -> tuple[ResolvedSettings, SequenceOrder]:
        """Check the settings of a run that starts here, fill in the rest, and select its documents."""
        is_recorded = self.has_recorded_draw and len(self.history.trained)
        constraints = Constraints(self.history.held_out, self.history.trained if is_recorded else None)
        if self.parent and self.shape:
            return resolve_continued(asked, self.parent, self.shape, stores, constraints)
        return resolve_run(asked, select(stores, asked, constraints), self.shape)


def starting_drafter(asked: TrainSettings, store: Store) -> loading.SavedDrafter:
    """Load the drafter of `--init`, and fit it to the store."""
    assert asked.init
    name = f"--init {asked.init}"
    saved = loading.load_drafter(asked.init)
    drafter = loading.adapted_to_store(saved, store, name)
    if drafter.config.mask_token_id >= store.manifest.target.vocab_size and asked.mask_token_id is None:
        raise DFlashError(f"{name} has a mask token that only its own embedding has; give another --mask-token-id")
    if drafter.config.control:
        raise DFlashError(f"{name} is a control, which never saw real states; give a run trained without --control")
    tables = loading.own_tables(saved, store) if saved.foreign_keys and not asked.other_target else {}
    if tables:
        raise DFlashError(
            f"{name} has another {' and '.join(tables)} than the store's target, whose own are used in training; "
            "add --other-target to start from its other weights"
        )
    if not asked.other_target and loading.is_same_target(saved, store, tables) is False:
        raise _other_target(name, store)
    for reading in loading.other_readings(saved, drafter, store.manifest.target):
        note(f"warning: {name} is read {reading.ours}; it could also be read {reading.other}")
    return replace(saved, drafter=drafter)


def _other_target(subject: str, store: Store) -> DFlashError:
    return DFlashError(
        f"{subject} was trained for other weights than {store.manifest.target.model}, the store's target; "
        "add --other-target if that is a fine-tune of its own"
    )


@dataclass(frozen=True)
class Run:
    """What every rank needs to know of an opened run."""

    settings: ResolvedSettings
    info: RunInfo
    folder: Path  # on rank 0's machine; for a run on S3, a temporary copy
    steps_done: int  # by earlier commands or by its parent; 0 for a new run
    record: dict[str, Any]  # of its own checkpoint at that step, if it has one
    restored_from: Path | None  # the run that has the checkpoint at that step: this one, or its parent
    is_repeated: bool  # whether an earlier command began it, even one that saved nothing
    constraints: Constraints  # with which each rank makes the same `Selection`
    val_documents: list[Replayed]  # none if validation is turned off, or the store has nothing held out

    def validates(self, step: int) -> bool:
        return bool(self.val_documents) and (step == self.settings.steps or step % self.settings.eval_every == 0)

    @property
    def line_to_validate(self) -> dict[str, Any] | None:
        """The last step's line of metrics, if its validation was due and its checkpoint has no scores."""
        return None if checkpoints.DOCUMENTS in self.record else self.record.get(checkpoints.METRICS_LINE)

    @property
    def steps_logged(self) -> int:
        """The last step whose line of metrics, if it has one, is final."""
        return self.steps_done - 1 if self.line_to_validate else self.steps_done

    @property
    def is_finished(self) -> bool:
        return self.steps_logged == self.settings.steps


class RunOpener:
    """Holds what stays on rank 0, which alone calls `open` and `begin`. `held` keeps the locks and temporary copies."""

    def __init__(self, held: ExitStack) -> None:
        self._held = held
        self.origin = Origin()
        self.order: SequenceOrder | None = None
        self.publish: Publish = lambda *_: None  # uploads the folder of a run on S3

    def open(self, asked: TrainSettings, latest_stores: Sequence[Store], workers: int) -> Run:
        """Take the folder, or refuse if it holds anything but a run with the same stores and settings."""
        folder, self.publish = self._held.enter_context(for_writing(asked.out, [RUN_FILE]))
        for step in checkpoints.steps_of(folder) if is_remote(asked.out) else []:
            if not (checkpoints.folder_of(folder, step) / checkpoints.MODEL).exists():  # its commit marker on S3
                note(f"dropping what is left of the checkpoint of step {step}, whose upload or deletion was cut short")
                checkpoints.remove(folder, step)

        # A run keeps its documents and its settings, even if a store has grown or a default has changed.
        saved = run_at(folder)
        stores = pinned_to(latest_stores, saved.store_ids if saved else [])  # another store is refused below
        if saved:
            given = asked.model_dump(exclude_unset=True, exclude_none=True)
            kept = kept_on_resume(saved.settings, saved.continuation.has_default_noise)
            asked = asked.model_copy(update={name: value for name, value in kept.items() if name not in given})
            require_same(saved.settings, {"from_checkpoint": asked.from_checkpoint}, folder, "--out")

        # 1. A resumed run has its own weights and has recorded the rest, so what it began from may be gone. The hashes
        # in its folder are its own too, but it has held out none that it trains on.
        if saved and checkpoints.steps_of(folder):
            if not saved.parent:
                require_same(saved.settings, {"init": asked.init}, folder, "--out")
            history = read_history(folder, saved.earlier_stages)
            origin = Origin(saved.start, history, saved.parent, saved.has_recorded_draw)
        else:
            origin = Origin.open(asked, stores[0], self._held, saved.continuation.step if saved else None)

        # 2. Resolve the settings.
        settings, order = origin.resolve(asked, stores)
        data = DataInfo.from_selection(order.selection)
        if saved and saved.data and saved.data.documents != data.documents:
            # Its epochs would now be another number of steps. It keeps its own, at this resume and at later ones.
            data = saved.data
            if not asked.steps:
                asked = asked.model_copy(update={"steps": saved.settings["steps"], "epochs": None})
                settings, order = origin.resolve(asked, stores)
        self.origin, self.order = origin, order
        info = RunInfo(
            store_id=stores[0].manifest.id,
            target=stores[0].manifest.target,
            drafter=drafter_config(settings, stores[0].manifest.target),
            settings=settings.result_settings(),
            start=origin.shape,
            data=data,
            added_store_ids=[store.manifest.id for store in stores[1:]],
            store_paths=[str(store.path if is_remote(store.path) else Path(store.path).resolve()) for store in stores],
            parent=origin.parent,
            continuation=settings.continuation,
            earlier_stages=origin.history.stages,
            has_recorded_draw=order.selection.constraints.subset is not None,
        )

        # 3. Lock the folder, and find the checkpoint.
        require_vacant_or_same_run(folder, info, asked)  # before the lock, which puts a file into the folder
        self._held.enter_context(sole_writer(folder))
        require_vacant_or_same_run(folder, info, asked)  # again, now that nobody else can write
        starts = drafter_files(asked.init, origin.parent_folder)
        restrict(folder, [*manifest_files(*(store.path for store in stores)), *starts], is_folder=True)
        steps_done = step_to_resume(folder)
        run = Run(
            settings=settings,
            info=info,
            folder=folder,
            steps_done=steps_done,
            record=checkpoints.record_of(folder, steps_done),
            restored_from=folder if steps_done else None,
            is_repeated=saved is not None,
            constraints=order.selection.constraints,
            val_documents=_val_documents(stores[0], settings, origin.history),
        )
        _announce(run, saved, order.selection, latest_stores, workers)
        if origin.parent and not steps_done:
            note_changes(origin.parent, settings, stores)
            return replace(run, steps_done=origin.parent.step, restored_from=origin.parent_folder)
        return run

    def begin(self, run: Run) -> None:
        """4. Write the files that describe the run.

        On S3, each stage is uploaded before the next, so that a kill leaves a run that can be resumed. A bucket that
        refuses the run thus does so before the first step.
        """
        assert self.order
        steps = checkpoints.steps_of(run.folder)
        upgrade_checkpoints(run.folder, [checkpoints.folder_of(run.folder, step) for step in steps])
        self.publish(checkpoints.MODEL)
        write_atomically(run.folder / RUN_FILE, sealed(run.info.model_dump(mode="json"), indent=2))
        self.publish(checkpoints.MODEL)
        write_config(run.folder, run.settings)
        if not (steps and (run.folder / DOCUMENTS_FILE).exists()):
            write_history(run.folder, self.order.selection, self.origin.history)
        self.publish(checkpoints.MODEL)
        if run.settings.continuation.has_default_noise and run.settings.noise_layers:
            levels = f"{run.settings.noise_start:g} after its ramp and {run.settings.noise_end:g} at the end"
            note(f"noise, chosen by the run's epochs: {levels}, in each channel's standard deviations")


def _val_documents(store: Store, settings: ResolvedSettings, history: History) -> list[Replayed]:
    """Return the held-out documents, less those of sources at weight 0 and those that the first weights know."""
    if not settings.eval_every:
        return []
    excluded = {name for name, weight in (settings.mix or {}).items() if not weight}
    documents = with_trained_on(replayable(store, "val", without=excluded), store, history)
    unseen = [document for document in documents if not document.trained_on]
    if len(unseen) < len(documents):
        note(
            f"{len(documents) - len(unseen):,} of the {len(documents):,} validation documents are left out, "
            "since the first weights were trained on their conversations"
        )
    return spread(unseen, settings.eval_documents)


def _announce(run: Run, saved: RunInfo | None, selection: Selection, latest: Sequence[Store], workers: int) -> None:
    if run.is_finished:
        note(f"{run.settings.out} is already finished")
    elif run.steps_done:
        note(f"resuming {run.settings.out} after step {run.steps_done}")
    if run.info.store_ids != [store.manifest.id for store in latest]:
        fix = f"continue it in a new --out with --from-checkpoint {run.settings.out} --epochs 1"
        note(f"it leaves out the documents that were appended later; to train on those too, {fix}")
    if run.is_finished:
        return

    if run.settings.rows_per_step % workers:
        fix = "make --rows-per-step a multiple of --workers"
        note(f"warning: some of the {workers} workers will idle in each step; {fix}")
    if saved and saved.warning:
        note(f"warning: {saved.warning}")
    if run.info.data and run.info.data.documents != len(selection.chosen):
        note("warning: an earlier release began this run; duplicate and held-out answers are now left out")
    if selection.left_out and not run.steps_done:
        note(f"{selection.left_out:,} documents are left out of training: their conversations are held out")
