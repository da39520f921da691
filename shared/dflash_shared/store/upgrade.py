"""Upgrades stores of formats 1 and 2 as they are read, so that no other code needs to know of format versions.

Each function takes plain JSON values or arrays, and returns them as this release would have stored them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from dflash_shared.conversations import answers_in, candidate_keys, find_conversations
from dflash_shared.storage.retry import in_threads
from dflash_shared.terminal import progress

# Given a split and a shard's number, it yields the index, the tokens and the loss mask of each of its documents.
ShardReader = Callable[[str, int], Iterable[tuple[int, np.ndarray, np.ndarray]]]

_ADDED_STORE_SETTINGS = {"engine": "transformers", "share_prefixes": True}
_ADDED_TABLES = {"answers": 2, "conversations": 3, "keys": 3, "common_keys": 3}  # and the format that added each


def upgraded_manifest(manifest: dict[str, Any], config_hash: Callable[[dict[str, Any]], str]) -> dict[str, Any]:
    """manifest: from a part's `zarr.json`. Its `format_version` stays, since it says which tables the part has."""
    target = {"config_hash": config_hash(manifest.get("target_config", {}))} | manifest["target"]
    added = {name: value for name, value in _ADDED_STORE_SETTINGS.items() if name not in manifest["settings"]}
    return manifest | {"target": target, "settings": manifest["settings"] | added}


def upgraded_table(table: np.ndarray, columns: int) -> np.ndarray:
    """table: [entries, at most `columns`]. In format 1, `documents` lacks the last three columns, which are 0."""
    return np.pad(table, [(0, 0), (0, columns - table.shape[1])])


def lacks_table(format_version: int, name: str) -> bool:
    """Say whether a split's table must come from `missing_tables`."""
    return format_version < _ADDED_TABLES.get(name, 1)


def missing_tables(
    documents: Mapping[str, np.ndarray], shards: Mapping[str, int], read_shard: ShardReader, stop_ids: Sequence[int]
) -> dict[str, np.ndarray]:
    """Work out a part's answers and conversations by reading all its tokens. Returns tables such as `train/keys`.

    documents, shards: each split's `documents` table, and how many shards it has.
    """
    found = {split: _find_answers(partial(read_shard, split), shards[split], stop_ids) for split in documents}
    # The part's own split stands, so a key that is on both sides of it links nothing.
    keys = {split: candidate_keys(index, *found[split], np.arange(len(index)))[1] for split, index in documents.items()}
    in_both_splits = np.intersect1d(keys["train"], keys["val"])

    tables = {}
    for split, index in documents.items():
        answers, links = found[split]
        every = np.arange(len(index))
        records = np.cumsum(np.diff(index["source"], prepend=-1) | np.diff(index["line"], prepend=-1) != 0)
        # A document is continued by the longest one that has its last answer.
        by_hash = answers[np.lexsort([index["length"][answers["document"]], answers["hash"]])]
        last_answers = answers[np.searchsorted(answers["document"], every, side="right") - 1]
        continuations = by_hash["document"][np.searchsorted(by_hash["hash"], last_answers["hash"], side="right") - 1]
        conversations = find_conversations(index, answers, links, records, every, continuations, in_both_splits)
        tables[f"{split}/answers"] = structured_to_unstructured(answers)
        tables[f"{split}/conversations"] = conversations.ids
        tables[f"{split}/keys"] = structured_to_unstructured(conversations.keys)
        tables[f"{split}/common_keys"] = conversations.common
    return tables


def _find_answers(
    read_shard: Callable[[int], Iterable[tuple[int, np.ndarray, np.ndarray]]], shards: int, stop_ids: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return a split's answers, and the hashes of each one's prompt and exchange."""

    def answers_of(shard: int) -> np.ndarray:
        found = []
        for index, tokens, mask in read_shard(shard):
            found += [(index, *answer) for answer in answers_in(tokens, mask, stop_ids)]
        return np.array(found, "<i8").reshape(-1, 6)

    tables = [np.empty((0, 6), "<i8")]
    with progress("find conversations", shards, "shards", quiet=True) as advance:
        for table in in_threads(answers_of, range(shards)):
            tables.append(table)
            advance(1)
    table = np.concatenate(tables)
    table = table[table[:, 0].argsort(kind="stable")]
    answers = unstructured_to_structured(table[:, :4], names=["document", "begin", "end", "hash"], copy=True)
    return answers, table[:, 4:]
