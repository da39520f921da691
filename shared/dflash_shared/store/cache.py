"""Keeps a bounded local copy of the documents that were read from a remote store.

It is one SQLite file, which gives a hard size limit and lets several runs share it. When it is full, other stores'
documents make way, and this store's stay. Every epoch reads every document once, so evicting the oldest would evict
each document just before its next use.
"""

import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from torch import Tensor

from dflash_shared.errors import DFlashError, accessing
from dflash_shared.storage.permissions import restrict
from dflash_shared.storage.sealed import checksum
from dflash_shared.terminal import note

_PAGE_BYTES = 1 << 14


class DocumentCache:
    """The cache as one store sees it. Threads may share it. If it is busy or damaged, that only costs time."""

    def __init__(self, folder: Path, max_bytes: int, store_id: str, inputs: Sequence[object] = ()) -> None:
        """inputs: the stores' files, which the cache is no more readable than."""
        self._file = folder / "dflash-cache-1.sqlite"
        self._store_id = store_id
        self._lock = threading.Lock()
        self._is_full = False  # of this store's own documents, so that nothing more will be added
        self._has_warned = False
        max_pages = max(8, max_bytes // _PAGE_BYTES)  # an empty database takes a few
        with accessing("write", self._file):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # it is new, or another rank has just deleted it
                if self._file.stat().st_size > max_pages * _PAGE_BYTES:
                    self._file.unlink()  # SQLite cannot lower a limit below the present size
            restrict(self._file, inputs)  # SQLite gives its journal the same mode
        try:
            self._db = sqlite3.connect(self._file, isolation_level=None, check_same_thread=False)
            # Writes need not be flushed to disk, because each entry is checked when it is read.
            self._db.executescript(
                f"PRAGMA page_size={_PAGE_BYTES}; PRAGMA max_page_count={max_pages}; PRAGMA synchronous=OFF;"
                "CREATE TABLE IF NOT EXISTS documents (key TEXT PRIMARY KEY, store TEXT, sum TEXT, content BLOB)"
            )
        except sqlite3.Error as error:
            raise DFlashError(f"{self._file} cannot be used ({error}); delete it or choose another folder") from None

    def get(self, key: str, read: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Return the tensors that are cached under `key`. If there are none, call `read` and cache its result."""
        with self._lock, suppress(sqlite3.Error):
            entry = self._db.execute("SELECT sum, content FROM documents WHERE key = ?", (key,)).fetchone()
            saved_checksum, content = entry or (None, None)
            if isinstance(content, bytes) and saved_checksum == checksum(key.encode() + content):
                return safetensors.torch.load(content)
        tensors = read()
        if self._is_full:
            return tensors
        with self._lock:
            try:
                self._add(key, safetensors.torch.save(tensors))
            except sqlite3.Error as error:
                is_busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY  # another process is writing
                if not is_busy and not self._has_warned:
                    self._has_warned = True
                    note(f"warning: cannot write {self._file} ({error}), so documents are read again; check its disk")
        return tensors

    def _add(self, key: str, content: bytes) -> None:
        """Insert an entry, and evict the oldest documents of other stores until it fits."""
        # The checksum covers the key too, so that a damaged index cannot return another document.
        entry = (key, self._store_id, checksum(key.encode() + content), content)
        oldest = "SELECT rowid FROM documents WHERE store != ? ORDER BY rowid LIMIT 16"
        while not self._is_full:
            try:
                self._db.execute("REPLACE INTO documents VALUES (?, ?, ?, ?)", entry)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                    raise
            evicted = self._db.execute(f"DELETE FROM documents WHERE rowid IN ({oldest})", (self._store_id,))
            self._is_full = evicted.rowcount == 0
