"""Recognises what our own commands have written, so that a folder or glob in `--data` does not take it for data.

What the running command writes is known by its flags, even when it is half written. What other commands wrote is known
by its content, since a user's files may have the same names.
"""

import os
from collections.abc import Callable
from pathlib import Path, PurePath

from dflash_extract.settings import DataSettings
from dflash_shared.storage.local import PARTIAL, is_remote
from dflash_shared.storage.location import Location

_OUTPUT_FLAGS = ("store", "out", "unusable_list")
_HEAD_BYTES = 1 << 20
# A folder is ours if it has one of these files, with all these keys: a store, a run, a sweep and an export.
_FOLDER_MARKS = {
    "zarr.json": (b'"dflash"', b'"zarr_format"'),
    "run.json": (b'"format_version"', b'"store_id"', b'"drafter"'),
    "sweep.json": (b'"format_version"', b'"judged_on"', b'"variants"'),
    "config.json": (b'"dflash_offline_format_version"',),
}
_FIRST_LINE_BYTES = 4096
_REPORT_START = b'"variant","measure",'
_ANSWERS_START = b'{"sampling":{"model":'


class Outputs:
    """Tells which files below `root` are ours. `root` is a folder, or an `s3://` prefix."""

    def __init__(self, root: str, settings: DataSettings) -> None:
        self._root = root
        self._named: set[str] = set()
        for flag in _OUTPUT_FLAGS:
            place = getattr(settings, flag, None)
            if place is not None:
                self._named |= {_standard(str(place)), _standard(f"{place}{PARTIAL}")}
        self._is_our_folder: dict[PurePath, bool] = {}

    def has_folder(self, path: PurePath) -> bool:
        """Tell whether a folder is ours, or lies in one that is. `path` is relative to `root`."""
        # From the top down, so that the many folders within a store are never looked into.
        for folder in [*reversed(path.parents), path]:
            if folder not in self._is_our_folder:
                self._is_our_folder[folder] = self._is_named(folder) or _is_marked(self._reader(folder))
            if self._is_our_folder[folder]:
                return True
        return False

    def has_path(self, path: PurePath) -> bool:
        """Tell, without opening it, whether a file lies in a folder of ours or is one that this command writes."""
        return self.has_folder(path.parent) or self._is_named(path)

    def has_file(self, file: Path) -> bool:
        """Tell whether a file below a local `root` is ours, by its path or by how it begins."""
        if self.has_path(file.relative_to(self._root)):
            return True
        first_line = _head(file, _FIRST_LINE_BYTES).partition(b"\n")[0]
        return first_line.startswith(_REPORT_START) or is_unusable_list(first_line)

    def _is_named(self, path: PurePath) -> bool:
        return _standard(self._address(path)) in self._named

    def _reader(self, folder: PurePath) -> Callable[[str], bytes | None]:
        address = self._address(folder)
        if is_remote(address):
            return Location(address).read
        return lambda name: _head(Path(address, name), _HEAD_BYTES)

    def _address(self, path: PurePath) -> str:
        return "/".join([self._root.rstrip("/"), *path.parts]) or "/"


def is_unusable_list(first_line: bytes) -> bool:
    return first_line.startswith(b'{"file": ') and b'"unusable": ' in first_line


def is_answer_file(file: Path) -> bool:
    """Tell whether `generate` wrote this file."""
    return _head(file, len(_ANSWERS_START)) == _ANSWERS_START


def _is_marked(read: Callable[[str], bytes | None]) -> bool:
    for name, keys in _FOLDER_MARKS.items():
        content = read(name) or b""
        if all(key in content for key in keys):
            return True
    return False


def _head(file: Path, size: int) -> bytes:
    """Return a file's first bytes, or none if it cannot be read. If it is data, its reader will say why."""
    try:
        with file.open("rb") as opened:
            return opened.read(size)
    except OSError:
        return b""


def _standard(place: str) -> str:
    """Return one spelling for all the ways to name a place."""
    if is_remote(place):
        return place.rstrip("/")
    return os.path.realpath(os.path.expanduser(place))
