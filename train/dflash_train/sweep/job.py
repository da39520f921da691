"""One run of a sweep, as its own process carries it out: train, evaluate, and write the scores."""

import sys
from dataclasses import dataclass

import typer

from dflash_shared.cli_builder import plain_errors
from dflash_shared.storage.location import Location
from dflash_train.drafter.finite import NotFinite
from dflash_train.evaluation.evaluate import score_drafter
from dflash_train.evaluation.scores import DocumentScore, Scores
from dflash_train.settings import EvalSettings, TrainSettings
from dflash_train.sweep.folder import PlannedRun, write_record
from dflash_train.training.train import train


@dataclass(frozen=True)
class Job:
    """All that a process needs to know to carry out one run."""

    label: str  # its name in messages
    run: PlannedRun
    steps_before: int  # those of the checkpoint that it continues
    train: TrainSettings
    evaluation: EvalSettings
    # A store may be appended to before the job starts. Its id stands for the documents that it had when planned.
    train_store_ids: list[str]
    evaluation_store_id: str


def run_job(job: Job, sweep_folder: str) -> None:
    """Carry out the job in this process, which ends with the message and the exit status that a command would."""
    try:
        _train_and_score(job=job, sweep_folder=sweep_folder)
    except typer.Exit as ending:
        sys.exit(ending.exit_code)


@plain_errors
def _train_and_score(job: Job, sweep_folder: str) -> None:
    place = Location(sweep_folder)
    try:
        documents = _scores_after_training(job)
    except NotFinite as error:
        # The same settings would diverge again. So this is the run's result, and the sweep does not try it twice.
        write_record(place, job.run.scores, Scores(documents=[], diverged=str(error)))
        raise
    write_record(place, job.run.scores, Scores(documents=documents))


def _scores_after_training(job: Job) -> list[DocumentScore]:
    # The plan set `out` as text, with no validation. Validating makes it a Path if it is local.
    settings = TrainSettings.model_validate(job.train.model_dump(mode="json", exclude_unset=True))
    outcome = train(settings, job.train_store_ids)
    if outcome and outcome.signal:
        raise typer.Exit(128 + outcome.signal)
    documents, _ = score_drafter(str(settings.out), job.evaluation, job.evaluation_store_id)
    return documents
