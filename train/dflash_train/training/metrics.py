"""`metrics.jsonl`. A line describes the steps since the line before it."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from dflash_shared.storage.local import sync, write_atomically
from dflash_train.data.noise import noise_level
from dflash_train.data.packing import RowOrder
from dflash_train.data.prefetch import Fetched
from dflash_train.training.schedules import learning_rate
from dflash_train.training.step import StepResult, Trainer
from dflash_train.training.usage import peak_flops, peak_memory


class Metrics:
    def __init__(self, trainer: Trainer, order: RowOrder, interval: dict[str, Any] | None) -> None:
        """interval: what `unwritten` gave for the checkpoint that is resumed."""
        self._settings = trainer.settings
        self._device = trainer.device
        self._peak_flops = trainer.ranks.world_size * peak_flops(trainer.device, trainer.dtype)
        self._order = order
        self._output: tuple[Path, Callable[[dict[str, Any]], None]] | None = None
        self._steps: list[dict[str, Any]] = interval["steps"] if interval else []
        self._began = time.perf_counter() - (interval["seconds"] if interval else 0)

    def write_to(self, file: Path, resumed_step: int, track: Callable[[dict[str, Any]], None]) -> None:
        # Steps after the checkpoint will be taken, and logged, again.
        lines = file.read_text(encoding="utf-8", errors="replace").splitlines() if file.exists() else []
        write_atomically(file, "".join(f"{line}\n" for line in lines if _step_of(line) <= resumed_step))
        self._output = file, track

    def add(self, result: StepResult, fetched: Fetched[Any]) -> None:
        self._steps.append(asdict(result) | {"waited": fetched.waited, "ready": fetched.ready})

    def unwritten(self) -> dict[str, Any]:
        """For a checkpoint between two lines, so that a resumed run logs what an unbroken one would."""
        return {"interval": {"steps": self._steps, "seconds": time.perf_counter() - self._began}} if self._steps else {}

    def restart_if_written(self) -> None:
        """Time before this, as for validation or a checkpoint, is not in the rates."""
        if not self._steps:
            self._began = time.perf_counter()

    def summary(self, step: int) -> dict[str, Any]:
        settings, steps, seconds = self._settings, self._steps, time.perf_counter() - self._began
        correct, labelled = (
            list(map(sum, zip(*(each[n] for each in steps), strict=True))) for n in ("correct", "labelled")
        )
        tokens, taken = (
            sum(each["tokens"] for each in steps),
            [e for e in steps if math.isfinite(e["loss"] + e["grad_norm"])],
        )

        progress = self._order.progress(step * settings.rows_per_step)
        counted = [each["flops"] for each in steps if "flops" in each]  # an earlier release's steps have none

        def mean(name: str, over: list[dict[str, Any]]) -> float | None:
            return sum(each[name] for each in over) / len(over) if over else None

        return {
            "step": step,
            "epoch": progress.epochs,
            "tokens_seen": progress.tokens,
            "loss": mean("loss", taken),
            "accuracy": sum(correct) / sum(labelled),
            "accuracy_by_slot": [a / b if b else None for a, b in zip(correct[1:], labelled[1:], strict=True)],
            "noise": noise_level(step, settings),
            "lr": learning_rate(step, settings),
            "grad_norm": mean("grad_norm", taken),
            "skipped_steps": len(steps) - len(taken),
            "tokens_per_second": tokens / seconds,
            "slots_per_second": sum(labelled) / seconds,
            "mfu": fmean(counted) * len(steps) / seconds / self._peak_flops,
            "peak_memory_bytes": peak_memory(self._device),
            "padding_share": 1 - tokens / (len(steps) * settings.rows_per_step * settings.token_budget),
            "queue_depth": mean("ready", steps),
            "data_wait_seconds": sum(each["waited"] for each in steps),
            "seconds": seconds,
        }

    def write(self, line: dict[str, Any]) -> None:
        self._steps = []
        if self._output:
            file, track = self._output
            with file.open("a", encoding="utf-8") as lines:
                lines.write(json.dumps(line) + "\n")
            sync(file)
            track(line)


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"]
    except (ValueError, LookupError, TypeError):
        return float("inf")  # cut short by a crash
