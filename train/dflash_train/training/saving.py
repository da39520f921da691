"""Asynchronous checkpointing, and restoring a trainer from a checkpoint. `run/checkpoints.py` has the format.

1. Training pauses while the ranks gather the weights and the optimiser's state into rank 0's host memory.
2. A thread checks that copy for divergence, writes it and checksums it, while training continues.
3. For a run on S3, another thread uploads it (`run/uploads.py`).

The price is host memory for one checkpoint: 14 GB for the 27B target's drafter. There is only one such copy, so a
save first waits for the write before it, though not for its upload.

A skipped step is saved like any other, but its weights may be to blame. So no older checkpoint is pruned for it, and
it is discarded if the run diverges before another step succeeds.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from dflash_shared.terminal import note
from dflash_train.drafter.finite import NotFinite, is_finite
from dflash_train.optim.schedules import is_branch_point, is_checkpoint_step
from dflash_train.run import checkpoints
from dflash_train.run.checkpoints import MODEL, OPTIMIZER
from dflash_train.run.uploads import Uploader
from dflash_train.runtime.ranks import full_tensor
from dflash_train.training.step import Trainer, diverged

_LARGEST_WEIGHT = math.sqrt(torch.finfo(torch.float32).max)  # beyond this, the squares in a norm overflow


class Saver:
    """Saves a run's checkpoints. Every rank uses one, in a `with` block whose end waits for the last write and upload.

    uploader: only rank 0 of a run on S3 has one.
    """

    def __init__(self, trainer: Trainer, run: Path, uploader: Uploader | None = None) -> None:
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._run = run
        self._uploader = uploader
        # These are used by rank 0 only.
        self._host_copy: dict[str, dict[str, Tensor]] = {MODEL: {}, OPTIMIZER: {}}  # by file, then by tensor
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="saver")  # one thread, so writes keep their order
        self._pending_writes: deque[Future[None]] = deque()  # the oldest first
        self._records: checkpoints.Records = {}
        self._has_failed = False  # later writes build on earlier ones, so none follows one that failed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self.wait(for_upload=True)
            elif isinstance(error, Exception):  # which a second Ctrl-C is not: that must end the run at once
                self._finish_writes_after_error()
        finally:
            self._writer.shutdown(wait=False, cancel_futures=True)

    def save(self, step: int, record_fields: dict[str, Any]) -> None:
        """Copy the trainer's state and start to write it, with those fields in its record. All ranks call this."""
        self.wait()  # the checkpoint before may still be reading the host copy
        self._ranks.expect_slow("saving a checkpoint")
        self._copy_to_host(self._trainer.drafter.state_dict(), self._host_copy[MODEL])
        self._copy_to_host(self._trainer.optimizer.tensors(), self._host_copy[OPTIMIZER])

        fields = deepcopy(record_fields)  # later steps add to the caller's lists
        awaits_validation = checkpoints.METRICS_LINE in fields
        if awaits_validation and not is_checkpoint_step(step, self._trainer.settings):
            fields[checkpoints.ONLY_TO_VALIDATE] = True
        if is_branch_point(step, self._trainer.settings):
            fields[checkpoints.BRANCH_POINT] = True
        if self._trainer.skipped:
            fields[checkpoints.SKIPPED] = self._trainer.skipped
        self.in_background(partial(self._write_checkpoint, step, fields))
        if not awaits_validation:  # which may yet discard this checkpoint
            self.prune()

    def prune(self) -> None:
        """Apply `--keep-checkpoints`."""

        def prune() -> None:
            self._records = checkpoints.prune(self._run, self._trainer.settings.keep_checkpoints, self._records)

        if not self._trainer.skipped:
            self.in_background(prune)

    @contextmanager
    def discarding_on_divergence(self, step: int) -> Iterator[None]:
        """If the block finds on all ranks that the weights have diverged, delete the checkpoints that hold them."""
        try:
            yield
        except NotFinite:
            first_skipped = step + 1 - self._trainer.skipped
            self.in_background(partial(self._remove_from, min(step, first_skipped)))
            self.wait(for_upload=True)
            raise

    def wait(self, *, for_upload: bool = False) -> None:
        """Wait until all is on the disk, or also on S3. Every rank must call this, and all raise a write's error."""
        self._ranks.expect_slow("saving a checkpoint")
        self._ranks.on_rank_0(self._wait_for_writes)
        if for_upload:
            self._ranks.on_rank_0(self._wait_for_upload)

    def raise_if_failed(self) -> None:
        """Raise the error of any write or upload that has failed. This does not wait for those that are under way."""
        while self._pending_writes and self._pending_writes[0].done():
            self._pending_writes.popleft().result()
        if self._uploader:
            self._uploader.raise_if_failed()

    def _copy_to_host(self, state: Mapping[str, Tensor], buffers: dict[str, Tensor]) -> None:
        """Gather one tensor at a time into rank 0's `buffers`, so that no device holds the full state."""
        for name, shard in state.items():
            tensor = full_tensor(shard)  # an all-gather if it is sharded, so the other ranks must take part
            if not self._ranks.is_main:
                continue
            if name not in buffers:  # buffers are used again, because pinning memory is slower than copying to it
                buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            buffers[name].copy_(tensor)

    def in_background(self, write: Callable[[], None]) -> None:
        """Queue a change to the run's folder on rank 0. On the other ranks, this does nothing."""
        if self._ranks.is_main:
            self._pending_writes.append(self._writer.submit(self._carry_out, write))

    def _carry_out(self, write: Callable[[], None]) -> None:
        if self._has_failed:
            return
        try:
            with self._uploader.changing() if self._uploader else nullcontext():
                write()
        except Exception:
            self._has_failed = True
            raise

    def _write_checkpoint(self, step: int, fields: dict[str, Any]) -> None:
        """Only here are the weights themselves checked, since on the host copy that stalls no device."""
        for name, tensor in (self._host_copy[MODEL] | self._host_copy[OPTIMIZER]).items():
            if not is_finite(tensor):
                raise diverged(step, f"{name} is not finite")
        for name, weight in self._host_copy[MODEL].items():
            if weight.numel() and max(-weight.min(), weight.max()) > _LARGEST_WEIGHT:
                raise diverged(step, f"the square of {name} is not finite")
        checkpoints.write(self._run, step, self._host_copy, fields)

    def _remove_from(self, first_step: int) -> None:
        for step in checkpoints.steps_of(self._run):
            if step >= first_step:
                checkpoints.remove(self._run, step)

    def _wait_for_writes(self) -> None:
        """Wait until nothing is pending, or raise the error of the first write that failed."""
        while self._pending_writes:
            self._pending_writes.popleft().result()

    def _wait_for_upload(self) -> None:
        if self._uploader:
            self._uploader.wait(through_outage=True)
            self._uploader.raise_if_failed()

    def _finish_writes_after_error(self) -> None:
        """Let a checkpoint that is under way finish, since it is still worth having.

        This makes no collective, because another rank may be dead. It raises nothing, because that would hide the
        error that ended the run.
        """
        self._ranks.expect_slow("saving a checkpoint")
        for write in self._pending_writes:
            if write_error := write.exception():  # which waits for the write
                note(f"warning: the last write to the run failed too: {write_error}")
        if self._uploader:
            self._uploader.wait(through_outage=False)


