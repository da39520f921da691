"""A trainer's state into a checkpoint and back, for any number of processes on either side.

Training pauses only while the state is copied to the leader's host memory. One thread then writes, checksums and
uploads it while the steps go on. The price is host memory for one checkpoint: 14 GB for the 27B target's drafter.
"""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from dflash_shared.storage.local import write_atomically
from dflash_shared.terminal import note
from dflash_train.formats import checkpoints
from dflash_train.formats.checkpoints import MODEL, OPTIMIZER
from dflash_train.runtime.ranks import whole
from dflash_train.training.step import Trainer


class Saver:
    """Writes a run's checkpoints in the background. Every rank uses one, in a `with` block whose end waits for them."""

    def __init__(self, trainer: Trainer, run: Path, publish: Callable[[], None]) -> None:
        """publish: uploads the run's folder, if the run is on S3."""
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._run = run
        self._publish = publish
        self._host_copy: dict[str, dict[str, Tensor]] = {MODEL: {}, OPTIMIZER: {}}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._pending: deque[Future[None]] = deque()

    def __enter__(self) -> Self:
        self._ranks.by_leader(self._publish)  # a bucket that refuses the run should do so before the first step
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self._ranks.by_leader(self._wait)
            elif isinstance(error, Exception):  # and not a second Ctrl-C, which must not wait
                self._wait_after_failure()
        finally:
            self._writer.shutdown(wait=False, cancel_futures=True)

    def save(self, step: int, facts: dict[str, Any]) -> None:
        """Copy the trainer's state, and start to write it with `facts` in its record. Every rank must call this."""
        self._ranks.by_leader(self._wait)  # the checkpoint before is written from the same buffers
        self._gather(self._trainer.drafter.state_dict(), self._host_copy[MODEL])
        self._gather(self._trainer.optimizer.tensors(), self._host_copy[OPTIMIZER])
        self._start(partial(self._write, step, deepcopy(facts)))  # later steps change the caller's facts

    def write_text(self, name: str, text: str) -> None:
        """Replace a file of the run. It takes its turn in the writer's thread, so never happens during an upload."""
        self._start(partial(write_atomically, self._run / name, text))

    def raise_if_failed(self) -> None:
        """Raise the error of a write that has failed, without waiting for any."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()

    def _gather(self, state: Mapping[str, Tensor], buffers: dict[str, Tensor]) -> None:
        """One tensor at a time, so that no device holds the whole state."""
        for name, shard in state.items():
            tensor = whole(shard)
            if not self._ranks.is_leader:
                continue
            if name not in buffers:  # kept, because pinning memory is slower than copying to it
                buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            buffers[name].copy_(tensor)

    def _start(self, work: Callable[[], None]) -> None:
        if self._ranks.is_leader:
            self._pending.append(self._writer.submit(work))

    def _write(self, step: int, facts: dict[str, Any]) -> None:
        checkpoints.write(self._run, step, self._host_copy, facts, self._trainer.settings.keep_checkpoints)
        self._publish()

    def _wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def _wait_after_failure(self) -> None:
        """A checkpoint under way is still worth having, and its error must not hide the one that ended the run."""
        for write in self._pending:
            if error := write.exception():
                note(f"warning: the last write to the run failed too: {error}")


def restore(trainer: Trainer, run: Path, step: int) -> None:
    """Give every rank its part of a checkpoint, which only the leader need be able to read."""
    folder = checkpoints.folder_of(run, step)
    _hand_out(trainer, partial(checkpoints.read_tensors, folder / MODEL), trainer.set_weight)
    _hand_out(trainer, partial(checkpoints.read_optimizer, folder), trainer.optimizer.restore)


def _hand_out(trainer: Trainer, read: Callable[[], dict[str, Tensor]], put: Callable[[str, Tensor], None]) -> None:
    """The leader calls `read`, and every rank calls `put` with one tensor at a time."""
    ranks = trainer.ranks
    tensors: dict[str, Tensor] = {}

    def read_and_describe() -> dict[str, tuple[torch.Size, torch.dtype]]:
        tensors.update(read())
        return {name: (each.shape, each.dtype) for name, each in tensors.items()}

    for name, (shape, dtype) in ranks.by_leader(read_and_describe).items():
        own = tensors.pop(name) if ranks.is_leader else torch.empty(shape, dtype=dtype)
        put(name, ranks.broadcast(own.to(trainer.device, copy=True)))
