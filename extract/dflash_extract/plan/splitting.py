"""Choosing the documents that are held out for validation.

A *family* is the documents of one row. A log may hold one conversation in many rows, each with all the turns so far.
So families that have their opening, a document or an answer in common form a *group*, which is held out whole or not
at all.
"""

from collections.abc import Sequence

import numpy as np

from dflash_extract.plan.documents import Corpus
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

MAX_VAL_DOCUMENTS = 2000
_LARGEST_GROUP_SHARE = 0.2


def split_members(corpus: Corpus, fraction: float, earlier: Sequence[Part], version: int) -> dict[str, np.ndarray]:
    """Return each split's documents, as positions in the corpus. `earlier` are the parts that the store has."""
    hashes = corpus.index["hash"]
    held_before = sum(part.manifest.splits["val"].documents for part in earlier)
    wanted = wanted_documents(len(hashes), fraction, held_before)
    if fraction in (0, 1):
        return _members(np.full(len(hashes), fraction == 1))
    if version == 1:  # a repair must choose as that version did
        is_held = held_out(corpus.families, wanted)
        return _members(is_held & ~np.isin(hashes, hashes[~is_held]))

    groups = linked_families(corpus)
    too_large = _too_large(groups, wanted)
    # A conversation that an earlier part began goes on in the same split.
    in_training = groups[_goes_on_from("train", corpus, earlier)]
    in_validation = np.setdiff1d(groups[_goes_on_from("val", corpus, earlier)], np.union1d(in_training, too_large))
    is_held = held_out(groups, wanted, barred=np.union1d(in_training, too_large)) | np.isin(groups, in_validation)
    if held_before or 2 * is_held.sum() >= wanted:
        return _members(is_held)
    return _members_despite_common_answers(corpus, wanted)


def wanted_documents(documents: int, fraction: float, held_before: int = 0) -> int:
    return max(0, min(max(1, round(fraction * documents)), MAX_VAL_DOCUMENTS - held_before))


def held_out(groups: np.ndarray, wanted: int, barred: Sequence[int] | np.ndarray = ()) -> np.ndarray:
    """Mark whole groups, other than the `barred` ones, until they have about `wanted` documents."""
    # Groups are named by a hash, so their sorted order is as good as a shuffle and needs no seed.
    names, group_of_document, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sizes[sizes > max(wanted, 2 * np.median(sizes))] = 0  # a row with many copies would be the whole split
    sizes[np.isin(names, barred)] = 0
    documents_before = sizes.cumsum() - sizes
    is_chosen = (sizes > 0) & (documents_before < wanted)
    if is_chosen.all():
        is_chosen[-1] = False  # something must be left to train on
    return is_chosen[group_of_document]


def linked_families(corpus: Corpus) -> np.ndarray:
    """Name each document's group, by the lowest of the families in it."""
    # Each pair is a document and a key. Documents with the same key belong together.
    own_keys = [corpus.families, corpus.index["hash"], corpus.index["opening"]]
    documents = np.concatenate([np.arange(len(corpus.index))] * len(own_keys) + [corpus.answers["document"]])
    keys, key_numbers = np.unique(np.concatenate([*own_keys, corpus.answers["hash"]]), return_inverse=True)
    groups = corpus.families.copy()
    while True:
        lowest_by_key = np.full(len(keys), np.iinfo(np.int64).max)
        np.minimum.at(lowest_by_key, key_numbers, groups[documents])
        if np.array_equal(lowest_by_key[key_numbers], groups[documents]):
            return groups
        np.minimum.at(groups, documents, lowest_by_key[key_numbers])


def _too_large(groups: np.ndarray, wanted: int) -> np.ndarray:
    """Return the groups that would take far more from training than was asked, even if all are as large."""
    names, sizes = np.unique(groups, return_counts=True)
    return names[sizes > max(wanted, min(_LARGEST_GROUP_SHARE * len(groups), MAX_VAL_DOCUMENTS))]


def _goes_on_from(split: str, corpus: Corpus, earlier: Sequence[Part]) -> np.ndarray:
    """Mark the documents that have their opening or an answer in that split of an earlier part."""
    goes_on = np.full(len(corpus.index), False)
    for part in earlier:
        goes_on |= np.isin(corpus.index["opening"], part.index(split)["opening"])
        is_known = np.isin(corpus.answers["hash"], part.answers(split)["hash"])
        goes_on[corpus.answers["document"][is_known]] = True
    return goes_on


def _members_despite_common_answers(corpus: Corpus, wanted: int) -> dict[str, np.ndarray]:
    """Hold out families, because the groups are too large, as when a greeting has joined them all into one."""
    hashes = corpus.index["hash"]
    is_held = held_out(corpus.families, wanted)
    is_copy = is_held & np.isin(hashes, hashes[~is_held])
    is_answer_held = is_held[corpus.answers["document"]]
    answers = corpus.answers["hash"]
    if is_copy.any() or np.isin(answers[is_answer_held], answers[~is_answer_held]).any():
        note(
            "warning: most conversations begin alike, so single rows are held out, and some of their answers are "
            "also trained on; "
            f"held-out documents left out for having a copy in training: {is_copy.sum():,}"
        )
    return {"train": np.flatnonzero(~is_held), "val": np.flatnonzero(is_held & ~is_copy)}


def _members(is_held: np.ndarray) -> dict[str, np.ndarray]:
    return {"train": np.flatnonzero(~is_held), "val": np.flatnonzero(is_held)}
