"""Opening `--out` for a new or a resumed run: lock the folder, settle the settings, and find the last saved step.

Only the leader opens the folder, so the other ranks need not be able to reach it. They are sent the `Run`.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from dflash_shared.drafter_files import RUN_FILE, drafter_files
from dflash_shared.settings import require_same
from dflash_shared.storage.local import is_remote, sole_writer
from dflash_shared.storage.permissions import restrict
from dflash_shared.storage.s3_mirror import for_writing
from dflash_shared.storage.sealed import unsealed
from dflash_shared.store.reader import Store, manifest_files
from dflash_shared.terminal import note
from dflash_shared.upgrade import KEPT_ON_RESUME
from dflash_train.data.selection import Constraints, Selection
from dflash_train.data.stores import as_they_were
from dflash_train.data.vocabulary import sample_size
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.documents import Replayed, replayable, spread, with_trained_on
from dflash_train.formats import checkpoints, choosing
from dflash_train.formats.history import DOCUMENTS_FILE, DataInfo, write_history
from dflash_train.formats.run_folder import (
    VALIDATION_FILE,
    RunInfo,
    check_destination,
    command_to_go_on,
    read_run,
    write_config,
    write_run,
)
from dflash_train.runtime.ranks import Ranks
from dflash_train.settings import ResolvedSettings, TrainSettings
from dflash_train.training.continuing import note_changes
from dflash_train.training.origin import Origin
from dflash_train.training.resolve import drafter_config
from dflash_train.training.uploading import Uploader, remove_unfinished_uploads
from dflash_train.training.warm_start import starting_drafter


@dataclass(frozen=True)
class Run:
    """What every rank needs to know of an opened run."""

    settings: ResolvedSettings
    info: RunInfo
    folder: Path  # on the leader's machine; for a run on S3, a temporary copy
    steps_done: int  # by earlier commands or by its parent; 0 for a new run
    record: dict[str, Any]  # of the checkpoint at that step; empty for a new run
    is_repeated: bool  # whether an earlier command began it, even one that saved nothing
    documents_of_best: int | None  # how many the best checkpoint so far was scored on
    constraints: Constraints  # with which each rank makes the same `Selection`
    validated: list[Replayed]  # the documents of a validation
    restored_from: Path | None = None  # the run that has the checkpoint at `steps_done`: this one, or its parent

    @property
    def line_to_validate(self) -> dict[str, Any] | None:
        """The last step's line of metrics, if its validation was due and its checkpoint has no scores."""
        return None if choosing.DOCUMENTS in self.record else self.record.get(choosing.METRICS_LINE)

    @property
    def steps_logged(self) -> int:
        """The last step whose line of metrics, if it has one, is final."""
        return self.steps_done - 1 if self.line_to_validate else self.steps_done

    @property
    def is_finished(self) -> bool:
        return self.steps_logged == self.settings.steps


