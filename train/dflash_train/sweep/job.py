"""One run of a sweep, as its own process carries it out: train, evaluate, and write the scores."""

import sys
from dataclasses import dataclass

from dflash_shared.storage.location import Location
from dflash_train.drafter.finite import NotFinite
from dflash_train.evaluation.evaluate import score_drafter
from dflash_train.evaluation.scores import Scores
from dflash_train.run.folder import write_record
from dflash_train.settings import EvalSettings, TrainSettings
from dflash_train.sweep.folder import PlannedRun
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
    place = Location(sweep_folder)
    # The plan set `out` as text, with no validation. Validating makes it a Path if it is local.
    settings = TrainSettings.model_validate(job.train.model_dump(mode="json", exclude_unset=True))
    try:
        outcome = train(settings, job.train_store_ids)
        if outcome and outcome.signal:
            sys.exit(128 + outcome.signal)
        documents, _ = score_drafter(str(settings.out), job.evaluation, job.evaluation_store_id)
    except NotFinite as error:
        # The same settings would diverge again. So this is the run's result, and the sweep does not try it twice.
        write_record(place, job.run.scores, Scores(documents=[], diverged=str(error)))
        raise
    write_record(place, job.run.scores, Scores(documents=documents))
