"""Keeps the tokens of all documents in a temporary file, since two billion do not belong in memory."""

import tempfile
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from dflash_shared.errors import accessing


class Spool:
    """A file in `folder` that has no name, so that not even a kill leaves it behind. Its errors name the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with self._accessing("write the tokens to"):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, content: bytes) -> None:
        with self._accessing("write the tokens to"):
            self._file.write(content)

    def flush(self) -> None:
        with self._accessing("write the tokens to"):
            self._file.flush()

    def read(self, offset: int, size: int) -> bytes:
        with self._accessing("read the tokens from"):
            self._file.seek(offset)
            return self._file.read(size)

    def close(self) -> None:
        with suppress(OSError):  # it tries a failed write once more, and nobody needs those bytes now
            self._file.close()

    def _accessing(self, verb: str) -> AbstractContextManager[None]:
        return accessing(f"{verb} a temporary file in", self._folder)
