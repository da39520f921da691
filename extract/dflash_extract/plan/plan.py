"""Deciding where each document goes: its split, its shard and its rows. The target does not run for this."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dflash_extract.plan.destination import Destination
from dflash_extract.plan.documents import Corpus, read_corpus
from dflash_extract.plan.prefixes import sharing_order
from dflash_extract.plan.request import Request
from dflash_extract.plan.splitting import split_members
from dflash_extract.plan.spool import Spool
from dflash_extract.settings import DEFAULT_SHARD_TOKENS
from dflash_extract.store.arrays import CHUNK_ROWS
from dflash_shared.errors import DFlashError
from dflash_shared.store import layout
from dflash_shared.store.part import Part
from dflash_shared.terminal import note

_MAX_UNFILLED_ROWS = 1 << 24  # each file of a shard has an index of all its rows' chunks, which is 4 MB for this many


@dataclass(frozen=True)
class SplitPlan:
    """The places of one split's documents."""

    members: np.ndarray  # their positions in the corpus
    documents: np.ndarray  # their entries of `layout.DOCUMENT`, as the store will have them
    shards: int


@dataclass(frozen=True)
class Plan:
    """The documents of one part, and their places."""

    corpus: Corpus
    splits: dict[str, SplitPlan]
    shard_rows: int  # see `_shard_rows`

    def documents(self, split: str) -> np.ndarray:
        return self.splits[split].documents

    def all_documents(self) -> np.ndarray:
        return np.concatenate([split.documents for split in self.splits.values()])

    def answers(self, split: str) -> np.ndarray:
        """Return the split's entries of `layout.ANSWER`, as the store will have them."""
        members = self.splits[split].members
        answers = self.corpus.answers[np.isin(self.corpus.answers["document"], members)]
        answers["document"] = np.searchsorted(members, answers["document"])
        return answers

    def in_corpus(self, split: str, index: int) -> np.void:
        """Return the entry by which the corpus reads one of the split's documents."""
        return self.corpus.index[self.splits[split].members[index]]


@contextmanager
def make_plan(request: Request, destination: Destination) -> Iterator[Plan]:
    """Tokenise the data and place the documents that the earlier parts lack. They can be read within the block."""
    settings = request.settings
    earlier = destination.earlier
    # The spool goes on the store's disk, because the system's temporary folder is often small or in memory.
    folder = request.store.folder
    with closing(Spool(folder if folder and folder.is_dir() else Path(tempfile.gettempdir()))) as spool:
        corpus = read_corpus(request.files, request.pretrained, settings, spool, _stored_hashes(earlier))
        shard_tokens = _shard_tokens(corpus, settings.shard_tokens)

        version = destination.format_version
        shares_prefixes = _shares_prefixes(request, destination)
        shard_rows = _shard_rows(shard_tokens, int(corpus.index["length"].sum()), destination)
        splits = {}
        for split, members in split_members(corpus, settings.val_fraction, earlier, version).items():
            documents = corpus.index[members]
            order = np.arange(len(members))
            shared = np.zeros(len(members), np.int64)
            if shares_prefixes and len(members):
                order, shared = sharing_order(corpus, documents)
            shards = place(documents, order, shared, shard_tokens, shard_rows)
            splits[split] = SplitPlan(members, documents, shards)
        yield Plan(corpus, splits, shard_rows)


def _shares_prefixes(request: Request, destination: Destination) -> bool:
    if not request.settings.share_prefixes:
        return False
    if destination.format_version == 1:
        note(f"{request.store} has format 1, in which documents share no prefixes; those of a new store would")
        return False
    switch = request.pretrained.rope_switch
    if switch and request.settings.max_length > switch:
        note(f"no prefix is shared, since this target gives one other states in a document of over {switch:,} tokens")
        return False
    return True


def place(documents: np.ndarray, order: np.ndarray, shared: np.ndarray, shard_tokens: int, shard_rows: int) -> int:
    """Fill shards with the documents in this order, and return how many shards that takes.

    shared: for each in that order, how many first tokens it has in common with the one before.
    This sets the `start`, `borrowed` and `lender` of `documents`.
    """
    owners: list[int] = []  # the documents that own the rows of the one before, from its start to its end
    shard = 0
    used = 0
    for index, common in zip(order.tolist(), shared.tolist(), strict=True):
        document = documents[index]
        length = int(document["length"])
        borrowed = min(common, length - 1)  # even a copy has one row of its own, which says what shard it is in
        if used + length - borrowed > shard_tokens:
            shard += 1
            used = 0
            borrowed = 0  # a shard is read and repaired without any other
        while owners and documents["borrowed"][owners[-1]] >= borrowed:
            owners.pop()
        document["start"] = shard * shard_rows + used
        document["borrowed"] = borrowed
        document["lender"] = owners[-1] if borrowed else 0
        owners.append(index)
        used += length - borrowed
    return shard + 1 if len(order) else 0


def _shard_rows(shard_tokens: int, all_tokens: int, destination: Destination) -> int:
    """Round `--shard-tokens` up to whole chunks. A huge value is first cut down to the data's own size."""
    if destination.begun:
        return destination.begun.shard_rows  # an earlier release did not cut it down
    if shard_tokens > _MAX_UNFILLED_ROWS:
        shard_tokens = min(shard_tokens, all_tokens)
    return math.ceil(shard_tokens / CHUNK_ROWS) * CHUNK_ROWS


def _stored_hashes(parts: Sequence[Part]) -> set[int]:
    hashes: set[int] = set()
    for part in parts:
        for split in layout.SPLITS:
            hashes.update(part.index(split)["hash"].tolist())
    return hashes


def _shard_tokens(corpus: Corpus, asked: int) -> int:
    """A shard must hold the longest document. Only the default size grows to do so."""
    longest = corpus.index[corpus.index["length"].argmax()]
    if asked == DEFAULT_SHARD_TOKENS:
        return max(asked, int(longest["length"]))
    if longest["length"] > asked:
        raise DFlashError(
            f"{corpus.sources[longest['source']].name_of(longest)} has {longest['length']} tokens, "
            "more than a shard; raise --shard-tokens or lower --max-length"
        )
    return asked
