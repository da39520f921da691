"""Tree verification, as in DDTree (arXiv:2604.12989): the target checks a block's most probable prefixes at once.

A prefix's probability is the product of its tokens' probabilities, and a tree with a budget of n holds the n most
probable prefixes. Replay need not build that tree. It only asks what place each prefix of the stored answer takes
among all prefixes: a prefix in place p, counted from 0, is in the tree of every budget above p.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from dflash_train.drafter.interface import Lattice


def prefix_places(log_probabilities: Iterable[Tensor], labels: Tensor, most: int) -> Tensor:
    """`[blocks, slots]`: how many prefixes rank before the labels up to each slot. Counts below `most` are exact.

    log_probabilities: `[blocks, vocabulary]` for each slot. labels: `[blocks, slots]`.
    In a tie the shorter prefix ranks first, and among equally long ones the labels rank last, so that no tree is
    larger than its budget.
    """
    best = torch.zeros(len(labels), 1, device=labels.device)  # the empty prefix has probability 1
    answer = best
    best_by_depth = []
    answer_by_depth = []
    for slot, label in zip(log_probabilities, labels.unbind(1), strict=True):
        best = _best_extensions(best, slot, most + 1)
        answer = answer + slot.gather(1, label[:, None])
        best_by_depth.append(best)
        answer_by_depth.append(answer)
    return _places(best_by_depth, answer_by_depth)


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
    best_by_depth = []
    answer_by_depth = []
    for steps, label_place in zip(lattice.steps.unbind(1), is_label.int().argmax(2).unbind(1), strict=True):
        extensions = (best[:, :, None] + steps[blocks[:, None], best_ends]).flatten(1)
        best, chosen = extensions.topk(min(most + 1, extensions.shape[1]))
        best_ends = chosen % k
        answer = answer + steps[blocks, answer_end, label_place][:, None]
        answer_end = label_place
        best_by_depth.append(best)
        answer_by_depth.append(answer)
    is_in_lattice = is_label.any(2).cumprod(1).bool()
    return torch.where(is_in_lattice, _places(best_by_depth, answer_by_depth), most)


def _places(best_by_depth: list[Tensor], answer_by_depth: list[Tensor]) -> Tensor:
    """Rank the answer's prefixes `[blocks, 1]` among the best `[blocks, n]`, by their log probabilities."""
    places = []
    for depth, answer in enumerate(answer_by_depth):
        no_longer = torch.cat(best_by_depth[: depth + 1], 1)
        place = (no_longer >= answer).sum(1) - 1  # the answer's prefix is one of them
        for longer in best_by_depth[depth + 1 :]:
            place = place + (longer > answer).sum(1)
        places.append(place)
    return torch.stack(places, 1)


def _best_extensions(prefixes: Tensor, slot: Tensor, count: int) -> Tensor:
    """The log probabilities of the `count` best prefixes that are one token longer, best first.

    prefixes: `[blocks, n]`, log probabilities, best first. slot: `[blocks, vocabulary]`, those of the next token.
    """
    tokens = slot.topk(min(count, slot.shape[1])).values
    # The i-th prefix with the j-th token has at least i * j - 1 better pairs, so most pairs need not be looked at.
    i = torch.arange(1, prefixes.shape[1] + 1, device=slot.device)
    j = torch.arange(1, tokens.shape[1] + 1, device=slot.device)
    prefix_of_pair, token_of_pair = (i[:, None] * j <= count).nonzero().unbind(1)
    pairs = prefixes[:, prefix_of_pair] + tokens[:, token_of_pair]
    return pairs.topk(min(count, pairs.shape[1])).values
