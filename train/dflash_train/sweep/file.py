"""A sweep file, as named variants with checked settings."""

import os
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

from pydantic import Field

from dflash_shared.errors import DFlashError
from dflash_shared.settings import Settings, read_toml, shown
from dflash_shared.storage.local import is_remote
from dflash_train.settings import ReplaySettings, TrainSettings

_MOST_RUNS = 10_000
_SET_BY_THE_SWEEP = {"seed": "list the seeds as seeds = [0, 1, 2] at the top", "out": "give --out"}


class _Tables(Settings):
    seeds: list[Annotated[int, Field(ge=0, lt=2**63, strict=True)]] = Field([0], min_length=1)
    baseline: str | None = None
    base: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Any] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)
    eval: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    name: str
    changes: dict[str, Any]  # from the base
    settings: TrainSettings


@dataclass(frozen=True)
class SweepFile:
    path: str
    seeds: list[int]
    variants: list[Variant]
    baseline: str
    replay: ReplaySettings


def read_sweep(path: str) -> SweepFile:
    values = read_toml(path)
    for key in set(values) & set(TrainSettings.model_fields):
        raise DFlashError(f"{path}: {key} stands outside a table; {_SET_BY_THE_SWEEP.get(key, 'move it under [base]')}")
    tables = _Tables.checked(values, path)
    base = dict(tables.base)
    if "config" in base:
        beside = os.path.join(os.path.dirname(path), config := os.path.expanduser(str(base.pop("config"))))
        shared = read_toml(config if is_remote(config) else beside)
        base = TrainSettings.merge({key: shared[key] for key in shared if key not in _SET_BY_THE_SWEEP}, base)
    seeds, variants = list(dict.fromkeys(tables.seeds)), []
    for name, changes in _expanded(tables, path, _MOST_RUNS // len(seeds)).items():
        own = TrainSettings.merge(base, changes)
        for key in set(own) & set(_SET_BY_THE_SWEEP):
            raise DFlashError(f"{path}: a variant cannot set {key}; {_SET_BY_THE_SWEEP[key]}")
        for key in set(own) & {"seeds", "baseline"}:
            raise DFlashError(f"{path}: {key} stands inside a table; move it above the first one")
        if "store" not in own:
            raise DFlashError(f'{path}: variant "{name}" has no store; add store = "PATH" under [base]')
        variants.append(Variant(name, changes, TrainSettings.checked(own | {"out": "."}, f'{path}, variant "{name}"')))
    names = [each.name for each in variants]
    if tables.baseline not in (None, *names):
        raise DFlashError(f'{path}: the baseline "{tables.baseline}" is no variant; choose among {"; ".join(names)}')
    replay = ReplaySettings.checked(tables.eval, f"{path}, [eval]")
    return SweepFile(path, seeds, variants, tables.baseline or names[0], replay)


def _expanded(tables: _Tables, path: str, most: int) -> dict[str, dict[str, Any]]:
    """Each named variant at each point of the grid."""
    for key, choices in tables.grid.items():
        if not isinstance(choices, list) or not choices:
            raise DFlashError(f"{path}: {key} in [grid] is not a list of values; write {key} = [A, B]")
        for name in (name for name, own in tables.variants.items() if key in own):
            raise DFlashError(f'{path}: both [grid] and variant "{name}" set {key}; remove one of them')
    found: dict[str, dict[str, Any]] = {}
    for name, own in (tables.variants or {"": {}}).items():
        for values in product(*tables.grid.values()):
            point = dict(zip(tables.grid, values, strict=True))
            found[" ".join(filter(None, [name, described(point)])) or "base"] = own | point
            if len(found) > most:
                raise DFlashError(f"{path} asks for more than {_MOST_RUNS:,} runs; shorten its lists")
    return found


def described(changes: dict[str, Any]) -> str:
    return " ".join(f"{key}={shown(value)}" for key, value in changes.items())
