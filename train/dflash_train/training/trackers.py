"""Copies of the metrics for TensorBoard and Weights & Biases, which are optional."""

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

Log = Callable[[int, dict[str, float]], object]


def require_trackers(settings: TrainSettings) -> None:
    for name in ("tensorboard", "wandb"):
        if getattr(settings, name) and find_spec(name) is None:
            raise DFlashError(f"--{name} needs its package; install it with pip install 'dflash-offline[{name}]'")


@contextmanager
def tracking(settings: ResolvedSettings, run: Path, done: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that takes a line of the metrics."""
    with ExitStack() as stack:
        wanted = ((settings.tensorboard, _tensorboard), (settings.wandb, _wandb))
        logs = [stack.enter_context(tracker(settings, run, done)) for on, tracker in wanted if on]

        def track(line: dict[str, Any]) -> None:
            slots = {f"accuracy/slot_{slot}": each for slot, each in enumerate(line["accuracy_by_slot"], 1)}
            scalars = {name: each for name, each in (line | slots).items() if isinstance(each, int | float)}
            step = int(scalars.pop("step"))
            for log in logs:
                log(step, scalars)

        yield track


@contextmanager
def _tensorboard(settings: ResolvedSettings, run: Path, done: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    # Steps after the checkpoint are taken again, and their earlier points are hidden.
    with SummaryWriter(str(run / "tensorboard"), purge_step=done + 1) as writer:

        def log(step: int, scalars: dict[str, float]) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log


@contextmanager
def _wandb(settings: ResolvedSettings, run: Path, done: int) -> Iterator[Log]:
    import wandb

    file = run / "wandb-id"  # so that a resume continues the same run there
    if not file.exists():
        write_atomically(file, uuid.uuid4().hex)
    identity = file.read_text(encoding="utf-8").strip()
    options: dict[str, Any] = {"project": os.environ.get("WANDB_PROJECT", "dflash-offline"), "resume": "allow"}
    try:
        session = wandb.init(id=identity, name=run.name, dir=run, config=settings.result_settings(), **options)
    except wandb.Error as error:
        raise DFlashError(f"--wandb cannot start ({reason(error)}); log in, or set WANDB_MODE=offline") from None
    with session:
        yield lambda step, scalars: session.log(scalars, step=step, commit=True)
