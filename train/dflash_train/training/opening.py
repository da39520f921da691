"""Opening `--out` for a new or a resumed run: lock the folder, settle the settings, and find the last saved step.

Only the leader opens the folder, so the other ranks need not be able to reach it. They are sent the `Run`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from dflash_shared.drafter_files import RUN_FILE
from dflash_shared.settings import require_same
from dflash_shared.storage.local import is_remote, sole_writer
from dflash_shared.storage.s3_mirror import for_writing
from dflash_shared.storage.sealed import unsealed
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.data.vocabulary import sample_size
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter
from dflash_train.formats import checkpoints, choosing
from dflash_train.formats.run_folder import (
    VALIDATION_FILE,
    DataInfo,
    RunInfo,
    check_destination,
    read_run,
    write_config,
    write_run,
)
from dflash_train.runtime.ranks import Ranks
from dflash_train.settings import ResolvedSettings, TrainSettings
from dflash_train.training.resolve import drafter_config, resolve
from dflash_train.training.uploading import Uploader, remove_unfinished_uploads
from dflash_train.training.warm_start import starting_drafter


@dataclass(frozen=True)
class Run:
    """What every rank needs to know of an opened run."""

    settings: ResolvedSettings
    info: RunInfo
    folder: Path  # on the leader's machine; for a run on S3, a temporary copy
    steps_done: int  # by earlier commands; 0 for a new run
    record: dict[str, Any]  # of the checkpoint at that step; empty for a new run
    is_repeated: bool  # whether an earlier command began it, even one that saved nothing
    documents_of_best: int | None  # how many the best checkpoint so far was scored on

    @property
    def steps_logged(self) -> int:
        """The last step whose line of metrics, if it has one, is final."""
        if choosing.PENDING in self.record:
            return self.steps_done - 1
        return self.steps_done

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
        self._starting_drafter: Drafter | None = None
        self.uploader: Uploader | None = None  # on the leader of a run on S3, once that has begun

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> bool | None:
        return self._locks.__exit__(*error)

    def open(self, store: Store) -> Run:
        """Take the folder, or refuse if it holds anything but a run with the same store and settings."""
        with self._transferring():
            folder, publish = self._locks.enter_context(for_writing(self._asked.out, [RUN_FILE]))
        self._publish = partial(publish, checkpoints.MODEL)
        if self._is_remote:
            remove_unfinished_uploads(folder)
        init_shape = self._init_shape(folder, store)
        settings, info = _settings_and_info(self._asked, store, folder, init_shape)

        check_destination(folder, info, self._asked.epochs)  # before the lock, which puts a file into the folder
        self._locks.enter_context(sole_writer(folder))
        check_destination(folder, info, self._asked.epochs)  # again, now that nobody else can write

        steps_done = _step_to_resume(folder)
        run = Run(
            settings=settings,
            info=info,
            folder=folder,
            steps_done=steps_done,
            record=checkpoints.record_of(folder, steps_done),
            is_repeated=(folder / RUN_FILE).is_file(),
            documents_of_best=_documents_of_best(folder),
        )
        self._announce(run, self._ranks.world_size)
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
            self._publish()
        if not self._is_remote:
            return run
        self.uploader = Uploader(run.folder, self._publish)
        self._locks.callback(self.uploader.close)
        return replace(run, folder=self.uploader.folder)

    def _transferring(self) -> AbstractContextManager[None]:
        return self._ranks.progress.transferring() if self._is_remote else nullcontext()

    def take_starting_drafter(self, store: Store) -> Drafter | None:
        """Return the drafter that `--init` names, if any, and keep no hold on its memory.

        The leader has loaded it already, for its shape. The other ranks load it here.
        """
        drafter = self._starting_drafter
        self._starting_drafter = None
        if drafter is None:
            return starting_drafter(self._asked, store)
        return drafter

    def _init_shape(self, folder: Path, store: Store) -> DrafterConfig | None:
        """Return the shape of `--init`, or None without that flag."""
        if checkpoints.steps_of(folder) and (folder / RUN_FILE).is_file():
            # A resumed run has its own weights and has recorded the shape, so the drafter itself may be gone.
            saved = read_run(folder)
            require_same(saved.settings, {"init": self._asked.init}, folder, "--out")
            return saved.start

        self._starting_drafter = starting_drafter(self._asked, store)
        if self._starting_drafter is None:
            return None
        return self._starting_drafter.config

    def _announce(self, run: Run, world_size: int) -> None:
        if run.is_finished:
            note(f"{self._asked.out} is already finished")
        elif run.steps_done:
            note(f"resuming {self._asked.out} after step {run.steps_done}")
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
            checkpoints.amend_record(folder, step, {choosing.DOCUMENTS: _documents_last_validated(folder)})


def _settings_and_info(
    asked: TrainSettings, store: Store, folder: Path, init_shape: DrafterConfig | None
) -> tuple[ResolvedSettings, RunInfo]:
    """Fill in the defaults, and describe the run as `run.json` will."""
    if (folder / RUN_FILE).is_file():
        # A run keeps the documents and the loss that it began with, even if the store has grown or a default changed.
        saved = read_run(folder)
        if saved.store_id in store.ids:  # another store is refused later, in words that name the run
            store = store.as_of(saved.store_id)
        if asked.vocab_correction is None:
            asked = asked.model_copy(update={"vocab_correction": saved.settings["vocab_correction"]})

    settings = resolve(asked, store, init_shape)
    note_raised_train_vocab(settings, store)
    manifest = store.manifest
    info = RunInfo(
        store_id=manifest.id,
        target=manifest.target,
        drafter=drafter_config(settings, manifest.target),
        settings=settings.result_settings(),
        start=init_shape,
        data=DataInfo.from_manifest(manifest),
    )
    return settings, info


def note_raised_train_vocab(settings: ResolvedSettings, store: Store) -> None:
    """Tell the user if the sample of the head has to be larger than `--train-vocab`."""
    vocab_size = store.manifest.target.vocab_size
    size = sample_size(settings, vocab_size) or vocab_size  # a size of 0 stands for the whole head
    if settings.vocab_correction and settings.train_vocab < size:
        note(f"--train-vocab {settings.train_vocab} has too little room for a row's labels, so {size} tokens are used")
