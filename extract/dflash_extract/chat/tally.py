"""Counts the rows that are left out or changed, by cause, and stops the command when too many cannot be used.

It also names the columns that were not read, and the files that gave nothing.
"""

import json
import shlex
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from dflash_extract.chat.reading import Unread
from dflash_extract.inputs.naming import NO_NAME
from dflash_extract.inputs.outputs import is_unusable_list
from dflash_extract.inputs.rows import InputRow, Unusable
from dflash_extract.inputs.sources import DataFile, local_paths
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.storage.permissions import restrict
from dflash_shared.storage.s3_mirror import for_writing
from dflash_shared.terminal import note

_NAMED_ROWS = 10  # the report names this many rows of each cause
_HOPELESS_ROWS = 1000  # if none of the first so many can be used, the rest are not read
_MAX_LINE_BYTES = 1 << 16
_MAX_UNREAD_NAMES = 100  # rows whose keys are themselves data would otherwise fill the memory and the screen
_FURTHER_UNREAD = "further columns or message keys not read, beyond those that are named"


@dataclass
class _Cause:
    """The rows that share one fault or one remark."""

    text: str
    fault: Unusable | None  # that of the first row; None for a remark, whose rows were used
    count: int = 0
    first_rows: list[InputRow] = field(default_factory=list)


class Tally:
    """Counts rows. `max_unusable` is the share that may be unusable, and `listing` is the `--unusable-list` file.

    `files` are those that will be read, in order, as far as `limit` rows.
    """

    def __init__(
        self, max_unusable: float, listing: IO[str] | None, files: Sequence[DataFile] = (), limit: int | None = None
    ) -> None:
        self.rows = 0
        self.unusable = 0
        self.needs_source_column = True  # false if `--append` took that flag from the store, and the files are named
        self._max_unusable = max_unusable
        self._listing = listing
        self._causes: dict[str, _Cause] = {}
        self._unread: dict[str, _Cause] = {}
        self._has_reported_unread = False
        self._files = dict.fromkeys(file.name for file in files)  # ordered, and quick to search
        self._limit = limit
        self._kept_rows: Counter[str] = Counter()  # by file or member of an archive, in the order of reading

    def add(self, row: InputRow, fault: Unusable | None = None, remarks: Iterable[str] = ()) -> None:
        """Count a row, with its fault if it has one and otherwise with its remarks.

        What was not read is counted in both cases, since the answer that a row lacks may be just there.
        """
        self.rows += 1
        self._kept_rows[row.file] += 1
        texts = sorted(remarks)
        self._count_unread([text for text in texts if isinstance(text, Unread)], row)
        if fault:
            self.reject(row, fault)
            return
        for text in texts:
            if not isinstance(text, Unread):
                self._count(text, row, None)

    def reject(self, row: InputRow, fault: Unusable) -> None:
        """Count a row as unusable after it has been added."""
        self.unusable += 1
        self.forgo(row)
        self._count(fault.cause, row, fault)

    def forgo(self, row: InputRow) -> None:
        """Note that a row which has been added gives nothing."""
        self._kept_rows[row.file] -= 1

    def forgo_files(self, files: Container[str]) -> None:
        """Note that no row of these files gives anything."""
        self._kept_rows.subtract({name: count for name, count in self._kept_rows.items() if name in files})

    def empty_sources(self) -> list[str]:
        """Return the files, and the members of archives, that were read to their end and gave nothing."""
        with_rows = list(self._kept_rows)
        holders = {_holder(name, self._files) for name in with_rows}
        files = list(self._files)
        if with_rows and (self.rows == self._limit or self.is_hopeless):  # the reading stopped within the last one
            last = _holder(with_rows.pop(), self._files)
            files = files[: files.index(last)] if last in files else []
        without_rows = [name for name in files if name not in holders]
        return without_rows + [name for name in with_rows if not self._kept_rows[name]]

    @property
    def is_hopeless(self) -> bool:
        """Whether so many rows have failed, with none that worked, that reading on is a waste."""
        return self._max_unusable < 1 and self.unusable == self.rows and self.rows >= _HOPELESS_ROWS

    def facts(self) -> dict[str, Any]:
        """Return the counts as they go into a store and into `--json` output."""
        return {
            "rows": self.rows,
            "unusable": {cause.text: cause.count for cause in self._faults()},
            "remarks": {cause.text: cause.count for cause in [*self._remarks(), *self._unread.values()]},
            "empty_sources": self.empty_sources(),
        }

    def report(self) -> None:
        """Print each cause with its count and its first rows."""
        for cause in self._faults() + self._remarks():
            share = f"{cause.count:,} of {self.rows:,} rows"
            headline = f"{share}: {cause.text}"
            if cause.fault:
                headline = f"{share} left out: {cause.fault.explained}"
            places = _places(cause.first_rows)
            if cause.count > len(cause.first_rows):
                places += " and more, which --unusable-list FILE lists"
            note(f"{headline}\n  {places}")
        self.report_unread()
        for name in self.empty_sources():
            why = "none of its rows is used" if name in self._kept_rows else "it has no rows"
            note(f"warning: nothing comes from {name}, since {why}")

    def verdict(self) -> DFlashError | None:
        """Return the error to stop with, if too many rows or all of them are unusable. It names the commonest fault."""
        has_no_name = NO_NAME in self._causes and self._causes[NO_NAME].count == self.rows - self.unusable
        if has_no_name and self.needs_source_column:
            return DFlashError(
                "no row has text or a number in --source-column; check its spelling, or give --source-column ''"
            )
        some_are_usable = self.unusable < self.rows
        is_within_limit = self.unusable <= self._max_unusable * self.rows
        if self.unusable == 0 or (some_are_usable and is_within_limit):
            return None
        commonest = max(self._faults(), key=lambda cause: cause.count)
        assert commonest.fault
        share = f"{self.unusable:,} of {self.rows:,} rows cannot be used"
        if some_are_usable:
            share += f", more than --max-unusable {self._max_unusable:g} allows"
        return DFlashError(f"{commonest.first_rows[0].place}: {commonest.fault.explained} ({share})")

    def conclude(self) -> None:
        """Print the report, and raise the verdict if there is one."""
        self.report()
        error = self.verdict()
        if error:
            raise error

    def report_unread(self) -> None:
        """Print a line for each name, and then the one flag that silences them all. This is done only once."""
        if self._has_reported_unread:
            return
        self._has_reported_unread = True
        for cause in self._unread.values():
            note(f"{cause.count:,} of {self.rows:,} rows, first {cause.first_rows[0].place}: {cause.text}")
        if any("KIND=" in text for text in self._unread):
            note("  KIND is what it holds, such as system, prompt, completion or reasoning, or a message's content")
        patterns = dict.fromkeys(text.pattern for text in self._unread if isinstance(text, Unread))
        if patterns:
            note(f"  if they are meant to go unread, add --ignore-columns {shlex.quote(','.join(patterns))}")

    def _count_unread(self, remarks: Sequence[str], row: InputRow) -> None:
        """An unread column changes no row, so it stays out of the list of those that were left out or changed."""
        has_further = False
        for text in remarks:
            if text in self._unread or len(self._unread) < _MAX_UNREAD_NAMES:
                _counted(self._unread, text, row, None)
            else:
                has_further = True
        if has_further:
            _counted(self._unread, _FURTHER_UNREAD, row, None)

    def _faults(self) -> list[_Cause]:
        return [cause for cause in self._causes.values() if cause.fault]

    def _remarks(self) -> list[_Cause]:
        return [cause for cause in self._causes.values() if not cause.fault]

    def _count(self, text: str, row: InputRow, fault: Unusable | None) -> None:
        _counted(self._causes, text, row, fault)
        if self._listing:
            line = {"file": row.file, row.unit: row.number, "unusable": bool(fault), "cause": text}
            if fault and fault.detail:
                line["detail"] = fault.detail
            with accessing("write", self._listing.name):
                self._listing.write(json.dumps(line) + "\n")


