"""Works out the tables that stores of formats 1 and 2 lack, from their tokens and masks. `convert` stores them."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from dflash_shared.storage.threads import in_threads
from dflash_shared.store import layout, lookup
from dflash_shared.store.conversations import Conversations, answers_in, candidate_keys, find_conversations
from dflash_shared.terminal import progress

if TYPE_CHECKING:
    from dflash_shared.store.part import Part


class SplitTables(NamedTuple):
    answers: np.ndarray
    conversations: Conversations


def missing_tables(part: "Part") -> dict[str, SplitTables]:
    """Return each split's tables. The part's own split stands, so a key that is on both sides of it links nothing."""
    found = {split: _answers_and_links(part, split) for split in layout.SPLITS}
    train_keys, val_keys = (
        candidate_keys(part.index(split), *found[split], np.arange(len(part.index(split))))[1] for split in found
    )
    in_both = np.intersect1d(train_keys, val_keys)
    tables = {}
    for split, (answers, links) in found.items():
        documents = part.index(split)
        every = np.arange(len(documents))
        rows = np.cumsum(np.diff(documents["source"], prepend=-1) | np.diff(documents["line"], prepend=-1) != 0)
        continuations = _longest_with_last_answer(documents, answers)
        conversations = find_conversations(documents, answers, links, rows, every, continuations, in_both)
        tables[split] = SplitTables(answers, conversations)
    return tables


def _longest_with_last_answer(documents: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """For each document, find one that continues it. Unlike sorting by tokens, this needs only the tables."""
    by_hash = answers[np.lexsort([documents["length"][answers["document"]], answers["hash"]])]
    last_answers = answers[np.searchsorted(answers["document"], np.arange(len(documents)), side="right") - 1]
    return by_hash["document"][np.searchsorted(by_hash["hash"], last_answers["hash"], side="right") - 1]


def _answers_and_links(part: "Part", split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the `layout.ANSWER`s, and the hashes of each one's prompt and exchange."""
    documents = part.index(split)
    stops = part.manifest.target.stop_token_ids

    def of_shard(shard: int) -> np.ndarray:
        first_row = shard * part.manifest.shard_rows
        arrays = part.rows(split, layout.PLANNED, first_row, part.shard_length(split, shard))
        found = []
        for index in part.shard_members(split, shard).tolist():
            rows = lookup.document_rows(documents, index) - first_row
            mask = arrays["loss_mask"].numpy()[rows]
            if documents["borrowed"][index]:
                mask = lookup.mask_of(part.answers_of(split, index), len(rows)).numpy()
            found += [(index, *answer) for answer in answers_in(arrays["tokens"].numpy()[rows], mask, stops)]
        return np.array(found, "<i8").reshape(-1, 6)

    shards = part.manifest.splits[split].shards
    tables = [np.empty((0, 6), "<i8")]
    with progress("find conversations", shards, "shards", quiet=True) as advance:
        for table in in_threads(of_shard, range(shards)):
            tables.append(table)
            advance(1)
    whole = np.concatenate(tables)
    whole = whole[whole[:, 0].argsort(kind="stable")]
    return unstructured_to_structured(whole[:, :-2], layout.ANSWER, copy=True), whole[:, -2:]
