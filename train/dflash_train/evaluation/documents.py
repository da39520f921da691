"""Which documents are replayed, for `eval`, a validation and `bench`.

Each answer counts once, however often the data repeats it. So a log that repeats its earlier turns scores the same as
its conversations given once each.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from dflash_shared.store import conversations, layout, lookup
from dflash_shared.store.reader import Store
from dflash_train.formats.history import History

Item = TypeVar("Item")


@dataclass(frozen=True)
class Replayed:
    """A document to replay."""

    split: str
    index: int
    conversation: int
    answers: np.ndarray  # those of its `layout.ANSWER`s that count
    trained_on: bool | None = None  # None if that is not known


def replayable(store: Store, split: str, limit: int | None = None, without: Collection[str] = ()) -> list[Replayed]:
    """Return the split's documents that have an anchor, or `limit` of them. `without` names sources to leave out."""
    ids = store.document_ids(split)
    splits = layout.SPLITS if split == "all" else (split,)
    indexes = [store.index(name) for name in splits]
    index = np.concatenate(indexes)
    answers = conversations.renumbered([store.answers(name) for name in splits], [len(each) for each in indexes])

    is_wanted = np.array([source.source_name not in without for source in store.manifest.sources])[index["source"]]
    answers = answers[is_wanted[answers["document"]]]
    answers = answers[~conversations.repeats(answers, index["supervised"])]
    with_anchor = np.unique(answers["document"][answers["end"] - answers["begin"] > 1]).tolist()
    linked = store.conversations(split).ids.tolist()
    return [
        Replayed(ids[n][0], ids[n][1], linked[n], lookup.answers_of(answers, n)) for n in spread(with_anchor, limit)
    ]


def spread(items: list[Item], limit: int | None) -> list[Item]:
    """Return at most `limit` of the items, evenly spaced."""
    if not limit or limit >= len(items):
        return items
    return [items[n * len(items) // limit] for n in range(limit)]


def with_trained_on(documents: Sequence[Replayed], store: Store, history: History) -> list[Replayed]:
    """Mark each document of whose conversation the drafter has been trained on any part."""
    is_trained = {}
    for split in {document.split for document in documents}:
        linked = store.conversations(split)
        by_key = linked.have_any(linked.keys["key"][history.has_trained_on(linked.keys["key"])])
        is_trained[split] = by_key | history.has_trained_on(store.index(split)["hash"])

    # Of a stage without hashes, only its stores' ids are known. It is taken to have seen all their training documents,
    # and none that they held out then. What was appended later may have been in another of its stores.
    known = dict.fromkeys(layout.SPLITS, len(store) if history.stages else 0)
    for stage in history.stages[: history.unhashed_stages]:
        ids = [store_id for store_id in stage.store_ids if store_id in store.ids]
        splits = store.as_of(ids[0]).manifest.splits if ids else {}
        if ids and "train" in is_trained:
            is_trained["train"][: splits["train"].documents] = True
        if not ids or len(stage.store_ids) > 1:
            known = {split: min(count, splits[split].documents if ids else 0) for split, count in known.items()}

    marked = []
    for document in documents:
        is_seen = is_trained[document.split][document.index] or history.has_trained_on(document.answers["hash"]).any()
        is_known = is_seen or document.index < known[document.split]
        marked.append(replace(document, trained_on=bool(is_seen) if is_known else None))
    return marked
