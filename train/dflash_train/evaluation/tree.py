"""DDTree (arXiv:2604.12989): the target verifies the most probable prefixes of a block, and not one chain.

A prefix's probability is the product of its slots'. Replay needs no tree, only the place that the answer's
prefixes take in that order: one is in the tree of every budget above its place.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


def prefix_places(log_probabilities: Iterable[Tensor], labels: Tensor, most: int) -> Tensor:
    """`[blocks, slots]`: how many prefixes come before the labels up to each slot. Exact below `most`.

    log_probabilities: `[blocks, vocabulary]` for each slot. In a tie the shorter prefix comes first, and
    among equally long ones the labels come last, so that no tree is larger than its budget.
    """
    best = own = torch.zeros(len(labels), 1, device=labels.device)
    levels, owns = [], []
    for slot, label in zip(log_probabilities, labels.unbind(1), strict=True):
        top = slot.topk(min(most + 1, slot.shape[1])).values
        # The i-th prefix with the j-th token has i * j - 1 better ones, so most pairs need no look.
        i, j = (torch.arange(1, each.shape[1] + 1, device=labels.device) for each in (best, top))
        prefixes, tokens = (i[:, None] * j <= most + 1).nonzero().unbind(1)
        best = (best[:, prefixes] + top[:, tokens]).topk(min(most + 1, len(tokens))).values
        own = own + slot.gather(1, label[:, None])
        levels.append(best)
        owns.append(own)
    places = []
    for depth, own in enumerate(owns):
        deeper = sum((level > own).sum(1) for level in levels[depth + 1 :])
        places.append((torch.cat(levels[: depth + 1], 1) >= own).sum(1) - 1 + deeper)
    return torch.stack(places, 1)
