"""Drafts a block at every anchor of one document, and counts the drafted tokens that match its answer.

The context's keys and values are computed once. The anchors then go through the drafter a chunk at a time, and only
a few numbers are kept of each. So memory grows no faster than the document. Every `lm_head` here is the drafter's
`own_lm_head`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.store.reader import Document
from dflash_shared.target_head import Embedding, LMHead
from dflash_train.data.blocks import Blocks, DocumentExtent, anchor_candidates, make_blocks
from dflash_train.drafter.attention import cached_attention
from dflash_train.drafter.finite import finite_output
from dflash_train.drafter.model import BlockOutputs, Drafter, Drafting, Lattice
from dflash_train.runtime.devices import autocast

# Slots in a chunk. A GPU needs about 256 blocks to keep busy on one slot's logits.
_GPU_CHUNK_SLOTS = 4096
_CPU_CHUNK_SLOTS = 1024
_RIVALS = 2048  # how many of the lowest ids screen a label; those are a tokenizer's commonest tokens
_ROUNDING = 0.5  # more than bfloat16 can move a logit by
_LOSS_STRIDE = 16  # the loss needs the full LM head at every slot, so it is measured on one anchor in this many


@dataclass(frozen=True)
class Matches:
    """How the drafts compare with one document."""

    chain: list[int]  # for each position, the consecutive drafted tokens that match if a block is anchored there
    trees: dict[int, list[int]]  # for each budget, likewise the longest prefix of the answer that is in the tree
    loss: float  # the summed cross-entropy in nats, at a sample of the anchors
    label_ranks: np.ndarray  # [sampled anchors, drafted]: how many tokens come before the label, or -1 if there is none


@torch.inference_mode()
def match_document(
    drafter: Drafter,
    document: Document,
    states: Tensor,
    embedding: Embedding,
    lm_head: LMHead,
    budgets: Sequence[int] = (),
    speculative_tokens: int | None = None,
) -> Matches:
    """Compare the drafts with a document that has an anchor. Raises `NotFinite` if the drafter's outputs are not.

    With fewer `speculative_tokens` than the drafter has, engines run a shorter block, and so does this. That is not the
    same as cutting a full block's draft, since a slot attends to the later ones.
    """
    config = drafter.config
    anchors = anchor_candidates(document.loss_mask)
    block_size = config.block_size - config.drafted + (speculative_tokens or config.drafted)
    device = states.device
    all_blocks = make_blocks([document], [anchors], block_size, config.sample_from_anchor)
    all_blocks = all_blocks.mapped(lambda tensor: tensor.to(device))
    with autocast(device, embedding.weight.dtype):
        cache = drafter.cache(states)

    # The anchors that are sampled for the loss depend on each answer alone, so all drafters get the same.
    is_sampled = torch.zeros_like(document.loss_mask)
    for start, stop in answer_spans(document.loss_mask):
        if count := stop - 1 - start:
            offset = int(document.tokens[:stop].sum()) % min(_LOSS_STRIDE, count)
            is_sampled[start + offset : stop - 1 : _LOSS_STRIDE] = True
    is_sampled = is_sampled.to(device)

    common_tokens = torch.arange(min(_RIVALS, len(lm_head.weight)))
    rivals = torch.cat([document.tokens, common_tokens]).unique().to(device)
    rivals_head = lm_head.restricted_to(rivals)

    chain = torch.zeros(len(document.tokens), dtype=torch.long, device=device)
    trees = {budget: torch.zeros_like(chain) for budget in budgets}
    loss = 0.0
    label_ranks = []
    chunk_size = max(1, (_GPU_CHUNK_SLOTS if states.is_cuda else _CPU_CHUNK_SLOTS) // all_blocks.size)
    chunk_size = min(chunk_size, lm_head.chunk_tokens)  # the logits of one slot of all its blocks are held at once
    for first in range(0, len(all_blocks.anchors), chunk_size):
        chunk = slice(first, first + chunk_size)
        anchors, tokens, labelled = all_blocks.anchors[chunk], all_blocks.tokens[chunk], all_blocks.labelled[chunk]
        extent = DocumentExtent(tokens=slice(0, len(all_blocks.positions)), blocks=slice(0, len(anchors)))
        blocks = replace(all_blocks, documents=(extent,), anchors=anchors, tokens=tokens, labelled=labelled)
        with autocast(device, embedding.weight.dtype):
            hidden = drafter.forward_cached(cache, blocks, embedding, cached_attention)
        drafting = drafter.drafting(BlockOutputs(hidden, blocks, states, embedding), lm_head)
        finite_output(drafting.head_input)

        chain[anchors] = _chain_lengths(drafting, blocks, lm_head, rivals, rivals_head)
        for budget, lengths in _tree_lengths(drafting, blocks, lm_head, budgets).items():
            trees[budget][anchors] = lengths
        own_loss, own_ranks = _loss_and_ranks(drafting, blocks, is_sampled[anchors], lm_head)
        loss += own_loss
        label_ranks.append(own_ranks)

    tree_lengths = {budget: lengths.tolist() for budget, lengths in trees.items()}
    return Matches(chain.tolist(), tree_lengths, loss, torch.cat(label_ranks).cpu().numpy())


def answer_spans(loss_mask: Tensor) -> list[list[int]]:
    """Return the start and the stop of each run of supervised tokens."""
    edges = torch.diff(loss_mask.int(), prepend=torch.zeros(1), append=torch.zeros(1))
    return edges.nonzero().view(-1, 2).tolist()


def _chain_lengths(drafting: Drafting, blocks: Blocks, lm_head: LMHead, rivals: Tensor, rivals_head: LMHead) -> Tensor:
    """For each block, count the consecutive drafted tokens that match the answer.

    The full LM head is most of the cost, so each label is first screened against a few `rivals`: most wrong slots
    prefer a common token or one of the document's own. The rivals are sorted, and include every label.
    """
    labels = blocks.tokens
    if drafting.lattice:
        finite_output(drafting.lattice.steps)
        is_match = blocks.labelled[:, 1:] & (drafting.lattice.greedy_path() == labels[:, 1:])
        return is_match.cumprod(1).sum(1)

    matched = torch.zeros_like(blocks.anchors)
    alive = torch.arange(len(labels), device=labels.device)  # the blocks that have made no mistake so far
    for slot in range(1, labels.shape[1]):
        rival_logits = rivals_head(drafting.head_input[alive, slot])
        label_logit = rival_logits.gather(1, torch.searchsorted(rivals, labels[alive, slot])[:, None])
        may_match = (rival_logits > label_logit + _ROUNDING).sum(1) < drafting.candidates
        alive = alive[blocks.labelled[alive, slot] & may_match]
        if not len(alive):
            break
        logits = finite_output(lm_head(drafting.head_input[alive, slot]))
        alive = alive[drafting.choose(logits, alive, slot) == labels[alive, slot]]
        matched[alive] = slot
    return matched


def _tree_lengths(drafting: Drafting, blocks: Blocks, lm_head: LMHead, budgets: Sequence[int]) -> dict[int, Tensor]:
    """For each budget and block, find the length of the longest prefix of the answer that is in the draft tree.

    In DDTree (arXiv:2604.12989) the target verifies a block's `budget` most probable prefixes at once. Replay need not
    build that tree. It only asks what place each prefix of the stored answer takes among all prefixes: a prefix in
    place p, counted from 0, is in the tree of every budget above p.
    """
    if not budgets:
        return {}
    labels = blocks.tokens[:, 1:]  # column 0 is the anchor, which is not drafted
    if drafting.lattice:
        places = lattice_places(drafting.lattice, labels, max(budgets))
    else:
        # This is a generator, so that one slot's logits exist at a time.
        logprobs = (finite_output(lm_head(hidden)).log_softmax(1) for hidden in drafting.head_input[:, 1:].unbind(1))
        places = prefix_places(logprobs, labels, max(budgets))
    labelled = blocks.labelled[:, 1:]
    return {budget: (labelled & (places < budget)).cumprod(1).sum(1) for budget in budgets}


def _loss_and_ranks(drafting: Drafting, blocks: Blocks, sampled: Tensor, lm_head: LMHead) -> tuple[float, Tensor]:
    """Return `Matches.loss` and `Matches.label_ranks` of the blocks at which `sampled` is true."""
    counts = blocks.labelled & sampled[:, None]
    input_chunks = drafting.head_input[counts].split(lm_head.chunk_tokens)
    label_chunks = blocks.tokens[counts].split(lm_head.chunk_tokens)
    loss = 0.0
    ranks = []
    for head_input, labels in zip(input_chunks, label_chunks, strict=True):
        logits = finite_output(lm_head(head_input))
        loss += finite_output(F.cross_entropy(logits, labels, reduction="sum")).item()
        # In a tie the lower id comes first, as with argmax. Otherwise a drafter with equal logits would be perfect.
        label_logits = logits.gather(1, labels[:, None])
        has_lower_id = torch.arange(logits.shape[1], device=labels.device) < labels[:, None]
        comes_first = (logits > label_logits) | ((logits == label_logits) & has_lower_id)
        ranks.append(comes_first.sum(1))
    by_block = torch.full_like(blocks.tokens, -1).masked_scatter(counts, torch.cat(ranks))
    return loss, by_block[sampled, 1:]


def prefix_places(log_probabilities: Iterable[Tensor], labels: Tensor, most: int) -> Tensor:
    """`[blocks, slots]`: how many prefixes rank before the labels up to each slot. Counts below `most` are exact.

    log_probabilities: `[blocks, vocabulary]` for each slot. labels: `[blocks, slots]`.
    In a tie the shorter prefix ranks first, and among equally long ones the labels rank last, so that no tree is
    larger than its budget.
    """
    best = torch.zeros(len(labels), 1, device=labels.device)  # the empty prefix has probability 1
    answer = best
    by_depth = []
    for slot, label in zip(log_probabilities, labels.unbind(1), strict=True):
        # Extend the best prefixes by one token, best first. The i-th prefix with the j-th token has at least
        # i * j - 1 better pairs, so most pairs need not be looked at.
        tokens = slot.topk(min(most + 1, slot.shape[1])).values
        i = torch.arange(1, best.shape[1] + 1, device=slot.device)
        j = torch.arange(1, tokens.shape[1] + 1, device=slot.device)
        prefix_of_pair, token_of_pair = (i[:, None] * j <= most + 1).nonzero().unbind(1)
        pairs = best[:, prefix_of_pair] + tokens[:, token_of_pair]
        best = pairs.topk(min(most + 1, pairs.shape[1])).values
        answer = answer + slot.gather(1, label[:, None])
        by_depth.append((best, answer))
    return _places(by_depth)


def lattice_places(lattice: Lattice, labels: Tensor, most: int) -> Tensor:
    """Like `prefix_places`, where a token's probability depends on the token before it.

    A prefix with a token that is no candidate is in no tree, and gets the place `most`.
    """
    blocks = torch.arange(len(labels), device=labels.device)
    k = lattice.tokens.shape[2]
    is_label = lattice.tokens == labels[:, :, None]
    best = torch.zeros(len(labels), 1, device=labels.device)
    best_ends = torch.zeros_like(best, dtype=torch.long)  # the candidate that each of the best prefixes ends in
    answer = best
    answer_end = torch.zeros_like(blocks)
    by_depth = []
    for steps, label_place in zip(lattice.steps.unbind(1), is_label.int().argmax(2).unbind(1), strict=True):
        extensions = (best[:, :, None] + steps[blocks[:, None], best_ends]).flatten(1)
        best, chosen = extensions.topk(min(most + 1, extensions.shape[1]))
        best_ends = chosen % k
        answer = answer + steps[blocks, answer_end, label_place][:, None]
        answer_end = label_place
        by_depth.append((best, answer))
    is_in_lattice = is_label.any(2).cumprod(1).bool()
    return torch.where(is_in_lattice, _places(by_depth), most)


def _places(by_depth: list[tuple[Tensor, Tensor]]) -> Tensor:
    """by_depth: the log probabilities of the best prefixes `[blocks, n]`, and of the answer's prefix `[blocks, 1]`."""
    places = []
    for depth, (_, answer) in enumerate(by_depth, 1):
        no_longer = torch.cat([best for best, _ in by_depth[:depth]], 1)
        place = (no_longer >= answer).sum(1) - 1  # the answer's prefix is one of them
        places.append(place + sum((longer > answer).sum(1) for longer, _ in by_depth[depth:]))
    return torch.stack(places, 1)
