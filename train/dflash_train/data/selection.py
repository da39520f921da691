"""The documents that a run trains on. This layer lies between the stores and the batches.

It joins the stores, applies `--mix` and `--fraction`, and lets one document alone learn an answer that stands in
several. All of that is worked out from the stores' tables, so a document that is not chosen is never read.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.store import lookup
from dflash_shared.store.reader import Document, Store
from dflash_train.data.streams import Stream, numpy_generator
from dflash_train.settings import TrainSettings


@dataclass(frozen=True)
class SourceShare:
    """What one source gives to a run."""

    name: str
    documents: np.ndarray  # their numbers
    supervised_tokens: int
    share: float  # of the supervised tokens that the run sees
    passes: float  # over its documents, in one epoch


class Selection:
    """The training documents of all the stores, numbered in their order. The first store is `--store`.

    index: a `layout.DOCUMENT` for each, whose `supervised` and `anchors` count only what is learned from it.
    chosen: the numbers of those that are trained on.
    held_out: how many of the added stores' are left out, for being validation documents of the first.
    longest: the number of the longest one that a row must have room for.
    """

    def __init__(self, stores: Sequence[Store], settings: TrainSettings) -> None:
        self.stores = stores
        self._first_numbers = [0, *accumulate(store.manifest.splits["train"].documents for store in stores)]
        self.index = np.concatenate([store.index("train") for store in stores])
        self._names, self._name_numbers = _source_names(stores)
        weights = _weights(settings.mix or {}, self._names)

        is_chosen = np.array([weights[name] != 0 for name in self._names])[self._name_numbers]
        self.longest = int((self.index["length"] * is_chosen).argmax())  # the same for every fraction
        is_held_out = np.isin(self.index["hash"], stores[0].index("val")["hash"])
        is_held_out[: self._first_numbers[1]] = False  # that store's own split stands
        self.held_out = int(is_held_out.sum())
        is_chosen &= ~is_held_out
        if settings.fraction < 1:
            is_chosen &= self._is_in_subset(settings.fraction, settings.seed)
        self._repeats = _repeated_answers(self._answers(), is_chosen, self.index["supervised"])
        lengths = self._repeats["end"] - self._repeats["begin"]
        np.subtract.at(self.index["supervised"], self._repeats["document"], lengths)
        np.subtract.at(self.index["anchors"], self._repeats["document"], lengths - 1)

        self.chosen = np.flatnonzero(is_chosen & (self.index["anchors"] > 0))  # without an anchor it teaches nothing
        if not len(self.chosen):
            raise DFlashError("--mix and --fraction leave no document with two supervised tokens in a row; raise them")
        self.is_mixed = any(weights.values())
        self.sources = self._shares(weights)

    @property
    def repeated_answers(self) -> int:
        """How many answers are not learned, because another document has them too."""
        return len(self._repeats)

    @property
    def anchors_per_token(self) -> float:
        """How many of the tokens that the run reads could be an anchor."""
        anchors = sum(source.passes * self.index["anchors"][source.documents].sum() for source in self.sources)
        tokens = sum(source.passes * self.index["length"][source.documents].sum() for source in self.sources)
        return float(anchors / tokens)

    def read_many(self, numbers: Sequence[int], layers: Sequence[int], extras: Sequence[str]) -> list[Document]:
        """Read documents in parallel. Each has its number as `index`, and only what it is to learn in its mask."""
        documents: dict[int, Document] = {}
        for store, (first, end) in zip(self.stores, pairwise(self._first_numbers), strict=True):
            own = [number for number in numbers if first <= number < end]
            if own:
                read = store.read_many("train", [number - first for number in own], layers, extras)
                documents.update(zip(own, read, strict=True))
        return [self._as_learned(documents[number], number) for number in numbers]

    def token_counts(self) -> Tensor:
        return torch.stack([store.token_counts() for store in self.stores]).sum(0)

    def name_of(self, number: int) -> str:
        """Name a document as a user would look for it."""
        store = self.stores[bisect_right(self._first_numbers, number) - 1]
        return f"{store.manifest.name_of(self.index[number])} in the store {store.path}"

    def _as_learned(self, document: Document, number: int) -> Document:
        is_repeat = lookup.mask_of(lookup.answers_of(self._repeats, number), len(document.tokens))
        document = replace(document, index=number, loss_mask=document.loss_mask & ~is_repeat)
        return _with_top_k(document, min(each.manifest.top_k for each in self.stores))

    def _answers(self) -> np.ndarray:
        tables = []
        for store, first_number in zip(self.stores, self._first_numbers, strict=False):
            answers = store.answers("train")
            answers["document"] += first_number
            tables.append(answers)
        return np.concatenate(tables)

    def _is_in_subset(self, fraction: float, seed: int) -> np.ndarray:
        """Each row draws a number, and each source's lowest win. So a smaller fraction lies within a larger one."""
        draws_by_store = []
        for place, store in enumerate(self.stores):
            index = store.index("train")
            is_new_row = (np.diff(index["source"], prepend=-1) != 0) | (np.diff(index["line"], prepend=-1) != 0)
            rows = is_new_row.cumsum() - 1  # a conversation's documents stay together
            draws_by_store.append(numpy_generator(seed, Stream.SUBSET, place).random(len(index))[rows])
        draws = np.concatenate(draws_by_store)

        highest = np.zeros(len(self._names))
        for number in np.unique(self._name_numbers):
            own_draws = np.unique(draws[self._name_numbers == number])
            highest[number] = own_draws[max(1, round(fraction * len(own_draws))) - 1]
        return draws <= highest[self._name_numbers]

    def _shares(self, weights: dict[str, float | None]) -> list[SourceShare]:
        """An epoch has as many supervised tokens as all the chosen documents, however they are mixed."""
        documents = {name: self.chosen[self._name_numbers[self.chosen] == n] for n, name in enumerate(self._names)}
        tokens = {name: int(self.index["supervised"][own].sum()) for name, own in documents.items() if len(own)}
        amounts: dict[str, float] = dict(tokens)
        if self.is_mixed:
            for name, weight in weights.items():
                if weight and name not in tokens:
                    raise DFlashError(f"the source {name} has no training document of its own; give it --mix weight 0")
            amounts = {name: weights[name] or 1.0 for name in tokens}

        shares = []
        for name, amount in amounts.items():
            share = amount / math.fsum(amounts.values())
            passes = share * sum(tokens.values()) / tokens[name] if self.is_mixed else 1.0
            shares.append(SourceShare(name, documents[name], tokens[name], share, passes))
        return shares


