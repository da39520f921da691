"""Selecting the documents that a run trains on, from `--store` and each `--add-store`.

1. Join the stores, and link their conversations (see `dflash_shared.conversations`).
2. Leave out every conversation and answer that any of them, or an earlier stage of the drafter's training, holds out.
3. Apply `--mix` and `--fraction`.
4. Deduplicate: an answer is trained on once per epoch, or under `--mix` once per pass over each source that has it.

All of that is worked out from the stores' tables, so a document that is not chosen is never read.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_shared import conversations
from dflash_shared.errors import DFlashError
from dflash_shared.storage.retry import in_threads
from dflash_shared.store import layout, lookup
from dflash_shared.store.reader import Document, Store, open_store
from dflash_shared.store.sources import abridged
from dflash_train.settings import TrainSettings


def open_stores(
    settings: TrainSettings, ids: Sequence[str] = (), opener: Callable[[Path | str], Store] = open_store
) -> list[Store]:
    """Open a run's stores, `--store` first. With an id for each, they are as they were when they had it."""
    stores = [opener(path) for path in (settings.store, *(settings.add_store or ()))]
    target = stores[0].manifest.target
    for number, added in enumerate(stores[1:], start=1):
        if target.has_weights(added.manifest.target.fingerprint) is False:
            raise DFlashError(
                f"--add-store {added.path} holds the states of other weights than {stores[0].path}; "
                f"extract its data with {target.model}"
            )
        if any(added.ids[0] == earlier.ids[0] for earlier in stores[:number]):
            raise DFlashError(f"--add-store {added.path} is a store that the run has already; give each once")
    return [store.as_of(store_id) for store, store_id in zip(stores, ids, strict=True)] if ids else stores


def pinned_to(stores: Sequence[Store], ids: Sequence[str]) -> list[Store]:
    """Leave out what was appended to each store since it had one of these ids. Other stores are unchanged."""
    pinned = []
    for store in stores:
        store.require_unedited_since(*ids)
        had = [store_id for store_id in store.ids if store_id in ids]
        pinned.append(store.as_of(had[0]) if had else store)
    return pinned


@dataclass(frozen=True)
class SourceShare:
    """What one source gives to a run."""

    name: str
    documents: np.ndarray  # their numbers
    supervised_tokens: int
    share: float  # of the supervised tokens that the run sees
    passes: float  # over its documents, in one epoch


class Constraints(NamedTuple):
    """What a run's history adds to its settings."""

    held_out: np.ndarray = np.empty(0, np.int64)  # keys of conversations and hashes of answers
    subset: np.ndarray | None = None  # hashes of the documents that `--fraction` drew, if it must not draw again


UNCONSTRAINED = Constraints()


