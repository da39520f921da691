"""Copies of the metrics for TensorBoard and Weights & Biases. Both are optional, and imported only when asked for."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dflash_shared.errors import DFlashError, reason
from dflash_shared.storage.local import write_atomically
from dflash_train.settings import ResolvedSettings, TrainSettings

Track = Callable[[dict[str, Any]], None]  # sends a line of `metrics.jsonl` to all trackers
_LogScalars = Callable[[int, dict[str, float]], object]  # sends a step and its numbers to one tracker


def require_trackers(settings: TrainSettings) -> None:
    """Refuse a tracker whose package is missing, before any work is done."""
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name) and find_spec(name) is None:
            raise DFlashError(f"--{name} needs its package; install it with pip install 'dflash-offline[{name}]'")


@contextmanager
def tracking(settings: ResolvedSettings, run: Path, steps_done: int) -> Iterator[Track]:
    """Open the trackers that the settings ask for, and yield a function that sends a line to them."""
    with ExitStack() as stack:
        trackers: list[_LogScalars] = []
        if settings.tensorboard:
            trackers.append(stack.enter_context(_tensorboard(run, steps_done)))
        if settings.wandb:
            trackers.append(stack.enter_context(_wandb(settings, run)))

        def track(line: dict[str, Any]) -> None:
            scalars = _scalars(line)
            step = int(scalars.pop("step"))
            for log_scalars in trackers:
                log_scalars(step, scalars)

        yield track


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    """Trackers plot only numbers. So each slot's accuracy gets a name of its own, and lists and nulls are left out."""
    values = dict(line)
    for slot, accuracy in enumerate(line["accuracy_by_slot"], start=1):
        values[f"accuracy/slot_{slot}"] = accuracy
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


@contextmanager
def _tensorboard(run: Path, steps_done: int) -> Iterator[_LogScalars]:
    from torch.utils.tensorboard import SummaryWriter

    # The steps after the checkpoint are taken again, and `purge_step` hides their earlier points.
    with SummaryWriter(str(run / "tensorboard"), purge_step=steps_done + 1) as writer:

        def log_scalars(step: int, scalars: dict[str, float]) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log_scalars


@contextmanager
def _wandb(settings: ResolvedSettings, run: Path) -> Iterator[_LogScalars]:
    import wandb

    id_file = run / "wandb-id"  # kept so that a resume continues the same W&B run
    if not id_file.exists():
        write_atomically(id_file, uuid.uuid4().hex)
    try:
        session = wandb.init(
            id=id_file.read_text(encoding="utf-8").strip(),
            project=os.environ.get("WANDB_PROJECT", "dflash-offline"),
            name=run.name,
            dir=run,
            config=settings.result_settings(),
            resume="allow",
        )
    except wandb.Error as error:
        raise DFlashError(f"--wandb cannot start ({reason(error)}); log in, or set WANDB_MODE=offline") from None
    with session:
        yield lambda step, scalars: session.log(scalars, step=step, commit=True)
