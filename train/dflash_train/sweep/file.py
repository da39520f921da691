"""Reads a sweep's TOML file into named variants, each with checked settings.

A variant's settings are those of [base], changed by one table of [variants] and by one point of [grid].
"""

import os
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

from pydantic import Field

from dflash_shared.errors import DFlashError
from dflash_shared.settings import Settings, read_toml, shown
from dflash_shared.storage.local import is_remote
from dflash_train.settings import ReplaySettings, TrainSettings

Values = dict[str, Any]  # settings by name, as the file gives them

_MOST_RUNS = 10_000
# The settings that the sweep itself gives each run, and what to tell a user who sets one.
_SET_BY_THE_SWEEP = {"seed": "list the seeds as seeds = [0, 1, 2] at the top", "out": "give --out"}
_TOP_LEVEL_KEYS = ("seeds", "baseline")


class _Tables(Settings):
    """The top level of the file. What is inside the tables is checked later, variant by variant."""

    seeds: list[Annotated[int, Field(ge=0, lt=2**63, strict=True)]] = Field([0], min_length=1)
    baseline: str | None = None
    base: Values = Field(default_factory=dict)
    grid: Values = Field(default_factory=dict)
    variants: dict[str, Values] = Field(default_factory=dict)
    eval: Values = Field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """One of the things that a sweep compares. It is trained once for each seed."""

    name: str
    changes: Values  # from the base
    settings: TrainSettings  # its `seed` and `out` are placeholders


@dataclass(frozen=True)
class SweepFile:
    """The checked content of a sweep file."""

    path: str
    seeds: list[int]
    variants: list[Variant]
    baseline: str  # the name of the variant that the others are compared with
    replay: ReplaySettings  # the [eval] table


def read_sweep(path: str) -> SweepFile:
    """Read and check a sweep file, as far as that can be done without its stores."""
    values = read_toml(path)
    for key in values:
        if key in TrainSettings.model_fields:
            fix = _SET_BY_THE_SWEEP.get(key, "move it under [base]")
            raise DFlashError(f"{path}: {key} stands outside a table; {fix}")
    tables = _Tables.checked(values, path)
    base = _base_values(tables, path)
    seeds = list(dict.fromkeys(tables.seeds))  # without repeats, in the file's order

    changes_by_name = _changes_by_name(tables, path, most_variants=_MOST_RUNS // len(seeds))
    variants = [_checked_variant(name, base, changes, path) for name, changes in changes_by_name.items()]
    names = list(changes_by_name)
    baseline = names[0] if tables.baseline is None else tables.baseline
    if baseline not in names:
        raise DFlashError(f'{path}: the baseline "{baseline}" is no variant; choose among {"; ".join(names)}')
    return SweepFile(path, seeds, variants, baseline, ReplaySettings.checked(tables.eval, f"{path}, [eval]"))


def described(changes: Values) -> str:
    """Write changed settings on one line, such as `loss=ce lr=0.01`."""
    return " ".join(f"{key}={shown(value)}" for key, value in changes.items())


def _base_values(tables: _Tables, path: str) -> Values:
    """Return [base], laid over the config file that it names, if it names one."""
    base = dict(tables.base)
    if "config" not in base:
        return base
    config_path = os.path.expanduser(str(base.pop("config")))
    if not is_remote(config_path):
        config_path = os.path.join(os.path.dirname(path), config_path)  # a relative one starts at the sweep file
    # A run's own config.toml will do, though it has that run's seed and folder.
    config = {key: value for key, value in read_toml(config_path).items() if key not in _SET_BY_THE_SWEEP}
    return TrainSettings.merge(config, base)


def _changes_by_name(tables: _Tables, path: str, most_variants: int) -> dict[str, Values]:
    """Cross each named variant with each point of the grid. A file with neither has one variant, "base"."""
    for key, choices in tables.grid.items():
        if not isinstance(choices, list) or not choices:
            raise DFlashError(f"{path}: {key} in [grid] is not a list of values; write {key} = [A, B]")
        for name, changes in tables.variants.items():
            if key in changes:
                raise DFlashError(f'{path}: both [grid] and variant "{name}" set {key}; remove one of them')

    changes_by_name = {}
    for variant_name, changes in (tables.variants or {"": {}}).items():
        for choices in product(*tables.grid.values()):  # an empty grid has one point, which changes nothing
            point = dict(zip(tables.grid, choices, strict=True))
            name = " ".join(filter(None, (variant_name, described(point)))) or "base"
            changes_by_name[name] = changes | point
            if len(changes_by_name) > most_variants:  # inside the loop, since the full grid may not fit in memory
                raise DFlashError(f"{path} asks for more than {_MOST_RUNS:,} runs; shorten its lists")
    return changes_by_name


def _checked_variant(name: str, base: Values, changes: Values, path: str) -> Variant:
    values = TrainSettings.merge(base, changes)
    for key, fix in _SET_BY_THE_SWEEP.items():
        if key in values:
            raise DFlashError(f"{path}: a variant cannot set {key}; {fix}")
    for key in _TOP_LEVEL_KEYS:
        if key in values:  # in TOML, a key that follows a table's heading belongs to that table
            raise DFlashError(f"{path}: {key} stands inside a table; move it above the first one")
    if "store" not in values:
        raise DFlashError(f'{path}: variant "{name}" has no store; add store = "PATH" under [base]')
    settings = TrainSettings.checked(values | {"out": "."}, f'{path}, variant "{name}"')
    return Variant(name, changes, settings)
