"""Speculative decoding replayed on stored answers, without the target.

Where an answer is the target's own, verification accepts exactly the drafted tokens that match it. So drafting at
every possible anchor, in parallel, gives all that a decoder could meet, and `walk` then follows the decoder's path.

`replay` takes the target's head. The functions below it take the drafter's `own_head`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.store.reader import Document, Store
from dflash_shared.target_head import Embedding, Head
from dflash_train.data.anchors import anchor_candidates
from dflash_train.data.blocks import make_blocks
from dflash_train.data.states import StateDecoder
from dflash_train.drafter.interface import BlockOutputs
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.scores import TOP_K, DocumentScore
from dflash_train.evaluation.tree import prefix_places
from dflash_train.runtime.precision import autocast

_ANCHORS_AT_ONCE = 128
_RIVALS = 2048  # how many of the lowest ids screen a label; those are a tokenizer's commonest tokens
_ROUNDING = 0.5  # more than bfloat16 can move a logit by
_LOSS_STRIDE = 16  # the loss needs the whole head at every slot, so it is measured on one anchor in this many


@dataclass(frozen=True)
class VerifyingPass:
    """One verifying pass of the target."""

    anchor: int
    matched: int  # drafted tokens accepted
    left: int  # tokens of the answer after the anchor

    @property
    def produced(self) -> int:
        """The accepted tokens and the target's bonus token, if the answer has room for it."""
        return min(self.matched + 1, self.left)


