"""Anchors, and the blocks that start at them: positions, labels and who may see whom."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.store.reader import Document
from dflash_train.data.streams import Stream, numpy_generator


class AttentionPattern(NamedTuple):
    """What a layer's slots attend to."""

    window: int | None
    causal: bool  # within the block


@dataclass(frozen=True)
class Blocks:
    """The blocks of one row, grouped by document. Token indices count from the start of the row."""

    documents: tuple[tuple[slice, slice], ...]  # each one's tokens, and its blocks
    positions: Tensor  # [tokens], within the document
    anchors: Tensor  # [blocks], token indices
    tokens: Tensor  # [blocks, 1 + drafted]: the anchor's token, then the labels
    labelled: Tensor  # the same shape: those that have a loss
    size: int  # slots in a block, which is one fewer if the anchor's own slot drafts a token

    @property
    def slots(self) -> Tensor:
        return torch.arange(self.size, device=self.tokens.device)

    @property
    def slot_positions(self) -> Tensor:
        return self.positions[self.anchors, None] + self.slots

    @property
    def teacher_rows(self) -> Tensor:
        """For each labelled slot, the token whose stored distribution predicts it."""
        return (self.anchors[:, None] + torch.arange(self.tokens.shape[1]) - 1)[self.labelled]

    def first_context(self, window: int | None) -> Tensor:
        """`[blocks, slots]`: a slot sees the tokens from this one up to its anchor, which it does not see."""
        reach = self.slot_positions if window is None else self.slot_positions.clamp(max=window - 1)
        return self.anchors[:, None] + self.slots - reach

    def sees_slot(self, pattern: AttentionPattern) -> Tensor:
        """`[slots, slots]` within one block."""
        behind = self.slots[:, None] - self.slots
        return (behind.abs() < (pattern.window or self.size)) & (behind >= (0 if pattern.causal else -self.size))

    def padded(self, tokens: int, blocks: int) -> "Blocks":
        """With tokens and blocks at the end that belong to no document."""
        spare = blocks - len(self.anchors)
        return replace(
            self,
            positions=F.pad(self.positions, (0, tokens - len(self.positions))),
            anchors=F.pad(self.anchors, (0, spare)),
            tokens=F.pad(self.tokens, (0, 0, 0, spare)),
            labelled=F.pad(self.labelled, (0, 0, 0, spare)),
        )

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Blocks":
        names = ("positions", "anchors", "tokens", "labelled")
        changed: dict[str, Any] = {name: change(getattr(self, name)) for name in names}
        return replace(self, **changed)

    def to(self, device: torch.device) -> "Blocks":
        return self.mapped(lambda each: each.to(device))


def anchor_candidates(loss_mask: Tensor) -> Tensor:
    """An anchor and the token after it are both supervised."""
    return torch.nonzero(loss_mask[:-1] & loss_mask[1:])[:, 0]


def sample_anchors(documents: Sequence[Document], max_anchors: int, seed: int, step: int) -> list[Tensor]:
    """Each document's anchors: a uniform sample, without replacement, of the whole row's candidates."""
    candidates = [anchor_candidates(document.loss_mask) for document in documents]
    draws = [
        numpy_generator(seed, Stream.ANCHORS, step, document.index).random(len(own))
        for document, own in zip(documents, candidates, strict=True)
    ]
    highest = np.sort(np.concatenate(draws))[:max_anchors][-1]
    return [own[torch.from_numpy(draw <= highest)] for own, draw in zip(candidates, draws, strict=True)]


def make_blocks(
    documents: Sequence[Document], anchors: Sequence[Tensor], block_size: int, from_anchor: bool = False
) -> Blocks:
    """anchors: for each document, positions within it."""
    token_starts = [0, *accumulate(len(document.tokens) for document in documents)]
    block_starts = [0, *accumulate(map(len, anchors))]
    tokens, labelled = [], []
    for document, own in zip(documents, anchors, strict=True):
        places = own[:, None] + torch.arange(block_size + from_anchor)
        inside = places < len(document.tokens)
        places = places * inside
        # Labels stop for good at the first unsupervised token: what follows it is not the target's to say.
        supervised = (document.loss_mask[places] & inside).cumprod(1).bool()
        supervised[:, 0] = False
        tokens.append(document.tokens[places])
        labelled.append(supervised)
    return Blocks(
        documents=tuple(
            (slice(*token_starts[n : n + 2]), slice(*block_starts[n : n + 2])) for n in range(len(documents))
        ),
        positions=torch.cat([torch.arange(len(document.tokens)) for document in documents]),
        anchors=torch.cat([own + start for own, start in zip(anchors, token_starts, strict=False)]),
        tokens=torch.cat(tokens),
        labelled=torch.cat(labelled),
        size=block_size,
    )
