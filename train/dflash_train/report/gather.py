"""Collects what a report shows: the scores that a sweep or a run has saved, or those of drafters that are replayed now.

Saved scores need no store and no lock, so a sweep can be reported while it trains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.reader import open_store
from dflash_shared.upgrade.runs import upgraded_scores
from dflash_train.evaluation.evaluate import score_drafter
from dflash_train.evaluation.scores import DocumentScore, Scores, count_trained_on
from dflash_train.evaluation.speed_up import Costs, Shape
from dflash_train.run.folder import VALIDATION_FILE, find_store, read_metrics, read_record, run_at
from dflash_train.settings import CompareSettings, EvalSettings
from dflash_train.sweep.folder import described, read_info, read_scores


@dataclass
class RunRecord:
    """One seed of one variant. Its metrics.jsonl is read when it is first needed."""

    path: str
    seed: int  # results are paired by this
    steps: int  # that it is to take
    scores: Scores | None
    crash: str = ""  # why its latest attempt ended without scores

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(Location(self.path))

    @property
    def documents(self) -> list[DocumentScore]:
        return self.scores.documents if self.scores else []

    @property
    def failure(self) -> str | None:
        return self.scores.diverged if self.scores else self.crash

    @property
    def state(self) -> str:
        """How far it has got, in words."""
        if self.failure:
            return f"failed: {self.failure}"
        if self.metrics and self.metrics[-1]["step"] < self.steps:
            return f"at step {self.metrics[-1]['step']:,} of {self.steps:,}"
        if self.documents:
            return "finished"
        return "trained, and not evaluated" if self.metrics else "not started"

    @property
    def seconds(self) -> float:
        """The time that it has spent training."""
        return sum(line.get("seconds") or 0 for line in self.metrics)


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
        return [document for run in self.runs for document in run.documents]

    @property
    def trained_on(self) -> int | None:
        """How many of the evaluated documents any of its runs was trained on, or None if that is not known."""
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
    evaluated_on: str  # in words, the documents that the scores come from
    baseline: str  # the name of a variant
    variants: list[VariantRecord]
    costs: Costs | None = None

    @property
    def of_unknown_training(self) -> list[str]:
        """The variants whose files do not tell whether they were trained on the evaluated documents."""
        return [variant.name for variant in self.variants if variant.documents and variant.trained_on is None]


def gather(place: Location, costs: Costs | None = None) -> Study:
    """Read the scores in the folder of a sweep or of a run. `costs` take the place of a sweep's own."""
    title = place.folder.resolve().name if place.folder else PurePosixPath(str(place)).name  # "." gets a name too

    sweep = read_info(place)
    if sweep is None:
        info = run_at(str(place))
        if info is None:
            raise DFlashError(f"there is no sweep or run at {place}; give the --out of `dflash-train sweep` or `run`")
        scores = read_record(place, VALIDATION_FILE, Scores, "delete it", upgraded_scores)
        run = RunRecord(str(place), info.settings["seed"], info.settings["steps"], scores)
        evaluated_on = f"the validation at step {scores.step:,}" if scores else "no validation"
        return Study(title, evaluated_on, baseline=title, variants=[VariantRecord(title, "", [run])])

    costs = costs or sweep.costs
    variants = []
    for variant in sweep.variants:
        runs = []
        for planned in variant.runs:
            scores = read_scores(place, planned)
            crash = "" if scores else (place.read(planned.failure) or b"").decode(errors="replace")
            runs.append(RunRecord(str(place / planned.folder), planned.seed, planned.steps, scores, crash))
        shape = None
        scored = next((run for run in runs if run.documents), None)
        if costs and scored and (info := run_at(scored.path)):
            costs.require_target(info.target)
            shape = Shape.of(info.drafter, info.target.vocab_size)
        variants.append(VariantRecord(variant.name, variant.changes, runs, variant.drafter, shape))
    return Study(title, sweep.judged_on, sweep.baseline, variants, costs)


def replayed_study(names: Sequence[str], settings: CompareSettings, costs: Costs | None) -> Study:
    """Replay runs, exports and Hub drafters on the same documents. The first is the baseline."""
    for name in names:
        if names.count(name) > 1:
            raise DFlashError(f"{name} is given twice; give each drafter once")
        if read_info(Location(name)):
            raise DFlashError(f"{name} is a sweep, which is reported alone, as its [eval] says; give its runs instead")
    runs = {name: run for name in names if (run := run_at(name))}
    if settings.store:
        store = str(settings.store)
    elif runs:
        name, first = next(iter(runs.items()))
        store = str(find_store(name, first, first.store_id, "give --store").path)
    else:
        raise DFlashError("none of these is a run, which would name its store; give --store")
    store_id = open_store(store).manifest.id  # so that an append meanwhile gives no drafter other documents

    variants = []
    for name in names:
        run, baseline = runs.get(name), runs.get(names[0])
        changes = {}
        if run and baseline:
            changes = {key: value for key, value in run.settings.items() if baseline.settings.get(key) != value}
        checkpoint = settings.checkpoint if run else "last"  # an export has just one
        evaluation = EvalSettings.model_validate(settings.model_dump() | {"store": store, "checkpoint": checkpoint})
        documents, facts = score_drafter(name, evaluation, store_id, costs)
        # A drafter with a reduced vocabulary has a loss that is like no other's.
        kind = f"{facts['drafter']} of {name}" if "loss" in facts else facts["drafter"]
        # All get one seed, so that they are paired whatever seeds they were trained with.
        record = RunRecord(name, seed=0, steps=run.settings["steps"] if run else 0, scores=Scores(documents=documents))
        variants.append(VariantRecord(name, described(changes), [record], kind, Shape(**facts["shape"])))
    return Study(" and ".join(names), f"split {settings.split} of {store}", names[0], variants, costs)
