"""Uploading a run to S3 in the background, while it trains in a local folder.

After each change, a thread uploads what is new in the folder. So training never waits for S3, and after an outage only
the checkpoints that are still kept are sent. Pruning cannot free the files of an upload that is under way, so at worst
the disk holds the kept checkpoints twice.

A checkpoint's weights are its commit marker on S3: the last of its files to be uploaded, and the first to be deleted.
A folder without them is no checkpoint, and older ones are deleted only after newer ones are complete.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from queue import Queue

from dflash_shared.storage import retry
from dflash_shared.storage.s3_mirror import Publish
from dflash_shared.terminal import note
from dflash_train.run import checkpoints

_POLL_SECONDS = 0.01


class Uploader:
    """Calls `publish` after each change to the run's folder, until it is closed."""

    def __init__(self, publish: Publish) -> None:
        self._publish = publish
        self._folder_lock = threading.Lock()  # an upload never takes its snapshot in the middle of a change
        self._changes: Queue[None] = Queue()
        self._error: Exception | None = None
        self._is_closed = False
        # An executor's thread would keep the process alive until an outage is over.
        threading.Thread(target=self._upload_until_closed, name="uploader", daemon=True).start()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Change the folder in this block. The change is then uploaded in the background."""
        with self._folder_lock:
            yield
        self._changes.put(None)

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def wait(self, *, through_outage: bool) -> None:
        """Wait until S3 has every change, or an upload has failed."""
        while self._changes.unfinished_tasks and not self._error:
            if retry.is_waiting() and not through_outage:
                return
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        """Begin no more uploads. One that is under way is not waited for."""
        self._is_closed = True
        self._changes.put(None)

    def _upload_until_closed(self) -> None:
        try:
            while True:
                self._changes.get()
                if self._is_closed:
                    return
                self._publish(checkpoints.MODEL, self._unchanging())
                self._changes.task_done()
        except Exception as error:
            self._error = error

    @contextmanager
    def _unchanging(self) -> Iterator[None]:
        with self._folder_lock:
            yield
        if self._is_closed:  # the folder is being deleted, and S3 must not be made to match half of it
            raise CancelledError


def remove_unfinished_uploads(run: Path) -> None:
    """In the local copy of a run on S3, remove the checkpoints that a kill left without their weights."""
    for step in checkpoints.steps_of(run):
        if not (checkpoints.folder_of(run, step) / checkpoints.MODEL).exists():
            note(f"dropping what is left of the checkpoint of step {step}, whose upload or deletion was cut short")
            checkpoints.remove(run, step)
