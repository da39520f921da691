"""Asynchronous checkpointing, and restoring a trainer from a checkpoint. `run/checkpoints.py` has the format.

1. Training pauses while the ranks gather the weights and the optimiser's state into rank 0's host memory: 14 GB for
   the 27B target's drafter. There is only one such copy, so a save first waits for the write before it.
2. A thread checks that copy for divergence, writes it and checksums it, while training continues.
3. For a run on S3, another thread uploads what is new in the folder. So training never waits for S3, and after an
   outage only the checkpoints that are still kept are sent. Pruning cannot free the files of an upload that is under
   way, so at worst the disk holds the kept checkpoints twice.

A checkpoint's weights are its commit marker on S3: the last of its files to be uploaded, and the first to be deleted.
A folder without them is no checkpoint, and older ones are deleted only after newer ones are complete.

A skipped step is saved like any other, but its weights may be to blame. So no older checkpoint is pruned for it, and
it is discarded if the run diverges before another step succeeds.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from dflash_shared.storage import retry
from dflash_shared.storage.s3_mirror import Publish
from dflash_shared.terminal import note
from dflash_shared.upgrade.runs import read_sharded_optimizer
from dflash_train.drafter.finite import NotFinite, is_finite
from dflash_train.run import checkpoints
from dflash_train.run.checkpoints import MODEL, OPTIMIZER, read_tensors
from dflash_train.runtime.ranks import full_tensor
from dflash_train.schedules import is_branch_point, is_checkpoint_step
from dflash_train.training.step import Trainer, diverged

_LARGEST_WEIGHT = math.sqrt(torch.finfo(torch.float32).max)  # beyond this, the squares in a norm overflow


class Saver:
    """Saves checkpoints. Every rank uses one, in a `with` block whose end waits for the last write and upload."""

    def __init__(self, trainer: Trainer, run: Path, publish: Publish = lambda *_: None) -> None:
        self._trainer = trainer
        self._ranks = trainer.ranks
        self._run = run
        # These are used by rank 0 only.
        self._publish = publish  # does one upload, or locally nothing
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="saver")  # one thread each, to keep the order
        self._uploader = ThreadPoolExecutor(1, thread_name_prefix="uploader")
        self._last_write = self._last_upload = self._writer.submit(lambda: None)  # each fails if any before it has
        self._folder_lock = threading.Lock()  # an upload never takes its snapshot in the middle of a write
        self._is_closed = False
        self._host_copy: dict[str, dict[str, Tensor]] = {MODEL: {}, OPTIMIZER: {}}  # by file, then by tensor
        self._records: checkpoints.Records = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self.wait(for_upload=True)
            elif isinstance(error, Exception):  # which a second Ctrl-C is not: that must end the run at once
                # A checkpoint that is under way is still worth having. This makes no collective, since another rank
                # may be dead, and raises nothing, since that would hide the error that ended the run.
                self._ranks.expect_slow("saving a checkpoint")
                if (write_error := self._last_write.exception()) not in (None, error):
                    note(f"warning: the last write to the run failed too: {write_error}")
                while not self._last_upload.done() and not retry.is_waiting():  # but do not wait out an outage
                    time.sleep(0.01)
        finally:  # begin no more writes or uploads, and do not wait for those that are under way
            self._is_closed = True
            self._writer.shutdown(wait=False, cancel_futures=True)
            self._uploader.shutdown(wait=False, cancel_futures=True)

    def save(self, step: int, record_fields: dict[str, Any]) -> None:
        """Copy the trainer's state and start to write it, with those fields in its record. All ranks call this."""
        trainer = self._trainer
        self.wait()  # the checkpoint before may still be reading the host copy
        self._ranks.expect_slow("saving a checkpoint")

        # Gather one tensor at a time, so that no device holds the full state.
        for file, state in (MODEL, trainer.drafter.state_dict()), (OPTIMIZER, trainer.optimizer.tensors()):
            buffers = self._host_copy[file]
            for name, shard in state.items():
                tensor = full_tensor(shard)  # an all-gather if it is sharded, so the other ranks must take part
                if not self._ranks.is_main:
                    continue
                if name not in buffers:  # buffers are used again, because pinning memory is slower than copying to it
                    buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
                buffers[name].copy_(tensor)

        fields = deepcopy(record_fields)  # later steps add to the caller's lists
        awaits_validation = checkpoints.METRICS_LINE in fields
        if awaits_validation and not is_checkpoint_step(step, trainer.settings):
            fields[checkpoints.ONLY_TO_VALIDATE] = True
        if is_branch_point(step, trainer.settings):
            fields[checkpoints.BRANCH_POINT] = True
        if trainer.skipped:
            fields[checkpoints.SKIPPED] = trainer.skipped
        self.in_background(partial(self._check_and_write, step, fields))
        if not awaits_validation:  # which may yet discard this checkpoint
            self.prune()

    def _check_and_write(self, step: int, fields: dict[str, Any]) -> None:
        """Only here are the weights themselves checked, since on the host copy that stalls no device."""
        for name, tensor in (self._host_copy[MODEL] | self._host_copy[OPTIMIZER]).items():
            if not is_finite(tensor):
                raise diverged(step, f"{name} is not finite")
        for name, weight in self._host_copy[MODEL].items():
            if weight.numel() and max(-weight.min(), weight.max()) > _LARGEST_WEIGHT:
                raise diverged(step, f"the square of {name} is not finite")
        checkpoints.write(self._run, step, self._host_copy, fields)

    def prune(self) -> None:
        """Apply `--keep-checkpoints`."""
        if not self._trainer.skipped:
            keep = self._trainer.settings.keep_checkpoints
            self.in_background(partial(checkpoints.prune, self._run, keep, self._records))

    @contextmanager
    def discarding_on_divergence(self, step: int) -> Iterator[None]:
        """If the block finds on all ranks that the weights have diverged, delete the checkpoints that hold them."""
        try:
            yield
        except NotFinite:
            first_skipped = step + 1 - self._trainer.skipped

            def discard() -> None:
                for saved in checkpoints.steps_of(self._run):
                    if saved >= min(step, first_skipped):
                        checkpoints.remove(self._run, saved)

            self.in_background(discard)
            self.wait(for_upload=True)
            raise

    def in_background(self, write: Callable[[], None]) -> None:
        """Queue a change to the run's folder on rank 0, and then an upload. On the other ranks, this does nothing."""

        def write_after(previous: Future[None]) -> None:
            previous.result()  # later writes build on earlier ones, so none follows one that failed
            with self._folder_lock:
                write()
            self._last_upload = self._uploader.submit(upload_after, self._last_upload)

        def upload_after(previous: Future[None]) -> None:
            previous.result()
            self._publish(MODEL, taking_snapshot())

        @contextmanager
        def taking_snapshot() -> Iterator[None]:
            with self._folder_lock:
                yield
            if self._is_closed:  # the folder is being deleted, and S3 must not be made to match half of it
                raise CancelledError

        if self._ranks.is_main:
            self._last_write = self._writer.submit(write_after, self._last_write)

    def wait(self, *, for_upload: bool = False) -> None:
        """Wait until all is on the disk, or also on S3. Every rank must call this, and all raise a write's error."""

        def wait() -> None:
            self._last_write.result()
            if for_upload:
                self._last_upload.result()

        self._ranks.expect_slow("saving a checkpoint")
        self._ranks.on_rank_0(wait)

    def raise_if_failed(self) -> None:
        """Raise the error of any write or upload that has failed. This does not wait for those that are under way."""
        for last in (self._last_write, self._last_upload):
            if last.done():
                last.result()


def restore(trainer: Trainer, run: Path, step: int) -> None:
    """Load a checkpoint. Rank 0 reads it and broadcasts one tensor at a time, so that no device holds them all."""
    ranks = trainer.ranks
    folder = checkpoints.folder_of(run, step)
    tensors: dict[str, Tensor] = {}  # stays empty on the other ranks

    def read(file: str) -> dict[str, tuple[torch.Size, torch.dtype]]:
        tensors.update((file == OPTIMIZER and read_sharded_optimizer(folder)) or read_tensors(folder / file))
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

    for file, load in (MODEL, trainer.set_weight), (OPTIMIZER, trainer.optimizer.restore):
        for name, (shape, dtype) in ranks.on_rank_0(partial(read, file)).items():
            on_host = tensors.pop(name) if ranks.is_main else torch.empty(shape, dtype=dtype)
            load(name, ranks.broadcast(on_host.to(trainer.device, copy=True)))
    trainer.skipped = ranks.on_rank_0(lambda: checkpoints.record_of(run, step).get(checkpoints.SKIPPED, 0))