def _source_names(stores: Sequence[Store]) -> tuple[list[str], np.ndarray]:
    """Return each name once, and for each document which of them is its source's."""
    numbers: dict[str, int] = {}
    by_document = []
    for store in stores:
        by_file = [numbers.setdefault(source.source_name, len(numbers)) for source in store.manifest.sources]
        by_document.append(np.array(by_file)[store.index("train")["source"]])
    return list(numbers), np.concatenate(by_document)


def _weights(mix: dict[str, float], names: list[str]) -> dict[str, float | None]:
    for name in mix:
        if name not in names:
            raise DFlashError(f"--mix names {name}, which is no source of this run; choose among {', '.join(names)}")
    return {name: mix.get(name) for name in names}


def _repeated_answers(answers: np.ndarray, is_chosen: np.ndarray, supervised: np.ndarray) -> np.ndarray:
    """Return all the chosen documents' copies of each answer but one, in the order of the documents.

    The copy that is learned is in the document with the most supervised tokens. So of a log that repeats a growing
    conversation, only the last row is read.
    """
    answers = answers[is_chosen[answers["document"]]]
    by_preference = np.argsort(-supervised[answers["document"]], kind="stable")
    _, first_copies = np.unique(answers["hash"][by_preference], return_index=True)
    return np.delete(answers, by_preference[first_copies])


def _with_top_k(document: Document, top_k: int) -> Document:
    """Cut the teacher down to that of the store with the smallest. What is cut off joins the tail."""
    if document.teacher_ids is None or document.teacher_logprobs is None or document.teacher_ids.shape[1] == top_k:
        return document
    logprobs = document.teacher_logprobs
    tail = logprobs[:, top_k:].float().logsumexp(1, keepdim=True).to(logprobs.dtype)
    logprobs = torch.cat([logprobs[:, :top_k], tail], dim=1)
    return replace(document, teacher_ids=document.teacher_ids[:, :top_k], teacher_logprobs=logprobs)
