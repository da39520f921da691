"""`dflash-train run`, from top to bottom: start the ranks, open the run, build the trainer, and take the steps.

Every rank runs this same code, and must reach each collective in the same order as the others. The leader, rank 0,
alone writes files and prints. `resume.py` says what a run that was stopped gets back.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from dflash_shared.devices import enough_memory
from dflash_shared.store.reader import open_store, use_cache
from dflash_shared.terminal import note, progress
from dflash_train.data.batches import Batches
from dflash_train.data.prefetch import prefetch
from dflash_train.data.selection import Selection
from dflash_train.data.stores import as_they_were, open_stores
from dflash_train.drafter.flops import row_flops
from dflash_train.runtime.exchange_errors import exchanging
from dflash_train.runtime.launch import launch
from dflash_train.runtime.ranks import Ranks
from dflash_train.runtime.signals import stop_requests
from dflash_train.settings import TrainSettings
from dflash_train.training.account import account
from dflash_train.training.continuing import with_earlier_stores
from dflash_train.training.float8 import require_float8
from dflash_train.training.memory import memory_cure, require_memory
from dflash_train.training.metrics import open_metrics
from dflash_train.training.opening import Run, RunOpener
from dflash_train.training.resolve import rows_per_step
from dflash_train.training.resume import restore_trainer
from dflash_train.training.saving import Saver
from dflash_train.training.schedules import is_checkpoint_step
from dflash_train.training.step import Trainer
from dflash_train.training.subspace import restrict_fc
from dflash_train.training.trackers import require_trackers
from dflash_train.training.uploading import Uploader
from dflash_train.training.validation import Validation


@dataclass(frozen=True)
class Outcome:
    """How far a run got."""

    step: int  # of the latest checkpoint
    signal: int = 0  # the signal that stopped the run early, or 0 if it is finished


def train(asked: TrainSettings, store_ids: Sequence[str] = (), *, in_child: bool = False) -> Outcome | None:
    """Train to the last step, from the latest checkpoint if there is one. Under torchrun, only rank 0 gets a result.

    store_ids: train on each store as it was when it had its id here, without what was appended later.
    in_child: never train in this process, which a stall would end.
    """
    require_trackers(asked)

    def rows_in_a_step() -> int:
        return rows_per_step(asked, open_store(asked.store).manifest.target)

    return launch(asked, rows_in_a_step, partial(_train_on_rank, asked, store_ids), in_child=in_child)


def _train_on_rank(asked: TrainSettings, store_ids: Sequence[str], ranks: Ranks, device: torch.device) -> Outcome:
    if asked.precision == "float8":
        require_float8(device)
    with exchanging():
        asked = ranks.by_leader(partial(with_earlier_stores, asked))
    stores = open_stores(asked, store_ids)  # only a sweep gives ids; without them these are the whole stores
    # `exchanging` is inside `enough_memory`, so that NCCL's own lack of memory keeps its message.
    with enough_memory(memory_cure(asked)), exchanging(), RunOpener(asked, ranks) as opener:
        run = ranks.by_leader(lambda: opener.open(stores))
        if run.is_finished:
            return Outcome(run.steps_done)

        stores = as_they_were(stores, run.info.store_ids)  # a run keeps the documents it began with
        selection = opener.selection or Selection(stores, run.settings, run.constraints)
        store = selection.stores[0]
        if asked.cache_dir:
            use_cache(selection.stores, asked.cache_dir, int(asked.cache_gb * 1e9))
        ranks.by_leader(lambda: _check_account(asked, selection, run, device, ranks.world_size))

        if run.restored_from:
            trainer = Trainer(store, run.settings, device, ranks)
            restore_trainer(trainer, run.restored_from, run.steps_done)
        else:
            trainer = Trainer(store, run.settings, device, ranks, opener.take_starting_drafter(run, store))

        begun = ranks.by_leader(lambda: opener.begin(run))
        count_flops = partial(row_flops, config=run.info.drafter)
        batches = Batches(store, run.settings, ranks, device, count_flops, selection)
        return _take_steps(trainer, batches, begun, opener.uploader)


def _take_steps(trainer: Trainer, all_batches: Batches, run: Run, uploader: Uploader | None) -> Outcome:
    """The training loop. It ends after the last step, or after the step in which a signal arrives."""
    stores = all_batches.selection.stores
    steps = range(run.steps_done + 1, run.settings.steps + 1)
    batches = prefetch(all_batches, steps, run.settings.prefetch)  # threads read them ahead
    with (
        open_metrics(trainer, all_batches.order, run) as metrics,
        _progress_bar(run, trainer.ranks) as advance,
        stop_requests(trainer.ranks.progress.ask_to_stop) as stop,
        closing(batches),
        Saver(trainer, run.folder, uploader) as saver,  # leaving it waits for the last write and upload
    ):
        validation = Validation(trainer, stores[0], run, saver, metrics)
        if run.line_to_validate:  # the command before ended between a save and its validation
            validation.run(run.line_to_validate)
        metrics.restart_clock_if_logged()
        for batch in batches:
            step = batch.step
            with saver.discarding_on_divergence(step):
                result = trainer.step(step, batch.value)
            if step == run.settings.steps:
                restrict_fc(trainer, stores, run.info)
            metrics.add(result, batch)
            saver.raise_if_failed()

            stop_signal = stop.agreed_by(trainer.ranks)  # every rank must stop at the same step
            if validation.is_due(step):
                line = metrics.end_interval(step)
                saver.save(step, validation.checkpoint_fields(line))
                if stop_signal:
                    return Outcome(step, stop_signal)
                validation.run(line)
            else:
                metrics.log_if_due(step)
                if is_checkpoint_step(step, run.settings) or stop_signal:
                    saver.save(step, metrics.checkpoint_fields())
                    saver.remove_old()
                if stop_signal and step < run.settings.steps:
                    return Outcome(step, stop_signal)

            metrics.restart_clock_if_logged()
            advance(1, f"loss {result.loss:.3f}  {validation.remark}")
    return Outcome(run.settings.steps)


def _check_account(asked: TrainSettings, selection: Selection, run: Run, device: torch.device, world_size: int) -> None:
    """Print what the run will cost, or refuse it if it cannot fit."""
    cost = account(selection.stores[0], run.settings, device, world_size, selection)
    require_memory(cost.peak_memory_bytes, asked, device)
    note(str(cost))


def _progress_bar(run: Run, ranks: Ranks) -> AbstractContextManager[Callable[..., None]]:
    if ranks.is_leader:
        return progress("train", run.settings.steps, "steps", run.steps_done)
    return nullcontext(lambda *_: None)