def replayable(store: Store, split: str, limit: int | None) -> list[tuple[str, int]]:
    """Return the ids of the split's documents that have an anchor, or of `limit` of them spread evenly."""
    ids = [(name, index) for name, index in store.document_ids(split) if store.index(name)["anchors"][index]]
    if not limit or limit >= len(ids):
        return ids
    return [ids[n * len(ids) // limit] for n in range(limit)]


def replay(
    drafter: Drafter,
    store: Store,
    document_ids: Sequence[tuple[str, int]],
    embedding: Embedding,
    head: Head,
    budgets: Sequence[int] = (),
    advance: Callable[[int], None] = lambda _: None,
) -> list[DocumentScore]:
    """Score the drafter on each document, with a chain of drafted tokens and with a tree of each of the budgets."""
    layers = drafter.config.layers
    decoder = StateDecoder(store, layers, head.weight.device, control=drafter.config.control)
    head = drafter.own_head(head)

    def score_document(split: str, index: int) -> DocumentScore:
        document = store.read(split, index, layers)
        states = decoder.clean(document)
        matched = match_lengths(drafter, document, states, embedding, head)
        steps = list(walk(document.loss_mask, matched))
        tree_matched = tree_match_lengths(drafter, document, states, embedding, head, budgets)
        tree_steps = {budget: len(list(walk(document.loss_mask, tree_matched[budget]))) for budget in budgets}
        loss, label_ranks = sampled_loss_and_ranks(drafter, document, states, embedding, head)
        source = store.manifest.sources[store.index(split)["source"][index]]
        return score(source.file, steps, tree_steps, loss, label_ranks)

    scores = []
    for split, index in document_ids:
        scores.append(score_document(split, index))
        advance(1)
    return scores


def walk(loss_mask: Tensor, matched: list[int]) -> Iterator[VerifyingPass]:
    """Yield a decoder's steps through each supervised span. The span's first token comes with the prompt's pass."""
    edges = torch.diff(loss_mask.int(), prepend=torch.zeros(1), append=torch.zeros(1))
    spans = edges.nonzero().view(-1, 2).tolist()
    for start, stop in spans:
        anchor = start
        last = stop - 1
        while anchor < last:
            step = VerifyingPass(anchor, matched[anchor], left=last - anchor)
            yield step
            anchor += step.produced


def score(
    source: str, steps: list[VerifyingPass], tree_steps: dict[int, int], loss: float, label_ranks: np.ndarray
) -> DocumentScore:
    """Sum up one document. `loss` and `label_ranks` are what `sampled_loss_and_ranks` gives."""
    reached = []
    accepted = []
    for slot in range(1, label_ranks.shape[1] + 1):
        reached.append(sum(step.left >= slot for step in steps))
        accepted.append(sum(step.matched >= slot for step in steps))
    has_label = label_ranks >= 0
    return DocumentScore(
        source=source,
        tokens=sum(step.produced for step in steps),
        steps=len(steps),
        tree_steps=tree_steps,
        reached=reached,
        accepted=accepted,
        loss=loss,
        sampled=has_label.sum(0).tolist(),
        within_top={k: (has_label & (label_ranks < k)).sum(0).tolist() for k in TOP_K},
    )


@torch.inference_mode()
def match_lengths(drafter: Drafter, document: Document, states: Tensor, embedding: Embedding, head: Head) -> list[int]:
    """For each position, count the consecutive drafted tokens that match the answer if a block is anchored there."""
    matched = torch.zeros(len(document.tokens), dtype=torch.long)
    screen = _Screen(head, document.tokens)
    for anchors in _anchor_chunks(document):
        outputs = _run_drafter(drafter, document, anchors, states, embedding)
        drafting = drafter.drafting(outputs, head)
        labels = outputs.blocks.tokens
        alive = torch.arange(len(anchors), device=states.device)  # the blocks that have made no mistake so far
        for slot in range(1, labels.shape[1]):
            may_match = screen.passes(drafting.head_input[alive, slot], labels[alive, slot], drafting.candidates)
            alive = alive[outputs.blocks.labelled[alive, slot] & may_match]
            if not len(alive):
                break
            drafted = drafting.choose(head(drafting.head_input[alive, slot]), alive, slot)
            alive = alive[drafted == labels[alive, slot]]
            matched[anchors[alive.cpu()]] = slot
    return matched.tolist()


class _Screen:
    """Rules out labels that cannot be drafted, without the whole head, which is most of replay's cost.

    Most wrong slots prefer a common token or one of the document's own, so only those rivals' logits are computed.
    """

    def __init__(self, head: Head, document_tokens: Tensor) -> None:
        common = torch.arange(min(_RIVALS, len(head.weight)))
        self._rivals = torch.cat([document_tokens, common]).unique().to(head.weight.device)  # sorted, with every label
        self._head = head.restricted_to(self._rivals)

    def passes(self, head_input: Tensor, labels: Tensor, candidates: int) -> Tensor:
        """Return False for each label that is surely not among its slot's `candidates` likeliest tokens."""
        logits = self._head(head_input)
        label_logit = logits.gather(1, torch.searchsorted(self._rivals, labels)[:, None])
        clearly_ahead = logits > label_logit + _ROUNDING
        return clearly_ahead.sum(1) < candidates


@torch.inference_mode()
def tree_match_lengths(
    drafter: Drafter, document: Document, states: Tensor, embedding: Embedding, head: Head, budgets: Sequence[int]
) -> dict[int, list[int]]:
    """Like `match_lengths`, for a tree of each budget: the longest start of the answer that is in the tree matches."""
    if not budgets:
        return {}
    matched = {budget: torch.zeros(len(document.tokens), dtype=torch.long) for budget in budgets}
    for anchors in _anchor_chunks(document):
        outputs = _run_drafter(drafter, document, anchors, states, embedding)
        # This is a generator, so that one slot's logits exist at a time. Column 0 is the anchor, which is not drafted.
        logprobs = (head(hidden).log_softmax(1) for hidden in outputs.hidden[:, 1:].unbind(1))
        places = prefix_places(logprobs, outputs.blocks.tokens[:, 1:], max(budgets))
        for budget in budgets:
            in_tree = outputs.blocks.labelled[:, 1:] & (places < budget)
            matched[budget][anchors] = in_tree.cumprod(1).sum(1).cpu()
    return {budget: lengths.tolist() for budget, lengths in matched.items()}


@torch.inference_mode()
def sampled_loss_and_ranks(
    drafter: Drafter, document: Document, states: Tensor, embedding: Embedding, head: Head
) -> tuple[float, np.ndarray]:
    """Return the summed cross-entropy in nats at a sample of the anchors, and the labels' ranks there.

    The ranks are `[anchors, drafted]`: how many tokens have a higher logit than the label, or -1 where there is none.
    The sample depends on the document alone, so drafters are compared on the same slots.
    """
    candidates = anchor_candidates(document.loss_mask)
    offset = document.index % min(_LOSS_STRIDE, len(candidates))
    outputs = _run_drafter(drafter, document, candidates[offset::_LOSS_STRIDE], states, embedding)
    blocks = outputs.blocks
    input_chunks = drafter.drafting(outputs, head).head_input[blocks.labelled].split(head.chunk_rows)
    label_chunks = blocks.tokens[blocks.labelled].split(head.chunk_rows)

    loss = 0.0
    label_ranks = []
    for head_input, labels in zip(input_chunks, label_chunks, strict=True):
        logits = head(head_input)
        loss += F.cross_entropy(logits, labels, reduction="sum").item()
        label_ranks.append((logits > logits.gather(1, labels[:, None])).sum(1))
    by_block = torch.full_like(blocks.tokens, -1).masked_scatter(blocks.labelled, torch.cat(label_ranks))
    return loss, by_block[:, 1:].cpu().numpy()


def _anchor_chunks(document: Document) -> Sequence[Tensor]:
    anchors = anchor_candidates(document.loss_mask)
    return anchors.split(_ANCHORS_AT_ONCE) if len(anchors) else ()


def _run_drafter(
    drafter: Drafter, document: Document, anchors: Tensor, states: Tensor, embedding: Embedding
) -> BlockOutputs:
    config = drafter.config
    blocks = make_blocks([document], [anchors], config.block_size, config.sample_from_anchor).to(states.device)
    with autocast(states.device, embedding.weight.dtype):
        hidden = drafter(states, blocks, embedding)
    return BlockOutputs(hidden, blocks, states, embedding)
