"""Counts the records that are skipped or changed, by cause, and stops the command when too many cannot be used.

It also names the columns that were not read and the files that gave nothing, and writes `--unusable-list`.
"""

import json
import re
import shlex
from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any

from dflash_extract.conversations.columns import NO_SOURCE
from dflash_extract.conversations.fields import Unread
from dflash_extract.inputs.records import Record, Unusable
from dflash_extract.inputs.sources import DataFile, is_unusable_list, local_paths
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.storage.permissions import restrict
from dflash_shared.storage.s3_mirror import for_writing
from dflash_shared.terminal import note

_MAX_UNREAD_NAMES = 100  # records whose keys are themselves data would otherwise fill the memory and the screen


@dataclass
class _Cause:
    """The records that share one fault or one warning."""

    description: str  # a fault's has the first record's detail, and the fix
    count: int = 0
    first_places: list[str] = field(default_factory=list)


class RecordCounts:
    """`files` are those that will be read, in order, as far as `limit` records."""

    def __init__(self, settings: DataSettings, files: Sequence[DataFile], limit: int | None) -> None:
        self.records = 0
        self.unusable = 0
        self.needs_source_column = True  # false if `--append` took that flag from the store, and the files are named
        self.listing: IO[str] | None = None  # the `--unusable-list` file
        self._max_unusable = settings.max_unusable
        # A file that a sample misses is not empty, so then none is expected.
        self._files = [] if settings.sample else [file.name for file in files]
        self._limit = limit
        self._faults: dict[str, _Cause] = {}
        self._warnings: dict[str, _Cause] = {}
        self._unread: dict[str, _Cause] = {}
        self._used: Counter[str] = Counter()  # records by file or member of an archive, in the order of reading

    def add(self, record: Record, fault: Unusable | None = None, warnings: Collection[str] = ()) -> None:
        """Count a record, with its fault if it has one and otherwise with its warnings.

        What was not read is counted in both cases, since the answer that a record lacks may be just there.
        """
        self.records += 1
        self._used[record.file] += 1
        for text in sorted(warnings):
            if not isinstance(text, Unread):
                if not fault:
                    _count(self._warnings, text, record)
                    self._list(record, unusable=False, cause=text)
            elif text in self._unread or len(self._unread) < _MAX_UNREAD_NAMES:
                _count(self._unread, text, record)
        if any(isinstance(text, Unread) and text not in self._unread for text in warnings):
            _count(self._unread, "further columns or message keys not read, beyond those that are named", record)
        if fault:
            self.reject(record, fault)

    def reject(self, record: Record, fault: Unusable) -> None:
        """Count a record as unusable after it has been added."""
        self.unusable += 1
        self._used[record.file] -= 1
        _count(self._faults, fault.cause, record, fault.explained)
        self._list(record, unusable=True, cause=fault.cause, **({"detail": fault.detail} if fault.detail else {}))

    def mark_unused(self, files: Container[str]) -> None:
        """Note that no record of these files is used."""
        self._used.subtract({name: count for name, count in self._used.items() if name in files})

    @property
    def is_hopeless(self) -> bool:
        """Whether so many records have failed, with none that worked, that reading on is a waste."""
        return self._max_unusable < 1 and self.unusable == self.records >= 1000

    def facts(self) -> dict[str, Any]:
        """Return the counts as they go into a store and into `--json` output."""
        return {
            "rows": self.records,
            "unusable": {text: cause.count for text, cause in self._faults.items()},
            "remarks": {text: cause.count for text, cause in (self._warnings | self._unread).items()},
            "empty_sources": self._empty_sources(),
        }

    def report_and_raise(self) -> None:
        """Print the report, and raise the `error` if there is one."""
        self.report()
        if error := self.error():
            raise error

    def error(self) -> DFlashError | None:
        """Return the error to stop with, if too many records are unusable. It names the commonest fault."""
        usable = self.records - self.unusable
        if self.needs_source_column and NO_SOURCE in self._warnings and self._warnings[NO_SOURCE].count == usable:
            fix = "check its spelling, or give --source-column ''"
            return DFlashError(f"no record has text or a number in --source-column; {fix}")
        if self.unusable == 0 or (usable and self.unusable <= self._max_unusable * self.records):
            return None
        commonest = max(self._faults.values(), key=lambda cause: cause.count)
        share = f"{self.unusable:,} of {self.records:,} records cannot be used"
        if usable:
            share += f", more than --max-unusable {self._max_unusable:g} allows"
        return DFlashError(f"{commonest.first_places[0]}: {commonest.description} ({share})")

    def report(self) -> None:
        """Print each cause with its count and its first records, and the flags that deal with unread columns."""
        for causes, outcome in ((self._faults, " left out"), (self._warnings, "")):
            for cause in causes.values():
                places = ", ".join(cause.first_places)
                if cause.count > len(cause.first_places):
                    places += " and more, which --unusable-list FILE lists"
                note(f"{cause.count:,} of {self.records:,} records{outcome}: {cause.description}\n  {places}")
        for text, cause in self._unread.items():
            note(f"{cause.count:,} of {self.records:,} records, first {cause.first_places[0]}: {text}")
        if patterns := dict.fromkeys(text.pattern for text in self._unread if isinstance(text, Unread)):
            note("  to read a column, map its name or a path within it, as in --columns system=NAME,prompt=NAME.KEY")
            note(f"  if they are meant to go unread, add --ignore-columns {shlex.quote(','.join(patterns))}")
        for name in self._empty_sources():
            note(f"warning: nothing comes from {name}, since it has no record that is used")

    def _empty_sources(self) -> list[str]:
        """Return the files, and the members of archives, that were read to their end and gave nothing."""
        if self.records == self._limit or self.is_hopeless:  # reading stopped within the last one
            return [name for name in list(self._used)[:-1] if not self._used[name]]
        # A member is named ARCHIVE/MEMBER, so an archive that has records is named up to one of the slashes.
        begun = {name[: end.start()] for name in self._used for end in re.finditer("/|$", name)}
        return [name for name in self._files if name not in begun] + [name for name, n in self._used.items() if not n]

    def _list(self, record: Record, **outcome: Any) -> None:
        if self.listing:
            with accessing("write", self.listing.name):
                self.listing.write(json.dumps({"file": record.file, record.unit: record.number} | outcome) + "\n")


def _count(causes: dict[str, _Cause], key: str, record: Record, description: str = "") -> None:
    cause = causes.setdefault(key, _Cause(description or key))
    cause.count += 1
    if len(cause.first_places) < 3:  # the report names so many
        cause.first_places.append(record.place)


@contextmanager
def counting_records(
    settings: DataSettings, files: Sequence[DataFile] = (), limit: int | None = None
) -> Iterator[RecordCounts]:
    """Yield the counts. `--unusable-list` is published even if the block fails, which is when it is needed most."""
    counts = RecordCounts(settings, files, limit)
    if not settings.unusable_list:
        yield counts
        return
    with for_writing(settings.unusable_list) as (path, publish):
        with accessing("write", path):
            # Overwrite only an earlier list, in case the flag names the user's data by mistake.
            if path.is_file() and path.stat().st_size and not is_unusable_list(path):
                raise DFlashError(f"--unusable-list {path} holds something else; name a new file")
            restrict(path, local_paths(files))
            counts.listing = path.open("w", encoding="utf-8", buffering=1)  # by lines, so that only a write can fail
        try:
            yield counts
        finally:
            with suppress(OSError):  # it would only repeat a write that has failed
                counts.listing.close()
            publish()
