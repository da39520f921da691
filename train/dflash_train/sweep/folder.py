"""A sweep on disk or on S3. Every file is replaced whole, so that the jobs of a Slurm array can share it."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel

from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_version
from dflash_shared.storage.location import Location

SWEEP_VERSION = 1
SWEEP_FILE = "sweep.json"
Record = TypeVar("Record", bound=BaseModel)


class PlannedRun(BaseModel):
    seed: int
    name: str
    steps: int
    scores: str  # the key of its result

    @property
    def folder(self) -> str:
        return f"runs/{self.name}"

    @property
    def failure(self) -> str:
        return f"failures/{self.name}.txt"


class PlannedVariant(BaseModel):
    name: str
    changes: str
    drafter: str
    runs: list[PlannedRun]


class SweepInfo(BaseModel):
    format_version: int = SWEEP_VERSION
    baseline: str
    judged_on: str
    variants: list[PlannedVariant]
    stores: list[str]  # the ids of all that it has used
    known: dict[str, dict[str, Any]]  # every run ever planned here, by name: its store's id and its settings


def read_record(place: Location, key: str, kind: type[Record], cure: str) -> Record | None:
    content = place.read(key)
    if content is None:
        return None
    try:
        values = json.loads(content)
        require_version(values["format_version"], kind.model_fields["format_version"].default, f"{place}/{key}")
        return kind.model_validate(values)
    except (ValueError, LookupError, TypeError):
        raise DFlashError(f"{place}/{key} is damaged; {cure}") from None


def read_info(place: Location) -> SweepInfo | None:
    return read_record(place, SWEEP_FILE, SweepInfo, "restore it, or choose another folder")
