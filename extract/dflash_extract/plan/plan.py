"""Deciding where each document goes: its split, its shard and its rows. The target does not run for this."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dflash_extract.plan import earlier_formats
from dflash_extract.plan.destination import Destination
from dflash_extract.plan.documents import Corpus, read_corpus
from dflash_extract.plan.prefixes import Prefixes
from dflash_extract.plan.request import Request
from dflash_extract.plan.splitting import split_members
from dflash_extract.plan.spool import Spool
from dflash_extract.settings import DEFAULT_SHARD_TOKENS
from dflash_extract.store.arrays import CHUNK_ROWS
from dflash_shared.errors import DFlashError
from dflash_shared.store.conversations import NO_KEYS, Conversations, find_conversations
from dflash_shared.store.layout import COPY, SPLITS, Source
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
    conversations: Conversations  # of the corpus
    splits: dict[str, SplitPlan]
    shard_rows: int  # see `_shard_rows`
    sources: list[Source]  # those of the corpus that give the part a document or a copy
    copies: np.ndarray  # a `layout.COPY` for each document that the store has under another source

    def documents(self, split: str) -> np.ndarray:
        return self.splits[split].documents

    def all_documents(self) -> np.ndarray:
        return np.concatenate([split.documents for split in self.splits.values()])

    def of_split(self, split: str, table: np.ndarray) -> np.ndarray:
        """Return the split's entries of a table about the corpus's documents, numbered as the store will have them."""
        members = self.splits[split].members
        entries = table[np.isin(table["document"], members)]
        entries["document"] = np.searchsorted(members, entries["document"])
        return entries

    def token_counts(self, vocabulary: int) -> np.ndarray:
        counts = np.zeros(vocabulary, np.int64)
        for split in self.splits.values():
            for document in self.corpus.index[split.members]:
                np.add.at(counts, self.corpus.tokens(document), 1)
        return counts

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
        corpus = read_corpus(request, spool, earlier)
        prefixes = Prefixes(corpus)
        continuations = prefixes.continuations()
        common = np.concatenate([NO_KEYS, *(part.conversations(split).common for part in earlier for split in SPLITS)])
        conversations = find_conversations(
            corpus.index, corpus.answers, corpus.links, corpus.rows, prefixes.parents(), continuations, common
        )
        if destination.is_of_earlier_format:
            members = earlier_formats.split_members(corpus, destination)
        else:
            is_final = continuations == np.arange(len(continuations))
            members = split_members(corpus, conversations, is_final, settings, earlier)

        sources, numbers = _used_sources(corpus, np.concatenate(list(members.values())))
        copied = members.pop("copies")
        copies = np.stack([corpus.matches[copied], numbers[copied]], axis=1).view(COPY)[:, 0]
        new = corpus.index[np.concatenate(list(members.values()))]
        shard_tokens = _shard_tokens(new, corpus.sources, settings.shard_tokens)
        shard_rows = _shard_rows(shard_tokens, int(new["length"].sum()), destination)
        is_format_1 = destination.begun and destination.begun.format_version == 1  # which shares none
        shares_prefixes = not is_format_1 and _shares_prefixes(request)
        splits = {}
        for split, own in members.items():
            documents = corpus.index[own]
            documents["source"] = numbers[own]
            order = np.arange(len(own))
            shared = np.zeros(len(own), np.int64)
            if shares_prefixes and len(own):
                order, shared = prefixes.sharing_order(own)
            splits[split] = SplitPlan(own, documents, place(documents, order, shared, shard_tokens, shard_rows))
        yield Plan(corpus, conversations, splits, shard_rows, sources, copies)


def _used_sources(corpus: Corpus, members: np.ndarray) -> tuple[list[Source], np.ndarray]:
    """Return the sources of these documents, and the index among them of the source of each in the corpus."""
    used = list(dict.fromkeys(corpus.index["source"][np.sort(members)].tolist()))
    numbers = np.zeros(len(corpus.sources), np.int64)
    numbers[used] = np.arange(len(used))
    return [corpus.sources[number] for number in used], numbers[corpus.index["source"]]


def _shares_prefixes(request: Request) -> bool:
    if not request.settings.share_prefixes:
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


def _shard_tokens(documents: np.ndarray, sources: list[Source], asked: int) -> int:
    """A shard must hold the longest document. Only the default size grows to do so."""
    longest = documents[documents["length"].argmax()]
    if asked == DEFAULT_SHARD_TOKENS:
        return max(asked, int(longest["length"]))
    if longest["length"] > asked:
        raise DFlashError(
            f"{sources[longest['source']].name_of(longest)} has {longest['length']} tokens, "
            "more than a shard; raise --shard-tokens or lower --max-length"
        )
    return asked
