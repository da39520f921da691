"""Counting the rows that are left out or changed, by cause, and stopping when too many cannot be used."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from dflash_extract.inputs.rows import InputRow, Unusable
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError
from dflash_shared.storage.s3_mirror import for_writing
from dflash_shared.terminal import note

_NAMED_ROWS = 10  # of each cause
_HOPELESS_ROWS = 1000  # if none of the first so many can be used, the rest are not read


@dataclass
class _Cause:
    fault: Unusable | None  # the first; None if the rows were used
    count: int = 0
    rows: list[InputRow] = field(default_factory=list)


class Tally:
    def __init__(self, limit: float, listing: IO[str] | None) -> None:
        self.rows = self.unusable = 0
        self._limit = limit
        self._listing = listing
        self._causes: dict[str, _Cause] = {}

    def add(self, row: InputRow, fault: Unusable | None = None, remarks: Iterable[str] = ()) -> None:
        self.rows += 1
        if fault:
            self.reject(row, fault)
        for remark in () if fault else sorted(remarks):
            self._count(remark, row, None)

    def reject(self, row: InputRow, fault: Unusable) -> None:
        """A row that has been added."""
        self.unusable += 1
        self._count(fault.cause, row, fault)

    @property
    def is_hopeless(self) -> bool:
        return self._limit < 1 and self.unusable == self.rows >= _HOPELESS_ROWS

    def counts(self, *, unusable: bool) -> dict[str, int]:
        return {cause: each.count for cause, each in self._causes.items() if bool(each.fault) == unusable}

    def facts(self) -> dict[str, Any]:
        return {"rows": self.rows, "unusable": self.counts(unusable=True), "remarks": self.counts(unusable=False)}

    def report(self) -> None:
        for cause, each in sorted(self._causes.items(), key=lambda item: not item[1].fault):
            rows = f"{each.count:,} of {self.rows:,} rows"
            what = f"{rows} left out: {each.fault.explained}" if each.fault else f"{rows}: {cause}"
            more = " and more, which --unusable-list FILE lists" if each.count > len(each.rows) else ""
            note(f"{what}\n  {_places(each.rows)}{more}")

    def verdict(self) -> DFlashError | None:
        if not self.unusable or (self.unusable <= self._limit * self.rows and self.unusable < self.rows):
            return None
        worst = max((each for each in self._causes.values() if each.fault), key=lambda each: each.count)
        assert worst.fault
        share = f"{self.unusable:,} of {self.rows:,} rows cannot be used"
        share += f", more than --max-unusable {self._limit:g} allows" if self.unusable < self.rows else ""
        return DFlashError(f"{worst.rows[0].place}: {worst.fault.explained} ({share})")

    def conclude(self) -> None:
        self.report()
        if error := self.verdict():
            raise error

    def _count(self, cause: str, row: InputRow, fault: Unusable | None) -> None:
        entry = self._causes.setdefault(cause, _Cause(fault))
        entry.count += 1
        if len(entry.rows) < _NAMED_ROWS:
            entry.rows.append(InputRow(row.file, row.number, "", row.unit))
        if self._listing:
            line = {"file": row.file, row.unit: row.number, "unusable": bool(fault), "cause": cause}
            self._listing.write(json.dumps(line | ({"detail": fault.detail} if fault and fault.detail else {})) + "\n")


@contextmanager
def tallying(settings: DataSettings) -> Iterator[Tally]:
    if settings.unusable_list is None:
        yield Tally(settings.max_unusable, None)
        return
    with for_writing(settings.unusable_list) as (file, publish):
        if file.is_file():
            with file.open("rb") as earlier:
                line = earlier.readline(1 << 16)
            if line and not (line.startswith(b'{"file": ') and b'"unusable": ' in line):
                raise DFlashError(f"--unusable-list {file} holds something else; name a new file")
        try:
            with file.open("w", encoding="utf-8") as listing:
                yield Tally(settings.max_unusable, listing)
        finally:
            publish()


def _places(rows: list[InputRow]) -> str:
    before = [None, *(row.file for row in rows)]
    return ", ".join(
        str(row.number) if row.file == file else row.place for row, file in zip(rows, before, strict=False)
    )
