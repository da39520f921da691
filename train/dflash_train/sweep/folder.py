"""The files in a sweep's folder, which is on a disk or on S3.

Every file is replaced atomically, never edited, so that the jobs of a Slurm array can share the folder. The JSON files
carry a checksum.
"""

from typing import Any

from pydantic import BaseModel, Field

from dflash_shared.settings import shown
from dflash_shared.storage.location import Location
from dflash_shared.upgrade.runs import upgraded_scores
from dflash_train.evaluation.scores import Scores
from dflash_train.evaluation.speed_up import Costs
from dflash_train.run.folder import read_record

SWEEP_FILE = "sweep.json"


class PlannedRun(BaseModel):
    """One variant with one seed. Its keys are relative to the sweep's folder."""

    seed: int
    name: str
    steps: int
    scores: str  # the key of its scores, which exists once the run is done or has diverged

    @property
    def folder(self) -> str:
        return f"runs/{self.name}"

    @property
    def failure(self) -> str:
        """The key of the text that says why its latest attempt failed."""
        return f"failures/{self.name}.txt"


class PlannedVariant(BaseModel):
    name: str
    changes: str  # from the base, such as "loss=ce lr=0.01"
    drafter: str  # the kind
    runs: list[PlannedRun]  # one for each seed


class SweepInfo(BaseModel):
    """The content of sweep.json. The variants are the latest file's; `stores` and `known` go back to the first."""

    format_version: int = 1
    baseline: str
    judged_on: str  # the split and the store, in words
    variants: list[PlannedVariant]
    stores: list[str]  # the id of every store that the sweep has used
    known: dict[str, dict[str, Any]]  # every run ever planned here, by name: its store's id and its settings
    costs: Costs | None = Field(default=None, exclude_if=lambda costs: costs is None)  # a copy of those in [eval]


def described(changes: dict[str, Any]) -> str:
    """Write changed settings on one line, as in `PlannedVariant`."""
    return " ".join(f"{key}={shown(value)}" for key, value in changes.items())


def read_info(place: Location) -> SweepInfo | None:
    return read_record(place, SWEEP_FILE, SweepInfo, "restore it, or choose another folder")


def read_scores(place: Location, run: PlannedRun) -> Scores | None:
    fix = "delete it and repeat the sweep, which scores that run again"
    return read_record(place, run.scores, Scores, fix, upgraded_scores)
