"""Reading what a sweep or a run has produced so far. It needs no store, and takes no lock."""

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
from dflash_train.sweep.folder import PlannedRun, read_info, read_record


@dataclass(frozen=True)
class RunRecord:
    seed: int
    path: str
    steps: int
    metrics: list[dict[str, Any]]
    documents: list[DocumentScore] | None  # until it is judged
    failure: str | None = None

    @property
    def state(self) -> str:
        if self.failure:
            return f"failed: {self.failure}"
        if not self.metrics:
            return "finished" if self.documents else "not started"
        if self.metrics[-1]["step"] < self.steps:
            return f"at step {self.metrics[-1]['step']:,} of {self.steps:,}"
        return "finished" if self.documents else "trained, and not judged"


@dataclass(frozen=True)
class VariantRecord:
    name: str
    changes: str
    runs: list[RunRecord]
    drafter: str = "dflash"


@dataclass(frozen=True)
class Study:
    title: str
    judged_on: str
    baseline: str
    variants: list[VariantRecord]


def gather(place: Location) -> Study:
    title = PurePosixPath(place.folder.resolve() if place.folder else str(place)).name
    if place.folder and not place.folder.is_dir():
        raise DFlashError(f"there is no folder {place}; give the --out of `dflash-train sweep` or `run`")
    if info := read_info(place):
        variants = [
            VariantRecord(v.name, v.changes, [_planned(place, run) for run in v.runs], v.drafter) for v in info.variants
        ]
        return Study(title, info.judged_on, info.baseline, variants)
    run = read_record(place, RUN_FILE, RunInfo, "restore it")
    if not run:
        raise DFlashError(f"there is no sweep or run at {place}; give the --out of `dflash-train sweep` or `run`")
    scores = read_record(place, VALIDATION_FILE, Scores, "delete it")
    seed, steps = (int(str(run.settings[name])) for name in ("seed", "steps"))
    record = RunRecord(seed, str(place), steps, _metrics(place), scores.documents if scores else None)
    judged_on = f"the validation at step {scores.step:,}" if scores else "no validation"
    return Study(title, judged_on, title, [VariantRecord(title, "", [record])])


def _planned(sweep: Location, run: PlannedRun) -> RunRecord:
    scores = read_record(sweep, run.scores, Scores, "delete it and repeat the sweep")
    failure, place = None if scores else sweep.read(run.failure), sweep / run.folder
    documents, cause = scores.documents if scores else None, failure.decode(errors="replace") if failure else None
    return RunRecord(run.seed, str(place), run.steps, _metrics(place), documents, cause)


def _metrics(run: Location) -> list[dict[str, Any]]:
    lines = []
    for text in (run.read(METRICS_FILE) or b"").splitlines():
        with suppress(ValueError):  # the last may be half written
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and "step" in line]
