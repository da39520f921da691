"""A bounded local copy of the documents read from a remote store.

One SQLite file gives a hard size limit and lets several runs share it. When it is full, other stores'
documents make way, and this store's stay: every epoch reads everything once, so evicting the oldest
would evict each document just before its next use.
"""

import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.store.records import checksum

_PAGE_BYTES = 1 << 14


class DocumentCache:
    def __init__(self, folder: Path, max_bytes: int, store_id: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = folder / "dflash-cache-1.sqlite"
        self._store_id = store_id
        self._lock = threading.Lock()
        self._full = False
        pages = max(8, max_bytes // _PAGE_BYTES)
        if self._file.exists() and self._file.stat().st_size > pages * _PAGE_BYTES:
            self._file.unlink()  # SQLite cannot lower a limit below the present size
        try:
            self._db = sqlite3.connect(self._file, isolation_level=None, check_same_thread=False)
            self._db.executescript(
                f"PRAGMA page_size={_PAGE_BYTES}; PRAGMA max_page_count={pages}; PRAGMA synchronous=OFF;"
                "CREATE TABLE IF NOT EXISTS documents (key TEXT PRIMARY KEY, store TEXT, sum TEXT, content BLOB)"
            )
        except sqlite3.Error as error:
            raise DFlashError(f"{self._file} cannot be used ({error}); delete it or choose another folder") from None

    def get(self, key: str, read: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        """The cached tensors, or else `read()`. A cache that is busy or damaged only costs time."""
        with self._lock, suppress(sqlite3.Error):
            found = self._db.execute("SELECT sum, content FROM documents WHERE key = ?", (key,)).fetchone()
            if found and isinstance(found[1], bytes) and found[0] == checksum(key.encode() + found[1]):
                return safetensors.torch.load(found[1])
        tensors = read()
        if not self._full:
            with self._lock, suppress(sqlite3.Error):
                self._put(key, safetensors.torch.save(tensors))
        return tensors

    def _put(self, key: str, content: bytes) -> None:
        row = (key, self._store_id, checksum(key.encode() + content), content)
        while not self._full:
            try:
                self._db.execute("REPLACE INTO documents VALUES (?, ?, ?, ?)", row)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                    raise
            oldest = "SELECT rowid FROM documents WHERE store != ? ORDER BY rowid LIMIT 16"
            evicted = self._db.execute(f"DELETE FROM documents WHERE rowid IN ({oldest})", (self._store_id,))
            self._full = not evicted.rowcount