class RunOpener:
    """Opens a run's folder, and holds its locks until the end of the `with` block.

    Every rank has one, but only the leader calls `open` and `begin`.
    """

    def __init__(self, asked: TrainSettings, ranks: Ranks) -> None:
        self._asked = asked
        self._ranks = ranks
        self._is_remote = is_remote(asked.out)
        self._locks = ExitStack()
        self._publish: Callable[[], None] = lambda: None  # uploads the folder, if the run is on S3
        self._origin = Origin()
        self.selection: Selection | None = None  # on the leader, once the run is open
        self.uploader: Uploader | None = None  # on the leader of a run on S3, once that has begun

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._locks.__exit__(*error)

    def open(self, whole_stores: Sequence[Store]) -> Run:
        """Take the folder, or refuse if it holds anything but a run with the same store and settings."""
        with self._transferring():
            folder, publish = self._locks.enter_context(for_writing(self._asked.out, [RUN_FILE]))
        self._publish = partial(publish, checkpoints.MODEL)
        if self._is_remote:
            remove_unfinished_uploads(folder)
        stores = whole_stores
        saved = read_run(folder) if (folder / RUN_FILE).is_file() else None
        if saved:
            # A run keeps its documents and its settings, even if a store has grown or a default has changed.
            stores = as_they_were(stores, saved.store_ids)  # another store is refused below, in words that name the run
            self._asked = _completed_from(saved, self._asked)
        self._origin = self._open_origin(folder, saved, stores[0])
        settings, info, self.selection = _described_run(self._asked, stores, self._origin)
        has_other_data = saved and saved.data and info.data and saved.data.documents != info.data.documents
        if saved and has_other_data and not self._asked.steps:  # its epochs would now be another number of steps
            self._asked = self._asked.model_copy(update={"steps": saved.settings["steps"], "epochs": None})
            settings, info, self.selection = _described_run(self._asked, stores, self._origin)

        check_destination(folder, info, self._asked)  # before the lock, which puts a file into the folder
        self._locks.enter_context(sole_writer(folder))
        check_destination(folder, info, self._asked)  # again, now that nobody else can write
        starts = drafter_files(self._asked.init, self._origin.parent_folder)
        restrict(folder, [*manifest_files(*(each.path for each in stores)), *starts], is_folder=True)

        steps_done = _step_to_resume(folder)
        run = Run(
            settings=settings,
            info=info,
            folder=folder,
            steps_done=steps_done,
            record=checkpoints.record_of(folder, steps_done),
            is_repeated=saved is not None,
            documents_of_best=_documents_of_best(folder),
            constraints=self.selection.constraints,
            validated=self._validated(stores[0], settings),
            restored_from=folder if steps_done else None,
        )
        self._announce(run, whole_stores)
        if saved and saved.warning and not run.is_finished:
            note(f"warning: {saved.warning}")
        if has_other_data and not run.is_finished:
            note(
                "warning: an earlier release began this run; from here on, duplicate and held-out answers are left out"
            )
        if self.selection.left_out and not steps_done:
            note(f"{self.selection.left_out:,} documents are left out of training: their conversations are held out")
        if self._origin.parent and not steps_done:
            note_changes(self._origin.parent, settings, stores)
            return replace(run, steps_done=self._origin.parent.step, restored_from=self._origin.parent_folder)
        return run

    def begin(self, run: Run) -> Run:
        """Write the files that describe the run. Return it with the folder that training is to write to.

        For a run on S3, each stage is uploaded before the next, so that a kill leaves a run that can be resumed.
        A bucket that refuses the run thus does so before the first step.
        """
        with self._transferring():
            if run.is_repeated:
                _update_released_records(run.folder)
                self._publish()
            write_run(run.folder, run.info)
            self._publish()
            write_config(run.folder, run.settings)
            if self.selection and not ((run.folder / DOCUMENTS_FILE).exists() and checkpoints.steps_of(run.folder)):
                write_history(run.folder, self.selection, self._origin.history)
            self._publish()
        if not self._is_remote:
            return run
        self.uploader = Uploader(run.folder, self._publish)
        self._locks.callback(self.uploader.close)
        return replace(run, folder=self.uploader.folder)

    def _transferring(self) -> AbstractContextManager[None]:
        return self._ranks.progress.transferring() if self._is_remote else nullcontext()

    def take_starting_drafter(self, run: Run, store: Store) -> Drafter | None:
        """Return the drafter that `--init` names, if any, and keep no hold on its memory.

        The leader has loaded it already, for its shape. The other ranks load it here.
        """
        drafter = self._origin.drafter
        self._origin.drafter = None
        if drafter is not None:
            return drafter
        saved = starting_drafter(run.settings, store)
        return saved.drafter if saved else None

    def _open_origin(self, folder: Path, saved: RunInfo | None, store: Store) -> Origin:
        if saved is None:
            with self._ranks.progress.transferring():
                return Origin.open(self._asked, store, self._locks)
        require_same(saved.settings, {"from_checkpoint": self._asked.from_checkpoint}, folder, "--out")
        if not checkpoints.steps_of(folder):
            with self._ranks.progress.transferring():
                return Origin.open(self._asked, store, self._locks, saved.continuation.step)
        # A resumed run has its own weights and has recorded the rest, so what it began from may be gone.
        if not saved.parent:
            require_same(saved.settings, {"init": self._asked.init}, folder, "--out")
        return Origin.recorded_in(folder, saved)

    def _validated(self, store: Store, settings: ResolvedSettings) -> list[Replayed]:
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

    def _announce(self, run: Run, stores: Sequence[Store]) -> None:
        world_size = self._ranks.world_size
        if run.is_finished:
            note(f"{self._asked.out} is already finished")
        elif run.steps_done:
            note(f"resuming {self._asked.out} after step {run.steps_done}")
        if run.info.store_ids != [store.manifest.id for store in stores]:
            command = command_to_go_on(self._asked, "--epochs 1")
            note(f"it leaves out the documents that were appended later; to go on with those too: {command}")
        if run.settings.rows_per_step % world_size:
            note(
                f"warning: some of the {world_size} workers have no row in a round; "
                "make --rows-per-step a multiple of that"
            )


