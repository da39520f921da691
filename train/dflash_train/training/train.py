"""`dflash-train run`, from top to bottom: start the ranks, open the run, build the trainer, and run the training loop.

Every rank runs this same code, and must reach each collective in the same order as the others. Only rank 0 writes
files and prints. A worker that is restarted begins here again, and resumes like any repeated command.

A step is saved before it is validated, and its scores then go to a file of their own beside the checkpoint. So a resume
that finds none runs the validation first, and ends up with the same results as an unbroken run.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dflash_shared.devices import enough_memory
from dflash_shared.storage.location import Location
from dflash_shared.storage.s3_mirror import Publish
from dflash_shared.store.reader import Store, open_planned, open_store, use_cache
from dflash_shared.terminal import note, progress
from dflash_train.data.batches import Batches, SequenceOrder, prefetch
from dflash_train.data.selection import Selection, open_stores, pinned_to
from dflash_train.drafter.finite import NotFinite
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.evaluation.replay import replay
from dflash_train.evaluation.scores import Scores, summarise
from dflash_train.run.checkpoints import DOCUMENTS, INTERVAL, LOSS, SCORE, best_step, record_of, write_scores
from dflash_train.run.continuing import with_earlier_stores
from dflash_train.run.folder import VALIDATION_FILE, write_record
from dflash_train.runtime.devices import planned_device, worker_count
from dflash_train.runtime.launch import launch
from dflash_train.runtime.ranks import Ranks
from dflash_train.runtime.signals import stop_requests
from dflash_train.schedules import is_checkpoint_step
from dflash_train.settings import TrainSettings, defaults_for
from dflash_train.training.estimate import MEMORY_FIX, check_estimate, estimate
from dflash_train.training.metrics import Metrics, require_trackers
from dflash_train.training.opening import Origin, Run, RunOpener, starting_drafter
from dflash_train.training.parallel import require_float8
from dflash_train.training.saving import Saver, restore
from dflash_train.training.step import Trainer, diverged
from dflash_train.training.subspace import restrict_fc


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
        return asked.rows_per_step or defaults_for(open_store(asked.store).manifest.target.width)["rows_per_step"]

    return launch(asked, rows_per_step, partial(_train_on_rank, asked, store_ids), in_child=in_child)


def _train_on_rank(asked: TrainSettings, store_ids: Sequence[str], ranks: Ranks, device: torch.device) -> Outcome:
    if asked.precision == "float8":
        require_float8(device)
    asked = ranks.on_rank_0(lambda: _at_present_commits(with_earlier_stores(asked)))
    stores = open_stores(asked, store_ids)
    with enough_memory(MEMORY_FIX), ExitStack() as held:
        opener = RunOpener(held)
        run = ranks.on_rank_0(lambda: opener.open(asked, stores, ranks.world_size))
        if run.is_finished:
            return Outcome(run.steps_done)

        settings = run.settings
        stores = pinned_to(stores, run.info.store_ids)  # a run keeps the documents that it began with
        order = opener.order or SequenceOrder(Selection(stores, settings, run.constraints), settings)
        store = order.selection.stores[0]
        use_cache(order.selection.stores, asked.cache_dir, int(asked.cache_gb * 1e9))
        cost = ranks.on_rank_0(lambda: check_estimate(settings, order, device, ranks.world_size))

        # Rank 0 has loaded the drafter of `--init` already, for its shape. The other ranks load it here.
        start = opener.origin.drafter
        if settings.init and not (start or run.restored_from):
            start = starting_drafter(settings, store).drafter
        trainer = Trainer(store, settings, device, ranks, start)
        start = opener.origin.drafter = None  # frees its weights
        if run.restored_from:
            restore(trainer, run.restored_from, run.steps_done)

        ranks.on_rank_0(lambda: opener.begin(run))
        metrics = Metrics(trainer, order, run, cost["flops_per_block"], held)
        return _training_loop(trainer, Batches(store, settings, ranks, device, order), run, metrics, opener.publish)


def _at_present_commits(asked: TrainSettings) -> TrainSettings:
    """Name the commit of each store on the Hub, so that all ranks and the run's files have the same."""
    store, *added = (Location.of_store(path).path for path in (asked.store, *(asked.add_store or ())))
    return asked.model_copy(update={"store": store} | ({"add_store": added} if added else {}))


