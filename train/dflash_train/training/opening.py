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
from dflash_shared.storage.local import is_remote, restrict, sole_writer
from dflash_shared.storage.location import Location
from dflash_shared.storage.s3_mirror import for_reading, for_writing
from dflash_shared.store.reader import Store, manifest_files
from dflash_shared.terminal import note
from dflash_shared.upgrade import KEPT_ON_RESUME, upgrade_checkpoints
from dflash_train.data.packing import SequenceOrder
from dflash_train.data.selection import Constraints, Selection, pinned_to
from dflash_train.data.vocabulary import sample_size
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.replay import Replayed, replayable, spread, with_trained_on
from dflash_train.run import checkpoints
from dflash_train.run.continuing import note_changes, resolve_continued, run_and_checkpoint
from dflash_train.run.folder import Parent, RunInfo, read_metrics, run_at, write_config, write_run
from dflash_train.run.history import DOCUMENTS_FILE, DataInfo, History, read_history, write_history
from dflash_train.run.resolve import drafter_config, resolve_run, select
from dflash_train.run.resume import command_to_continue, require_vacant_or_same_run, step_to_resume
from dflash_train.run.uploads import Uploader, remove_unfinished_uploads
from dflash_train.runtime.ranks import Ranks
from dflash_train.settings import ResolvedSettings, TrainSettings
from dflash_train.weights.loading import (
    SavedDrafter,
    adapted_to_store,
    is_same_target,
    load_drafter,
    other_readings,
    own_tables,
    require_same_shape,
)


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
        if asked.from_checkpoint:
            name, checkpoint = run_and_checkpoint(asked.from_checkpoint)
            folder = held.enter_context(for_reading(name, [RUN_FILE]))
            return _open_parent(asked, store, name, folder, str(step or checkpoint))
        if asked.init:
            saved = starting_drafter(asked, store)
            return cls(saved.drafter.config, saved.history, drafter=saved.drafter)
        return cls()

    def resolve(self, asked: TrainSettings, stores: Sequence[Store]) -> tuple[ResolvedSettings, SequenceOrder]:
        """Check the settings of a run that starts here, fill in the rest, and select its documents."""
        is_recorded = self.has_recorded_draw and len(self.history.trained)
        constraints = Constraints(self.history.held_out, self.history.trained if is_recorded else None)
        if self.parent and self.shape:
            return resolve_continued(asked, self.parent, self.shape, stores, constraints)
        return resolve_run(asked, select(stores, asked, constraints), self.shape)


def _open_parent(asked: TrainSettings, store: Store, name: str, folder: Path, checkpoint: str) -> Origin:
    subject = f"--from-checkpoint {name}"
    info = run_at(folder)
    if info is None:
        raise DFlashError(f"{subject} is no run; give the --out of `dflash-train run`, or an export as --init")
    require_same_shape(info.target.shape, store, subject)
    if store.manifest.target.has_weights(info.target.fingerprint) is False and not asked.other_target:
        raise _other_target(subject, store)
    if info.warning:
        note(f"warning: {subject}: {info.warning}")

    step = int(checkpoint) if checkpoint.isdecimal() else checkpoints.chosen_step(folder, checkpoint)
    steps = checkpoints.steps_of(folder)
    if step not in steps:
        raise DFlashError(f"{name} has no checkpoint at step {checkpoint}; choose among {shown(steps)}")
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
    return Origin(info.drafter, read_history(folder, info.stages(step)), parent, info.has_recorded_draw, folder)


