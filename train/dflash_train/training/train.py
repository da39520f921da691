"""`dflash-train run`, from top to bottom: start the ranks, open the run, build the trainer, and take the steps.

Every rank runs this same code, and must reach each collective in the same order as the others. The leader, rank 0,
alone writes files and prints. `resume.py` says what a run that was stopped gets back.
"""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from dflash_shared.devices import enough_memory
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note, progress
from dflash_train.data.batches import Batches, PackedRow
from dflash_train.data.prefetch import Fetched, prefetch
from dflash_train.drafter.flops import row_flops
from dflash_train.runtime.exchange_errors import exchanging
from dflash_train.runtime.launch import launch
from dflash_train.runtime.ranks import Ranks
from dflash_train.runtime.signals import stop_requests
from dflash_train.settings import TrainSettings
from dflash_train.training.account import account
from dflash_train.training.memory import memory_cure, require_memory
from dflash_train.training.metrics import open_metrics
from dflash_train.training.opening import Run, RunOpener
from dflash_train.training.resolve import rows_per_step
from dflash_train.training.resume import restore_trainer
from dflash_train.training.saving import Saver
from dflash_train.training.schedules import is_checkpoint_step
from dflash_train.training.step import Trainer
from dflash_train.training.trackers import require_trackers
from dflash_train.training.uploading import Uploader
from dflash_train.training.validation import Validation


@dataclass(frozen=True)
class Outcome:
    """How far a run got."""

    step: int  # of the latest checkpoint
    signal: int = 0  # the signal that stopped the run early, or 0 if it is finished


def train(asked: TrainSettings, store_id: str = "") -> Outcome | None:
    """Train to the last step, from the latest checkpoint if there is one. Under torchrun, only rank 0 gets a result.

    store_id: train on the store as it was when it had this id, without what was appended later.
    """
    require_trackers(asked)

    def rows_in_a_step() -> int:
        return rows_per_step(asked, open_store(asked.store).manifest.target)

    return launch(asked, rows_in_a_step, partial(_train_on_rank, asked, store_id))


def _train_on_rank(asked: TrainSettings, store_id: str, ranks: Ranks, device: torch.device) -> Outcome:
    store = open_store(asked.store).as_of(store_id)  # only a sweep gives an id; without one this is the whole store
    # `exchanging` is inside `enough_memory`, so that NCCL's own lack of memory keeps its message.
    with enough_memory(memory_cure(asked)), exchanging(), RunOpener(asked, ranks) as opener:
        run = ranks.by_leader(lambda: opener.open(store))
        if run.is_finished:
            return Outcome(run.steps_done)

        store = store.as_of(run.info.store_id)  # a run keeps the documents that it began with
        if asked.cache_dir:
            store.use_cache(asked.cache_dir, int(asked.cache_gb * 1e9))
        ranks.by_leader(lambda: _check_account(asked, store, run, device, ranks.world_size))

        if run.steps_done:
            trainer = Trainer(store, run.settings, device, ranks)
            restore_trainer(trainer, run.folder, run.steps_done)
        else:
            trainer = Trainer(store, run.settings, device, ranks, opener.take_starting_drafter(store))

        begun = ranks.by_leader(lambda: opener.begin(run))
        return _take_steps(trainer, store, begun, opener.uploader)


def _take_steps(trainer: Trainer, store: Store, run: Run, uploader: Uploader | None) -> Outcome:
    """The training loop. It ends after the last step, or after the step in which a signal arrives."""
    batches = _remaining_batches(trainer, store, run)
    with (
        open_metrics(trainer, store, run) as metrics,
        _progress_bar(run, trainer.ranks) as advance,
        stop_requests(trainer.ranks.progress.ask_to_stop) as stop,
        closing(batches),
        Saver(trainer, run.folder, uploader) as saver,  # leaving it waits for the last write and upload
    ):
        validation = Validation(trainer, store, run, saver, metrics)
        validation.run_if_pending()  # the command before may have ended between a save and its validation
        metrics.restart_clock_if_logged()
        for batch in batches:
            step = batch.step
            result = trainer.step(step, batch.value)
            metrics.add(result, batch)
            saver.raise_if_failed()

            if validation.is_due(step) and not result.is_skipped:
                validation.schedule(step)  # which holds the step's line of metrics back for the scores
            else:
                metrics.log_if_due(step)

            if not result.is_skipped:  # or else the weights may be to blame, and must not be saved
                stop_signal = stop.agreed_by(trainer.ranks)  # every rank must stop at the same step
                if is_checkpoint_step(step, run.settings) or validation.is_pending or stop_signal:
                    saver.save(step, metrics.checkpoint_fields() | validation.checkpoint_fields())
                if stop_signal and (step < run.settings.steps or validation.is_pending):
                    return Outcome(step, stop_signal)
                validation.run_if_pending()

            metrics.restart_clock_if_logged()
            advance(1, f"loss {result.loss:.3f}  {validation.remark}")
    return Outcome(run.settings.steps)


def _check_account(asked: TrainSettings, store: Store, run: Run, device: torch.device, world_size: int) -> None:
    """Print what the run will cost, or refuse it if it cannot fit."""
    cost = account(store, run.settings, device, world_size)
    require_memory(cost.peak_memory_bytes, asked, device)
    note(str(cost))


def _remaining_batches(trainer: Trainer, store: Store, run: Run) -> Generator[Fetched[list[PackedRow]]]:
    """Return this rank's rows for each step that is left. A thread reads them ahead."""
    count_flops = partial(row_flops, config=run.info.drafter)
    batches = Batches(store, run.settings, trainer.ranks, trainer.device, count_flops)
    steps = range(run.steps_done + 1, run.settings.steps + 1)
    return prefetch(batches, steps, run.settings.prefetch)


def _progress_bar(run: Run, ranks: Ranks) -> AbstractContextManager[Callable[..., None]]:
    if ranks.is_leader:
        return progress("train", run.settings.steps, "steps", run.steps_done)
    return nullcontext(lambda *_: None)
