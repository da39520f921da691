"""Validation during training: the acceptance length on held-out documents, of which each rank replays a share.

A step is saved before it is validated. Until the scores are in, the checkpoint's record holds the step's line of
metrics and a count of the attempts. So a resumed run does the validation that was cut short, and ends up with what an
unbroken one has. A validation that ends the run again and again is left out.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from dflash_shared.storage.sealed import sealed
from dflash_shared.store.reader import Store
from dflash_shared.terminal import note
from dflash_train.drafter.finite import NotFinite
from dflash_train.evaluation.replay import replay, replayable
from dflash_train.evaluation.scores import DocumentScore, Scores, summarise
from dflash_train.formats.choosing import DOCUMENTS, INTERVAL, LOSS, ONLY_TO_VALIDATE, PENDING, SCORE
from dflash_train.formats.run_folder import VALIDATION_FILE
from dflash_train.training.divergence import diverged
from dflash_train.training.metrics import Metrics
from dflash_train.training.opening import Run
from dflash_train.training.saving import Saver
from dflash_train.training.schedules import is_checkpoint_step
from dflash_train.training.step import Trainer

_MOST_ATTEMPTS = 3


@dataclass
class _Pending:
    """A validation that is due and has not finished."""

    line: dict[str, Any]  # for `metrics.jsonl`, which gets it together with the scores
    attempts: int = 0  # that were begun

    @property
    def step(self) -> int:
        return self.line["step"]


class Validation:
    """Scores the drafter, and records the scores. Every rank must make one, and call the same methods."""

    def __init__(self, trainer: Trainer, store: Store, run: Run, saver: Saver, metrics: Metrics) -> None:
        self._trainer = trainer
        self._store = store
        self._saver = saver
        self._metrics = metrics
        self.remark = ""  # the latest result, for the progress bar

        self._document_ids: list[tuple[str, int]] = []
        if trainer.settings.eval_every:
            self._document_ids = replayable(store, "val", trainer.settings.eval_documents)
        self._note_other_documents(run.documents_of_best)

        self._pending = _Pending(**run.record[PENDING]) if PENDING in run.record else None
        # The command before may have died in a validation, before S3 had the checkpoint that would show it. So a
        # repeated command waits for the upload, but only until it has seen one validation succeed.
        self._waits_for_upload = run.is_repeated

    @property
    def is_pending(self) -> bool:
        return self._pending is not None

    def is_due(self, step: int) -> bool:
        if not self._document_ids:  # validation is turned off, or the store has nothing held out
            return False
        settings = self._trainer.settings
        return step == settings.steps or step % settings.eval_every == 0

    def schedule(self, step: int) -> None:
        """Make this step's validation pending. The step must then be saved, with `checkpoint_fields`."""
        self._pending = _Pending(self._metrics.end_interval(step))

    def checkpoint_fields(self) -> dict[str, Any]:
        """Return what a checkpoint must record of a pending validation."""
        if self._pending is None:
            return {}
        fields: dict[str, Any] = {PENDING: asdict(self._pending)}
        if not is_checkpoint_step(self._pending.step, self._trainer.settings):
            fields[ONLY_TO_VALIDATE] = True
        return fields

    def run_if_pending(self) -> None:
        """Score the present weights, log the step's line, and put the scores into its checkpoint."""
        pending = self._pending
        if pending is None:
            return
        scores: dict[str, Any] = {}
        if self._is_worth_trying(pending):
            self._record_attempt(pending)
            scores = self._score(pending.step)
            self._waits_for_upload = False

        # The line comes first. A resume drops it again if the record still says that it is pending.
        self._metrics.log(pending.line | {name: scores[name] for name in (SCORE, LOSS) if scores})
        changes: dict[str, Any] = {PENDING: None}
        if scores:
            changes |= scores | {DOCUMENTS: len(self._document_ids)}
        self._saver.amend(pending.step, changes)
        self._pending = None

    def _is_worth_trying(self, pending: _Pending) -> bool:
        if not self._document_ids:  # the resumed run has turned validation off
            return False
        if pending.attempts >= _MOST_ATTEMPTS:
            self._tell(
                f"warning: step {pending.step} is not validated, because the run ended in that {pending.attempts} "
                "times; lower --eval-documents, or turn validation off with --eval-every 0"
            )
            return False
        if pending.attempts:
            self._tell(f"the run ended in the validation of step {pending.step}; trying that again")
        return True

    def _record_attempt(self, pending: _Pending) -> None:
        """Make sure that the checkpoint and the count of attempts outlast this process."""
        pending.attempts += 1
        self._saver.amend(pending.step, {PENDING: asdict(pending)})
        self._saver.wait(for_upload=self._waits_for_upload)

    def _score(self, step: int) -> dict[str, Any]:
        try:
            with self._trainer.ranks.progress.slow("validating"):
                documents = self._score_documents()
        except NotFinite:
            self._saver.discard(step)
            self._saver.wait(for_upload=True)
            raise diverged(step, "the validation's outputs are not finite") from None
        self._saver.write_text(VALIDATION_FILE, sealed(Scores(step=step, documents=documents).model_dump(mode="json")))
        summary = summarise(documents)
        self.remark = f"acceptance {summary['acceptance_length']:.2f}"
        return {SCORE: summary["acceptance_length"], LOSS: summary["loss"], INTERVAL: summary["interval"]}

    def _score_documents(self) -> list[DocumentScore]:
        trainer = self._trainer
        drafter = trainer.plain_drafter()  # not sharded, so that each rank can replay at its own pace

        def advance(_documents: int) -> None:
            trainer.ranks.progress.made()  # or a long validation would look like a stall

        def score_share(document_ids: Sequence[tuple[str, int]]) -> list[DocumentScore]:
            return replay(drafter, self._store, document_ids, trainer.embedding, trainer.head, advance=advance)

        return trainer.ranks.share_out(self._document_ids, score_share)

    def _note_other_documents(self, documents_before: int | None) -> None:
        documents = len(self._document_ids)
        if documents and documents_before and documents != documents_before:
            self._tell(
                f"validation now has {documents} documents and had {documents_before}, so the best checkpoint is "
                "chosen anew; the best so far is kept too"
            )

    def _tell(self, text: str) -> None:
        if self._trainer.ranks.is_leader:
            note(text)
