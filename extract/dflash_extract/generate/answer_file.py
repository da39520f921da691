"""The file that `generate` writes: JSONL that grows by whole rows, so that what is there says where to resume."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dflash_extract.inputs.sources import DataFile
from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_same
from dflash_shared.storage.local import LOCK, PARTIAL, sole_writer, sync
from dflash_shared.storage.s3_mirror import for_writing

_ROW_START = b'{"sampling":'
_PUBLISH_SECONDS = 600.0


class AnswerFile:
    def __init__(self, path: Path, publish: Callable[[], None]) -> None:
        self.path = path
        self._publish = publish
        self._published = time.monotonic()
        self._ends = [0]  # of the whole rows

    @property
    def foreign(self) -> DFlashError:
        return DFlashError(f"{self.path} holds rows that this `generate` did not write; choose another --out")

    def first_sampling(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, LookupError, TypeError), self.path.open("rb") as file:
            return dict(json.loads(file.readline())["sampling"])
        return {}

    def rows(self, sampling: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Those that are whole. They must have these settings. Read them all before appending."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)]):
                    break  # the process died while writing this row
                try:
                    row = json.loads(line)
                    saved = dict(row["sampling"])
                except (ValueError, LookupError, TypeError):
                    raise self.foreign from None
                if ("weights" in saved) != ("weights" in sampling):
                    raise self.foreign
                if saved.get("weights") != sampling.get("weights"):
                    raise DFlashError(
                        f"{self.path} holds answers from other weights than --model has now; choose another --out"
                    )
                require_same(saved, sampling, self.path, "--out")
                self._ends.append(self._ends[-1] + len(line))
                yield row

    def append(self, sampling: dict[str, Any], rows: Sequence[dict[str, Any]]) -> None:
        if not rows:
            return
        with self.path.open("ab") as file:
            file.truncate(self._ends[-1])
            for row in rows:
                line = json.dumps({"sampling": sampling} | row, separators=(",", ":"), default=str).encode() + b"\n"
                self._ends.append(self._ends[-1] + file.write(line))
            file.flush()
            os.fsync(file.fileno())
        if time.monotonic() - self._published > _PUBLISH_SECONDS:
            self._publish()
            self._published = time.monotonic()

    def sort(self, keys: Sequence[int]) -> None:
        """keys: one for each row."""
        order = sorted(range(len(keys)), key=keys.__getitem__)
        if order == list(range(len(keys))):
            return
        partial = self.path.with_name(self.path.name + PARTIAL)
        try:
            with self.path.open("rb") as source, partial.open("wb") as copy:
                for number in order:
                    source.seek(self._ends[number])
                    copy.write(source.read(self._ends[number + 1] - self._ends[number]))
            sync(partial)
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def answer_file(out: Path | str, inputs: Sequence[DataFile]) -> Iterator[AnswerFile]:
    with for_writing(out) as (path, publish):
        if path.is_dir():
            raise DFlashError(f"--out {path} is a folder; give the path of a JSONL file")
        if any(
            each.name == out or (path.exists() and isinstance(each.place, Path) and path.samefile(each.place))
            for each in inputs
        ):
            raise DFlashError(f"--out {path} is also part of --data; write the answers somewhere else")
        with sole_writer(path, path.with_name(f".{path.name}{LOCK}")):
            try:
                yield AnswerFile(path, publish)
            finally:
                publish()
