"""`metrics.jsonl`. Each line describes an interval: the steps since the line before it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from statistics import fmean
from typing import Any

from dflash_shared.errors import accessing
from dflash_shared.storage.json_text import from_json, to_json
from dflash_shared.storage.local import sync, write_atomically
from dflash_shared.storage.location import Location
from dflash_train.data.noise import noise_level
from dflash_train.data.packing import RowOrder
from dflash_train.data.prefetch import Fetched
from dflash_train.formats.run_folder import METRICS_FILE
from dflash_train.training.opening import Run
from dflash_train.training.schedules import is_log_step, learning_rate
from dflash_train.training.step import StepResult, Trainer
from dflash_train.training.trackers import Track, tracking
from dflash_train.training.usage import peak_flops, peak_memory

# The fields of a `StepResult`, with `waited` and `ready` of its batch. Checkpoints store these as JSON,
# in which the loss and the norm of a skipped step become null.
_StepRecord = dict[str, Any]
# The keys of a line that differ between two runs of the same command.
TIMINGS = (
    "tokens_per_second",
    "slots_per_second",
    "mfu",
    "peak_memory_bytes",
    "queue_depth",
    "data_wait_seconds",
    "seconds",
)


class Metrics:
    """Collects the results of steps, and turns them into lines. Only rank 0, which has `track`, logs them."""

    def __init__(self, trainer: Trainer, order: RowOrder, run: Run, track: Track | None = None) -> None:
        self._settings = trainer.settings
        self._device = trainer.device
        self._peak_flops = trainer.ranks.world_size * peak_flops(trainer.device, trainer.dtype)
        self._order = order
        self._file = run.folder / METRICS_FILE
        self._track = track
        self._steps: list[_StepRecord] = []
        self._began = time.perf_counter()
        if interval := run.record.get("interval"):  # the checkpoint was saved in the middle of one
            self._steps = interval["steps"]
            self._began -= interval["seconds"]

    def add(self, result: StepResult, batch: Fetched[Any]) -> None:
        self._steps.append(asdict(result) | {"waited": batch.waited, "ready": batch.ready})

    def log_if_due(self, step: int) -> None:
        if is_log_step(step, self._settings):
            self.log(self.end_interval(step))

    def end_interval(self, step: int) -> dict[str, Any]:
        """End the interval with this step, and return its line."""
        settings = self._settings
        steps = self._steps
        self._steps = []
        seconds = self._seconds()
        progress = self._order.progress(self._order.rows_before(step + 1))

        finite_steps = [record for record in steps if not _was_skipped(record)]
        correct = _sums_by_slot(steps, "correct")
        labelled = _sums_by_slot(steps, "labelled")
        drafted_slots = zip(correct[1:], labelled[1:], strict=True)  # slot 0 holds the anchor
        tokens = sum(record["tokens"] for record in steps)
        room_for_tokens = len(steps) * settings.rows_per_step * settings.token_budget
        # Steps from an earlier release's checkpoint have no FLOPs, and count as average ones.
        flops = len(steps) * fmean(record["flops"] for record in steps if "flops" in record)

        return {
            "step": step,
            "epoch": progress.epochs,
            "tokens_seen": settings.continuation.tokens_before + progress.tokens,
            "loss": _mean(finite_steps, "loss"),
            "accuracy": sum(correct) / sum(labelled),
            "accuracy_by_slot": [hits / labels if labels else None for hits, labels in drafted_slots],
            "noise": noise_level(step, settings),
            "lr": learning_rate(step, settings),
            "grad_norm": _mean(finite_steps, "grad_norm"),
            "skipped_steps": len(steps) - len(finite_steps),
            "tokens_per_second": tokens / seconds,
            "slots_per_second": sum(labelled) / seconds,
            "mfu": flops / seconds / self._peak_flops,
            "peak_memory_bytes": peak_memory(self._device),
            "padding_share": 1 - tokens / room_for_tokens,
            "queue_depth": _mean(steps, "ready"),
            "data_wait_seconds": sum(record["waited"] for record in steps),
            "seconds": seconds,
        }

    def log(self, line: dict[str, Any]) -> None:
        if self._track is None:
            return
        with accessing("write", self._file), self._file.open("a", encoding="utf-8") as lines:
            lines.write(to_json(line) + "\n")
        sync(self._file)
        self._track(line)

    def restart_clock_if_logged(self) -> None:
        """Start to time the next interval, if this step ended one.

        The loop calls this last, so that the step's validation and checkpoint count in neither interval's rates.
        """
        if not self._steps:
            self._began = time.perf_counter()

    def checkpoint_fields(self) -> dict[str, Any]:
        """Return what a checkpoint in mid-interval must record, for a resumed run to log what an unbroken one would."""
        if not self._steps:
            return {}
        return {"interval": {"steps": self._steps, "seconds": self._seconds()}}

    def _seconds(self) -> float:
        return time.perf_counter() - self._began


@contextmanager
def open_metrics(trainer: Trainer, order: RowOrder, run: Run) -> Iterator[Metrics]:
    """Yield metrics that resume at the run's checkpoint. Lines of later steps are dropped, to be logged again."""
    if not trainer.ranks.is_leader:
        yield Metrics(trainer, order, run)
        return
    with tracking(trainer.settings, run.folder, run.steps_logged) as track:
        kept = [line for line in read_lines(Location(run.folder)) if line["step"] <= run.steps_logged]
        write_atomically(run.folder / METRICS_FILE, "".join(to_json(line) + "\n" for line in kept))
        yield Metrics(trainer, order, run, track)


def read_lines(run: Location) -> list[dict[str, Any]]:
    """Return the lines of a run's `metrics.jsonl`, without any that is half written or damaged."""
    lines = []
    for text in (run.read(METRICS_FILE) or b"").splitlines():
        with suppress(ValueError):
            lines.append(from_json(text))
    return [line for line in lines if isinstance(line, dict) and isinstance(line.get("step"), int)]


def _was_skipped(record: _StepRecord) -> bool:
    return not all(record[key] is not None and math.isfinite(record[key]) for key in ("loss", "grad_norm"))


def _mean(steps: list[_StepRecord], key: str) -> float | None:
    if not steps:
        return None
    return sum(record[key] for record in steps) / len(steps)


def _sums_by_slot(steps: list[_StepRecord], key: str) -> list[int]:
    counts_by_step = [record[key] for record in steps]
    return [sum(counts) for counts in zip(*counts_by_step, strict=True)]
