"""Decodes rows of a Zarr array, from a file that is read in place or from one that is in memory.

tensorstore does that without the interpreter lock, which training needs meanwhile. It fetches only the chunks that the
rows touch, checks their CRCs, and treats a missing one as an error, where Zarr's default is to return zeros. It knows
nothing of S3: it is given an address that our client has signed.
"""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from dflash_shared.storage.location import Location

_FILE_REQUESTS_AT_ONCE = 64  # tensorstore's own limit is the number of cores, but on NFS a request mostly waits
_REUSE_SECONDS = 300.0  # a signature ends with its credentials, and boto3 renews those ten minutes before they do
_MOST_REMOTE_FILES = 8192
_CONTEXT = {
    "file_io_concurrency": {"limit": max(_FILE_REQUESTS_AT_ONCE, os.cpu_count() or 1)},
    "http_request_retries": {"max_retries": 2, "initial_delay": "100ms"},  # longer waits are the client's job
}
# What tensorstore raises for a read that fails. Which one says nothing of the cause: a bad index can give any.
FAILURES = (ValueError, IndexError, NotImplementedError)


class ArrayReader:
    """Reads the arrays of one location. Threads may share it. A read that fails raises one of `FAILURES`."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._context = tensorstore.Context(_CONTEXT)
        self._local_arrays: dict[str, Any] = {}
        self._remote_files: dict[str, Any] = {}
        self._signed_until = 0.0
        if location.folder is None:
            # tensorstore takes these from nowhere else. Without the last two, it waits for a silent server for ever.
            os.environ["TENSORSTORE_CA_BUNDLE"] = location.bucket.client.certificates
            os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "30")
            os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")

    def start_read(self, array: str, description: dict[str, Any], key: str, rows: slice) -> Any:
        """Begin to read rows that all lie in the file `key`, and return a future of them."""
        if self._location.folder:
            opened = self._local_array(self._location.folder, array, description)
        else:
            opened = self._remote_file(array, description, key)
        return opened[rows].read()

    def _local_array(self, folder: Path, array: str, description: dict[str, Any]) -> Any:
        if array not in self._local_arrays:
            files = {"driver": "file", "path": f"{folder.resolve() / array}/"}
            self._local_arrays[array] = _open(description, files, self._context)
        return self._local_arrays[array]

    def _remote_file(self, array: str, description: dict[str, Any], key: str) -> Any:
        """Open an array for the one file that a signature is for. That takes the interpreter, so it is used again."""
        if time.time() > self._signed_until or len(self._remote_files) >= _MOST_REMOTE_FILES:
            self._remote_files = {}
            self._signed_until = time.time() + _REUSE_SECONDS
        opened = self._remote_files.get(key)
        if opened is None:
            # tensorstore puts the file's own name between the array's address and the signature.
            address, _, signature = self._location.bucket.signed_url(self._location.name_of(key)).partition("?")
            array_address = address.removesuffix(key.removeprefix(f"{array}/"))
            files = {"driver": "http", "base_url": f"{array_address}?{signature}"}
            opened = _open(description, files, self._context)
            self._remote_files[key] = opened
        return opened


def decode(array: str, description: dict[str, Any], key: str, content: bytes, rows: slice) -> np.ndarray:
    """Decode rows that all lie in the file `key`, given its content. One of `FAILURES` means that it is damaged."""
    opened = _open(description, {"driver": "memory"}, tensorstore.Context())
    opened.kvstore.write(key.removeprefix(f"{array}/"), content).result()
    return opened[rows].read().result()


def _open(description: dict[str, Any], files: dict[str, str], context: Any) -> Any:
    # The array's description is handed over, because tensorstore could not check its file against the plan's record.
    spec = {"driver": "zarr3", "kvstore": files, "metadata": description, "fill_missing_data_reads": False}
    return tensorstore.open(spec, context=context, open=True, read=True, assume_metadata=True).result()
