"""Draws the calibration sample from a store's documents, and measures the mean and covariance of its hidden states.

The sample stands for the tokens that the store holds. So its documents count at their full length, and a prefix that
they share weighs as little among them as its one copy does in the store.

Images are the exception. Their states lie elsewhere, and in SmolVLM's first layers are four times as long. Tables that
are fitted to one kind alone code the other badly, so the sample has some images however rare, and mostly text.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_extract.engines.batching import MIN_SHARED_TOKENS, OwnTokens, make_batches, make_trees, shared_length
from dflash_extract.engines.runner import Runner, default_batch_tokens, require_finite
from dflash_extract.images.keys import stored_tokens
from dflash_extract.images.pending import read_pending
from dflash_shared.devices import tf32_matmuls
from dflash_shared.storage.location import Location
from dflash_shared.storage.retry import in_threads
from dflash_shared.store.layout import Manifest, SplitInfo
from dflash_shared.store.part import Part

_MAX_COMPUTED_TOKENS = 1 << 22
_MAX_TOKENS_IN_MEMORY = 1 << 25  # counting every copy of a prefix
_TOKENS_PER_CHANNEL = 16  # for a covariance
_DECODED_AT_ONCE = 2048  # tokens
_ADDED_AT_ONCE = 1024  # tokens, to a covariance
_TEXT_PER_IMAGE_TOKEN = 4  # at least, among the tokens that count
_SINK_RATIO = 10.0  # a state this many times longer than its document's median is an attention sink

# Yields each of a sample's distinct tokens once, in pieces: their offsets, and states `[tokens, layers, hidden size]`.
StateSource = Callable[["Sample"], Iterable[tuple[np.ndarray, Tensor]]]


class Sampled(NamedTuple):
    number: int  # in its split
    name: str
    tokens: np.ndarray
    unmeasured: int = 0  # its first tokens that do not count


@dataclass(frozen=True)
class Sample:
    """Documents sorted by their tokens. As in a shard, each owns the tokens that the one before it lacks."""

    split_name: str
    documents: list[Sampled]
    stride: int  # each stands for this many documents
    shares_prefixes: bool  # false for a target whose states of a prefix depend on the document's length

    @cached_property
    def _shared(self) -> list[tuple[int, int]]:
        """How many tokens each document has in common with the one before it, and with the one after."""
        lengths = [shared_length(one.tokens, other.tokens) for one, other in pairwise(self.documents)]
        return list(pairwise([0, *(length if length >= MIN_SHARED_TOKENS else 0 for length in lengths), 0]))

    @cached_property
    def owned(self) -> list[OwnTokens]:
        """The offsets that each document owns, if all the distinct tokens lie end to end."""
        found: list[OwnTokens] = []
        offsets = np.empty(0, np.int64)
        for document, (with_previous, _) in zip(self.documents, self._shared, strict=True):
            shared = with_previous if self.shares_prefixes else 0
            first_own = found[-1].end if found else 0
            offsets = np.append(offsets[:shared], first_own + np.arange(len(document.tokens) - shared))
            found.append(OwnTokens.from_offsets(offsets, shared))
        return found

    @cached_property
    def tokens(self) -> np.ndarray:
        """The keyed tokens, by offset."""
        pairs = zip(self.documents, self.owned, strict=True)
        return np.concatenate([document.tokens[own.position :] for document, own in pairs])

    def owners(self, offsets: np.ndarray) -> np.ndarray:
        """Return the index of the document that owns each offset."""
        return np.searchsorted([own.start for own in self.owned], offsets, side="right") - 1

    @cached_property
    def is_measured(self) -> np.ndarray:
        """Mark the offsets that count. Of a shared prefix that is every `stride`-th, in the first document with it."""
        marks = []
        for document, own, (with_previous, with_next) in zip(self.documents, self.owned, self._shared, strict=True):
            positions = own.position + np.arange(own.end - own.start)
            first = max(with_previous, document.unmeasured, min(1, positions[-1]))  # token 0 counts only if it is alone
            marks.append((positions >= first) & ((positions >= with_next) | (positions % self.stride == 0)))
        is_measured = np.concatenate(marks)
        images = np.random.default_rng(0).permutation(np.flatnonzero(is_measured & (self.tokens < 0)))
        is_measured[images[math.ceil((is_measured.sum() - len(images)) / _TEXT_PER_IMAGE_TOKEN) :]] = False
        return is_measured

    def hold_out(self, one_in: int) -> tuple["Sample", "Sample"]:
        """Return every n-th document, of which only the tokens count that no other has, and the other documents."""
        pairs = zip(self.documents, self._shared, strict=True)
        held = [document._replace(unmeasured=max(shared)) for document, shared in pairs][::one_in]
        others = [document for place, document in enumerate(self.documents) if place % one_in]
        return replace(self, documents=held), replace(self, documents=others)

    def measured(self, source: StateSource) -> Iterator[Tensor]:
        """Yield the states that count, in pieces of one document's text or images, after its first token's."""
        roots = {own.start for own in self.owned if not own.position}
        first_state = torch.empty(0)
        for offsets, states in source(self):
            if offsets[0] in roots:
                first_state = states[:1].clone()
            owners = 2 * self.owners(offsets) + (self.tokens[offsets] < 0)  # beside text, images could pass for sinks
            counts = self.is_measured[offsets]
            for owner in np.unique(owners[counts]):
                yield torch.cat([first_state, states[torch.from_numpy(counts & (owners == owner))]])


def sample_documents(split: SplitInfo, covariance_channels: int = 0) -> np.ndarray:
    """Pick the indices of a sample, spread evenly over the split's documents. A covariance needs a larger one."""
    count = split.documents
    mean_stored_tokens = split.stored_tokens / count
    text_share = 1 - split.image_tokens / split.tokens
    wanted = min(count // 32, 256, _MAX_COMPUTED_TOKENS / mean_stored_tokens)
    wanted = max(wanted, _TOKENS_PER_CHANNEL * covariance_channels / (text_share * mean_stored_tokens))
    wanted = max(8, min(wanted, _MAX_TOKENS_IN_MEMORY * count / split.tokens))
    return np.linspace(0, count - 1, min(count, math.ceil(wanted))).astype(int)


def sample_of(part: Part, manifest: Manifest) -> Sample:
    """Draw from a part's tokens. `manifest` is that of the part, or of the copy that is being made of it."""
    name = "train" if manifest.splits["train"].documents else "val"
    split = manifest.splits[name]
    index = part.index(name)
    covariance_channels = len(manifest.layers) * manifest.target.width if manifest.principal_bytes else 0
    numbers = sample_documents(split, covariance_channels).tolist()
    with_images = np.unique(part.images(name)["document"]).tolist()
    numbers += sorted(set(with_images[:: 1 + len(with_images) // (8 + len(numbers) // 8)]) - set(numbers))
    all_tokens = in_threads(partial(stored_tokens, part, name), numbers)
    drawn = [Sampled(n, manifest.name_of(index[n]), tokens) for n, tokens in zip(numbers, all_tokens, strict=True)]
    drawn.sort(key=lambda document: document.tokens.tobytes())
    # A document that the next one begins with has no token of its own.
    kept = [one for one, other in pairwise(drawn) if shared_length(one.tokens, other.tokens) < len(one.tokens)]
    return Sample(
        name, [*kept, drawn[-1]], split.documents // len(drawn), shares_prefixes=split.stored_tokens < split.tokens
    )


def computed_by(
    target: Runner, asked_tokens: int | None, part: Location, sample: Sample
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """A `StateSource` that runs the target. Trees run one by one, so that the result does not depend on packing."""
    default = default_batch_tokens(target.device.type)
    batch_tokens = min(default, asked_tokens or default)
    tokens = torch.from_numpy(sample.tokens)
    for tree in make_trees(sample.owned):
        for batch in make_batches([tree], target, batch_tokens, tokens):
            states = batch.with_images(target, tokens, partial(read_pending, part)).run(target, tokens)
            offsets = batch.stored_offsets.numpy()
            is_finite = states.is_finite()
            require_finite(is_finite, sample.documents[sample.owners(offsets)[int(is_finite.int().argmin())]].name)
            for first in range(0, len(offsets), batch_tokens):  # an engine may have taken a long document at once
                yield offsets[first : first + batch_tokens], states.hidden[first : first + batch_tokens]


def stored_in(
    part: Part, layers: list[int], device: torch.device, sample: Sample
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """A `StateSource` that decodes what a part holds."""
    split = sample.split_name
    codec = part.codec(split, layers)
    names = part.manifest.state_arrays(split, layers)
    for document, own in zip(sample.documents, sample.owned, strict=True):
        arrays = part.document(split, ["loss_mask", *names], document.number)
        for first in range(own.position, len(document.tokens), _DECODED_AT_ONCE):
            states = codec.decode([arrays[name][first : first + _DECODED_AT_ONCE].to(device) for name in names])
            yield own.start + first - own.position + np.arange(len(states)), states


@dataclass(frozen=True)
class Statistics:
    mean: Tensor  # [layers, hidden size]
    std: Tensor  # [layers, hidden size]
    # For fitting the codec of `--bits`:
    tokens: int  # that were measured
    first_tokens: Tensor  # [documents, layers, hidden size]
    covariance: Tensor | None  # [channels, channels], of all layers together


class _Covariance:
    """A running covariance, since the states themselves would take far more memory."""

    def __init__(self, first_states: Tensor) -> None:
        # The sums are taken about a rough mean, or float32 would lose a small variance beside a large mean.
        self._origin = first_states.mean(0)
        self._sum = torch.zeros_like(self._origin)
        self._gram = first_states.new_zeros(len(self._origin), len(self._origin), dtype=torch.float32)
        self._count = 0

    def add(self, states: Tensor) -> None:
        """states: [tokens, channels], which is overwritten."""
        states -= self._origin
        self._sum += states.sum(0)
        states = states.float()
        with tf32_matmuls():
            self._gram.addmm_(states.T, states)
        self._count += len(states)

    def finish(self) -> Tensor:
        offset = (self._sum / self._count).float()
        return self._gram.div_(self._count).addr_(offset, offset, alpha=-1)


def measure_states(documents: Iterable[Tensor], *, with_covariance: bool = False) -> Statistics:
    """documents: each `[tokens, layers, hidden size]`. The sums are taken on their device.

    First tokens and other attention sinks are left out: in SmolLM2 they reach 26,000 where the rest
    stay under 720, and would set the scale alone.
    """
    count = total = squares = torch.zeros((), dtype=torch.float64)
    first_tokens = []
    covariance = None
    for hidden in documents:
        first_tokens.append(hidden[0].float().cpu().clone())
        states = hidden[1:] if len(hidden) > 1 else hidden
        if states.is_mps:  # Apple's GPUs have no float64
            states = states.cpu()
        states = states.to(torch.float64, copy=True)
        norms = states.norm(dim=-1, keepdim=True)
        is_usual = norms <= _SINK_RATIO * norms.median(0).values  # [tokens, layers, 1]

        if with_covariance and len(usual_in_every_layer := is_usual.all(1)[:, 0].nonzero()[:, 0]):
            for some in usual_in_every_layer.split(_ADDED_AT_ONCE):
                covariance = covariance or _Covariance(states[some].flatten(1))
                covariance.add(states[some].flatten(1))

        count = count + is_usual.sum(0).cpu()
        total = total + states.mul_(is_usual).sum(0).cpu()  # this zeroes the sinks for the squares too
        squares = squares + states.square_().sum(0).cpu()
        del states  # before the next document is computed
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    return Statistics(
        mean=mean.float(),
        std=variance.sqrt().float(),
        tokens=int(count.min()),
        first_tokens=torch.stack(first_tokens),
        covariance=covariance.finish().cpu() if covariance else None,
    )
