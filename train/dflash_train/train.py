"""`dflash-train run`, top to bottom: resolve, resume, then step, log, validate and save."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from dflash_shared.devices import enough_memory, pick_device
from dflash_shared.files import sole_writer
from dflash_shared.remote import for_writing
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note, progress
from dflash_train import run_folder
from dflash_train.batches import Batches
from dflash_train.evaluate import replay, replayable, summarise
from dflash_train.metrics import Metrics
from dflash_train.prefetch import prefetch
from dflash_train.resolve import drafter_config, resolve
from dflash_train.settings import TrainSettings
from dflash_train.step import Trainer


def train(asked: TrainSettings) -> int:
    """Train to the last step, from the latest checkpoint if there is one. Returns that step."""
    store = open_store(asked.store)
    with for_writing(asked.out) as (run, publish):
        return _train(asked, store, run, partial(publish, run_folder.MODEL))


def _train(asked: TrainSettings, store: Store, run: Path, publish: Callable[[], None]) -> int:
    if (run / run_folder.RUN_FILE).is_file():  # a run keeps the documents that it started with
        store = store.as_of(run_folder.read_run(run).store_id)
    if asked.cache_dir:
        store.use_cache(asked.cache_dir, int(asked.cache_gb * 1e9))
    settings, target = resolve(asked, store), store.manifest.target
    device = pick_device(settings.device)
    info = run_folder.RunInfo(
        store_id=store.manifest.id, target=target, drafter=drafter_config(settings, target), settings=settings.binding()
    )
    run_folder.check_destination(run, info, asked.epochs)
    with sole_writer(run):
        run_folder.check_destination(run, info, asked.epochs)  # again, now that nobody else can write
        done = max(run_folder.checkpoint_steps(run), default=0)
        if done == settings.steps:
            note(f"{asked.out} is already finished")
            return done
        with enough_memory("lower --max-anchors, with a new --out"):
            trainer = Trainer(store, settings, device)
            if done:
                folder = run_folder.checkpoint_folder(run, done)
                trainer.drafter.load_state_dict(run_folder.read_checkpoint(folder / run_folder.MODEL))
                trainer.optimizer.restore(run_folder.read_checkpoint(folder / run_folder.OPTIMIZER))
                note(f"resuming {asked.out} after step {done}")
            run_folder.write_run(run, info, settings)
            publish()
            _loop(trainer, store, run, done, publish)
    return settings.steps


def _loop(trainer: Trainer, store: Store, run: Path, done: int, publish: Callable[[], None]) -> None:
    settings = trainer.settings
    validation = replayable(store, "val", settings.eval_documents) if settings.eval_every else []
    metrics = Metrics(run / run_folder.METRICS_FILE, settings, done)
    batches = prefetch(Batches(store, settings), range(done + 1, settings.steps + 1), settings.prefetch)
    accepted = ""
    with closing(batches), progress("train", settings.steps, "steps", done) as advance:
        for fetched in batches:
            step, last = fetched.step, fetched.step == settings.steps
            result = trainer.step(step, fetched.value)
            metrics.add(result, fetched)
            validate = bool(validation) and (last or step % settings.eval_every == 0)
            save = last or step % settings.checkpoint_every == 0
            # A checkpoint always ends an interval, so a resumed run logs what an unbroken one would.
            if validate or save or step == 1 or step % settings.log_every == 0:
                line = metrics.summary(step)
                if validate:
                    documents = replay(trainer.drafter, store, validation, trainer.embedding, trainer.head)
                    found = summarise(documents, settings.block_size)
                    line |= {"val_acceptance_length": found.acceptance_length, "val_loss": found.loss}
                    accepted = f"  acceptance {found.acceptance_length:.2f}"
                metrics.write(line)
                if save:
                    files = {
                        run_folder.MODEL: trainer.drafter.state_dict(),
                        run_folder.OPTIMIZER: trainer.optimizer.tensors(),
                    }
                    run_folder.save_checkpoint(run, step, files, settings.keep_checkpoints)
                    publish()
                metrics.restart()
            advance(1, f"loss {result.loss:.3f}{accepted}")
