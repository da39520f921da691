"""The documents that statistics and codecs are fitted to, and which of their tokens count.

The sample stands for the store's rows. So its documents count at their full length, and a prefix that they share
weighs as little among them as its one copy does in the whole store.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_extract.target.runner import Runner
from dflash_extract.target.states import require_finite
from dflash_extract.target.trees import SHORTEST_SHARED, OwnRows, make_batches, make_trees, shared_length
from dflash_shared.store.layout import Manifest, SplitInfo
from dflash_shared.store.part import Part

_SAMPLE_ONE_IN = 32
_MIN_DOCUMENTS = 8
_MAX_DOCUMENTS = 256
_MAX_ROWS = 1 << 22  # that the target computes for it
_MAX_TOKENS = 1 << 25  # that it holds in memory, counting every copy of a prefix
_ROWS_PER_CHANNEL = 16  # for a covariance
_MOST_JOINT_CHANNELS = 2048  # the joint codec is sampled as for a covariance of at most this size
_ROWS_AT_ONCE = 2048

# Yields each of a sample's rows once, in pieces: their numbers, and their states `[rows, layers, width]`.
StateSource = Callable[["Sample"], Iterable[tuple[np.ndarray, Tensor]]]


class Sampled(NamedTuple):
    number: int  # in its split
    name: str
    tokens: np.ndarray
    unmeasured: int = 0  # its first tokens that do not count


@dataclass(frozen=True)
class Sample:
    """Documents in the order of their tokens. As in a shard, each has *rows* for what the one before it lacks."""

    split_name: str
    documents: list[Sampled]
    stride: int  # each stands for this many documents
    shares_prefixes: bool  # false for a target whose states of a prefix depend on the document's length

    @cached_property
    def own_rows(self) -> list[OwnRows]:
        found: list[OwnRows] = []
        rows = before = np.empty(0, np.int64)
        for tokens in (document.tokens for document in self.documents):
            shared = shared_length(tokens, before)
            if shared < SHORTEST_SHARED or not self.shares_prefixes:
                shared = 0
            first_own = found[-1].end if found else 0
            rows = np.append(rows[:shared], first_own + np.arange(len(tokens) - shared))
            found.append(OwnRows.from_rows(rows, shared))
            before = tokens
        return found

    @cached_property
    def _shared(self) -> list[tuple[int, int]]:
        """How many tokens each document has in common with the one before it, and with the one after."""
        lengths = [shared_length(one.tokens, other.tokens) for one, other in pairwise(self.documents)]
        return list(pairwise([0, *(length if length >= SHORTEST_SHARED else 0 for length in lengths), 0]))

    @cached_property
    def is_measured(self) -> np.ndarray:
        """Mark the rows that count. Of a shared prefix that is every `stride`-th, in the first document that has it."""
        marks = []
        for document, own, (with_previous, with_next) in zip(self.documents, self.own_rows, self._shared, strict=True):
            positions = own.position + np.arange(own.end - own.start)
            first = max(with_previous, document.unmeasured, min(1, positions[-1]))  # token 0 counts only if it is alone
            marks.append((positions >= first) & ((positions >= with_next) | (positions % self.stride == 0)))
        return np.concatenate(marks)

    def split(self, one_in: int) -> tuple["Sample", "Sample"]:
        """Return every so-manyth document, of which only the tokens count that no other has, and the others."""
        pairs = zip(self.documents, self._shared, strict=True)
        some = [document._replace(unmeasured=max(shared)) for document, shared in pairs][::one_in]
        others = [document for place, document in enumerate(self.documents) if place % one_in]
        return replace(self, documents=some), replace(self, documents=others)

    def measured(self, source: StateSource) -> Iterator[Tensor]:
        """Yield the states that count, in pieces of one document. Each begins with the state of its first token."""
        starts = np.array([own.start for own in self.own_rows])
        roots = {own.start for own in self.own_rows if not own.position}
        first_state = torch.empty(0)
        for rows, states in source(self):
            if rows[0] in roots:
                first_state = states[:1].clone()
            owners = np.searchsorted(starts, rows, side="right") - 1
            counts = self.is_measured[rows]
            for owner in np.unique(owners[counts]):
                yield torch.cat([first_state, states[torch.from_numpy(counts & (owners == owner))]])


def sample_documents(split: SplitInfo, covariance_channels: int = 0) -> np.ndarray:
    """Pick the positions of a sample, spread evenly over the split's documents. A covariance needs a larger one."""
    count = split.documents
    rows_of_each = split.rows / count
    wanted = min(count // _SAMPLE_ONE_IN, _MAX_DOCUMENTS, _MAX_ROWS / rows_of_each)
    wanted = max(wanted, _ROWS_PER_CHANNEL * covariance_channels / rows_of_each)
    wanted = max(_MIN_DOCUMENTS, min(wanted, _MAX_TOKENS * count / split.tokens))
    return np.linspace(0, count - 1, min(count, math.ceil(wanted))).astype(int)


def draw_sample(manifest: Manifest, read: Callable[[str, int], tuple[np.void, np.ndarray]]) -> Sample:
    """read: gives a document's entry in the index, and its tokens."""
    name = "train" if manifest.splits["train"].documents else "val"
    split = manifest.splits[name]
    channels = manifest.covariance_channels or min(_ROWS_PER_CHANNEL * manifest.joint_components, _MOST_JOINT_CHANNELS)
    drawn = []
    for number in sample_documents(split, channels).tolist():
        entry, tokens = read(name, number)
        drawn.append(Sampled(number, manifest.name_of(entry), tokens))
    drawn.sort(key=lambda document: document.tokens.tobytes())
    # A document that the next one begins with has no token of its own.
    kept = [one for one, other in pairwise(drawn) if shared_length(one.tokens, other.tokens) < len(one.tokens)]
    return Sample(name, [*kept, drawn[-1]], split.documents // len(drawn), shares_prefixes=split.rows < split.tokens)


def sample_of(part: Part, manifest: Manifest) -> Sample:
    """Draw from a part's own files. `manifest` is that of the part, or of the copy that is being made of it."""
    return draw_sample(manifest, lambda split, number: (part.index(split)[number], part.tokens(split, number)))


def computed_by(target: Runner, batch_tokens: int, sample: Sample) -> Iterator[tuple[np.ndarray, Tensor]]:
    """A `StateSource` that runs the target. Trees run one by one, so that the result does not depend on packing."""
    own_tokens = [
        document.tokens[own.position :] for document, own in zip(sample.documents, sample.own_rows, strict=True)
    ]
    tokens = torch.from_numpy(np.concatenate(own_tokens))
    starts = [own.start for own in sample.own_rows]
    for tree in make_trees(sample.own_rows):
        for batch in make_batches([tree], target, batch_tokens):
            states = target.forward([tokens[rows] for rows in batch.rows], 1, batch.lineage)
            if batch.wanted is not None:
                states = states.only(torch.from_numpy(batch.wanted))
            rows = batch.stored_rows.numpy()
            is_finite = states.is_finite()
            owner = np.searchsorted(starts, rows[int(is_finite.int().argmin())], side="right") - 1
            require_finite(is_finite, sample.documents[owner].name)
            for first in range(0, len(rows), batch_tokens):  # an engine may have taken a long document whole
                yield rows[first : first + batch_tokens], states.hidden[first : first + batch_tokens]


def stored_in(
    part: Part, layers: list[int], device: torch.device, sample: Sample
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """A `StateSource` that decodes what a part holds."""
    split = sample.split_name
    names = part.manifest.state_arrays(split, layers)
    for document, own in zip(sample.documents, sample.own_rows, strict=True):
        arrays = part.document(split, ["loss_mask", *names], document.number)
        for first in range(own.position, len(document.tokens), _ROWS_AT_ONCE):
            states = part.codec(split, layers).decode(
                [arrays[name][first : first + _ROWS_AT_ONCE].to(device) for name in names]
            )
            yield own.start + first - own.position + np.arange(len(states)), states
