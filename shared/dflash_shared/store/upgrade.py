"""Works out the tables that stores of formats 1 and 2 lack, from their tokens and masks. `convert` stores them."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured

from dflash_shared.storage.threads import in_threads
from dflash_shared.store import layout, lookup
from dflash_shared.store.conversations import NO_KEY, Conversations, answers_in, find_conversations
from dflash_shared.terminal import progress

if TYPE_CHECKING:
    from dflash_shared.store.part import Part


class SplitTables(NamedTuple):
    answers: np.ndarray
    conversations: Conversations


def missing_tables(part: "Part") -> dict[str, SplitTables]:
    """Return each split's tables. The part's own split stands, so a key that is on both sides of it links nothing."""
    found = {split: _answers_and_prompts(part, split) for split in layout.SPLITS}
    train_keys, val_keys = (np.append(found[split][:, -1], part.index(split)["opening"]) for split in layout.SPLITS)
    in_both = np.intersect1d(train_keys, val_keys)
    tables = {}
    for split, table in found.items():
        documents = part.index(split).copy()
        answers = unstructured_to_structured(table[:, :-1], layout.ANSWER, copy=True)
        prompts = np.where(np.isin(table[:, -1], in_both), NO_KEY, table[:, -1])
        documents["opening"][np.isin(documents["opening"], in_both)] = NO_KEY
        rows = np.cumsum(np.diff(documents["source"], prepend=-1) | np.diff(documents["line"], prepend=-1) != 0)
        _, first_copies, copy_of = np.unique(documents["hash"], return_index=True, return_inverse=True)
        tables[split] = SplitTables(
            answers, find_conversations(documents, answers, prompts, rows, first_copies[copy_of])
        )
    return tables


def _answers_and_prompts(part: "Part", split: str) -> np.ndarray:
    """Return `[answers, 5]`: the columns of `layout.ANSWER`, and the hash of the prompt."""
    documents = part.index(split)

    def of_shard(shard: int) -> np.ndarray:
        first_row = shard * part.manifest.shard_rows
        arrays = part.rows(split, layout.PLANNED, first_row, part.shard_length(split, shard))
        found = []
        for index in part.shard_members(split, shard).tolist():
            rows = lookup.document_rows(documents, index) - first_row
            mask = arrays["loss_mask"].numpy()[rows]
            if documents["borrowed"][index]:
                mask = lookup.mask_of(part.answers_of(split, index), len(rows)).numpy()
            found += [(index, *answer) for answer in answers_in(arrays["tokens"].numpy()[rows], mask)]
        return np.array(found, "<i8").reshape(-1, 5)

    shards = part.manifest.splits[split].shards
    tables = [np.empty((0, 5), "<i8")]
    with progress("find conversations", shards, "shards", quiet=True) as advance:
        for table in in_threads(of_shard, range(shards)):
            tables.append(table)
            advance(1)
    whole = np.concatenate(tables)
    return whole[whole[:, 0].argsort(kind="stable")]
