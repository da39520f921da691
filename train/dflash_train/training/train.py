"""`dflash-train run`, top to bottom: resolve, resume, then step, log, validate and save."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from dflash_shared.devices import enough_memory
from dflash_shared.drafter_files import RUN_FILE
from dflash_shared.settings import require_same
from dflash_shared.storage.local import sole_writer
from dflash_shared.storage.s3_mirror import for_writing
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note, progress
from dflash_train.data.batches import Batches
from dflash_train.data.packing import RowOrder
from dflash_train.data.prefetch import prefetch
from dflash_train.data.vocabulary import sample_size
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.flops import row_flops
from dflash_train.drafter.model import Drafter
from dflash_train.formats import checkpoints, run_folder
from dflash_train.runtime.exchange_errors import exchanging
from dflash_train.runtime.launch import launch, planned_device, worker_count
from dflash_train.runtime.ranks import Ranks
from dflash_train.runtime.signals import stop_requests
from dflash_train.settings import ResolvedSettings, TrainSettings
from dflash_train.training import saving
from dflash_train.training.account import Account, account
from dflash_train.training.metrics import Metrics
from dflash_train.training.resolve import drafter_config, resolve, rows_per_step
from dflash_train.training.saving import Saver
from dflash_train.training.step import Trainer
from dflash_train.training.trackers import require_trackers, tracking
from dflash_train.training.validation import Validation
from dflash_train.training.warm_start import starting_drafter

_MEMORY_CURE = "lower --prefetch, add --fsdp, or start anew with a lower --max-anchors"


@dataclass(frozen=True)
class Outcome:
    step: int  # of the latest checkpoint
    signal: int = 0  # that stopped the run before its end


@dataclass(frozen=True)
class _Job:
    settings: ResolvedSettings
    info: run_folder.RunInfo
    run: Path  # the leader's folder, which is a temporary one for a run on S3
    done: int  # steps that an earlier command took

    def saves(self, step: int) -> bool:
        return step == self.settings.steps or step % self.settings.checkpoint_every == 0

    def logs(self, step: int) -> bool:
        return step == 1 or step % self.settings.log_every == 0 or self.saves(step)


def train(asked: TrainSettings, store_id: str = "") -> Outcome | None:
    """Train to the last step, from the latest checkpoint if there is one. None in a torchrun's other processes.

    store_id: leaves out what was appended to the store since.
    """
    require_trackers(asked)
    work = partial(_work, asked, store_id)
    return launch(asked, lambda: rows_per_step(asked, open_store(asked.store).manifest.target), work)


def planned_account(asked: TrainSettings) -> Account:
    """The account of a new run with these settings. Nothing is written, and `--device cuda` needs no GPU."""
    require_trackers(asked)
    store = open_store(asked.store)
    start = starting_drafter(asked, store)
    settings = resolve(asked, store, start.config if start else None)
    workers = worker_count(asked, lambda: settings.rows_per_step)
    device = planned_device(asked, workers)
    _note_sample_size(settings, store)
    return account(store, settings, device, workers)


def _work(asked: TrainSettings, store_id: str, ranks: Ranks, device: torch.device) -> Outcome:
    store = open_store(asked.store).as_of(store_id)
    # In this order, so that NCCL's own lack of memory keeps its message.
    with enough_memory(_MEMORY_CURE), exchanging(), ExitStack() as held:
        publishers: list[Callable[[str], None]] = []
        starts: list[Drafter | None] = []

        def take_folder() -> _Job:
            run, publish = held.enter_context(for_writing(asked.out, [RUN_FILE]))
            publishers.append(publish)
            if checkpoints.steps_of(run) and (run / RUN_FILE).is_file():  # --init may be gone by now
                return _plan(asked, store, run, _shape_to_resume(asked, run), ranks, held)
            starts.append(starting_drafter(asked, store))
            return _plan(asked, store, run, starts[0].config if starts[0] else None, ranks, held)

        job = ranks.by_leader(take_folder)
        if job.done == job.settings.steps:
            return Outcome(job.done)
        store = store.as_of(job.info.store_id)
        if asked.cache_dir:
            store.use_cache(asked.cache_dir, int(asked.cache_gb * 1e9))
        ranks.by_leader(lambda: note(str(account(store, job.settings, device, ranks.world_size))))
        start = None if job.done else starts[0] if starts else starting_drafter(asked, store)
        trainer = Trainer(store, job.settings, device, ranks, start)
        del start, starts[:]
        if job.done:
            saving.restore(trainer, job.run, job.done)
        ranks.by_leader(lambda: run_folder.write_run(job.run, job.info, job.settings))
        return _loop(trainer, store, job, lambda: publishers[0](checkpoints.MODEL))


def _shape_to_resume(asked: TrainSettings, run: Path) -> DrafterConfig | None:
    saved = run_folder.read_run(run)
    require_same(saved.settings, {"init": asked.init}, run, "--out")
    return saved.start


def _plan(
    asked: TrainSettings, store: Store, run: Path, start: DrafterConfig | None, ranks: Ranks, held: ExitStack
) -> _Job:
    if (run / RUN_FILE).is_file():  # a run keeps the documents and the loss that it started with
        saved = run_folder.read_run(run)
        store = store.as_of(saved.store_id)
        if asked.vocab_correction is None:
            asked = asked.model_copy(update={"vocab_correction": saved.settings["vocab_correction"]})
    settings, manifest = resolve(asked, store, start), store.manifest
    _note_sample_size(settings, store)
    info = run_folder.RunInfo(
        store_id=manifest.id,
        target=manifest.target,
        drafter=drafter_config(settings, manifest.target),
        settings=settings.result_settings(),
        start=start,
        data=run_folder.DataInfo.from_manifest(manifest),
    )
    run_folder.check_destination(run, info, asked.epochs)
    held.enter_context(sole_writer(run))
    run_folder.check_destination(run, info, asked.epochs)  # again, now that nobody else can write
    done = checkpoints.latest_whole(run, weights_only=False)
    checkpoints.set_aside_after(run, done)
    if done:
        note(
            f"{asked.out} is already finished" if done == settings.steps else f"resuming {asked.out} after step {done}"
        )
    if settings.rows_per_step % ranks.world_size:
        note(
            f"warning: some of the {ranks.world_size} workers have no row in a round; "
            "make --rows-per-step a multiple of that"
        )
    return _Job(settings, info, run, done)


def _note_sample_size(settings: ResolvedSettings, store: Store) -> None:
    vocab_size = store.manifest.target.vocab_size
    size = sample_size(settings, vocab_size) or vocab_size
    if settings.vocab_correction and settings.train_vocab < size:
        note(f"--train-vocab {settings.train_vocab} has too little room for a row's labels, so {size} tokens are used")


def _loop(trainer: Trainer, store: Store, job: _Job, publish: Callable[[], None]) -> Outcome:
    """publish: uploads the run, if it is on S3. Only the leader may call it."""
    settings, ranks = job.settings, trainer.ranks
    batches = Batches(store, settings, ranks, trainer.device, partial(row_flops, config=job.info.drafter))
    steps = range(job.done + 1, settings.steps + 1)
    with (
        _metrics(job, trainer, store) as metrics,
        _progress(job, ranks) as advance,
        stop_requests() as stop,
        Saver(trainer, job.run, publish) as saver,  # its end waits for the last write
        closing(prefetch(batches, steps, settings.prefetch)) as fetching,
    ):
        validation = Validation(trainer, store, job.run, saver)
        for fetched in fetching:
            step = fetched.step
            result = trainer.step(step, fetched.value)
            metrics.add(result, fetched)
            saver.raise_if_failed()

            scores: dict[str, float] = {}
            if validation.is_due(step):
                line = metrics.summary(step)  # first, so that its rates leave the validation out
                scores = validation.run(step)
                metrics.write(line | scores)
            elif job.logs(step):
                metrics.write(metrics.summary(step))

            stop_signal = stop.agreed_by(ranks)  # every rank must stop at the same step
            if job.saves(step) or validation.best_step == step or stop_signal:
                saver.save(step, scores | metrics.unwritten())
            if stop_signal and step < settings.steps:
                return Outcome(step, stop_signal)
            metrics.restart_if_written()
            advance(1, f"loss {result.loss:.3f}  {validation.remark}")
    return Outcome(settings.steps)


@contextmanager
def _metrics(job: _Job, trainer: Trainer, store: Store) -> Iterator[Metrics]:
    """Every rank keeps them, and the leader alone writes them."""
    order = RowOrder(store.index("train"), job.settings)
    metrics = Metrics(trainer, order, checkpoints.record_of(job.run, job.done).get("interval"))
    if not trainer.ranks.is_leader:
        yield metrics
        return
    with tracking(job.settings, job.run, job.done) as track:
        metrics.write_to(job.run / run_folder.METRICS_FILE, job.done, track)
        yield metrics


def _progress(job: _Job, ranks: Ranks) -> AbstractContextManager[Callable[..., None]]:
    if ranks.is_leader:
        return progress("train", job.settings.steps, "steps", job.done)
    return nullcontext(lambda *_: None)