def _counted(causes: dict[str, _Cause], text: str, row: InputRow, fault: Unusable | None) -> None:
    cause = causes.setdefault(text, _Cause(text, fault))
    cause.count += 1
    if len(cause.first_rows) < _NAMED_ROWS:
        cause.first_rows.append(replace(row, content=""))


def _holder(name: str, files: Container[str]) -> str:
    """Return the archive of a member, which is named ARCHIVE/MEMBER. A file is its own holder."""
    holder = name
    while holder and holder not in files:
        holder = holder.rpartition("/")[0]
    return holder or name


@contextmanager
def tallying(settings: DataSettings, files: Sequence[DataFile] = (), limit: int | None = None) -> Iterator[Tally]:
    """Yield a tally. Its `--unusable-list` is published even if the block fails, which is when it is needed most."""
    inputs = local_paths(files)
    if settings.sample:
        files = ()  # one that the sample misses is not empty
    if not settings.unusable_list:
        yield Tally(settings.max_unusable, None, files, limit)
        return
    with for_writing(settings.unusable_list) as (file, publish):
        with accessing("write", file):
            _require_safe_to_overwrite(file)
            restrict(file, inputs)
            listing = file.open("w", encoding="utf-8", buffering=1)  # by lines, so that only a write can fail
        try:
            yield Tally(settings.max_unusable, listing, files, limit)
        finally:
            with suppress(OSError):  # it would only repeat a write that has failed
                listing.close()
            publish()


def _require_safe_to_overwrite(file: Path) -> None:
    """Only an empty file or an earlier list is overwritten, in case the flag names the user's data by mistake."""
    if not file.is_file():
        return
    with file.open("rb") as earlier:
        first_line = earlier.readline(_MAX_LINE_BYTES)
    if first_line and not is_unusable_list(first_line):
        raise DFlashError(f"--unusable-list {file} holds something else; name a new file")


def _places(rows: list[InputRow]) -> str:
    """List rows without repeating a file's name, as in "a.jsonl line 1, 29, b.jsonl line 4"."""
    places = []
    previous_file = None
    for row in rows:
        if row.file == previous_file:
            places.append(str(row.number))
        else:
            places.append(row.place)
        previous_file = row.file
    return ", ".join(places)
