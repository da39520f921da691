"""Validation during training: the acceptance length on held-out documents, of which each rank replays a share.

A step is saved before it is validated, and its scores then go to a file of their own beside the checkpoint. So a resume
that finds none runs the validation first, and ends up with the same results as an unbroken run.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dflash_shared.storage.local import write_atomically
from dflash_shared.storage.sealed import sealed
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.drafter.finite import NotFinite
from dflash_train.evaluation.documents import Replayed
from dflash_train.evaluation.replay import replay
from dflash_train.evaluation.scores import DocumentScore, Scores, summarise
from dflash_train.formats.checkpoints import write_scores
from dflash_train.formats.choosing import DOCUMENTS, INTERVAL, LOSS, METRICS_LINE, ONLY_TO_VALIDATE, SCORE
from dflash_train.formats.run_folder import VALIDATION_FILE
from dflash_train.training.divergence import diverged
from dflash_train.training.metrics import TIMINGS, Metrics
from dflash_train.training.opening import Run
from dflash_train.training.saving import Saver
from dflash_train.training.schedules import is_checkpoint_step
from dflash_train.training.step import Trainer


class Validation:
    """Scores the drafter, and records the scores. Every rank must make one, and call the same methods."""

    def __init__(self, trainer: Trainer, store: Store, run: Run, saver: Saver, metrics: Metrics) -> None:
        self._trainer = trainer
        self._store = store
        self._folder = run.folder
        self._saver = saver
        self._metrics = metrics
        self.remark = ""  # the latest result, for the progress bar

        self._documents = run.validated
        documents = len(self._documents)
        if trainer.ranks.is_leader and documents:
            if run.documents_of_best not in (None, documents):
                note(
                    f"validation now has {documents} documents and had {run.documents_of_best}, so the best "
                    "checkpoint is chosen anew; the best so far is kept too"
                )
            if run.line_to_validate:
                note(f"validating step {run.steps_done} first; if that crashes, lower --eval-documents")

        # The command before may have died in a validation, before S3 had the checkpoint that would show it. So a
        # repeated command waits for the upload, but only until it has seen one validation succeed.
        self._waits_for_upload = run.is_repeated

    def is_due(self, step: int) -> bool:
        if not self._documents:  # validation is turned off, or the store has nothing held out
            return False
        settings = self._trainer.settings
        return step == settings.steps or step % settings.eval_every == 0

    def checkpoint_fields(self, line: dict[str, Any]) -> dict[str, Any]:
        """Return what a resume needs to validate the step of this line. Timings would make checkpoints differ."""
        fields: dict[str, Any] = {METRICS_LINE: line | dict.fromkeys(TIMINGS)}
        if not is_checkpoint_step(line["step"], self._trainer.settings):
            fields[ONLY_TO_VALIDATE] = True
        return fields

    def run(self, line: dict[str, Any]) -> None:
        """Score the weights that were just saved, log the step's line with the scores, and write those."""
        step = line["step"]
        scores: dict[str, Any] = {DOCUMENTS: len(self._documents)}
        if self._documents:  # a resume may have turned validation off
            self._saver.wait(for_upload=self._waits_for_upload)
            with self._saver.discarding_on_divergence(step):
                scores |= self._score(step)
            self._waits_for_upload = False
            line = line | {SCORE: scores[SCORE], LOSS: scores[LOSS]}
        self._metrics.log(line)  # first, since a resume logs it again only if the scores are absent
        self._saver.in_background(partial(write_scores, self._folder, step, scores))
        self._saver.remove_old()

    def _score(self, step: int) -> dict[str, Any]:
        try:
            with self._trainer.ranks.progress.slow("validating"):
                documents = self._score_documents()
        except NotFinite:
            raise diverged(step, "the validation's outputs are not finite") from None
        text = sealed(Scores(step=step, documents=documents).model_dump(mode="json"))
        self._saver.in_background(partial(write_atomically, self._folder / VALIDATION_FILE, text))
        summary = summarise(documents)
        self.remark = f"acceptance {summary['acceptance_length']:.2f}"
        return {SCORE: summary["acceptance_length"], LOSS: summary["loss"], INTERVAL: summary["interval"]}

    def _score_documents(self) -> list[DocumentScore]:
        trainer = self._trainer
        drafter = trainer.plain_drafter()  # not sharded, so that each rank can replay at its own pace

        def advance(_documents: int) -> None:
            trainer.ranks.progress.made()  # or a long validation would look like a stall

        def score_share(documents: Sequence[Replayed]) -> list[DocumentScore]:
            return replay(drafter, self._store, documents, trainer.embedding, trainer.head, advance=advance)

        return trainer.ranks.share_out(self._documents, score_share)
