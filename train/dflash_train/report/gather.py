"""Reading what a sweep or a run has produced so far. It needs no store and takes no lock, so training can go on."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from dflash_shared.drafter_files import RUN_FILE
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_train.evaluation.scores import DocumentScore, Scores
from dflash_train.formats.run_folder import METRICS_FILE, VALIDATION_FILE, RunInfo
from dflash_train.sweep.folder import PlannedRun, SweepInfo, read_info, read_record


@dataclass(frozen=True)
class RunRecord:
    """One seed of one variant."""

    seed: int
    path: str
    steps: int  # that it is to take
    metrics: list[dict[str, Any]]  # the lines of its metrics.jsonl
    documents: list[DocumentScore] | None  # None until it has been scored
    failure: str | None = None

    @property
    def state(self) -> str:
        """How far it has got, in words."""
        if self.failure:
            return f"failed: {self.failure}"
        if self.metrics and self.metrics[-1]["step"] < self.steps:
            return f"at step {self.metrics[-1]['step']:,} of {self.steps:,}"
        if self.documents:
            return "finished"
        if self.metrics:
            return "trained, and not judged"
        return "not started"

    @property
    def seconds(self) -> float:
        """The time that it has spent training."""
        return sum(line.get("seconds", 0) for line in self.metrics)


@dataclass(frozen=True)
class VariantRecord:
    name: str
    changes: str  # the settings in which it differs from the sweep's base
    runs: list[RunRecord]
    drafter: str = "dflash"


@dataclass(frozen=True)
class Study:
    """All that a report shows. A single run is a study with one variant and one seed."""

    title: str
    judged_on: str  # in words, the documents that the scores come from
    baseline: str  # the name of a variant
    variants: list[VariantRecord]


def gather(place: Location) -> Study:
    """Read the folder of a sweep or of a run."""
    if place.folder and not place.folder.is_dir():
        raise DFlashError(f"there is no folder {place}; give the --out of `dflash-train sweep` or `run`")
    sweep = read_info(place)
    if sweep:
        return _study_of_sweep(place, sweep)
    run = read_record(place, RUN_FILE, RunInfo, "restore it")
    if run:
        return _study_of_run(place, run)
    raise DFlashError(f"there is no sweep or run at {place}; give the --out of `dflash-train sweep` or `run`")


def _study_of_sweep(place: Location, sweep: SweepInfo) -> Study:
    variants = []
    for variant in sweep.variants:
        runs = [_record_in_sweep(place, run) for run in variant.runs]
        variants.append(VariantRecord(variant.name, variant.changes, runs, variant.drafter))
    return Study(_folder_name(place), sweep.judged_on, sweep.baseline, variants)


def _record_in_sweep(sweep: Location, run: PlannedRun) -> RunRecord:
    scores = read_record(sweep, run.scores, Scores, "delete it and repeat the sweep")
    documents = None
    failure = None
    if scores:
        documents = scores.documents
    else:
        failure = (sweep.read(run.failure) or b"").decode(errors="replace")
    place = sweep / run.folder
    return RunRecord(run.seed, str(place), run.steps, _read_metrics(place), documents, failure)


def _study_of_run(place: Location, run: RunInfo) -> Study:
    """A single run is scored by its latest validation."""
    scores = read_record(place, VALIDATION_FILE, Scores, "delete it")
    documents = None
    judged_on = "no validation"
    if scores:
        documents = scores.documents
        judged_on = f"the validation at step {scores.step:,}"
    record = RunRecord(
        seed=int(str(run.settings["seed"])),
        path=str(place),
        steps=int(str(run.settings["steps"])),
        metrics=_read_metrics(place),
        documents=documents,
    )
    name = _folder_name(place)
    return Study(name, judged_on, baseline=name, variants=[VariantRecord(name, "", [record])])


def _folder_name(place: Location) -> str:
    if place.folder:
        return place.folder.resolve().name  # so that "." has a name too
    return PurePosixPath(str(place)).name


def _read_metrics(run: Location) -> list[dict[str, Any]]:
    content = run.read(METRICS_FILE) or b""
    lines = []
    for text in content.splitlines():
        with suppress(ValueError):  # the last line may be half written
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and "step" in line]
