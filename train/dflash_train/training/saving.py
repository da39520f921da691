"""Writing checkpoints in the background. `resume.py` reads them back, and `formats/checkpoints.py` has the format.

A checkpoint is saved in two parts:
1. Training pauses while the ranks gather the weights and the optimiser's state into the leader's host memory.
2. One thread of the leader writes, checksums and uploads that copy, while training goes on.

The price is host memory for one checkpoint: 14 GB for the 27B target's drafter. There is only one such copy, so a
save first waits for the one before it.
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
    """Saves a run's checkpoints. Every rank uses one, in a `with` block whose end waits for the last write.

    publish: uploads the run's folder if the run is on S3. Only the leader calls it.
    """

    def __init__(self, trainer: Trainer, run: Path, publish: Callable[[], None]) -> None:
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._run = run
        self._publish = publish
        # These three are used by the leader only.
        self._host_copy: dict[str, dict[str, Tensor]] = {MODEL: {}, OPTIMIZER: {}}  # by file, then by tensor
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="saver")  # one thread, so writes keep their order
        self._pending_writes: deque[Future[None]] = deque()  # the oldest first

    def __enter__(self) -> Self:
        self._ranks.by_leader(self._publish)  # a bucket that refuses the run should do so before the first step
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._ranks.by_leader(self._wait_for_writes)
            elif isinstance(error, Exception):  # which a second Ctrl-C is not: that must end the run at once
                self._finish_writes_after_error()
        finally:
            self._writer.shutdown(wait=False, cancel_futures=True)

    def save(self, step: int, record_fields: dict[str, Any]) -> None:
        """Copy the trainer's state and start to write it, with those fields in its record. All ranks call this."""
        self._ranks.by_leader(self._wait_for_writes)  # the checkpoint before may still be reading the host copy
        self._copy_to_host(self._trainer.drafter.state_dict(), self._host_copy[MODEL])
        self._copy_to_host(self._trainer.optimizer.tensors(), self._host_copy[OPTIMIZER])
        record_fields = deepcopy(record_fields)  # later steps add to the caller's lists
        self._in_background(partial(self._write_checkpoint, step, record_fields))

    def write_text(self, name: str, text: str) -> None:
        """Replace a file of the run. This waits its turn in the writer's thread, so it cannot disturb an upload."""
        self._in_background(partial(write_atomically, self._run / name, text))

    def raise_if_failed(self) -> None:
        """Raise the error of any write that has failed. This does not wait for those that are under way."""
        while self._pending_writes and self._pending_writes[0].done():
            self._pending_writes.popleft().result()

    def _copy_to_host(self, state: Mapping[str, Tensor], buffers: dict[str, Tensor]) -> None:
        """Gather one tensor at a time into the leader's `buffers`, so that no device holds the whole state."""
        for name, shard in state.items():
            tensor = whole(shard)  # an all-gather if it is sharded, so the other ranks must take part
            if not self._ranks.is_leader:
                continue
            if name not in buffers:  # buffers are used again, because pinning memory is slower than copying to it
                buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            buffers[name].copy_(tensor)

    def _in_background(self, write: Callable[[], None]) -> None:
        """Queue a write on the leader. On the other ranks, this does nothing."""
        if self._ranks.is_leader:
            self._pending_writes.append(self._writer.submit(write))

    def _write_checkpoint(self, step: int, record_fields: dict[str, Any]) -> None:
        checkpoints.write(self._run, step, self._host_copy, record_fields, self._trainer.settings.keep_checkpoints)
        self._publish()

    def _wait_for_writes(self) -> None:
        """Wait until nothing is pending, or raise the error of the first write that failed."""
        while self._pending_writes:
            self._pending_writes.popleft().result()

    def _finish_writes_after_error(self) -> None:
        """Let a checkpoint that is under way finish, since it is still worth having.

        This makes no collective, because another rank may be dead. It raises nothing, because that would hide the
        error that ended the run.
        """
        for write in self._pending_writes:
            write_error = write.exception()  # which waits for the write
            if write_error:
                note(f"warning: the last write to the run failed too: {write_error}")