class Selection:
    """The training documents of all the stores, numbered in their order. The first store is `--store`.

    Under `--mix`, a document that is stored once for several sources has a further number for each, after all others.

    index: a `layout.DOCUMENT` for each, whose `supervised` and `anchors` count only what is learned from it.
    chosen: the numbers of those that are trained on.
    held_out: the keys and the answers' hashes that are never trained on.
    left_out: how many of the stores' training documents belong to such a conversation.
    repeated_answers: how many answers are not learned, because another document has them too.
    longest, max_length: the number and the length of the longest document that a packed sequence must hold.
    """

    def __init__(
        self, stores: Sequence[Store], settings: TrainSettings, constraints: Constraints = UNCONSTRAINED
    ) -> None:
        self.stores = stores
        self.constraints = constraints
        counts = [store.manifest.splits["train"].documents for store in stores]
        self._first_numbers = [0, *accumulate(counts)]
        self._names, self._name_numbers, self._stored = _sources(stores, with_copies=bool(settings.mix))
        index = np.concatenate([store.index("train") for store in stores])[self._stored]
        answers = conversations.renumbered([store.answers("train") for store in stores], counts)

        # Each document gets the answers of its stored copy, under its own number.
        first, end = (np.searchsorted(answers["document"], self._stored, side) for side in ("left", "right"))
        sizes = end - first
        answers = answers[np.repeat(end - sizes.cumsum(), sizes) + np.arange(sizes.sum())]
        answers["document"] = np.repeat(np.arange(len(sizes)), sizes)

        mix = settings.mix or {}
        weights = {name: mix.get(name) for name in self._names}
        for name in mix:
            if name not in weights:
                choices = ", ".join(abridged(self._names))
                raise DFlashError(f"--mix names {name}, which is no source of this run; choose among {choices}")
        self.is_mixed = any(weights.values())

        parts = [part for store in stores for part in store.parts]
        linked = conversations.joined([part.conversations(split) for split in layout.SPLITS for part in parts])
        val_keys = linked.keys_of(np.arange(sum(counts), len(linked.ids)))
        val_answers = [store.answers("val")["hash"] for store in stores]
        self.held_out = np.unique(np.concatenate([constraints.held_out, val_keys, *val_answers]))
        is_held_out = linked.have_any(self.held_out)[self._stored]
        self.left_out = int(is_held_out[: sum(counts)].sum())

        is_chosen = np.array([weight != 0 for weight in weights.values()])[self._name_numbers]
        self.longest = int((index["length"] * is_chosen).argmax())  # the same for every fraction
        self.max_length = int(index["length"][self.longest])
        is_chosen &= ~is_held_out
        if constraints.subset is not None:
            is_chosen &= np.isin(index["hash"], constraints.subset)
        elif settings.fraction < 1 and is_chosen.any():
            is_weighted = np.array([bool(weight) for weight in weights.values()])
            ids, sources = linked.ids[self._stored][is_chosen], self._name_numbers[is_chosen]
            is_chosen[is_chosen] = _stratified_sample(ids, sources, is_weighted, settings.fraction, settings.seed)

        # A greeting links no conversations, so a held-out answer can still stand in a chosen document.
        answers = answers[is_chosen[answers["document"]]]
        is_repeat = conversations.repeats(answers, index["supervised"], self._name_numbers if self.is_mixed else None)
        is_masked = is_repeat | np.isin(answers["hash"], self.held_out)
        self.repeated_answers = int(is_repeat.sum())
        self._masked = answers[is_masked]
        self.index = lookup.without_answers(index, self._masked)

        self.chosen = np.flatnonzero(is_chosen & (self.index["anchors"] > 0))  # without an anchor it teaches nothing
        if not len(self.chosen) and (settings.mix or settings.fraction < 1):
            raise DFlashError("--mix and --fraction leave no document with two supervised tokens in a row; raise them")
        if not len(self.chosen):
            raise DFlashError(
                f"nothing is left to train on: the stores, or the run that this one starts from, hold out every answer "
                f"({self.left_out:,} documents by their conversation); add other data"
            )
        self.sources = self._shares(weights)
        self._linked = linked
        self._learned_answers = answers["hash"][~is_masked]

    def trained_hashes(self) -> np.ndarray:
        """Return the keys of the chosen documents and the hashes of their answers."""
        return np.append(self._linked.keys_of(self._stored[self.chosen]), self._learned_answers)

    def read_many(self, numbers: Sequence[int], layers: Sequence[int], extras: Sequence[str]) -> list[Document]:
        """Read documents in parallel, so that a packed sequence waits for the latency of S3 or NFS only once.

        Each has its number as `index`, and only what it is to learn in its mask.
        """

        def read(number: int) -> Document:
            store, index = self._locate(number)
            document = store.read("train", index, layers, extras)
            is_masked = lookup.mask_of(lookup.answers_of(self._masked, number), len(document.tokens))
            source = self._names[self._name_numbers[number]]
            document = replace(document, index=number, source=source, loss_mask=document.loss_mask & ~is_masked)
            if document.teacher_ids is None or document.teacher_logprobs is None:
                return document
            top_k = min(each.manifest.top_k for each in self.stores)
            ids, logprobs = lookup.cut_teacher(document.teacher_ids, document.teacher_logprobs, top_k)
            return replace(document, teacher_ids=ids, teacher_logprobs=logprobs)

        return list(in_threads(read, numbers, threads=16))

    def token_counts(self) -> Tensor:
        return torch.stack([store.token_counts() for store in self.stores]).sum(0)

    def name_of(self, number: int) -> str:
        """Name a document as a user would look for it."""
        store, _ = self._locate(number)
        return f"{store.manifest.name_of(self.index[number])} in the store {store.path}"

    def _locate(self, number: int) -> tuple[Store, int]:
        """Return the store that holds a document, and the document's index in that."""
        which = bisect_right(self._first_numbers, self._stored[number]) - 1
        return self.stores[which], int(self._stored[number]) - self._first_numbers[which]

    def _shares(self, weights: dict[str, float | None]) -> list[SourceShare]:
        """An epoch has as many supervised tokens as all the chosen documents, however they are mixed."""
        by_source = self.chosen[self._name_numbers[self.chosen].argsort(kind="stable")]
        starts = np.searchsorted(self._name_numbers[by_source], np.arange(1, len(self._names)))
        documents = dict(zip(self._names, np.split(by_source, starts), strict=True))
        tokens = {name: int(self.index["supervised"][own].sum()) for name, own in documents.items() if len(own)}
        amounts: dict[str, float] = dict(tokens)
        if self.is_mixed:
            for name, weight in weights.items():
                if weight and name not in tokens:
                    raise DFlashError(f"the source {name} has no document to train on; give it --mix weight 0")
            amounts = {name: weights[name] or 1.0 for name in tokens}

        total_amount, total_tokens = math.fsum(amounts.values()), sum(tokens.values())
        shares = []
        for name, amount in amounts.items():
            share = amount / total_amount
            passes = share * total_tokens / tokens[name] if self.is_mixed else 1.0
            shares.append(SourceShare(name, documents[name], tokens[name], share, passes))
        return shares


