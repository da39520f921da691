"""Validation during training. Each rank replays a share of the held-out documents."""

from pathlib import Path

from dflash_shared.store.reader import Store
from dflash_train.evaluation.replay import replay, replayable
from dflash_train.evaluation.scores import DocumentScore, Scores, summarise
from dflash_train.formats import checkpoints
from dflash_train.formats.run_folder import VALIDATION_FILE
from dflash_train.training.saving import Saver
from dflash_train.training.step import Trainer


class Validation:
    """Scores the drafter when that is due, and remembers the best step. Every rank holds one."""

    def __init__(self, trainer: Trainer, store: Store, run: Path, saver: Saver) -> None:
        self._trainer = trainer
        self._store = store
        self._saver = saver
        settings = trainer.settings
        self._members = replayable(store, "val", settings.eval_documents) if settings.eval_every else []
        best = trainer.ranks.by_leader(lambda: checkpoints.best_of(run))
        self._best_length, self.best_step = best or (0.0, 0)
        self.remark = ""  # on the latest result, for the progress bar

    def is_due(self, step: int) -> bool:
        settings = self._trainer.settings
        return bool(self._members) and (step == settings.steps or step % settings.eval_every == 0)

    def run(self, step: int) -> dict[str, float]:
        """Score the present weights. Every rank must call this, and all get the same keys for `metrics.jsonl`."""
        documents = self._replay()
        self._saver.write_text(VALIDATION_FILE, Scores(step=step, documents=documents).model_dump_json())
        found = summarise(documents)
        length = found["acceptance_length"]
        if length > self._best_length:
            self._best_length = length
            self.best_step = step
        self.remark = f"acceptance {length:.2f}"
        return {"val_acceptance_length": length, "val_loss": found["loss"]}

    def _replay(self) -> list[DocumentScore]:
        trainer = self._trainer
        drafter = trainer.plain_drafter()
        return trainer.ranks.share_out(
            self._members, lambda share: replay(drafter, self._store, share, trainer.embedding, trainer.head)
        )
