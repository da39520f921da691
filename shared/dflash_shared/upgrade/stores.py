"""Backward compatibility for stores of formats 1 and 2. Nothing here reads or writes a file.

To be read, a part's manifest and tables are brought to the form in which this release would have stored them. Its
shards can be computed again from its tokens, but its plan cannot: other rules chose its documents and its split.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured

from dflash_shared.conversations import answers_in, candidate_keys, find_conversations
from dflash_shared.errors import DFlashError
from dflash_shared.storage.retry import in_threads
from dflash_shared.terminal import progress

# These are classes of `store.layout`, which imports this module.
Manifest = Any
Source = Any

_ADDED_SETTINGS = {"engine": "transformers", "share_prefixes": True}
_ADDED_TABLES = {"answers": 2, "conversations": 3, "keys": 3, "common_keys": 3}  # and the format that added each


def upgraded_manifest(manifest: dict[str, Any], config_hash: Callable[[dict[str, Any]], str]) -> dict[str, Any]:
    """manifest: from a part's `zarr.json`. Its `format_version` stays, since it says which tables the part has."""
    target = {"config_hash": config_hash(manifest.get("target_config", {}))} | manifest["target"]
    added = {name: value for name, value in _ADDED_SETTINGS.items() if name not in manifest["settings"]}
    return manifest | {"target": target, "settings": manifest["settings"] | added}


def upgraded_table(table: np.ndarray, columns: int) -> np.ndarray:
    """table: [entries, at most `columns`]. In format 1, `documents` lacks the last three columns, which are 0."""
    return np.pad(table, [(0, 0), (0, columns - table.shape[1])])


def lacks_table(format_version: int, name: str) -> bool:
    """Say whether a split's table must come from `missing_tables`."""
    return format_version < _ADDED_TABLES.get(name, 1)


def missing_tables(
    documents: Mapping[str, np.ndarray],
    shards: Sequence[tuple[str, int]],
    read_shard: Callable[[str, int], Iterable[tuple[int, np.ndarray, np.ndarray]]],
    stop_ids: Sequence[int],
) -> dict[str, np.ndarray]:
    """Work out a part's answers and conversations by reading all its tokens. Returns tables such as `train/keys`.

    documents: each split's index. read_shard: yields the number, the tokens and the loss mask of each document.
    """

    def answers_of(shard: tuple[str, int]) -> np.ndarray:
        entries = []
        for number, tokens, mask in read_shard(*shard):
            entries += [(number, *answer) for answer in answers_in(tokens, mask, stop_ids)]
        return np.array(entries, "<i8").reshape(-1, 6)

    pieces = {split: [np.empty((0, 6), "<i8")] for split in documents}
    with progress("find conversations", len(shards), "shards", quiet=True) as advance:
        for (split, _), piece in zip(shards, in_threads(answers_of, shards), strict=True):
            pieces[split].append(piece)
            advance(1)

    found = {}  # each split's answers, and the hashes of each one's prompt and exchange
    for split in documents:
        table = np.concatenate(pieces.pop(split))
        table = table[table[:, 0].argsort(kind="stable")]
        answers = unstructured_to_structured(table[:, :4], names=["document", "begin", "end", "hash"], copy=True)
        found[split] = answers, table[:, 4:]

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


def is_earlier(manifest: Manifest) -> bool:
    return manifest.format_version < 3


def given_name(manifest: Manifest, source: Source) -> str | None:
    """Return the NAME of a source's `--data NAME=PATH`. Earlier formats do not say whether a name was given."""
    is_implied = is_earlier(manifest) and not manifest.settings.get("source_column")
    return source.name if is_implied else source.given_name


def require_current_format(manifest: Manifest | None, part: object) -> None:
    """Refuse to make the files of a part's plan again, if an earlier release has committed them."""
    if manifest and is_earlier(manifest):
        raise DFlashError(
            f"{part} is of an earlier format, whose plan cannot be repaired; "
            "restore the files that `verify` lists from a copy, or repair it with the release that wrote it"
        )
