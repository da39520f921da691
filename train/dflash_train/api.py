"""The commands of `dflash-train` as functions, for notebooks and scripts.

Settings are the flags' names with underscores, as in a config file. A fault raises `dflash_shared.DFlashError`.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dflash_shared.storage.sealed import from_json, to_json
from dflash_train.evaluation.evaluate import evaluate as _evaluate
from dflash_train.export.export import export as _export
from dflash_train.serving.bench import bench as _bench
from dflash_train.settings import BenchSettings, EvalSettings, ExportSettings, TrainSettings
from dflash_train.training.train import train as _train
from dflash_train.weights.loading import load_drafter as _load_drafter

__all__ = ["bench", "evaluate", "export", "load_drafter", "train"]

Name = str | os.PathLike[str]


def train(*, config: Name | None = None, **settings: Any) -> Path | str:
    """Train or resume as `dflash-train run` does, and return `out`. A stop saves, and raises KeyboardInterrupt."""
    checked = TrainSettings.load(_plain(settings), _plain(config))
    outcome = _train(checked, in_child=True)
    if outcome and outcome.signal:
        raise KeyboardInterrupt(f"stopped, with step {outcome.step:,} saved; repeat the call to resume")
    return checked.out


def evaluate(drafter: Name, **settings: Any) -> dict[str, Any]:
    """Return the object that `dflash-train eval --json` prints."""
    return from_json(to_json(_evaluate(os.fspath(drafter), EvalSettings.load(_plain(settings)))))


def bench(drafter: Name | None = None, **settings: Any) -> dict[str, Any]:
    """Write the costs file as `dflash-train bench` does, and return the object that its `--json` prints."""
    return from_json(to_json(_bench(os.fspath(drafter) if drafter else None, BenchSettings.load(_plain(settings)))))


def export(run: Name, **settings: Any) -> Path | str:
    """Write a drafter as `dflash-train export` does, and return `out`."""
    checked = ExportSettings.load(_plain(settings))
    _export(os.fspath(run), checked)
    return checked.out


def load_drafter(drafter: Name, checkpoint: str | int = "last") -> nn.Module:
    """Return the drafter of a run, an export or a Hub id, in float32 on the CPU."""
    return _load_drafter(os.fspath(drafter), str(checkpoint)).drafter


def _plain(value: Any) -> Any:
    """Turn paths, tuples and NumPy's values into what a config file would hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value
