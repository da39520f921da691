"""Keeps the file that `generate` writes: JSONL that grows by whole rows, so that what is there says where to resume.

Every row begins with the sampling settings that made it, which a rerun must repeat.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dflash_extract.inputs.sources import DataFile, local_paths
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.settings import require_same
from dflash_shared.storage.json_text import to_json
from dflash_shared.storage.local import LOCK, PARTIAL, sole_writer, sync
from dflash_shared.storage.permissions import restrict
from dflash_shared.storage.s3_mirror import for_writing
from dflash_shared.terminal import note

_ROW_START = b'{"sampling":'
_PUBLISH_SECONDS = 600.0  # between uploads, if --out is on S3


class AnswerFile:
    """The rows of `--out`, in a local file. `publish` uploads that if `--out` is on S3."""

    def __init__(self, path: Path, publish: Callable[[], None], inputs: list[Path], has_named_sources: bool) -> None:
        self.path = path
        self._inputs = inputs
        self._publish = publish
        self._has_named_sources = has_named_sources
        self._has_warned_of_names = False
        self._published_at = time.monotonic()
        self._offsets = [0]  # row i lies between the bytes _offsets[i] and _offsets[i + 1]

    def foreign_rows_error(self) -> DFlashError:
        return DFlashError(f"{self.path} holds rows that this `generate` did not write; choose another --out")

    def check_source(self, saved: str | None, name: str) -> None:
        """Compare the source that a row was answered under with its name now. An earlier release saved none."""
        if saved is None or saved == name:
            return
        problem = f"{self.path} has answers under the source {saved}, which is now {name}"
        if self._has_named_sources:
            raise DFlashError(f"{problem}; name it as before, or choose another --out")
        if not self._has_warned_of_names:  # the file of prompts may merely have been renamed
            note(f"warning: {problem}; they keep that name, and `run --data NAME={self.path}` gives all one")
        self._has_warned_of_names = True

    def first_sampling(self) -> dict[str, Any]:
        """Return the settings that the first row records, or an empty dict if there is no such row."""
        try:
            with self.path.open("rb") as file:
                first_row = json.loads(file.readline())
            return dict(first_row["sampling"])
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def rows(self, sampling: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the whole rows, which must have been made with these settings. Read them all before appending."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                if _is_unfinished_row(line):
                    break
                try:
                    row = json.loads(line)
                    saved = dict(row["sampling"])
                except (ValueError, LookupError, TypeError):
                    raise self.foreign_rows_error() from None
                self._require_same_sampling(saved, sampling)
                self._offsets.append(self._offsets[-1] + len(line))
                yield row
        restrict(self.path, self._inputs)  # only now is the file known to be ours

    def append(self, sampling: dict[str, Any], rows: Sequence[dict[str, Any]]) -> None:
        """Add the rows, and return once they are on the disk."""
        if not rows:
            return
        if not self.path.exists():
            restrict(self.path, self._inputs)
        with accessing("write", self.path), self.path.open("ab") as file:
            file.truncate(self._offsets[-1])  # drops an unfinished row
            for row in rows:
                text = to_json({"sampling": sampling} | row, separators=(",", ":"), default=str)
                length = file.write(text.encode() + b"\n")
                self._offsets.append(self._offsets[-1] + length)
            file.flush()
            os.fsync(file.fileno())
        if time.monotonic() - self._published_at > _PUBLISH_SECONDS:
            self._publish()
            self._published_at = time.monotonic()

    def sort(self, keys: Sequence[int]) -> None:
        """Put the rows in the order of `keys`, which has one for each. Nothing may be appended afterwards."""
        order = sorted(range(len(keys)), key=lambda row: keys[row])
        if order == list(range(len(keys))):
            return
        # A sorted copy replaces the file in one step, so a crash loses no answer.
        partial = self.path.with_name(self.path.name + PARTIAL)
        try:
            restrict(partial, [self.path])
            with accessing("write", partial), self.path.open("rb") as source, partial.open("wb") as copy:
                for row in order:
                    source.seek(self._offsets[row])
                    copy.write(source.read(self._offsets[row + 1] - self._offsets[row]))
            sync(partial)
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def _require_same_sampling(self, saved: dict[str, Any], sampling: dict[str, Any]) -> None:
        # Only answers made in this process record the weights, so this keeps them apart from a server's.
        if ("weights" in saved) != ("weights" in sampling):
            raise self.foreign_rows_error()
        if saved.get("weights") != sampling.get("weights"):
            raise DFlashError(
                f"{self.path} holds answers from other weights than --model has now; choose another --out"
            )
        require_same(saved, sampling, self.path, "--out")


def _is_unfinished_row(line: bytes) -> bool:
    """Tell whether a process died while writing this line. It must begin like a row of ours, as far as it goes."""
    return not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)])


@contextmanager
def answer_file(out: Path | str, inputs: Sequence[DataFile], source_column: str | None = None) -> Iterator[AnswerFile]:
    """Open `--out` for this process alone, and publish what it holds however the block ends."""
    with for_writing(out) as (path, publish):
        if path.is_dir():
            raise DFlashError(f"--out {path} is a folder; give the path of a JSONL file")
        if any(_is_same_file(file, out, path) for file in inputs):
            raise DFlashError(f"--out {path} is also part of --data; write the answers somewhere else")
        with sole_writer(path, path.with_name(f".{path.name}{LOCK}")):
            has_named_sources = bool(source_column) or any(file.entry and file.entry.is_named for file in inputs)
            try:
                yield AnswerFile(path, publish, local_paths(inputs), has_named_sources)
            finally:
                publish()


def _is_same_file(file: DataFile, out: Path | str, local_out: Path) -> bool:
    if file.name == out:  # on S3, where the two local copies are different files
        return True
    return local_out.exists() and isinstance(file.place, Path) and local_out.samefile(file.place)
