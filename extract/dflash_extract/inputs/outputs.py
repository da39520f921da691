"""Recognises what our own commands have written, so that a folder or glob in `--data` does not take it for data.

What the running command writes is known by its flags, even when it is half written. What other commands wrote is known
by its content, since a user's files may have the same names.
"""

import os
from pathlib import Path, PurePath

from dflash_extract.settings import DataSettings
from dflash_shared.storage.local import PARTIAL, is_remote
from dflash_shared.storage.location import Location

_OUTPUT_FLAGS = ("store", "out", "unusable_list")
# A folder is ours if it has one of these files, with all these keys: a store, a run, a sweep and an export.
_FOLDER_MARKERS = {
    "zarr.json": (b'"dflash"', b'"zarr_format"'),
    "run.json": (b'"format_version"', b'"store_id"', b'"drafter"'),
    "sweep.json": (b'"format_version"', b'"judged_on"', b'"variants"'),
    "config.json": (b'"dflash_offline_format_version"',),
}
_MARKER_BYTES = 1 << 20
_FIRST_LINE_BYTES = 4096
_REPORT_START = b'"variant","measure",'
_ANSWERS_START = b'{"sampling":{"model":'


class Outputs:
    """Tells which files below `root` are ours. `root` is a folder or `s3://` prefix, and paths are relative to it."""

    def __init__(self, root: str, settings: DataSettings) -> None:
        self._root = root
        places = filter(None, (getattr(settings, flag, None) for flag in _OUTPUT_FLAGS))
        self._being_written = {_canonical(f"{place}{suffix}") for place in places for suffix in ("", PARTIAL)}
        self._is_our_folder: dict[PurePath, bool] = {}

    def has_folder(self, path: PurePath) -> bool:
        """Say whether a folder is ours, or lies in one that is."""
        # From the top down, so that the many folders within a store are never looked into.
        for folder in [*reversed(path.parents), path]:
            if folder not in self._is_our_folder:
                address = self._address(folder)
                self._is_our_folder[folder] = _canonical(address) in self._being_written or _has_marker(address)
            if self._is_our_folder[folder]:
                return True
        return False

    def has_file(self, path: PurePath) -> bool:
        """Say whether a file is ours, by where it lies or how it begins. An object on S3 is not opened."""
        address = self._address(path)
        if self.has_folder(path.parent) or _canonical(address) in self._being_written:
            return True
        first_line = b"" if is_remote(address) else _start(Path(address), _FIRST_LINE_BYTES).partition(b"\n")[0]
        return first_line.startswith(_REPORT_START) or is_unusable_list(first_line)

    def _address(self, path: PurePath) -> str:
        return "/".join([self._root.rstrip("/"), *path.parts]) or "/"


def is_unusable_list(first_line: bytes) -> bool:
    return first_line.startswith(b'{"file": ') and b'"unusable": ' in first_line


def is_answer_file(file: Path) -> bool:
    """Say whether `generate` wrote this file."""
    return _start(file, len(_ANSWERS_START)) == _ANSWERS_START


def _has_marker(folder: str) -> bool:
    remote = Location(folder) if is_remote(folder) else None
    for name, keys in _FOLDER_MARKERS.items():
        content = remote.read(name) if remote else _start(Path(folder, name), _MARKER_BYTES)
        if content and all(key in content for key in keys):
            return True
    return False


def _start(file: Path, size: int) -> bytes:
    """Return a file's first bytes, or none if it cannot be read. If it is data, its reader will say why."""
    try:
        with file.open("rb") as opened:
            return opened.read(size)
    except OSError:
        return b""


def _canonical(place: str) -> str:
    return place.rstrip("/") if is_remote(place) else os.path.realpath(os.path.expanduser(place))
