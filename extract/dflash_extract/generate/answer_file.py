"""Keeps the file that `generate` writes: JSONL that grows by whole rows, so that what is there says where to resume.

Every row begins with the sampling settings that made it, which a rerun must repeat.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from dflash_extract.generate.conversation import Prompt, Row
from dflash_extract.inputs.naming import SAVED_NAME
from dflash_extract.inputs.sources import DataFile, local_paths
from dflash_extract.settings import GenerateSettings
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.settings import require_same
from dflash_shared.storage.json_text import to_json
from dflash_shared.storage.local import LOCK, PARTIAL, sole_writer, sync
from dflash_shared.storage.permissions import restrict
from dflash_shared.storage.s3_mirror import for_writing
from dflash_shared.terminal import note

_ROW_START = b'{"sampling":'
_PUBLISH_SECONDS = 600.0  # between uploads, if --out is on S3


class Backend(Protocol):
    """What the file must know of the back end that wrote it, since each has its own layout of rows."""

    @property
    def sampling(self) -> Row:
        """The settings that a rerun must repeat."""

    def identify(self, row: Row, position: int) -> tuple[int, str]:
        """Return the `index` and the `identity` of the `Prompt` that a row answers."""


class Answered(NamedTuple):
    line: int
    identity: str
    source: str | None  # an earlier release saved none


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

    def first_sampling(self) -> Row:
        """Return the settings that the first row records, or an empty dict if there is no such row."""
        try:
            with self.path.open("rb") as file:
                first_row = json.loads(file.readline())
            return dict(first_row["sampling"])
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def read(self, backend: Backend) -> dict[int, Answered]:
        """Check the whole rows against the back end, and return them by their prompts' indices, in the file's order."""
        answered: dict[int, Answered] = {}
        if not self.path.exists():
            return answered
        foreign = DFlashError(f"{self.path} holds rows that this `generate` did not write; choose another --out")
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)]):
                    break  # a process died while writing it
                try:
                    row = json.loads(line)
                    saved = dict(row["sampling"])
                    index, identity = backend.identify(row, len(answered))
                except (ValueError, LookupError, TypeError, AttributeError):
                    raise foreign from None
                # Only answers made in this process record the weights, so this keeps them apart from a server's.
                if index in answered or ("weights" in saved) != ("weights" in backend.sampling):
                    raise foreign
                if saved.get("weights") != backend.sampling.get("weights"):
                    problem = f"{self.path} holds answers from other weights than --model has now"
                    raise DFlashError(f"{problem}; choose another --out")
                require_same(saved, backend.sampling, self.path, "--out")
                answered[index] = Answered(len(self._offsets), identity, row.get(SAVED_NAME))
                self._offsets.append(self._offsets[-1] + len(line))
        restrict(self.path, self._inputs)  # only now is the file known to be ours
        return answered

    def require_answers(self, row: Answered, prompt: Prompt) -> None:
        """Refuse a row that was written for another prompt, or under another name that the user gave its source."""
        if row.identity != prompt.identity:
            raise DFlashError(
                f"{self.path} line {row.line} answers another prompt than {prompt.row.place}; "
                "repeat its --data and template, or choose another --out"
            )
        if row.source in (None, prompt.source):
            return
        problem = f"{self.path} has answers under the source {row.source}, which is now {prompt.source}"
        if self._has_named_sources:
            raise DFlashError(f"{problem}; name it as before, or choose another --out")
        if not self._has_warned_of_names:  # the file of prompts may merely have been renamed
            note(f"warning: {problem}; they keep that name, and `run --data NAME={self.path}` gives all one")
        self._has_warned_of_names = True

    def append(self, rows: Sequence[Row]) -> None:
        """Add the rows, and return once they are on the disk."""
        if not rows:
            return
        if not self.path.exists():
            restrict(self.path, self._inputs)
        with accessing("write", self.path), self.path.open("ab") as file:
            file.truncate(self._offsets[-1])  # drops an unfinished row
            for row in rows:
                text = to_json(row, separators=(",", ":"), default=str)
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


@contextmanager
def answer_file(settings: GenerateSettings, inputs: Sequence[DataFile]) -> Iterator[AnswerFile]:
    """Open `--out` for this process alone, and publish what it holds however the block ends."""
    with for_writing(settings.out) as (path, publish):
        if path.is_dir():
            raise DFlashError(f"--out {path} is a folder; give the path of a JSONL file")
        for file in inputs:  # on S3 the names tell, since the two local copies are different files
            if file.name == settings.out or (
                path.exists() and isinstance(file.place, Path) and path.samefile(file.place)
            ):
                raise DFlashError(f"--out {path} is also part of --data; write the answers somewhere else")
        is_named = bool(settings.source_column) or any(file.entry and file.entry.is_named for file in inputs)
        with sole_writer(path, path.with_name(f".{path.name}{LOCK}")):
            try:
                yield AnswerFile(path, publish, local_paths(inputs), is_named)
            finally:
                publish()
