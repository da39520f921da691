"""Recognising the documents that a store has already, so that `--append` does not run the target on them again."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dflash_shared.store import layout
from dflash_shared.store.part import Part
from dflash_shared.store.reader import Store

HELD_OUT = -1


def content_hash(token_hash: int, answer_hashes: Sequence[int]) -> int:
    """Two documents are the same if their tokens and their answers are."""
    return (token_hash + sum(answer_hashes)) % 2**64


class StoredDocuments:
    """The documents of a store's parts. Each accounts for one of the same content and source in the appended data."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._unmatched: Counter[tuple[str, int]] = Counter()  # by source and content
        self._numbers: dict[int, int] = {}  # by content: its index in the training split, or `HELD_OUT`
        if not parts:
            return
        store = Store(list(parts))
        names = [source.source_name for source in store.manifest.sources]
        for split in layout.SPLITS:
            index, answers = store.index(split), store.answers(split)
            contents = index["hash"].astype(np.uint64)  # the sums wrap around, as in `content_hash`
            np.add.at(contents, answers["document"], answers["hash"].astype(np.uint64))
            self._unmatched.update(zip((names[source] for source in index["source"]), contents.tolist(), strict=True))
            if split == "train":
                self._unmatched.update((names[source], int(contents[number])) for number, source in store.copies())
                self._numbers.update(zip(contents.tolist(), range(len(index)), strict=True))
            else:
                self._numbers.update(dict.fromkeys(contents.tolist(), HELD_OUT))

    def take(self, source: str, content: int) -> bool:
        """Say whether the store has this document for this source. Each stored one matches only once."""
        if not self._unmatched[source, content]:
            return False
        self._unmatched[source, content] -= 1
        return True

    def in_another_source(self, source: str, content: int) -> int | None:
        """Return the index of a document that only other sources have, or `HELD_OUT`, or None if there is none."""
        return None if (source, content) in self._unmatched else self._numbers.get(content)
