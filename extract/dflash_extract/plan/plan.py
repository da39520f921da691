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
from dflash_extract.plan.request import Request
from dflash_extract.plan.spool import Spool
from dflash_extract.store.arrays import CHUNK_ROWS
from dflash_shared.errors import DFlashError
from dflash_shared.store import layout
from dflash_shared.store.part import Part

MAX_VAL_DOCUMENTS = 2000
_MAX_UNFILLED_ROWS = 1 << 24  # each file of a shard has an index of all its rows' chunks, which is 4 MB for this many


@dataclass(frozen=True)
class SplitPlan:
    """The places of one split's documents."""

    members: np.ndarray  # their positions in the corpus
    starts: np.ndarray  # each one's first row in the split's arrays
    shards: int


@dataclass(frozen=True)
class Plan:
    """The documents of one part, and their places."""

    corpus: Corpus
    splits: dict[str, SplitPlan]
    shard_rows: int  # see `_shard_rows`

    def documents(self, split: str) -> np.ndarray:
        """Copy the split's entries from the corpus's index. Their `start` still counts within the corpus."""
        return self.corpus.index[self.splits[split].members]


@contextmanager
def make_plan(request: Request, destination: Destination) -> Iterator[Plan]:
    """Tokenise the data and place the documents that the earlier parts lack. They can be read within the block."""
    settings = request.settings
    earlier = destination.earlier
    # The spool goes on the store's disk, because the system's temporary folder is often small or in memory.
    folder = request.store.folder
    with closing(Spool(folder if folder and folder.is_dir() else Path(tempfile.gettempdir()))) as spool:
        corpus = read_corpus(request.files, request.pretrained, settings, spool, _stored_hashes(earlier))
        _require_documents_fit(corpus, settings.shard_tokens)

        held_before = sum(part.manifest.splits["val"].documents for part in earlier)
        is_val = held_out(corpus.index["hash"], corpus.families, settings.val_fraction, held_before)

        shard_rows = _shard_rows(settings.shard_tokens, int(corpus.index["length"].sum()), destination)
        splits = {}
        for split, is_member in {"train": ~is_val, "val": is_val}.items():
            members = np.flatnonzero(is_member)
            lengths = corpus.index["length"][members].tolist()
            splits[split] = place(members, lengths, settings.shard_tokens, shard_rows)
        yield Plan(corpus, splits, shard_rows)


def held_out(hashes: np.ndarray, families: np.ndarray, fraction: float, held_before: int = 0) -> np.ndarray:
    """Mark the documents that are for validation. `held_before` counts those of the store's earlier parts.

    A family, which is the documents of one conversation, is held out whole. The exception is a document that has a
    copy in training, such as a common opening turn.
    """
    if fraction == 1:
        return np.full(len(hashes), True)
    wanted = min(max(1, round(fraction * len(hashes))), MAX_VAL_DOCUMENTS - held_before)
    if fraction == 0 or wanted < 1:
        return np.full(len(hashes), False)

    # Families are named by a hash, so their sorted order is as good as a shuffle and needs no seed.
    _, family_of_document, sizes = np.unique(families, return_inverse=True, return_counts=True)
    sizes[sizes > max(wanted, 2 * np.median(sizes))] = 0  # a row with many copies would be the whole split
    documents_before = sizes.cumsum() - sizes
    is_chosen = (sizes > 0) & (documents_before < wanted)
    if is_chosen.all():
        is_chosen[-1] = False  # something must be left to train on
    is_held = is_chosen[family_of_document]
    has_copy_in_training = np.isin(hashes, hashes[~is_held])
    return is_held & ~has_copy_in_training


def place(members: np.ndarray, lengths: Sequence[int], shard_tokens: int, shard_rows: int) -> SplitPlan:
    """Fill shards with whole documents, in order."""
    starts = []
    shard = 0
    used = 0
    for length in lengths:
        if used + length > shard_tokens:
            shard += 1
            used = 0
        starts.append(shard * shard_rows + used)
        used += length
    shards = shard + 1 if starts else 0
    return SplitPlan(members, np.array(starts, np.int64), shards)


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


def _require_documents_fit(corpus: Corpus, shard_tokens: int) -> None:
    longest = corpus.index[corpus.index["length"].argmax()]
    if longest["length"] > shard_tokens:
        raise DFlashError(
            f"{corpus.sources[longest['source']].name_of(longest)} has {longest['length']} tokens, "
            "more than a shard; raise --shard-tokens or lower --max-length"
        )