def _sources(stores: Sequence[Store], with_copies: bool) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return each source's name once, and for each document the number of its name and that of its stored copy."""
    numbers: dict[str, int] = {}
    originals: list[np.ndarray] = []
    copies = []
    for store in stores:
        by_file = np.array([numbers.setdefault(source.source_name, len(numbers)) for source in store.manifest.sources])
        if with_copies:
            own = store.copies()
            copies.append(np.stack([by_file[own["source"]], own["document"] + sum(map(len, originals))]))
        originals.append(by_file[store.index("train")["source"]])
    names = np.concatenate(originals)
    name_numbers, stored = np.concatenate([np.stack([names, np.arange(len(names))]), *copies], axis=1)
    return list(numbers), name_numbers, stored


def _stratified_sample(
    ids: np.ndarray, sources: np.ndarray, is_weighted: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Mark the documents of that share of the conversations. A smaller fraction lies within a larger one.

    Each source's conversations are shuffled and spaced evenly over [0, 1), from a random offset, and the lowest of all
    are taken. So the share holds for a large source, and also over many small ones together.

    ids, sources: [documents]. is_weighted: [sources], whether `--mix` names it, so that it must keep a conversation.
    """
    # A conversation that spans several sources is drawn with the smallest of them.
    by_size = np.lexsort([sources, np.bincount(sources)[sources]])
    distinct, first = np.unique(ids[by_size], return_index=True)
    draws = conversations.shuffle_keys(distinct, seed)
    order = np.lexsort([draws, sources[by_size][first]])
    distinct, draws, strata = distinct[order], draws[order], sources[by_size][first][order]

    starts = np.searchsorted(strata, strata)
    offsets = draws[starts] % 2**32 / 2**32  # the low bits, which the shuffle has not used
    places = (np.arange(len(strata)) - starts + offsets) / np.bincount(strata)[strata]
    ranks = places.argsort().argsort()[distinct.argsort()][np.searchsorted(np.sort(distinct), ids)]
    lowest = np.full(len(is_weighted), len(distinct))
    np.minimum.at(lowest, sources, ranks)
    return (ranks < max(1, round(fraction * len(distinct)))) | np.isin(ranks, lowest[is_weighted])
