"""`metrics.jsonl`. A line describes the steps since the line before it."""

import json
import time
from pathlib import Path
from typing import Any

import torch

from dflash_shared.files import sync, write_atomically
from dflash_train.prefetch import Fetched
from dflash_train.schedules import learning_rate, noise_level
from dflash_train.settings import ResolvedSettings
from dflash_train.step import StepResult


class Metrics:
    def __init__(self, file: Path, settings: ResolvedSettings, resumed_step: int) -> None:
        self._file = file
        self._settings = settings
        # Steps after the checkpoint will be taken, and logged, again.
        lines = file.read_text(encoding="utf-8", errors="replace").splitlines() if file.exists() else []
        write_atomically(file, "".join(f"{line}\n" for line in lines if _step_of(line) <= resumed_step))
        self.restart()

    def restart(self) -> None:
        """Begin a new interval. Time before this, as for validation or a checkpoint, is not in the rates."""
        self._results: list[StepResult] = []
        self._waited, self._ready, self._began = 0.0, 0, time.perf_counter()

    def add(self, result: StepResult, fetched: Fetched[Any]) -> None:
        self._results.append(result)
        self._waited += fetched.waited
        self._ready += fetched.ready

    def summary(self, step: int) -> dict[str, Any]:
        settings, results = self._settings, self._results
        seconds = time.perf_counter() - self._began
        correct = torch.stack([each.correct for each in results]).sum(0).tolist()
        labelled = torch.stack([each.labelled for each in results]).sum(0).tolist()
        tokens = sum(each.tokens for each in results)
        return {
            "step": step,
            "loss": sum(each.loss for each in results) / len(results),
            "accuracy": sum(correct) / sum(labelled),
            "accuracy_by_slot": [a / b if b else None for a, b in zip(correct[1:], labelled[1:], strict=True)],
            "noise": noise_level(step, settings),
            "lr": learning_rate(step, settings),
            "grad_norm": sum(each.grad_norm for each in results) / len(results),
            "tokens_per_second": tokens / seconds,
            "slots_per_second": sum(labelled) / seconds,
            "padding_share": 1 - tokens / (len(results) * settings.rows_per_step * settings.token_budget),
            "queue_depth": self._ready / len(results),
            "data_wait_seconds": self._waited,
            "seconds": seconds,
        }

    def write(self, line: dict[str, Any]) -> None:
        with self._file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        sync(self._file)


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, LookupError, TypeError):
        return float("inf")  # cut short by a crash
