"""Logging to `metrics.jsonl`, TensorBoard and Weights & Biases. Each line covers the steps since the line before it.

A checkpoint records whatever is not logged yet, so a resumed run logs the same lines as an uninterrupted one.
"""

import os
import time
import uuid
from contextlib import ExitStack
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

import numpy as np

from dflash_shared.errors import DFlashError, accessing, reason
from dflash_shared.storage.location import Location, sync, write_atomically
from dflash_shared.storage.sealed import to_json
from dflash_train.data.batches import Fetched, SequenceOrder, sequences_before
from dflash_train.run.checkpoints import METRICS_LINE
from dflash_train.run.folder import METRICS_FILE, read_metrics
from dflash_train.schedules import is_checkpoint_step, learning_rate, noise_level
from dflash_train.settings import TrainSettings
from dflash_train.training.estimate import peak_flops, peak_memory
from dflash_train.training.opening import Run
from dflash_train.training.step import StepResult, Trainer

# The fields of a `StepResult`, with `waited` and `ready` of its batch. Checkpoints store these as JSON,
# in which the loss and the norm of a skipped step become null.
_StepRecord = dict[str, Any]


class Metrics:
    """Collects the results of steps, and turns them into lines. Only rank 0 logs them."""

    def __init__(self, trainer: Trainer, order: SequenceOrder, run: Run, block_flops: int, held: ExitStack) -> None:
        """Resume at the run's checkpoint. block_flops: from the cost estimate. held: keeps TensorBoard and W&B open."""
        self._trainer = trainer
        self._order = order
        self._run = run
        self._block_flops = block_flops
        self._tensorboard: Any = None
        self._wandb: Any = None
        if trainer.ranks.is_main:
            self._open_trackers(held)
            # The lines of later steps are dropped, to be logged again.
            kept = [line for line in read_metrics(Location(run.folder)) if line["step"] <= run.steps_logged]
            write_atomically(run.folder / METRICS_FILE, "".join(to_json(line) + "\n" for line in kept))
        self._peak_flops = trainer.ranks.world_size * peak_flops(trainer.device, trainer.dtype)
        self._line_to_validate = run.line_to_validate
        self._timings: dict[str, Any] = {}  # the part of the latest line that differs between runs of one command
        interval = run.record.get("interval", {"steps": [], "seconds": 0})  # if it was saved between two lines
        self._steps: list[_StepRecord] = interval["steps"]
        self._began = time.perf_counter() - interval["seconds"]

    def record(self, result: StepResult, batch: Fetched[Any]) -> None:
        """Add a step, and log a line if one is due. That of a validated step waits for `log_validated`."""
        settings = self._run.settings
        self._steps.append(asdict(result) | {"waited": batch.waited, "ready": batch.ready})
        if self._run.validates(batch.step):
            self._line_to_validate = self._end_interval(batch.step)
        elif batch.step == 1 or batch.step % settings.log_every == 0 or is_checkpoint_step(batch.step, settings):
            self._log(self._end_interval(batch.step))

    def log_validated(self, scores: dict[str, Any]) -> None:
        assert self._line_to_validate
        self._log(self._line_to_validate | scores)
        self._line_to_validate = None

    def checkpoint_fields(self) -> dict[str, Any]:
        """Return what is not logged yet, for a checkpoint's record."""
        if self._line_to_validate:  # without its timings, which would make the checkpoints of equal runs differ
            return {METRICS_LINE: self._line_to_validate | dict.fromkeys(self._timings)}
        if self._steps:
            return {"interval": {"steps": self._steps, "seconds": time.perf_counter() - self._began}}
        return {}

    def restart_clock_if_logged(self) -> None:
        """The loop calls this last, so that a step's validation and checkpoint count in no line's throughput."""
        if not self._steps:
            self._began = time.perf_counter()

    def _end_interval(self, step: int) -> dict[str, Any]:
        """Return the line for the steps up to this one."""
        settings = self._run.settings
        steps, self._steps = self._steps, []
        seconds = time.perf_counter() - self._began
        epochs, tokens_seen = self._order.progress(sequences_before(step + 1, settings))

        # A step that was skipped has a loss or a norm that is not finite, or None, which NumPy reads as NaN.
        taken = [each for each in steps if np.isfinite(np.array([each["loss"], each["grad_norm"]], float)).all()]
        correct = np.sum([each["correct"] for each in steps], axis=0).tolist()  # by slot
        labelled = np.sum([each["labelled"] for each in steps], axis=0).tolist()
        drafted_slots = zip(correct[1:], labelled[1:], strict=True)  # slot 0 holds the anchor
        tokens = sum(each["tokens"] for each in steps)
        room_for_tokens = len(steps) * settings.rows_per_step * settings.token_budget

        self._timings = {
            "tokens_per_second": tokens / seconds,
            "slots_per_second": sum(labelled) / seconds,
            "mfu": labelled[1] * self._block_flops / seconds / self._peak_flops,  # every block has a label in slot 1
            "peak_memory_bytes": peak_memory(self._trainer.device),
            "queue_depth": _mean(steps, "ready"),
            "data_wait_seconds": sum(each["waited"] for each in steps),
            "seconds": seconds,
        }
        return {
            "step": step,
            "epoch": epochs,
            "tokens_seen": settings.continuation.tokens_before + tokens_seen,
            "loss": _mean(taken, "loss"),
            "accuracy": sum(correct) / sum(labelled),
            "accuracy_by_slot": [hits / labels if labels else None for hits, labels in drafted_slots],
            "noise": noise_level(step, settings),
            "lr": learning_rate(step, settings),
            "grad_norm": _mean(taken, "grad_norm"),
            "skipped_steps": len(steps) - len(taken),
            "padding_share": 1 - tokens / room_for_tokens,
            **self._timings,
        }

    def _log(self, line: dict[str, Any]) -> None:
        if not self._trainer.ranks.is_main:
            return
        file = self._run.folder / METRICS_FILE
        with accessing("write", file), file.open("a", encoding="utf-8") as lines:
            lines.write(to_json(line) + "\n")
        sync(file)

        # Trackers plot only numbers. So each slot's accuracy gets a name of its own, and lists and nulls are left out.
        values = line | {f"accuracy/slot_{slot}": value for slot, value in enumerate(line["accuracy_by_slot"], start=1)}
        step = values.pop("step")
        scalars = {name: value for name, value in values.items() if isinstance(value, int | float)}
        if self._tensorboard:
            for name, value in scalars.items():
                self._tensorboard.add_scalar(name, value, step)
            self._tensorboard.flush()
        if self._wandb:
            self._wandb.log(scalars, step=step, commit=True)

    def _open_trackers(self, held: ExitStack) -> None:
        run = self._run
        if run.settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            # The steps after the checkpoint are taken again, and `purge_step` hides their earlier points.
            writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.steps_logged + 1)
            self._tensorboard = held.enter_context(writer)
        if run.settings.wandb:
            import wandb

            id_file = run.folder / "wandb-id"  # kept so that a resume continues the same W&B run
            if not id_file.exists():
                write_atomically(id_file, uuid.uuid4().hex)
            try:
                session = wandb.init(
                    id=id_file.read_text(encoding="utf-8").strip(),
                    project=os.environ.get("WANDB_PROJECT", "dflash-offline"),
                    name=run.folder.name,
                    dir=run.folder,
                    config=run.settings.result_settings(),
                    resume="allow",
                )
            except wandb.Error as error:
                raise DFlashError(f"--wandb cannot start ({reason(error)}); log in or set WANDB_MODE=offline") from None
            self._wandb = held.enter_context(session)


def _mean(steps: list[_StepRecord], key: str) -> float | None:
    return sum(each[key] for each in steps) / len(steps) if steps else None


def require_trackers(settings: TrainSettings) -> None:
    """Refuse a tracker whose package is missing, before any work is done."""
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name) and find_spec(name) is None:
            raise DFlashError(f"--{name} needs its package; install it with pip install 'dflash-offline[{name}]'")
