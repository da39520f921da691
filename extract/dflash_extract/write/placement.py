"""Places documents in shards, and keeps a store's files few enough for the Hugging Face Hub.

Each array has one file for each shard. Small shards lose little to a crash and take little memory, so shards are made
larger only if there would be too many files: the Hub wants under 100,000, and under 10,000 entries in a folder.
"""

from collections.abc import Sequence

import numpy as np

from dflash_shared.store.layout import SPLITS, Manifest, split_arrays

MAX_GROWN_TOKENS = 1 << 19  # a shard of a 27B target then takes an H100 about 45 seconds
_MOST_FILES = 95_000  # the rest is left for the tables
_MOST_SHARDS = 9_990  # in one part, whose `commits/` has a record for each
_GROUPING_COST = 0.02  # the share of a split's stored tokens that keeping its sources apart may add


def shard_file_count(manifest: Manifest) -> int:
    """Count the files of a part's shards, with their commit records."""
    return sum(len(manifest.splits[s].shard_numbers()) * (len(split_arrays(manifest, s)) + 1) for s in SPLITS)


def fits_the_hub(parts: Sequence[Manifest]) -> bool:
    return sum(map(shard_file_count, parts)) <= _MOST_FILES and all(len(p.shards()) <= _MOST_SHARDS for p in parts)


def shared_among(shared: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return how many tokens each document at `places` shares with the one before it there, wherever the places rise.

    shared: the same for all the documents, in their order. Two have in common the least of what lies between them.
    """
    among = np.zeros(len(places), np.int64)
    bounds = np.stack([places[:-1], places[1:]], axis=1).ravel() + 1
    among[1:] = np.minimum.reduceat(np.append(shared, 0), bounds)[::2]
    return among


def grouped_by_source(documents: np.ndarray, order: np.ndarray, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Put each source's documents together, so that removing one rewrites few shards, unless too much sharing is lost.

    Takes and returns the `order` and the `shared` of `place`.
    """
    sources = documents["source"][order]
    places = sources.argsort(kind="stable")
    grouped = shared_among(shared, places) * (np.diff(sources[places], prepend=-1) == 0)
    is_cheap = shared.sum() - grouped.sum() <= _GROUPING_COST * (documents["length"].sum() - shared.sum())
    return (order[places], grouped) if is_cheap else (order, shared)


def place(documents: np.ndarray, order: np.ndarray, shared: np.ndarray, shard_tokens: int, shard_rows: int) -> int:
    """Fill shards with the documents in this order, and return how many shards that takes.

    shared: for each in that order, how many first tokens it has in common with the one before.
    This sets each document's `start`, its shared tokens (the column `borrowed`) and its parent (`lender`).
    """
    owners: list[int] = []  # the documents that store the tokens of the one before, from its start to its end
    shard = 0
    used = 0
    for index, common in zip(order.tolist(), shared.tolist(), strict=True):
        document = documents[index]
        length = int(document["length"])
        common = min(common, length - 1)  # even a copy stores one token of its own, which says what shard it is in
        if used + length - common > shard_tokens:
            shard += 1
            used = 0
            common = 0  # a shard is read and repaired without any other
        while owners and documents["borrowed"][owners[-1]] >= common:
            owners.pop()
        document["start"] = shard * shard_rows + used
        document["borrowed"] = common
        document["lender"] = owners[-1] if common else 0
        owners.append(index)
        used += length - common
    return shard + 1 if len(order) else 0
