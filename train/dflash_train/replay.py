"""Speculative decoding replayed on stored answers, without the target.

Where an answer is the target's own, verification accepts exactly the drafted tokens that match it. So
drafting at every possible anchor, in parallel, gives all that a decoder's walk through it could meet.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.store.head import Embedding, Head
from dflash_shared.store.reader import Document
from dflash_train.blocks import anchor_candidates, make_blocks
from dflash_train.model import Drafter
from dflash_train.precision import autocast

_ANCHORS_AT_ONCE = 128
_RIVALS = 2048  # the lowest ids are a tokenizer's commonest tokens
_ROUNDING = 0.5  # more than bfloat16 can move a logit by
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
    rivals = torch.cat([document.tokens, torch.arange(min(_RIVALS, len(head.weight)))]).unique().to(states.device)
    rival_head = replace(head, weight=head.weight[rivals], bias=None if head.bias is None else head.bias[rivals])
    for anchors in candidates.split(_ANCHORS_AT_ONCE) if len(candidates) else ():
        blocks = make_blocks([document], [anchors], drafter.config.block_size).to(states.device)
        with autocast(states.device):
            hidden = drafter(states, blocks, embedding)
        # The head is most of the cost. Most misses show already among a few of its rows.
        hidden, labels = hidden[:, 1:], blocks.tokens[:, 1:]
        logits = rival_head(hidden)
        behind = logits.amax(-1) - logits.gather(-1, torch.searchsorted(rivals, labels.contiguous())[..., None])[..., 0]
        possible = (blocks.labelled[:, 1:] & (behind <= _ROUNDING)).cumprod(1).bool()
        guesses = torch.cat([head(rows).argmax(1) for rows in hidden[possible].split(head.chunk_rows)])
        correct = possible.masked_scatter(possible, guesses == labels[possible])
        matched[anchors] = correct.cumprod(1).sum(1).cpu()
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