def _training_loop(trainer: Trainer, load: Batches, run: Run, metrics: Metrics, publish: Publish) -> Outcome:
    """Train until the last step, or until the end of the step in which a signal arrives."""
    settings, ranks, stores = run.settings, trainer.ranks, load.order.selection.stores
    bar = progress("train", settings.steps, "steps", run.steps_done)
    with (
        bar if ranks.is_main else nullcontext(lambda *_: None) as advance,
        stop_requests() as stop,
        closing(prefetch(load, range(run.steps_done + 1, settings.steps + 1), settings.prefetch)) as batches,
        Saver(trainer, run.folder, publish) as saver,  # leaving it waits for the last write and upload
        ranks.naming_lost_rank(),  # innermost, so that rank 0 does not look lost while it finishes its writes
    ):
        validation = Validation(trainer, stores[0], run, saver, metrics)
        if run.line_to_validate:  # the last attempt ended between a checkpoint and its validation
            validation.run(run.steps_done)
        metrics.restart_clock_if_logged()

        for batch in batches:
            step = batch.step
            with saver.discarding_on_divergence(step):
                result = trainer.step(step, batch.value)
            if step == settings.steps:  # zero `fc` in the directions that a low-bit codec dropped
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


class Validation:
    """The acceptance length on held-out documents. Every rank makes one, calls `run` alike, and replays a share."""

    def __init__(self, trainer: Trainer, store: Store, run: Run, saver: Saver, metrics: Metrics) -> None:
        self._trainer = trainer
        self._store = store
        self._folder = run.folder
        self._documents = run.val_documents
        self._saver = saver
        self._metrics = metrics
        self.summary = ""  # the latest result, for the progress bar
        # The command before may have died in a validation, before S3 had the checkpoint that would show it. So a
        # repeated command waits for the upload, but only until it has seen one validation succeed.
        self._waits_for_upload = run.is_repeated

        if trainer.ranks.is_main and self._documents:
            best = best_step(run.folder)
            documents_before = record_of(run.folder, best).get(DOCUMENTS) if best else None
            if documents_before not in (None, len(self._documents)):
                note(
                    f"validation now has {len(self._documents)} documents and had {documents_before}, so the best "
                    "checkpoint is chosen anew; the best so far is kept too"
                )
            if run.line_to_validate:
                note(f"validating step {run.steps_done} first; if that crashes, lower --eval-documents")

    def run(self, step: int) -> None:
        """Score the weights that were just saved, log the step's line with the scores, and write those."""
        scores: dict[str, Any] = {DOCUMENTS: len(self._documents)}
        if self._documents:  # a resume may have turned validation off
            self._saver.wait(for_upload=self._waits_for_upload)
            with self._saver.discarding_on_divergence(step):
                scores |= self._score(step)
            self._waits_for_upload = False
        # The line comes first, since a resume logs it again only if the scores are absent.
        self._metrics.log_validated({key: scores[key] for key in (SCORE, LOSS) if key in scores})
        self._saver.in_background(partial(write_scores, self._folder, step, scores))
        self._saver.prune()

    def _score(self, step: int) -> dict[str, Any]:
        trainer = self._trainer

        def advance(_documents: int) -> None:
            trainer.ranks.watchdog.reset()  # or a long validation would time out

        try:
            trainer.ranks.expect_slow("validating")
            # A copy that is neither sharded nor compiled, so that each rank can replay at its own pace.
            drafter = DRAFTERS[trainer.settings.drafter].from_weights(trainer.drafter.config, trainer.weights())
            documents = trainer.ranks.share_out(
                self._documents,
                lambda share: replay(drafter, self._store, share, trainer.embedding, trainer.lm_head, advance=advance),
            )
        except NotFinite:
            raise diverged(step, "the validation's outputs are not finite") from None

        scores = Scores(step=step, documents=documents)
        self._saver.in_background(partial(write_record, Location(self._folder), VALIDATION_FILE, scores))
        summary = summarise(documents)
        self.summary = f"acceptance {summary['acceptance_length']:.2f}"
        return {SCORE: summary["acceptance_length"], LOSS: summary["loss"], INTERVAL: summary["interval"]}


def dry_run(asked: TrainSettings) -> dict[str, Any]:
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
    return estimate(stores[0], settings, device, workers, order)