def restore(trainer: Trainer, run: Path, step: int) -> None:
    """Load a checkpoint's weights and optimiser state. Every rank must call this, but only rank 0 reads files."""
    folder = checkpoints.folder_of(run, step)
    _broadcast(trainer, partial(checkpoints.read_tensors, folder / MODEL), into=trainer.set_weight)
    _broadcast(trainer, partial(checkpoints.read_optimizer, folder), into=trainer.optimizer.restore)
    trainer.skipped = trainer.ranks.on_rank_0(lambda: checkpoints.record_of(run, step).get(checkpoints.SKIPPED, 0))


def _broadcast(trainer: Trainer, read: Callable[[], dict[str, Tensor]], into: Callable[[str, Tensor], None]) -> None:
    """Read tensors on rank 0, and call `into` on every rank with one at a time, so that no device holds them all."""
    ranks = trainer.ranks
    tensors: dict[str, Tensor] = {}  # stays empty on the other ranks

    def load() -> dict[str, tuple[torch.Size, torch.dtype]]:
        tensors.update(read())
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    for name, (shape, dtype) in ranks.on_rank_0(load).items():
        on_host = tensors.pop(name) if ranks.is_main else torch.empty(shape, dtype=dtype)
        into(name, ranks.broadcast(on_host.to(trainer.device, copy=True)))
