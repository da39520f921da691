"""Choosing the conversations that are held out for validation. Each is held out whole or not at all."""

from collections.abc import Sequence

import numpy as np

from dflash_shared.store.conversations import Conversations, joined, shuffle_keys
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

MAX_VAL_DOCUMENTS = 2000  # their states are stored exactly
_LARGEST_SHARE = 0.2  # of the documents, that one unusually large conversation may take from training
_SEED = 0x56414C


def split_members(
    conversations: Conversations, is_final: np.ndarray, fraction: float, earlier: Sequence[Part]
) -> dict[str, np.ndarray]:
    """Return each split's documents, as positions in the corpus.

    is_final: [documents], whether no other continues it. Only those count towards a conversation's size.
    earlier: the parts that the store has. A conversation that they began stays in its split, whatever the fraction.
    """
    before = [part.conversations(split) for split in ("train", "val") for part in earlier]
    counts = [sum(part.manifest.splits[split].documents for part in earlier) for split in ("train", "val")]
    trained, held, ids = np.split(joined([*before, conversations]).ids, np.cumsum(counts))
    is_new = ~np.isin(ids, np.append(trained, held))
    is_held = np.isin(ids, held) & ~np.isin(ids, trained)

    if fraction == 1:
        is_held |= is_new
    elif fraction and is_new.any():
        candidates = ids[is_new & is_final]
        wanted = max(1, round(fraction * len(np.unique(candidates))))
        is_held |= np.isin(ids, candidates[held_out(candidates, wanted, MAX_VAL_DOCUMENTS - len(held))])
        if not earlier and not is_held.any() and len(candidates) > 1:
            note("warning: nothing is held out for validation, because all the rows belong to one conversation")
    return {"train": np.flatnonzero(~is_held), "val": np.flatnonzero(is_held)}


def held_out(conversations: np.ndarray, wanted: int, most_documents: int = MAX_VAL_DOCUMENTS) -> np.ndarray:
    """Mark the documents of `wanted` conversations, each as likely as any other, or fewer if they are too many."""
    ids, conversation_of, sizes = np.unique(conversations, return_inverse=True, return_counts=True)
    order = shuffle_keys(ids, _SEED).argsort()
    largest = max(min(_LARGEST_SHARE * len(conversations), MAX_VAL_DOCUMENTS), 2 * np.median(sizes))
    order = order[sizes[order] <= largest][: min(wanted, len(ids) - 1)]  # something must be left to train on
    documents_before = sizes[order].cumsum() - sizes[order]
    return np.isin(conversation_of, order[documents_before < most_documents])
