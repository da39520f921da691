"""Anchors, and the blocks that start at them: positions, labels and who may see whom."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.store.reader import Document
from dflash_train.streams import Stream, numpy_generator


@dataclass(frozen=True)
class Blocks:
    """The blocks of one row, grouped by document. Token indices count from the start of the row."""

    documents: tuple[tuple[slice, slice], ...]  # each one's tokens, and its blocks
    positions: Tensor  # [tokens], within the document
    anchors: Tensor  # [blocks], token indices
    tokens: Tensor  # [blocks, slots]: the anchor's token, then the labels
    labelled: Tensor  # [blocks, slots]: the slots that have a loss

    @property
    def slots(self) -> Tensor:
        return torch.arange(self.tokens.shape[1], device=self.tokens.device)

    @property
    def slot_positions(self) -> Tensor:
        return self.positions[self.anchors, None] + self.slots

    @property
    def teacher_rows(self) -> Tensor:
        """For each labelled slot, the token whose stored distribution predicts it."""
        return (self.anchors[:, None] + self.slots - 1)[self.labelled]

    def first_context(self, window: int | None) -> Tensor:
        """`[blocks, slots]`: a slot sees the tokens from this one up to its anchor, which it does not see."""
        reach = self.slot_positions if window is None else self.slot_positions.clamp(max=window - 1)
        return self.anchors[:, None] + self.slots - reach

    def sees_slot(self, window: int | None) -> Tensor:
        """`[slots, slots]` within one block: bidirectional in a full layer, causal in a sliding one."""
        behind = self.slots[:, None] - self.slots
        return torch.ones_like(behind, dtype=torch.bool) if window is None else (behind >= 0) & (behind < window)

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
        return Blocks(self.documents, *(change(getattr(self, name)) for name in names))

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


def make_blocks(documents: Sequence[Document], anchors: Sequence[Tensor], block_size: int) -> Blocks:
    """anchors: for each document, positions within it."""
    token_starts = [0, *accumulate(len(document.tokens) for document in documents)]
    block_starts = [0, *accumulate(map(len, anchors))]
    tokens, labelled = [], []
    for document, own in zip(documents, anchors, strict=True):
        places = own[:, None] + torch.arange(block_size)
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
    )
