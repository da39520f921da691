"""`dflash-train run`, top to bottom: resolve, resume, then step, log, validate and save."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dflash_shared.devices import enough_memory
from dflash_shared.drafters import RUN_FILE
from dflash_shared.files import sole_writer, write_atomically
from dflash_shared.remote import for_writing
from dflash_shared.settings import require_same
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note, progress
from dflash_train import checkpoints, run_folder, saving
from dflash_train.batches import Batches
from dflash_train.config import DrafterConfig
from dflash_train.group import Group
from dflash_train.launch import launch
from dflash_train.metrics import Metrics
from dflash_train.model import Drafter
from dflash_train.prefetch import prefetch
from dflash_train.replay import replay, replayable
from dflash_train.resolve import drafter_config, resolve, rows_per_step
from dflash_train.scores import Scores, summarise
from dflash_train.settings import ResolvedSettings, TrainSettings
from dflash_train.signals import stop_requests
from dflash_train.step import Trainer
from dflash_train.trackers import require_trackers, tracking
from dflash_train.warm_start import starting_drafter


@dataclass(frozen=True)
class Outcome:
    step: int  # of the latest checkpoint
    signal: int = 0  # that stopped the run before its end


@dataclass(frozen=True)
class _Job:
    settings: ResolvedSettings
    info: run_folder.RunInfo
    run: Path  # the leader's folder, which is a temporary one for a run on S3
    done: int


def train(asked: TrainSettings, store_id: str = "") -> Outcome | None:
    """Train to the last step, from the latest checkpoint if there is one. None in a torchrun's other processes.

    store_id: leaves out what was appended to the store since.
    """
    require_trackers(asked)
    work = partial(_work, asked, store_id)
    return launch(asked, lambda: rows_per_step(asked, open_store(asked.store).manifest.target), work)


def _work(asked: TrainSettings, store_id: str, group: Group, device: torch.device) -> Outcome:
    store = open_store(asked.store).as_of(store_id)
    with ExitStack() as held, enough_memory("lower --prefetch, add --fsdp, or start anew with a lower --max-anchors"):
        publishers: list[Callable[[str], None]] = []
        starts: list[Drafter | None] = []

        def take_folder() -> _Job:
            run, publish = held.enter_context(for_writing(asked.out, [RUN_FILE]))
            publishers.append(publish)
            if checkpoints.steps_of(run) and (run / RUN_FILE).is_file():  # --init may be gone by now
                return _plan(asked, store, run, _shape_to_resume(asked, run), group, held)
            starts.append(starting_drafter(asked, store))
            return _plan(asked, store, run, starts[0].config if starts[0] else None, group, held)

        job = group.by_leader(take_folder)
        if job.done == job.settings.steps:
            return Outcome(job.done)
        store = store.as_of(job.info.store_id)
        if asked.cache_dir:
            store.use_cache(asked.cache_dir, int(asked.cache_gb * 1e9))
        start = None if job.done else starts[0] if starts else starting_drafter(asked, store)
        trainer = Trainer(store, job.settings, device, group, start)
        del start, starts[:]
        if job.done:
            saving.restore(trainer, job.run, job.done)
        group.by_leader(lambda: run_folder.write_run(job.run, job.info, job.settings))
        return _loop(trainer, store, job, partial(group.by_leader, lambda: publishers[0](checkpoints.MODEL)))


def _shape_to_resume(asked: TrainSettings, run: Path) -> DrafterConfig | None:
    saved = run_folder.read_run(run)
    require_same(saved.settings, {"init": asked.init}, run, "--out")
    return saved.start


def _plan(
    asked: TrainSettings, store: Store, run: Path, start: DrafterConfig | None, group: Group, held: ExitStack
) -> _Job:
    if (run / RUN_FILE).is_file():  # a run keeps the documents that it started with
        store = store.as_of(run_folder.read_run(run).store_id)
    settings, manifest = resolve(asked, store, start), store.manifest
    info = run_folder.RunInfo(
        store_id=manifest.id,
        target=manifest.target,
        drafter=drafter_config(settings, manifest.target),
        settings=settings.binding(),
        start=start,
        data=run_folder.DataInfo.of(manifest),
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
    if settings.rows_per_step % group.size:
        note(
            f"warning: some of the {group.size} workers have no row in a round; make --rows-per-step a multiple of that"
        )
    return _Job(settings, info, run, done)


def _loop(trainer: Trainer, store: Store, job: _Job, publish: Callable[[], None]) -> Outcome:
    settings, run, group = job.settings, job.run, trainer.group
    validation = replayable(store, "val", settings.eval_documents) if settings.eval_every else []
    best = group.by_leader(lambda: checkpoints.best_of(run) or (0.0, 0))[0]
    load, steps = Batches(store, settings, group, trainer.device), range(job.done + 1, settings.steps + 1)
    with ExitStack() as stack:
        metrics = Metrics(settings, checkpoints.record_of(run, job.done).get("interval"))
        if group.leads:
            metrics.write_to(
                run / run_folder.METRICS_FILE, job.done, stack.enter_context(tracking(settings, run, job.done))
            )
        advance = stack.enter_context(progress("train", settings.steps, "steps", job.done)) if group.leads else None
        publish()
        stop, accepted = stack.enter_context(stop_requests()), ""
        for fetched in stack.enter_context(closing(prefetch(load, steps, settings.prefetch))):
            step, last = fetched.step, fetched.step == settings.steps
            result = trainer.step(step, fetched.value)
            metrics.add(result, fetched)
            scores: dict[str, Any] = {}
            save = last or step % settings.checkpoint_every == 0
            validate = bool(validation) and (last or step % settings.eval_every == 0)
            if validate or save or step == 1 or step % settings.log_every == 0:
                line = metrics.summary(step)
                if validate:
                    scores = _validate(trainer, store, validation, run, step)
                    length = scores["val_acceptance_length"]
                    save, best, accepted = save or length > best, max(best, length), f"  acceptance {length:.2f}"
                metrics.write(line | scores)
            # All must stop at the same step, whichever of them got the signal.
            signals = group.total(torch.tensor([stop.signal, bool(stop.signal)])).tolist()
            if save or signals[0]:
                saving.save(trainer, run, step, scores | metrics.unwritten())
                publish()
            if signals[0] and not last:
                return Outcome(step, stop.signal or signals[0] // signals[1])
            metrics.restart_if_written()
            if advance:
                advance(1, f"loss {result.loss:.3f}{accepted}")
    return Outcome(settings.steps)


def _validate(trainer: Trainer, store: Store, members: list[tuple[str, int]], run: Path, step: int) -> dict[str, Any]:
    drafter = trainer.plain_drafter()

    def measure() -> dict[str, Any]:
        assert drafter is not None
        scores = Scores(step=step, documents=replay(drafter, store, members, trainer.embedding, trainer.head))
        write_atomically(run / run_folder.VALIDATION_FILE, scores.model_dump_json())
        found = summarise(scores.documents)
        return {"val_acceptance_length": found["acceptance_length"], "val_loss": found["loss"]}

    return trainer.group.by_leader(measure)
