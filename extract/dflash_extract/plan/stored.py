"""Recognising the documents that a store has already, so that `--append` does not run the target on them again."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dflash_shared.store import layout
from dflash_shared.store.part import Part
from dflash_shared.store.reader import Store

NEW = -2
STORED = -1


def content_hashes(documents: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Two documents are the same if their tokens and their answers are."""
    contents = documents["hash"].copy()
    np.add.at(contents, answers["document"], answers["hash"])  # the sums wrap around
    return contents


def match_stored(parts: Sequence[Part], sources: Sequence[str], contents: np.ndarray, order: np.ndarray) -> np.ndarray:
    """For each document, return `NEW`, `STORED`, or the index of a training document that only other sources have.

    A stored document accounts for one of the same source and content: the first in `order`.
    """
    matches = np.full(len(contents), NEW, "<i8")
    if not parts:
        return matches
    store = Store(list(parts))
    names = [source.source_name for source in store.manifest.sources]
    stored = {split: content_hashes(store.index(split), store.answers(split)).tolist() for split in layout.SPLITS}
    unmatched = Counter((names[source], stored["train"][number]) for number, source in store.copies().tolist())
    for split, hashes in stored.items():
        unmatched.update(zip((names[source] for source in store.index(split)["source"]), hashes, strict=True))
    elsewhere = {content: number for number, content in enumerate(stored["train"])}
    elsewhere |= dict.fromkeys(stored["val"], STORED)

    for document, content in zip(order.tolist(), contents[order].tolist(), strict=True):
        key = (sources[document], content)
        if key not in unmatched:
            matches[document] = elsewhere.get(content, NEW)
        elif unmatched[key]:
            unmatched[key] -= 1
            matches[document] = STORED
    return matches