def _step_to_resume(folder: Path) -> int:
    """Return the step of the latest whole checkpoint, and clear the way for those that will follow it."""
    steps_done = checkpoints.latest_whole(folder, weights_only=False)
    for step in checkpoints.steps_of(folder):
        if step > steps_done:
            checkpoints.set_aside(folder, step)
    checkpoints.remove_partial_folders(folder)
    return steps_done


def _documents_of_best(folder: Path) -> int | None:
    best = choosing.best_step(folder)
    if best is None:
        return None
    return checkpoints.record_of(folder, best).get(choosing.DOCUMENTS) or _documents_last_validated(folder)


def _documents_last_validated(folder: Path) -> int | None:
    with suppress(FileNotFoundError, ValueError, LookupError):
        return len(unsealed((folder / VALIDATION_FILE).read_bytes())["documents"])
    return None


def _update_released_records(folder: Path) -> None:
    """Add what earlier releases left out, so that their checkpoints can be checked and compared with later ones."""
    checkpoints.add_missing_records(folder)
    for step in checkpoints.steps_of(folder):
        record = checkpoints.record_of(folder, step)
        if choosing.SCORE in record and choosing.DOCUMENTS not in record:
            checkpoints.write_scores(folder, step, {choosing.DOCUMENTS: _documents_last_validated(folder)})


def _completed_from(saved: RunInfo, asked: TrainSettings) -> TrainSettings:
    """A resume keeps the settings whose defaults have changed between releases, unless they are given."""
    given = asked.model_dump(exclude_unset=True, exclude_none=True)
    return asked.model_copy(update={name: saved.settings[name] for name in KEPT_ON_RESUME if name not in given})


def _described_run(
    asked: TrainSettings, stores: Sequence[Store], origin: Origin
) -> tuple[ResolvedSettings, RunInfo, Selection]:
    """Fill in the defaults, and describe the run as `run.json` will."""
    store, *added = stores
    settings, selection = origin.resolve(asked, stores)
    note_raised_train_vocab(settings, store)
    manifest = store.manifest
    info = RunInfo(
        store_id=manifest.id,
        target=manifest.target,
        drafter=drafter_config(settings, manifest.target),
        settings=settings.result_settings(),
        start=origin.shape,
        data=DataInfo.from_selection(selection),
        added_store_ids=[each.manifest.id for each in added],
        store_paths=[str(each.path if is_remote(each.path) else Path(each.path).resolve()) for each in stores],
        parent=origin.parent,
        continuation=settings.continuation,
        earlier_stages=origin.history.stages,
        has_recorded_draw=selection.constraints.subset is not None,
    )
    return settings, info, selection


def note_raised_train_vocab(settings: ResolvedSettings, store: Store) -> None:
    """Tell the user if the sample of the head has to be larger than `--train-vocab`."""
    vocab_size = store.manifest.target.vocab_size
    size = sample_size(settings, vocab_size) or vocab_size  # a size of 0 stands for the whole head
    if 0 < settings.train_vocab < size:
        note(f"--train-vocab {settings.train_vocab} has too little room for a row's labels, so {size} tokens are used")