def starting_drafter(asked: TrainSettings, store: Store) -> SavedDrafter:
    """Load the drafter of `--init`, and fit it to the store."""
    assert asked.init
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
        raise _other_target(name, store)
    for reading in other_readings(saved, drafter, store.manifest.target):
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
    """Every rank has one, but only rank 0 calls `open` and `begin`. `held` keeps the locks and the temporary copies."""

    def __init__(self, asked: TrainSettings, ranks: Ranks, held: ExitStack) -> None:
        self._asked = asked
        self._ranks = ranks
        self._held = held
        self._origin = Origin()
        self.order: SequenceOrder | None = None  # on rank 0, once the run is open
        self.uploader: Uploader | None = None  # on rank 0 of a run on S3, once that has begun

    def open(self, latest_stores: Sequence[Store]) -> Run:
        """Take the folder, or refuse if it holds anything but a run with the same stores and settings."""
        asked, stores = self._asked, latest_stores
        folder, self._publish = self._held.enter_context(for_writing(asked.out, [RUN_FILE]))
        if is_remote(asked.out):
            remove_unfinished_uploads(folder)
        saved = run_at(folder)
        if saved:
            # A run keeps its documents and its settings, even if a store has grown or a default has changed.
            stores = pinned_to(stores, saved.store_ids)  # another store is refused below, in words that name the run
            given = asked.model_dump(exclude_unset=True, exclude_none=True)
            asked = asked.model_copy(update={key: saved.settings[key] for key in KEPT_ON_RESUME if key not in given})

        self._origin = origin = self._open_origin(folder, saved, stores[0])
        settings, self.order = origin.resolve(asked, stores)
        data = DataInfo.from_selection(self.order.selection)
        if saved and saved.data and saved.data.documents != data.documents:
            # Its epochs would now be another number of steps. It keeps its own, at this resume and at later ones.
            data = saved.data
            if not asked.steps:
                asked = asked.model_copy(update={"steps": saved.settings["steps"], "epochs": None})
                settings, self.order = origin.resolve(asked, stores)
        selection = self.order.selection
        note_raised_train_vocab(settings, stores[0])
        info = _run_info(settings, selection, data, origin)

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
            constraints=selection.constraints,
            val_documents=self._val_documents(stores[0], settings),
        )
        self._announce(run, saved, selection, latest_stores)
        if origin.parent and not steps_done:
            note_changes(origin.parent, settings, stores)
            return replace(run, steps_done=origin.parent.step, restored_from=origin.parent_folder)
        return run

    def begin(self, run: Run) -> None:
        """Write the files that describe the run.

        On S3, each stage is uploaded before the next, so that a kill leaves a run that can be resumed. A bucket that
        refuses the run thus does so before the first step.
        """
        assert self.order
        steps = checkpoints.steps_of(run.folder)
        upgrade_checkpoints(run.folder, [checkpoints.folder_of(run.folder, step) for step in steps])
        self._publish(checkpoints.MODEL)
        write_run(run.folder, run.info)
        self._publish(checkpoints.MODEL)
        write_config(run.folder, run.settings)
        if not (steps and (run.folder / DOCUMENTS_FILE).exists()):
            write_history(run.folder, self.order.selection, self._origin.history)
        self._publish(checkpoints.MODEL)
        if is_remote(self._asked.out):
            self.uploader = Uploader(self._publish)
            self._held.callback(self.uploader.close)

    def take_init_drafter(self, settings: ResolvedSettings, store: Store) -> Drafter | None:
        """Return the drafter that `--init` names, if any, and keep no reference to it.

        Rank 0 has loaded it already, for its shape. The other ranks load it here.
        """
        drafter, self._origin.drafter = self._origin.drafter, None
        if drafter is None and settings.init:
            return starting_drafter(settings, store).drafter
        return drafter

    def _open_origin(self, folder: Path, saved: RunInfo | None, store: Store) -> Origin:
        asked = self._asked
        if saved:
            require_same(saved.settings, {"from_checkpoint": asked.from_checkpoint}, folder, "--out")
        if not (saved and checkpoints.steps_of(folder)):
            return Origin.open(asked, store, self._held, saved.continuation.step if saved else None)

        # A resumed run has its own weights and has recorded the rest, so what it began from may be gone. The hashes
        # in its folder are its own too, but it has held out none that it trains on.
        if not saved.parent:
            require_same(saved.settings, {"init": asked.init}, folder, "--out")
        return Origin(saved.start, read_history(folder, saved.earlier_stages), saved.parent, saved.has_recorded_draw)

    def _val_documents(self, store: Store, settings: ResolvedSettings) -> list[Replayed]:
        """Return the held-out documents, less those of sources at weight 0 and those that the first weights know."""
        if not settings.eval_every:
            return []
        excluded = {name for name, weight in (settings.mix or {}).items() if not weight}
        documents = with_trained_on(replayable(store, "val", without=excluded), store, self._origin.history)
        unseen = [document for document in documents if not document.trained_on]
        if len(unseen) < len(documents):
            note(
                f"{len(documents) - len(unseen):,} of the {len(documents):,} validation documents are left out, "
                "since the first weights were trained on their conversations"
            )
        return spread(unseen, settings.eval_documents)

    def _announce(self, run: Run, saved: RunInfo | None, selection: Selection, latest_stores: Sequence[Store]) -> None:
        if run.is_finished:
            note(f"{self._asked.out} is already finished")
        elif run.steps_done:
            note(f"resuming {self._asked.out} after step {run.steps_done}")
        if run.info.store_ids != [store.manifest.id for store in latest_stores]:
            command = command_to_continue(self._asked, "--epochs 1")
            note(f"it leaves out the documents that were appended later; to train on those too: {command}")
        if run.is_finished:
            return

        workers = self._ranks.world_size
        if run.settings.rows_per_step % workers:
            note(
                f"warning: some of the {workers} workers will idle in each step; "
                "make --rows-per-step a multiple of --workers"
            )
        if saved and saved.warning:
            note(f"warning: {saved.warning}")
        if run.info.data and run.info.data.documents != len(selection.chosen):
            note("warning: an earlier release began this run; duplicate and held-out answers are now left out")
        if selection.left_out and not run.steps_done:
            note(f"{selection.left_out:,} documents are left out of training: their conversations are held out")


def _run_info(settings: ResolvedSettings, selection: Selection, data: DataInfo, origin: Origin) -> RunInfo:
    stores = selection.stores
    return RunInfo(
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
        has_recorded_draw=selection.constraints.subset is not None,
    )


def note_raised_train_vocab(settings: ResolvedSettings, store: Store) -> None:
    """Tell the user if the sampled softmax has to be larger than `--train-vocab`."""
    vocab_size = store.manifest.target.vocab_size
    size = sample_size(settings, vocab_size) or vocab_size  # a size of 0 stands for the full vocabulary
    if 0 < settings.train_vocab < size:
        note(f"--train-vocab {settings.train_vocab} cannot hold a packed sequence's labels, so {size} tokens are used")
