"""Anchors and blocks: which positions are trained on, their labels, and their attention masks.

An anchor is the position in a document at which a block starts. The drafter is given the anchor's token and learns to
draft the tokens after it. A packed sequence has room for `--max-anchors` blocks, so each step samples new anchors.

A block of 4 slots, anchored at token `c` of the document `a b c d e f`:

    context   a  b                  the target's states, strictly before the anchor
    input           c  _  _  _      the anchor's token, then mask tokens
    label              d  e  f

When the drafter is served, the target has just chosen `c` and has not yet run on it. That is why a block must not
see the state at its anchor.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.store.reader import Document
from dflash_train.data.streams import Stream, numpy_generator


class AttentionPattern(NamedTuple):
    """What the slots attend to in one of the drafter's layers."""

    window: int | None  # positions that a slot sees, its own included; None is all of them
    causal: bool  # whether a slot is hidden from the earlier slots of its block


class DocumentExtent(NamedTuple):
    """Where one document lies in its packed sequence."""

    tokens: slice
    blocks: slice


@dataclass(frozen=True)
class Blocks:
    """The blocks of one packed sequence, grouped by document. Token indices count from the start of the sequence."""

    documents: tuple[DocumentExtent, ...]
    positions: Tensor  # [tokens]: each token's position within its document
    anchors: Tensor  # [blocks]: the token index of each block's anchor
    tokens: Tensor  # [blocks, 1 + drafted]: the anchor's token, then the labels
    labelled: Tensor  # [blocks, 1 + drafted]: true for the tokens that have a loss
    size: int  # slots in a block: 1 + drafted, or just drafted if the anchor's own slot drafts a token too

    @property
    def slots(self) -> Tensor:
        """`[slots]`: the slots' numbers, from 0."""
        return torch.arange(self.size, device=self.tokens.device)

    @property
    def slot_positions(self) -> Tensor:
        """`[blocks, slots]`: each slot's position within its document, as RoPE needs it."""
        return self.positions[self.anchors, None] + self.slots

    @property
    def teacher_indices(self) -> Tensor:
        """For each label, the index of the token before it: the target's distribution there predicts the label."""
        label_indices = self.anchors[:, None] + torch.arange(self.tokens.shape[1])
        return label_indices[self.labelled] - 1

    def first_context(self, window: int | None) -> Tensor:
        """`[blocks, slots]`: the first token index that a slot sees. It sees from there to just before its anchor."""
        tokens_behind = self.slot_positions  # back to the start of its document, and never into another
        if window is not None:
            tokens_behind = tokens_behind.clamp(max=window - 1)
        return self.anchors[:, None] + self.slots - tokens_behind

    def sees_slot(self, pattern: AttentionPattern) -> Tensor:
        """`[slots, slots]`: whether the first slot attends to the second, within one block."""
        distance_back = self.slots[:, None] - self.slots
        is_near = distance_back.abs() < (pattern.window or self.size)
        return is_near & (distance_back >= 0) if pattern.causal else is_near

    def padded(self, tokens: int, blocks: int) -> "Blocks":
        """Pad to that many tokens and blocks, so that compiled code sees one shape. The padding has no labels."""
        spare_tokens = tokens - len(self.positions)
        spare_blocks = blocks - len(self.anchors)
        return replace(
            self,
            positions=F.pad(self.positions, (0, spare_tokens)),
            anchors=F.pad(self.anchors, (0, spare_blocks)),
            tokens=F.pad(self.tokens, (0, 0, 0, spare_blocks)),
            labelled=F.pad(self.labelled, (0, 0, 0, spare_blocks)),
        )

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Blocks":
        """A copy with `change` applied to every tensor."""
        tensors: dict[str, Any] = {name: change(each) for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **tensors)


def anchor_candidates(loss_mask: Tensor) -> Tensor:
    """The positions that can be anchors: the token there and the one after it are both supervised."""
    return torch.nonzero(loss_mask[:-1] & loss_mask[1:])[:, 0]


def sample_anchors(documents: Sequence[Document], max_anchors: int, seed: int, step: int) -> list[Tensor]:
    """Sample up to `max_anchors` of a sequence's candidates uniformly. Returns each document's anchors, sorted.

    Every candidate draws a random number, and the lowest numbers of the sequence win. A document draws from its
    own generator, so its numbers do not depend on the documents that it is packed with.
    """
    candidates = []
    draws = []
    copies: Counter[int] = Counter()  # `--mix` can put a document into a sequence twice
    for document in documents:
        positions = anchor_candidates(document.loss_mask)
        generator = numpy_generator(seed, Stream.ANCHORS, step, document.index)
        copies[document.index] += 1
        candidates.append(positions)
        draws.append(generator.random((copies[document.index], len(positions)))[-1])

    winning_draws = np.sort(np.concatenate(draws))[:max_anchors]
    threshold = winning_draws[-1]
    return [positions[torch.from_numpy(draw <= threshold)] for positions, draw in zip(candidates, draws, strict=True)]


def make_blocks(
    documents: Sequence[Document], anchors: Sequence[Tensor], block_size: int, from_anchor: bool = False
) -> Blocks:
    """Lay the documents end to end, with a block at each anchor.

    anchors: for each document, positions within it.
    from_anchor: the anchor's own slot drafts a token too, so a block has one more label.
    """
    drafted = block_size if from_anchor else block_size - 1
    extents, all_anchors, tokens, labelled = [], [], [], []
    token_start = block_start = 0
    for document, own_anchors in zip(documents, anchors, strict=True):
        positions = own_anchors[:, None] + torch.arange(1 + drafted)
        is_inside = positions < len(document.tokens)
        positions = positions * is_inside  # a block that runs past the end reads token 0 there, with no loss
        tokens.append(document.tokens[positions])
        all_anchors.append(own_anchors + token_start)

        # Labels stop at the first unsupervised token. What follows it answers a prompt that the block cannot see.
        has_label = (document.loss_mask[positions] & is_inside).cumprod(1).bool()
        has_label[:, 0] = False  # the anchor's token is given, not drafted
        labelled.append(has_label)

        token_end, block_end = token_start + len(document.tokens), block_start + len(own_anchors)
        extents.append(DocumentExtent(tokens=slice(token_start, token_end), blocks=slice(block_start, block_end)))
        token_start, block_start = token_end, block_end

    return Blocks(
        documents=tuple(extents),
        positions=torch.cat([torch.arange(len(document.tokens)) for document in documents]),
        anchors=torch.cat(all_anchors),
        tokens=torch.cat(tokens),
        labelled=torch.cat(labelled),
        size=block_size,
    )
