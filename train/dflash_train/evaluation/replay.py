"""Speculative decoding replayed on stored answers, without the target.

Where an answer is the target's own, verification accepts exactly the drafted tokens that match it. So
drafting at every possible anchor, in parallel, gives all that a decoder's walk through it could meet.
A `head` here is what the drafter's `own_head` gives.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.store.reader import Document, Store
from dflash_shared.target_head import Embedding, Head
from dflash_train.data.blocks import anchor_candidates, make_blocks
from dflash_train.data.states import StateDecoder
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.scores import TOP_K, DocumentScore
from dflash_train.evaluation.tree import prefix_places
from dflash_train.runtime.precision import autocast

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


def replayable(store: Store, split: str, limit: int | None) -> list[tuple[str, int]]:
    """The split's documents that have an anchor, or `limit` of them spread evenly."""
    members = [(name, index) for name, index in store.document_ids(split) if store.index(name)["anchors"][index]]
    count = min(limit or len(members), len(members))
    return [members[n * len(members) // count] for n in range(count)]


def replay(
    drafter: Drafter,
    store: Store,
    members: Sequence[tuple[str, int]],
    embedding: Embedding,
    head: Head,
    budgets: Sequence[int] = (),
    advance: Callable[[int], None] = lambda _: None,
) -> list[DocumentScore]:
    decoder = StateDecoder(store, drafter.config.layers, head.weight.device, control=drafter.config.control)
    head, documents = drafter.own_head(head), []
    for split, index in members:
        document = store.read(split, index, drafter.config.layers)
        inputs, mask = (drafter, document, decoder.clean(document), embedding, head), document.loss_mask
        trees = {size: len(list(walk(mask, own))) for size, own in tree_match_lengths(*inputs, budgets).items()}
        source = store.manifest.sources[store.index(split)["source"][index]].file
        documents.append(score(source, list(walk(mask, match_lengths(*inputs))), trees, *sampled_slots(*inputs)))
        advance(1)
    return documents


def score(source: str, steps: list[Step], tree_steps: dict[int, int], loss: float, ranks: np.ndarray) -> DocumentScore:
    slots = range(1, ranks.shape[1] + 1)
    return DocumentScore(
        source=source,
        tokens=sum(step.produced for step in steps),
        steps=len(steps),
        tree_steps=tree_steps,
        reached=[sum(step.left >= slot for step in steps) for slot in slots],
        accepted=[sum(step.matched >= slot for step in steps) for slot in slots],
        loss=loss,
        sampled=(ranks >= 0).sum(0).tolist(),
        within_top={k: ((ranks >= 0) & (ranks < k)).sum(0).tolist() for k in TOP_K},
    )


@torch.inference_mode()
def match_lengths(drafter: Drafter, document: Document, states: Tensor, embedding: Embedding, head: Head) -> list[int]:
    """For each position, how many drafted tokens in a row match the answer if a block is anchored there."""
    matched = torch.zeros(len(document.tokens), dtype=torch.long)
    rivals = torch.cat([document.tokens, torch.arange(min(_RIVALS, len(head.weight)))]).unique().to(states.device)
    rival_head = head.restricted_to(rivals)
    for anchors in _in_chunks(anchor_candidates(document.loss_mask)):
        hidden, tokens, labelled = _drafted(drafter, document, anchors, states, embedding)
        alive, previous = torch.arange(len(anchors), device=states.device), tokens[:, 0]
        for slot in range(1, tokens.shape[1]):
            inputs, labels = drafter.head_input(hidden[alive, slot], previous), tokens[alive, slot]
            # The head is most of the cost. Most misses show already among a few of its rows.
            logits = rival_head(inputs)
            ahead = logits > logits.gather(1, torch.searchsorted(rivals, labels)[:, None]) + _ROUNDING
            possible = labelled[alive, slot] & (ahead.sum(1) < drafter.candidates)
            alive, previous, inputs = alive[possible], previous[possible], inputs[possible]
            if not len(alive):
                break
            drafted = drafter.choose(head(inputs), hidden[alive, slot], previous)
            right = drafted == labels[possible]
            alive, previous = alive[right], drafted[right]
            matched[anchors[alive.cpu()]] = slot
    return matched.tolist()


@torch.inference_mode()
def tree_match_lengths(
    drafter: Drafter, document: Document, states: Tensor, embedding: Embedding, head: Head, budgets: Sequence[int]
) -> dict[int, list[int]]:
    """The same by budget, where the longest start of the answer that is in the tree matches."""
    matched = {budget: torch.zeros(len(document.tokens), dtype=torch.long) for budget in budgets}
    for anchors in _in_chunks(anchor_candidates(document.loss_mask)) if budgets else ():
        hidden, labels, labelled = (each[:, 1:] for each in _drafted(drafter, document, anchors, states, embedding))
        places = prefix_places((head(slot).log_softmax(1) for slot in hidden.unbind(1)), labels, max(budgets))
        for budget, own in matched.items():
            own[anchors] = (labelled & (places < budget)).cumprod(1).sum(1).cpu()
    return {budget: own.tolist() for budget, own in matched.items()}


@torch.inference_mode()
def sampled_slots(
    drafter: Drafter, document: Document, states: Tensor, embedding: Embedding, head: Head
) -> tuple[float, np.ndarray]:
    """The summed cross-entropy in nats, and `[anchors, slots]`: how many tokens outrank the label, or -1 without one.

    The anchors depend on the document alone, so drafters are compared on the same slots.
    """
    candidates = anchor_candidates(document.loss_mask)
    anchors = candidates[document.index % min(_LOSS_STRIDE, len(candidates)) :: _LOSS_STRIDE]
    hidden, labels, labelled = _drafted(drafter, document, anchors, states, embedding)
    inputs, loss, ranks = drafter.head_input(hidden[labelled], labels.roll(1, 1)[labelled]), 0.0, []
    for rows, own in zip(inputs.split(head.chunk_rows), labels[labelled].split(head.chunk_rows), strict=True):
        logits = head(rows)
        loss += F.cross_entropy(logits, own, reduction="sum").item()
        ranks.append((logits > logits.gather(1, own[:, None])).sum(1))
    return loss, torch.full_like(labels, -1).masked_scatter(labelled, torch.cat(ranks))[:, 1:].cpu().numpy()


def _in_chunks(anchors: Tensor) -> Sequence[Tensor]:
    return anchors.split(_ANCHORS_AT_ONCE) if len(anchors) else ()


def _drafted(
    drafter: Drafter, document: Document, anchors: Tensor, states: Tensor, embedding: Embedding
) -> tuple[Tensor, Tensor, Tensor]:
    """The drafter's outputs, the answer's tokens from the anchor on, and which are labels: `[anchors, tokens, ...]`."""
    config = drafter.config
    blocks = make_blocks([document], [anchors], config.block_size, config.sample_from_anchor).to(states.device)
    with autocast(states.device, embedding.weight.dtype):
        hidden = drafter(states, blocks, embedding)
    return hidden, blocks.tokens, blocks.labelled


def walk(loss_mask: Tensor, matched: list[int]) -> Iterator[Step]:
    """A decoder's steps through each supervised span. The span's first token comes with the prompt's pass."""
    edges = torch.diff(loss_mask.int(), prepend=torch.zeros(1), append=torch.zeros(1)).nonzero().view(-1, 2)
    for anchor, end in edges.tolist():
        while anchor < end - 1:
            step = Step(anchor, matched[anchor], end - 1 - anchor)
            yield step
            anchor += step.produced
