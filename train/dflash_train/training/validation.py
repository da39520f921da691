"""Validation during training: the acceptance length on held-out documents, of which each rank replays a share."""

from collections.abc import Sequence
from pathlib import Path

from dflash_shared.store.reader import Store
from dflash_train.evaluation.replay import replay, replayable
from dflash_train.evaluation.scores import DocumentScore, Scores, summarise
from dflash_train.formats import checkpoints
from dflash_train.formats.run_folder import VALIDATION_FILE
from dflash_train.training.saving import Saver
from dflash_train.training.step import Trainer


class Validation:
    """Scores the drafter, and remembers the step with the best score. Every rank must make one."""

    def __init__(self, trainer: Trainer, store: Store, run: Path, saver: Saver) -> None:
        self._trainer = trainer
        self._store = store
        self._saver = saver
        self.remark = ""  # the latest result, for the progress bar

        self._document_ids: list[tuple[str, int]] = []
        if trainer.settings.eval_every:
            self._document_ids = replayable(store, "val", trainer.settings.eval_documents)

        self._best_length = 0.0
        self.best_step = 0
        best_before_resume = trainer.ranks.by_leader(lambda: checkpoints.best_of(run))
        if best_before_resume:
            self._best_length = best_before_resume.acceptance_length
            self.best_step = best_before_resume.step

    def is_due(self, step: int) -> bool:
        if not self._document_ids:  # validation is turned off, or the store has nothing held out
            return False
        settings = self._trainer.settings
        return step == settings.steps or step % settings.eval_every == 0

    def run(self, step: int) -> dict[str, float]:
        """Score the present weights. Every rank must call this, and all get the same entries for `metrics.jsonl`."""
        documents = self._score_documents()
        self._saver.write_text(VALIDATION_FILE, Scores(step=step, documents=documents).model_dump_json())
        summary = summarise(documents)
        length = summary["acceptance_length"]
        if length > self._best_length:
            self._best_length = length
            self.best_step = step
        self.remark = f"acceptance {length:.2f}"
        return {"val_acceptance_length": length, "val_loss": summary["loss"]}

    def _score_documents(self) -> list[DocumentScore]:
        trainer = self._trainer
        drafter = trainer.plain_drafter()  # not sharded, so that each rank can replay at its own pace

        def score_share(document_ids: Sequence[tuple[str, int]]) -> list[DocumentScore]:
            return replay(drafter, self._store, document_ids, trainer.embedding, trainer.head)

        return trainer.ranks.share_out(self._document_ids, score_share)
