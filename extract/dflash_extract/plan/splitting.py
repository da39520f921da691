"""Makes the train/validation split. All documents of one conversation go to the same split, so none leaks."""

from collections.abc import Sequence

import numpy as np

from dflash_extract.plan.corpus import NEW, Corpus
from dflash_extract.settings import ExtractSettings
from dflash_shared.conversations import Conversations, joined, shuffle_keys
from dflash_shared.errors import DFlashError
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

MAX_VAL_DOCUMENTS = 2000  # their states are stored exactly
_LARGEST_SHARE = 0.2  # of the documents, that one unusually large conversation may take from training
_SEED = 0x56414C


def split_members(
    corpus: Corpus,
    conversations: Conversations,
    is_final: np.ndarray,
    settings: ExtractSettings,
    earlier: Sequence[Part],
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the indices in the corpus of each split's new documents, and of copies from the store's other sources.

    is_final: [documents], whether no other continues it. Only those count towards a conversation's size.
    earlier: the parts that the store has. A conversation that they began stays in its split, whatever the fraction.
    """
    before = [part.conversations(split) for split in ("train", "val") for part in earlier]
    counts = [sum(part.manifest.splits[split].documents for part in earlier) for split in ("train", "val")]
    trained, held, ids = np.split(joined([*before, conversations]).ids, np.cumsum(counts))
    was_trained, was_held = np.isin(ids, trained), np.isin(ids, held)

    is_chosen = np.full(len(ids), settings.val_fraction == 1)
    if 0 < settings.val_fraction < 1:
        # The draw is among all of the data, stored or not, as it would be in one extraction.
        candidates = conversations.ids[is_final]
        wanted = max(1, round(settings.val_fraction * len(np.unique(candidates))))
        in_one_extraction = ids[is_final][held_out(candidates, wanted, MAX_VAL_DOCUMENTS)]
        held_besides = np.isin(held, in_one_extraction, invert=True).sum()
        chosen = candidates[held_out(candidates, wanted, MAX_VAL_DOCUMENTS - held_besides)]
        is_chosen = np.isin(ids, ids[np.isin(conversations.ids, chosen)])
        if not earlier and not len(chosen) and len(candidates) > 1:
            note("warning: nothing is held out for validation, because all records belong to one conversation")
    is_held = was_held | (is_chosen & ~was_trained)

    is_drawn = _drawn(corpus.draws, is_held, settings.sample)
    is_new = is_drawn & (corpus.matches == NEW)
    is_torn = is_new & was_trained & was_held  # in either split, it would share answers with the other
    data = ", ".join(settings.data)
    if is_torn.any():
        note(f"{data}: documents left out for continuing both a trained and a held-out one: {is_torn.sum():,}")
    if not (is_new & ~is_torn).any():
        raise DFlashError(f"the store has every document of {data} already; give a file with new ones")
    if already_stored := (is_drawn & ~is_new).sum():
        note(f"{data}: documents left out for being in the store already: {already_stored:,}")
    members = {"train": np.flatnonzero(is_new & ~is_held), "val": np.flatnonzero(is_new & is_held & ~is_torn)}
    return members, np.flatnonzero(is_drawn & (corpus.matches >= 0))


def _drawn(draws: np.ndarray, is_held: np.ndarray, sample: int | None) -> np.ndarray:
    """Mark the documents of the sample's records. Each split's first record moves to the front, so both get one."""
    if not sample:
        return np.full(len(draws), True)
    records = np.unique(draws)
    firsts = [draws[side].min() for side in (~is_held, is_held) if side.any()]
    return np.isin(draws, np.append(firsts, np.setdiff1d(records, firsts))[: (records < sample).sum()])


def held_out(conversations: np.ndarray, wanted: int, most_documents: int = MAX_VAL_DOCUMENTS) -> np.ndarray:
    """Mark the documents of `wanted` conversations, each as likely as any other, or fewer if they are too many."""
    ids, conversation_of, sizes = np.unique(conversations, return_inverse=True, return_counts=True)
    order = shuffle_keys(ids, _SEED).argsort()
    largest = max(min(_LARGEST_SHARE * len(conversations), MAX_VAL_DOCUMENTS), 2 * np.median(sizes))
    order = order[sizes[order] <= largest][: min(wanted, len(ids) - 1)]  # something must be left to train on
    documents_before = sizes[order].cumsum() - sizes[order]
    return np.isin(conversation_of, order[documents_before < most_documents])
