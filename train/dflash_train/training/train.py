"""`dflash-train run`, from top to bottom: start the ranks, open the run, build the trainer, and run the training loop.

Every rank runs this same code, and must reach each collective in the same order as the others. Only rank 0 writes
files and prints. A worker that is restarted begins here again, and resumes like any repeated command.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from dflash_shared.devices import enough_memory
from dflash_shared.store.reader import open_planned, open_store, use_cache
from dflash_shared.terminal import note, progress
from dflash_train.data.batches import Batches, prefetch
from dflash_train.data.packing import SequenceOrder
from dflash_train.data.selection import Selection, open_stores, pinned_to
from dflash_train.drafter.kinds import sequence_flops
from dflash_train.optim.schedules import is_checkpoint_step
from dflash_train.run.continuing import with_earlier_stores
from dflash_train.run.resolve import defaults_for
from dflash_train.run.uploads import Uploader
from dflash_train.runtime.launch import launch
from dflash_train.runtime.placement import planned_device, worker_count
from dflash_train.runtime.ranks import Ranks
from dflash_train.runtime.signals import stop_requests
from dflash_train.settings import ResolvedSettings, TrainSettings
from dflash_train.training.estimate import Estimate, estimate
from dflash_train.training.hardware import out_of_memory_fix, require_memory
from dflash_train.training.metrics import open_metrics, require_trackers
from dflash_train.training.opening import Origin, Run, RunOpener, note_raised_train_vocab
from dflash_train.training.parallel import require_float8
from dflash_train.training.saving import Saver, restore
from dflash_train.training.step import Trainer
from dflash_train.training.subspace import restrict_fc
from dflash_train.training.validation import Validation


@dataclass(frozen=True)
class Outcome:
    """How far a run got."""

    step: int  # of the latest checkpoint
    signal: int = 0  # the signal that stopped the run early, or 0 if it is finished


def train(asked: TrainSettings, store_ids: Sequence[str] = (), *, in_child: bool = False) -> Outcome | None:
    """Train to the last step, from the latest checkpoint if there is one. Under torchrun, only rank 0 gets a result.

    store_ids: train on each store as it was when it had its id here, without what was appended later.
    in_child: never train in this process, which a timeout would end.
    """
    require_trackers(asked)

    def rows_per_step() -> int:  # which decides how many workers are started
        return asked.rows_per_step or defaults_for(open_store(asked.store).manifest.target)["rows_per_step"]

    return launch(asked, rows_per_step, partial(_train_on_rank, asked, store_ids), in_child=in_child)


def _train_on_rank(asked: TrainSettings, store_ids: Sequence[str], ranks: Ranks, device: torch.device) -> Outcome:
    if asked.precision == "float8":
        require_float8(device)
    asked = ranks.on_rank_0(partial(with_earlier_stores, asked))
    stores = open_stores(asked, store_ids)
    with enough_memory(out_of_memory_fix(asked)), ExitStack() as held:
        opener = RunOpener(asked, ranks, held)
        run = ranks.on_rank_0(lambda: opener.open(stores))
        if run.is_finished:
            return Outcome(run.steps_done)

        settings = run.settings
        stores = pinned_to(stores, run.info.store_ids)  # a run keeps the documents that it began with
        order = opener.order or SequenceOrder(Selection(stores, settings, run.constraints), settings)
        store = order.selection.stores[0]
        if asked.cache_dir:
            use_cache(order.selection.stores, asked.cache_dir, int(asked.cache_gb * 1e9))
        ranks.on_rank_0(lambda: _check_estimate(asked, settings, order, device, ranks.world_size))

        if run.restored_from:
            trainer = Trainer(store, settings, device, ranks)
            restore(trainer, run.restored_from, run.steps_done)
        else:
            trainer = Trainer(store, settings, device, ranks, opener.take_init_drafter(settings, store))

        ranks.on_rank_0(lambda: opener.begin(run))
        batches = Batches(store, settings, ranks, device, partial(sequence_flops, config=run.info.drafter), order)
        return _training_loop(trainer, batches, run, opener.uploader)


def _training_loop(trainer: Trainer, load: Batches, run: Run, uploader: Uploader | None) -> Outcome:
    """Train until the last step, or until the end of the step in which a signal arrives."""
    settings, ranks, stores = run.settings, trainer.ranks, load.order.selection.stores
    bar = progress("train", settings.steps, "steps", run.steps_done)
    with (
        open_metrics(trainer, load.order, run) as metrics,
        bar if ranks.is_main else nullcontext(lambda *_: None) as advance,
        stop_requests() as stop,
        closing(prefetch(load, range(run.steps_done + 1, settings.steps + 1), settings.prefetch)) as batches,
        Saver(trainer, run.folder, uploader) as saver,  # leaving it waits for the last write and upload
        ranks.naming_lost_rank(),  # innermost, so that rank 0 does not look lost while it finishes its writes
    ):
        validation = Validation(trainer, stores[0], run, saver, metrics)
        if run.line_to_validate:  # the command before ended between a save and its validation
            validation.run(run.steps_done)
        metrics.restart_clock_if_logged()

        for batch in batches:
            step = batch.step
            with saver.discarding_on_divergence(step):
                result = trainer.step(step, batch.value)
            if step == settings.steps:
                restrict_fc(trainer, stores, run.info)
            metrics.record(result, batch)
            saver.raise_if_failed()

            stop_signal = stop.agreed_by(ranks)  # every rank must stop at the same step
            if is_checkpoint_step(step, settings) or run.validates(step) or stop_signal:
                saver.save(step, metrics.checkpoint_fields())
            if stop_signal and (step < settings.steps or run.validates(step)):
                return Outcome(step, stop_signal)
            if run.validates(step):
                validation.run(step)

            metrics.restart_clock_if_logged()
            advance(1, f"loss {result.loss:.3f}  {validation.summary}")
    return Outcome(settings.steps)


def _check_estimate(
    asked: TrainSettings, settings: ResolvedSettings, order: SequenceOrder, device: torch.device, workers: int
) -> None:
    """Print what the run will cost, or refuse it if it cannot fit."""
    cost = estimate(order.selection.stores[0], settings, device, workers, order)
    require_memory(cost.peak_memory_bytes, asked, device)
    note(str(cost))


def dry_run(asked: TrainSettings) -> Estimate:
    """Check the settings as a new run would, and estimate its cost.

    Nothing is written, the stores need only be planned, and `--device cuda` needs no GPU.
    """
    require_trackers(asked)
    asked = with_earlier_stores(asked)
    stores = open_stores(asked, opener=open_planned)
    with ExitStack() as held:
        settings, order = Origin.open(asked, stores[0], held).resolve(asked, stores)
    workers = worker_count(asked, lambda: settings.rows_per_step)
    device = planned_device(asked, workers)
    if asked.precision == "float8":
        require_float8(device)
    note_raised_train_vocab(settings, stores[0])
    return estimate(stores[0], settings, device, workers, order)
