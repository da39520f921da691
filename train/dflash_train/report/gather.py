"""Reading what a sweep or a run has produced so far. It needs no store and takes no lock, so training can go on."""

from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from dflash_shared.drafter_files import RUN_FILE
from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.terminal import note
from dflash_shared.upgrade import upgraded_metrics
from dflash_train.evaluation.scores import DocumentScore, Scores, count_trained_on
from dflash_train.formats.costs import Costs, Shape
from dflash_train.formats.run_folder import VALIDATION_FILE, RunInfo, parse_run
from dflash_train.settings import ResolvedSettings
from dflash_train.sweep.folder import PlannedRun, SweepInfo, read_info, read_record, read_scores
from dflash_train.training.metrics import read_lines


@dataclass(frozen=True)
class RunRecord:
    """One seed of one variant."""

    seed: int
    path: str
    steps: int  # that it is to take
    metrics: list[dict[str, Any]]  # the lines of its metrics.jsonl
    documents: list[DocumentScore] | None  # None until it has been scored
    failure: str | None = None
    has_diverged: bool = False  # then `failure` says how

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
        return sum(line.get("seconds") or 0 for line in self.metrics)

    def read_settings(self) -> ResolvedSettings | None:
        """Return the settings that decide its result, or None if it has logged nothing or has no `run.json`."""
        content = Location(self.path).read(RUN_FILE) if self.metrics else None
        if content is None:
            return None
        run = parse_run(content, self.path)
        unrecorded = {"store": "", "out": self.path, "continuation": run.continuation}
        return ResolvedSettings.model_validate(run.settings | unrecorded)


@dataclass(frozen=True)
class VariantRecord:
    name: str
    changes: str  # the settings in which it differs from the sweep's base
    runs: list[RunRecord]
    drafter: str = "dflash"
    shape: Shape | None = None  # known where there are costs and scores

    @property
    def documents(self) -> list[DocumentScore]:
        """The scores of all its seeds."""
        return [document for run in self.runs for document in run.documents or ()]

    @property
    def trained_on(self) -> int | None:
        """How many of the judged documents any of its runs was trained on, or None if that is not known."""
        by_seed = [[each.trained_on for each in run.documents] for run in self.runs if run.documents]
        return count_trained_on([any(marks) or marks[0] for marks in zip(*by_seed, strict=True)] or [None])

    @property
    def failures(self) -> list[str]:
        """Each failed run's seed and cause."""
        return [f"seed {run.seed}: {run.failure}" for run in self.runs if run.failure]


@dataclass(frozen=True)
class Study:
    """All that a report shows. A single run is a study with one variant and one seed."""

    title: str
    judged_on: str  # in words, the documents that the scores come from
    baseline: str  # the name of a variant
    variants: list[VariantRecord]
    costs: Costs | None = None

    @property
    def of_unknown_training(self) -> list[str]:
        """The variants whose files do not tell whether they were trained on the judged documents."""
        return [variant.name for variant in self.variants if variant.documents and variant.trained_on is None]


def gather(place: Location, costs: Costs | None = None) -> Study:
    """Read the folder of a sweep or of a run. `costs` take the place of a sweep's own."""
    if place.folder and not place.folder.is_dir():
        raise DFlashError(f"there is no folder {place}; give the --out of `dflash-train sweep` or `run`")
    sweep = read_info(place)
    if sweep:
        return _study_of_sweep(place, sweep, costs or sweep.costs)
    run_file = place.read(RUN_FILE)
    if run_file is not None:
        return _study_of_run(place, parse_run(run_file, str(place)))
    raise DFlashError(f"there is no sweep or run at {place}; give the --out of `dflash-train sweep` or `run`")


def _study_of_sweep(place: Location, sweep: SweepInfo, costs: Costs | None) -> Study:
    variants = []
    for variant in sweep.variants:
        runs = [_record_in_sweep(place, run) for run in variant.runs]
        scored = [run for run in runs if run.documents]
        shape = _shape_of_run(Location(scored[0].path), costs) if costs and scored else None
        variants.append(VariantRecord(variant.name, variant.changes, runs, variant.drafter, shape))
    return Study(_folder_name(place), sweep.judged_on, sweep.baseline, variants, costs)


def _shape_of_run(place: Location, costs: Costs) -> Shape | None:
    content = place.read(RUN_FILE)
    if content is None:
        note(f"warning: {place} is gone, so its variant's speed-up cannot be predicted")
        return None
    run = parse_run(content, str(place))
    costs.require_target(run.target)
    return Shape.of(run.drafter, run.target.vocab_size)


def _record_in_sweep(sweep: Location, run: PlannedRun) -> RunRecord:
    place = sweep / run.folder
    record = RunRecord(run.seed, str(place), run.steps, read_metrics(place), documents=None)
    scores = read_scores(sweep, run)
    if scores:
        return _with_scores(record, scores)
    failure = (sweep.read(run.failure) or b"").decode(errors="replace")
    return replace(record, failure=failure)


def _with_scores(record: RunRecord, scores: Scores) -> RunRecord:
    if scores.diverged:
        return replace(record, failure=scores.diverged, has_diverged=True)
    return replace(record, documents=scores.documents)


def _study_of_run(place: Location, run: RunInfo) -> Study:
    """A single run is scored by its latest validation."""
    record = RunRecord(
        seed=int(str(run.settings["seed"])),
        path=str(place),
        steps=int(str(run.settings["steps"])),
        metrics=read_metrics(place),
        documents=None,
    )
    judged_on = "no validation"
    scores = read_record(place, VALIDATION_FILE, Scores, "delete it")
    if scores:
        record = _with_scores(record, scores)
        judged_on = f"the validation at step {scores.step:,}"
    name = _folder_name(place)
    return Study(name, judged_on, baseline=name, variants=[VariantRecord(name, "", [record])])


def _folder_name(place: Location) -> str:
    if place.folder:
        return place.folder.resolve().name  # so that "." has a name too
    return PurePosixPath(str(place)).name


def read_metrics(run: Location) -> list[dict[str, Any]]:
    return [upgraded_metrics(line) for line in read_lines(run)]
