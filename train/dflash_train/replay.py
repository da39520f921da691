"""Speculative decoding replayed on stored answers, without the target.

Where an answer is the target's own, verification accepts exactly the drafted tokens that match it. So
drafting at every possible anchor, in parallel, gives all that a decoder's walk through it could meet.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.store.head import Embedding, Head
from dflash_shared.store.reader import Document
from dflash_train.blocks import anchor_candidates, make_blocks
from dflash_train.model import Drafter
from dflash_train.precision import autocast

_ANCHORS_AT_ONCE = 128
_LOSS_STRIDE = 16  # the loss needs the head at every slot, which a sample of the anchors pays for


@dataclass(frozen=True)
class Step:
    """One pass of the target."""

    anchor: int
    matched: int  # drafted tokens accepted
    left: int  # tokens of the answer after the anchor

    @property
    def produced(self) -> int:
        """The accepted tokens and the target's bonus token, if the answer has room for it."""
        return min(self.matched + 1, self.left)


@torch.inference_mode()
def match_lengths(drafter: Drafter, document: Document, states: Tensor, embedding: Embedding, head: Head) -> list[int]:
    """For each position, how many drafted tokens in a row match the answer if a block is anchored there."""
    matched = torch.zeros(len(document.tokens), dtype=torch.long)
    candidates = anchor_candidates(document.loss_mask)
    for anchors in candidates.split(_ANCHORS_AT_ONCE) if len(candidates) else ():
        blocks = make_blocks([document], [anchors], drafter.config.block_size).to(states.device)
        with autocast(states.device):
            hidden = drafter(states, blocks, embedding)
        # The head is most of the cost, and a block needs it only until its first miss.
        alive = torch.arange(len(anchors), device=states.device)
        for slot in range(1, drafter.config.block_size):
            alive = alive[blocks.labelled[alive, slot]]
            if not len(alive):
                break
            alive = alive[head(hidden[alive, slot]).argmax(1) == blocks.tokens[alive, slot]]
            matched[anchors[alive.cpu()]] = slot
    return matched.tolist()


@torch.inference_mode()
def slot_cross_entropy(
    drafter: Drafter, document: Document, states: Tensor, embedding: Embedding, head: Head
) -> Tensor:
    """`[slots]`, in nats. The anchors depend on the document alone, so drafters are compared on the same slots."""
    candidates = anchor_candidates(document.loss_mask)
    anchors = candidates[document.index % min(_LOSS_STRIDE, len(candidates)) :: _LOSS_STRIDE]
    blocks = make_blocks([document], [anchors], drafter.config.block_size).to(states.device)
    with autocast(states.device):
        hidden = drafter(states, blocks, embedding)[blocks.labelled]
    chunks = zip(hidden.split(head.chunk_rows), blocks.tokens[blocks.labelled].split(head.chunk_rows), strict=True)
    return torch.cat([F.cross_entropy(head(rows), labels, reduction="none") for rows, labels in chunks])


def walk(loss_mask: Tensor, matched: list[int]) -> Iterator[Step]:
    """A decoder's steps through each supervised span. The span's first token comes with the prompt's pass."""
    edges = torch.diff(loss_mask.int(), prepend=torch.zeros(1), append=torch.zeros(1)).nonzero().view(-1, 2)
    for anchor, end in edges.tolist():
        while anchor < end - 1:
            step = Step(anchor, matched[anchor], end - 1 - anchor)
            yield step
            anchor += step.produced
