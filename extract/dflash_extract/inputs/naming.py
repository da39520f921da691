"""The names of the sources. Each `--data` has one, and a row may have its own."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from dflash_extract.inputs.fields import Field
from dflash_extract.inputs.rows import InputRow
from dflash_extract.settings import DataSettings
from dflash_shared.errors import DFlashError
from dflash_shared.store.sources import stem

SAVED_NAME = "source"  # the column in which `generate` keeps a row's source
NO_NAME = "nothing in --source-column, so the row is named after its --data"
_NAMED_ENTRY = re.compile(r"(?P<name>[^=/]+)=(?P<path>.+)")
_WILDCARDS = re.compile(r"[*?]|\[.*?\]")
_HUB_OPTIONS = re.compile(r"(?<=\w)[@:](?!//).*")  # a Hub id's revision, config and split


@dataclass(frozen=True)
class Entry:
    """One `--data`."""

    path: str
    name: str
    is_named: bool  # by the user


def named_entries(data: Sequence[str]) -> list[Entry]:
    """Give each `--data` a name that no other has."""
    parsed = [_name_and_path(text) for text in dict.fromkeys(data)]
    given = Counter(name for name, _ in parsed if name)
    for repeated, count in given.items():
        if count > 1:
            raise DFlashError(f"{count} --data are named {repeated}; name each apart, or give their folder or a glob")

    uses = given + Counter(_default_name(path, folders=0) for name, path in parsed if not name)
    taken = set(given)
    entries = []
    for name, path in parsed:
        if name:
            entries.append(Entry(path, name, is_named=True))
            continue
        is_ambiguous = uses[_default_name(path, folders=0)] > 1
        name = _default_name(path, folders=1 if is_ambiguous else 0)
        if name in taken:
            name = path
        taken.add(name)
        entries.append(Entry(path, name, is_named=False))
    return entries


def source_of(row: InputRow, fields: dict[str, Any], settings: DataSettings, remark: Callable[[str], None]) -> str:
    """Name a row's source: by `--source-column`, or as the user named its `--data`, or as `generate` did."""
    if settings.source_column:
        column = Field(fields).at(settings.source_column)
        if column and isinstance(column.value, str | int | float) and str(column.value).strip():
            return str(column.value).strip()
    saved = fields.get(SAVED_NAME)
    if isinstance(saved, str) and is_answer_row(fields) and not row.is_source_named:
        return saved
    if settings.source_column:
        remark(NO_NAME)
    return row.source


def is_answer_row(fields: dict[str, Any]) -> bool:
    """Say whether `generate` wrote this row."""
    sampling = fields.get("sampling")
    return isinstance(sampling, dict) and "model" in sampling


def _name_and_path(text: str) -> tuple[str | None, str]:
    """Split `NAME=PATH`, unless the whole is a path, as `date=2024/part.parquet` may be."""
    named = _NAMED_ENTRY.fullmatch(text)
    if not named or not named["name"].strip():
        return None, text
    first_folder = text.partition("/")[0]
    if os.path.exists(first_folder) or glob.glob(first_folder):
        return None, text
    return named["name"].strip(), named["path"]


def _default_name(path: str, folders: int) -> str:
    """Return the stem, after that many of the folders above it. A glob goes by its last part that has a name."""
    path = os.path.expanduser(path)
    path = os.path.abspath(path) if os.path.exists(path) else _HUB_OPTIONS.sub("", path)
    *parents, last = PurePosixPath(path).parts or ["data"]
    names = [*parents, stem(last)]
    if not os.path.exists(path):
        names = [_WILDCARDS.sub("", name).strip("-_.") for name in names]
    names = [name for name in names if name.strip("/")] or ["data"]
    return "/".join(names[-1 - folders :])
