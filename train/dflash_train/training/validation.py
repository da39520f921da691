"""Validation during training: the acceptance length on held-out documents, of which each rank replays a share.

A step is saved before it is validated, and its scores then go to a file of their own beside the checkpoint. So a resume
that finds none runs the validation first, and ends up with the same results as an unbroken run.
"""

from functools import partial
from typing import Any

from dflash_shared.storage.local import write_atomically
from dflash_shared.storage.sealed import sealed
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.drafter.finite import NotFinite
from dflash_train.evaluation.replay import replay
from dflash_train.evaluation.scores import Scores, summarise
from dflash_train.run.checkpoints import DOCUMENTS, INTERVAL, LOSS, SCORE, best_step, record_of, write_scores
from dflash_train.run.folder import VALIDATION_FILE
from dflash_train.training.metrics import Metrics
from dflash_train.training.opening import Run
from dflash_train.training.saving import Saver
from dflash_train.training.step import Trainer, diverged


class Validation:
    """Scores the drafter, and records the scores. Every rank must make one, and call `run` at the same steps."""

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
            drafter = trainer.plain_drafter()  # not sharded, so that each rank can replay at its own pace
            documents = trainer.ranks.share_out(
                self._documents,
                lambda share: replay(drafter, self._store, share, trainer.embedding, trainer.head, advance=advance),
            )
        except NotFinite:
            raise diverged(step, "the validation's outputs are not finite") from None

        text = sealed(Scores(step=step, documents=documents).model_dump(mode="json"))
        self._saver.in_background(partial(write_atomically, self._folder / VALIDATION_FILE, text))
        summary = summarise(documents)
        self.summary = f"acceptance {summary['acceptance_length']:.2f}"
        return {SCORE: summary["acceptance_length"], LOSS: summary["loss"], INTERVAL: summary["interval"]}
