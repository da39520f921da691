"""Names a store's sources, such as data files, and counts their documents and tokens for `info` and messages."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

_SUFFIXES = re.compile(r"(\.(jsonl?|ndjson|parquet|arrow|feather|csv|tsv|txt))?(\.(gz|bz2|xz|zstd?|lz4|zip))?$", re.I)
MOST_SOURCES_SHOWN = 20  # in a message or a table; a `--source-column` can give thousands

SourceCounts = dict[str, dict[str, int]]  # by name: its `documents`, `tokens` and `supervised_tokens`


def stem(path: str) -> str:
    """Return a file's name without the suffixes of its format and its compression."""
    name = PurePosixPath(path).name
    return _SUFFIXES.sub("", name, count=1) or name


def add_counts(totals: SourceCounts, name: str, **more: int) -> None:
    counts = Counter(totals.get(name))
    counts.update(more)
    totals[name] = dict(counts)


def largest_first(counts: SourceCounts) -> SourceCounts:
    """Sort by tokens if there are more sources than `abridged` shows."""
    if len(counts) <= MOST_SOURCES_SHOWN:
        return counts
    return dict(sorted(counts.items(), key=lambda source: -source[1]["tokens"]))


def abridged(entries: Sequence[str]) -> list[str]:
    """Shorten a list for the terminal. There may be 10,000 sources."""
    if len(entries) <= MOST_SOURCES_SHOWN:
        return list(entries)
    return [*entries[:MOST_SOURCES_SHOWN], f"and {len(entries) - MOST_SOURCES_SHOWN:,} more, which --json lists"]
