"""The names of a store's sources, and what each source gives."""

import re
from collections import Counter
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
