"""Uploading a run to S3 while it trains.

The run is written to a local working folder. A thread takes a snapshot of that folder, uploads it, and starts again if
anything has changed meanwhile. So nothing waits for S3, and after an outage only the checkpoints that are still kept
are sent. A snapshot links to the large files, so at worst the disk holds the kept checkpoints twice.

On S3 a checkpoint's weights are the last of its files to come and the first to go. A folder without them is no
checkpoint, and older ones are deleted only after newer ones are whole.
"""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dflash_shared.errors import accessing
from dflash_shared.storage import outage
from dflash_shared.storage.local import LOCK, PARTIAL
from dflash_shared.terminal import note
from dflash_train.formats import checkpoints

_POLL_SECONDS = 0.1


class Uploader:
    """Keeps a run on S3 up to date with `folder`, until it is closed.

    mirror: the local copy of what S3 holds, which `publish` uploads. From now on only this object touches it.
    """

    def __init__(self, mirror: Path, publish: Callable[[], None]) -> None:
        self.folder = mirror.with_name(f"working-{mirror.name}") / mirror.name
        self._mirror = mirror
        self._publish = publish
        self._folder_lock = threading.Lock()  # no snapshot is taken in the middle of a change
        self._state = threading.Condition()  # guards the three below
        self._changes_made = 0
        self._changes_sent = 0
        self._error: Exception | None = None
        self._is_closed = False
        _snapshot(mirror, self.folder)
        threading.Thread(target=self._upload_until_closed, name="uploader", daemon=True).start()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Change the folder in this block. The change is then uploaded in the background."""
        with self._folder_lock:
            yield
        with self._state:
            self._changes_made += 1
            self._state.notify_all()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def wait(self) -> None:
        """Wait until S3 has every change, or raise the error of the upload that failed."""
        with self._state:
            self._state.wait_for(self._is_idle)
        self.raise_if_failed()

    def wait_unless_s3_is_down(self) -> None:
        """Give the uploads their chance, in a run that is ending with an error of its own. This raises nothing."""
        with self._state:
            while not self._is_idle() and not outage.is_waiting():
                self._state.wait(_POLL_SECONDS)

    def close(self) -> None:
        """Begin no more uploads. One that is under way is not waited for."""
        with self._state:
            self._is_closed = True
            self._state.notify_all()

    def _is_idle(self) -> bool:
        return self._changes_sent == self._changes_made or self._error is not None

    def _upload_until_closed(self) -> None:
        """Wait for a change, upload all there are by then, and repeat."""
        try:
            while True:
                with self._state:
                    self._state.wait_for(lambda: self._is_closed or not self._is_idle())
                    changes = self._changes_made
                if self._is_closed:
                    return
                with self._folder_lock:
                    _snapshot(self.folder, self._mirror)
                if self._is_closed:  # both folders are being deleted, and S3 must not be made to match half of one
                    return
                self._publish()
                with self._state:
                    self._changes_sent = changes
                    self._state.notify_all()
        except Exception as error:
            with self._state:
                self._error = error
                self._state.notify_all()


def _snapshot(source: Path, copy: Path) -> None:
    """Make `copy` hold what `source` does now. Files keep their times, by which an upload knows the unchanged ones.

    Only the latest checkpoint can still gain a file, so the others are not copied again.
    """
    copied = set(checkpoints.steps_of(copy)[:-1]).intersection(checkpoints.steps_of(source))
    unchanged = {checkpoints.name_of(step) for step in copied}

    def left_out(_folder: str, names: list[str]) -> set[str]:
        return {name for name in names if name in unchanged or name.endswith((PARTIAL, LOCK))}

    with accessing("write", copy):
        for path in [*copy.glob("*"), *copy.glob(f"{checkpoints.FOLDER}/*")]:
            if path.name != checkpoints.FOLDER and path.name not in unchanged:
                (shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink)(path)
        shutil.copytree(source, copy, symlinks=True, ignore=left_out, copy_function=_link_or_copy, dirs_exist_ok=True)


def _link_or_copy(source: str, copy: str) -> None:
    if source.endswith(".safetensors"):  # large, and never changed
        os.link(source, copy)
        return
    with suppress(FileNotFoundError):  # a tracker's own files come and go
        shutil.copy2(source, copy)


def remove_unfinished_uploads(mirror: Path) -> None:
    """Remove the folders of a run from S3 that a kill left without their weights."""
    for step in checkpoints.steps_of(mirror):
        if not (checkpoints.folder_of(mirror, step) / checkpoints.MODEL).exists():
            note(f"dropping what is left of the checkpoint of step {step}, whose upload or deletion was cut short")
            checkpoints.remove(mirror, step)
