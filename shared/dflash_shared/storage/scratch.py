"""Temporary folders that do not pile up when their processes are killed, as those of a requeued job are.

Each holds a file that its process keeps locked. Making a folder first deletes those whose lock is free.
"""

import fcntl
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from dflash_shared.errors import accessing

_OWNER = "owner"


class ScratchFolder:
    """A new folder at `path`. End it with `delete` or `keep`."""

    def __init__(self) -> None:
        prefix = f"dflash-s3-{socket.gethostname()}-"  # a lock need not be visible to another node
        with accessing("write", "the temporary folder, TMPDIR"):
            _delete_abandoned(prefix)
            self.path = Path(tempfile.mkdtemp(prefix=prefix))
            unlocked = self.path / "new"
            self._owner = unlocked.open("wb")
        with suppress(OSError):  # without flock the file never gets its name, and the folder is never taken for dead
            fcntl.flock(self._owner, fcntl.LOCK_EX)
            unlocked.rename(self.path / _OWNER)

    def delete(self) -> None:
        self._owner.close()
        shutil.rmtree(self.path, ignore_errors=True)

    def keep(self) -> None:
        """Leave the folder for the user, where no later process deletes it."""
        (self.path / _OWNER).unlink(missing_ok=True)
        self._owner.close()


def _delete_abandoned(prefix: str) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        # Any error means that the folder is in use, has been kept or is another user's.
        with suppress(OSError), (folder / _OWNER).open("r+b") as owner:
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
