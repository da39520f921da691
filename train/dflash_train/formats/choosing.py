"""Choosing among a run's checkpoints: the best one, the one that `--checkpoint` names, and those that are kept.

Scores are compared only if they come from the same documents. A run keeps its store, so the number of documents in a
validation says which they were. A tie goes to the later step.
"""

from pathlib import Path
from typing import Any

from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note
from dflash_train.formats import checkpoints

# Entries of a checkpoint's scores.
SCORE = "val_acceptance_length"
LOSS = "val_loss"
DOCUMENTS = "val_documents"  # how many were scored; an earlier release did not record it
INTERVAL = "val_interval"  # of the score, at 95%
# Entries of its record.
METRICS_LINE = "metrics_line"  # of a step that is to be validated; it is logged together with the scores
SKIPPED = "skipped_in_a_row"  # how many steps up to this one were skipped, if any
BRANCH_POINT = "branch_point"  # the last step before the decay of `--lr-schedule wsd`
ONLY_TO_VALIDATE = "only_to_validate"  # the step would not have been saved without its validation

Records = dict[int, dict[str, Any]]  # by step, in rising order


def best_step(run: Path) -> int | None:
    """Return the best of the checkpoints that were scored on the documents of the latest validation, if any was."""
    best_steps = _best_steps({step: checkpoints.record_of(run, step) for step in checkpoints.steps_of(run)})
    return best_steps[-1] if best_steps else None


def _best_steps(records: Records) -> list[int]:
    """Return the best step for each number of documents. That of the latest validation comes last."""
    best_by_documents: dict[int | None, tuple[float, int]] = {}
    for step, record in records.items():
        # A release gave a diverged drafter a perfect score, and only its loss, which was NaN, shows that.
        if record.get(SCORE) is None or record.get(LOSS) is None:
            continue
        documents = record.get(DOCUMENTS)
        candidate = (record[SCORE], step)
        best_so_far = best_by_documents.pop(documents, candidate)  # so that it is put back at the end
        best_by_documents[documents] = max(best_so_far, candidate)
    return [step for _score, step in best_by_documents.values()]


def branch_point(run: Path) -> int | None:
    return next((step for step in checkpoints.steps_of(run) if BRANCH_POINT in checkpoints.record_of(run, step)), None)


def chosen_step(run: Path, checkpoint: str) -> int:
    """Return the step that `--checkpoint` names, after checking its weights and its record."""
    steps = checkpoints.steps_of(run)
    if not steps:
        raise DFlashError(f"the run {run} has no checkpoint yet; repeat its `dflash-train run` command")
    if checkpoint == "last":
        return checkpoints.latest_whole(run, weights_only=True)
    if checkpoint == "best":
        for step in steps:
            if file := checkpoints.damaged_record(run, step):
                raise DFlashError(f"{file} is missing or damaged, so the best is unknown; give a step as --checkpoint")

    best = best_step(run)
    choices = {"best": best} if best else {}
    choices |= {str(step): step for step in steps}
    if checkpoint not in choices:
        raise DFlashError(f"{run} has no --checkpoint {checkpoint}; give one of last, {', '.join(choices)}")
    damaged = checkpoints.damaged_file(run, choices[checkpoint], weights_only=True)
    if damaged:
        raise DFlashError(f"{damaged} is missing or damaged; choose another --checkpoint")
    return choices[checkpoint]


def remove_old(run: Path, keep: int, known: Records) -> Records:
    """Remove all checkpoints but the latest `keep` regular ones, the very latest, the best, and the branch point.

    known: what the call before returned. Records never change, so each is read only once.
    """
    records: Records = {}
    for step in checkpoints.steps_of(run):
        if step in known:
            records[step] = known[step]
        elif file := checkpoints.damaged_record(run, step):  # it may be the best, so it must not be deleted
            note(f"warning: {file} is missing or damaged; setting its checkpoint aside")
            checkpoints.set_aside(run, step)
        else:
            records[step] = checkpoints.record_of(run, step)

    regular = [step for step, record in records.items() if ONLY_TO_VALIDATE not in record]
    kept = {*regular[-keep:], *list(records)[-1:], *_best_steps(records)}
    for step, record in records.items():
        if step not in kept and BRANCH_POINT not in record:
            checkpoints.remove(run, step)
    return records
