"""The blocks that start at a row's anchors: their positions, their labels, and what each slot may attend to.

A block of 4 slots, anchored at token `c` of the document `a b c d e f`:

    context   a  b                  the target's states, strictly before the anchor
    input           c  _  _  _      the anchor's token, then mask tokens
    label              d  e  f

When the drafter is served, the target has just chosen `c` and has not yet run on it. That is why a block must not
see the state at its anchor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.store.reader import Document


class AttentionPattern(NamedTuple):
    """What the slots attend to in one of the drafter's layers."""

    window: int | None  # positions that a slot sees, its own included; None is all of them
    causal: bool  # whether a slot is hidden from the earlier slots of its block


class DocumentExtent(NamedTuple):
    """Where one document lies in its row."""

    tokens: slice
    blocks: slice


@dataclass(frozen=True)
class Blocks:
    """The blocks of one row, grouped by document. Token indices count from the start of the row."""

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
    def teacher_rows(self) -> Tensor:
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
        if pattern.causal:
            return is_near & (distance_back >= 0)
        return is_near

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
        return replace(
            self,
            positions=change(self.positions),
            anchors=change(self.anchors),
            tokens=change(self.tokens),
            labelled=change(self.labelled),
        )

    def to(self, device: torch.device) -> "Blocks":
        return self.mapped(lambda tensor: tensor.to(device))


def make_blocks(
    documents: Sequence[Document], anchors: Sequence[Tensor], block_size: int, from_anchor: bool = False
) -> Blocks:
    """Lay the documents end to end, with a block at each anchor.

    anchors: for each document, positions within it.
    from_anchor: the anchor's own slot drafts a token too, so a block has one more label.
    """
    drafted = block_size if from_anchor else block_size - 1
    extents = []
    row_anchors = []
    tokens = []
    labelled = []
    token_start = 0
    block_start = 0
    for document, own_anchors in zip(documents, anchors, strict=True):
        own_tokens, own_labelled = _tokens_and_labelled(document, own_anchors, drafted)
        tokens.append(own_tokens)
        labelled.append(own_labelled)
        row_anchors.append(own_anchors + token_start)

        extent = DocumentExtent(
            tokens=slice(token_start, token_start + len(document.tokens)),
            blocks=slice(block_start, block_start + len(own_anchors)),
        )
        extents.append(extent)
        token_start = extent.tokens.stop
        block_start = extent.blocks.stop

    return Blocks(
        documents=tuple(extents),
        positions=torch.cat([torch.arange(len(document.tokens)) for document in documents]),
        anchors=torch.cat(row_anchors),
        tokens=torch.cat(tokens),
        labelled=torch.cat(labelled),
        size=block_size,
    )


def _tokens_and_labelled(document: Document, anchors: Tensor, drafted: int) -> tuple[Tensor, Tensor]:
    """`Blocks.tokens` and `Blocks.labelled` for one document."""
    positions = anchors[:, None] + torch.arange(1 + drafted)
    is_inside = positions < len(document.tokens)
    positions = positions * is_inside  # a block that runs past the end reads token 0 there, with no loss

    # Labels stop for good at the first unsupervised token. What follows it answers a prompt that the block cannot see.
    is_supervised = document.loss_mask[positions] & is_inside
    labelled = is_supervised.cumprod(1).bool()
    labelled[:, 0] = False  # the anchor's token is given, not drafted
    return document.tokens[positions], labelled
