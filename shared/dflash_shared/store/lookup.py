"""What follows from a split's two tables, `documents` and `answers`: a document's positions and mask, and counts.

`layout.DOCUMENT` and `layout.ANSWER` describe their columns.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from dflash_shared.store.layout import Source, SplitInfo
from dflash_shared.store.sources import SourceCounts, add_counts


def count_by_source(sources: Sequence[Source], documents: np.ndarray) -> SourceCounts:
    """Count these entries of `DOCUMENT` by the names of their sources."""

    def sums(column: str) -> list[int]:
        return np.bincount(documents["source"], documents[column], len(sources)).astype(np.int64).tolist()

    numbers = np.bincount(documents["source"], minlength=len(sources)).tolist()
    totals: SourceCounts = {}
    for source, number, tokens, supervised in zip(sources, numbers, sums("length"), sums("supervised"), strict=True):
        add_counts(totals, source.source_name, documents=number, tokens=tokens, supervised_tokens=supervised)
    return totals


def split_info(
    documents: np.ndarray, images: np.ndarray, shards: int, codec: str, removed_shards: Sequence[int] = ()
) -> SplitInfo:
    return SplitInfo(
        documents=len(documents),
        tokens=int(documents["length"].sum()),
        supervised_tokens=int(documents["supervised"].sum()),
        stored_tokens=int(own_lengths(documents).sum()),
        images=len(images),
        image_tokens=int((images["end"] - images["begin"]).sum()),
        shards=shards,
        removed_shards=list(removed_shards),
        codec=codec,
    )


def own_lengths(documents: np.ndarray) -> np.ndarray:
    """Return how many tokens each of these documents stores itself, without those that it shares."""
    return documents["length"] - documents["borrowed"]


def without_answers(documents: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Return a copy of these documents whose `supervised` and `anchors` do not count these of their answers."""
    documents = documents.copy()
    lengths = answers["end"] - answers["begin"]
    np.subtract.at(documents["supervised"], answers["document"], lengths)
    np.subtract.at(documents["anchors"], answers["document"], lengths - 1)
    return documents


def teacher_tokens(documents: np.ndarray) -> int:
    """Estimate how many of these documents' stored tokens have a teacher. Shared answers make it a little too high."""
    return int(np.minimum(documents["supervised"], own_lengths(documents)).sum())


def members_by_shard(documents: np.ndarray, shards: int, shard_rows: int) -> list[np.ndarray]:
    """Return the indices of each shard's documents, in the order in which they are stored."""
    order = documents["start"].argsort()
    edges = np.searchsorted(documents["start"][order], np.arange(shards + 1) * shard_rows)
    return [order[first:end] for first, end in pairwise(edges)]


def token_positions(documents: np.ndarray, index: int) -> np.ndarray:
    """Return the position of each of a document's tokens in the split's arrays, by going from parent to parent."""
    extents = []
    document = documents[index]
    missing = document["length"]  # tokens from the start whose positions are still to be found
    while missing:
        extents.append(document["start"] + np.arange(missing - document["borrowed"]))
        missing = document["borrowed"]
        document = documents[document["lender"]]
    return np.concatenate(extents[::-1])


def answers_of(answers: np.ndarray, index: int) -> np.ndarray:
    """Return those of the `ANSWER`s, or `IMAGE`s, that belong to one document."""
    documents = answers["document"]  # NumPy's own search would copy this column first
    return answers[bisect_left(documents, index) : bisect_right(documents, index)]


def mask_of(answers: np.ndarray, length: int) -> torch.Tensor:
    """Return a mask of that length which marks the tokens of one document's `ANSWER`s."""
    mask = np.zeros(length, bool)
    for answer in answers:
        mask[answer["begin"] : answer["end"]] = True
    return torch.from_numpy(mask)


def cut_teacher(ids: torch.Tensor, logprobs: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Keep the teacher's likeliest `top_k` tokens. The probability of the others joins the tail."""
    if ids.shape[1] == top_k:
        return ids, logprobs
    tail = logprobs[:, top_k:].float().logsumexp(1, keepdim=True).to(logprobs.dtype)
    return ids[:, :top_k], torch.cat([logprobs[:, :top_k], tail], 1)
