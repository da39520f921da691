"""`--train-vocab`: importance-weighted sampled softmax, which saves most of the LM head's cost.

The tokens that the loss names (the labels and the teacher's top k) are always in the sample. The others are drawn by
their frequency, and one that had the chance p of being drawn counts 1/p times in the softmax. So the softmax's
denominator is an unbiased estimate of the full softmax's, and the sample has one size for the compiler.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dflash_train.settings import ResolvedSettings

IMPOSSIBLE_LOGIT = -1e4  # the logit of a token that has no chance; -inf would make NaNs
# Tokens that the store lacks still compete when the drafter is served. So the larger of these is added to every count.
_UNSEEN_COUNT, _UNSEEN_SHARE_OF_MEAN = 0.1, 0.01
_NAMED_SHARE = 0.75  # the most of a sample that named tokens may take; the rest must stand for all other tokens


class Sample(NamedTuple):
    """A sample of the vocabulary, and a sequence's labels and teacher with their ids remapped to indices into it."""

    vocabulary: Tensor  # [size]: the sampled token ids, sorted
    multiplicity: Tensor  # [size]: importance weights, or how many tokens each one stands for
    labels: Tensor
    teacher: dict[str, Tensor]


def sample_size(settings: ResolvedSettings, vocab_size: int) -> int:
    """`--train-vocab`, raised if need be to hold the labels of any sequence. 0 means the full vocabulary."""
    if not settings.train_vocab:
        return 0
    labels_per_block = settings.block_size if settings.sample_from_anchor else settings.block_size - 1
    most_labels = min(settings.max_anchors * labels_per_block, settings.token_budget)
    size = max(settings.train_vocab, math.ceil(most_labels / _NAMED_SHARE) + 1)
    return size if size < vocab_size else 0


def draw_sample(
    labels: Tensor, teacher: dict[str, Tensor], counts: Tensor, size: int, generator: np.random.Generator
) -> Sample:
    """Draw exactly `size` tokens, with their importance weights.

    counts: `[vocabulary]`, how often each token occurs in the store.
    """
    # Name all the labels, and as many of the teacher's tokens as there is room for, the likeliest first.
    mass = torch.zeros(len(counts))
    if teacher:
        # The clamp keeps a token named even if its probability rounds to 0.
        probabilities = teacher["teacher_logprobs"][:, :-1].float().exp().clamp(min=1e-30)
        mass.index_add_(0, teacher["teacher_ids"].flatten().long(), probabilities.flatten())
    mass[labels] = torch.inf
    named = mass.topk(min(int(_NAMED_SHARE * size), int(mass.count_nonzero())), sorted=False).indices

    unseen = max(_UNSEEN_COUNT, _UNSEEN_SHARE_OF_MEAN * int(counts.sum()) / len(counts))
    frequency = (counts + unseen).index_fill(0, named, torch.inf)  # so a named token is certain
    # The highest n of these priorities are a sample of n tokens by frequency, without replacement.
    priority = frequency / torch.from_numpy(generator.exponential(size=len(frequency)))
    tokens = torch.from_numpy(np.sort(np.argpartition(priority.numpy(), -size)[-size:]))

    # The lowest priority in the sample is the threshold that the other tokens had to pass, which gives each one's
    # chance. The token that set the threshold has no such chance, so it counts for nothing: its place is spare.
    threshold, spare_place = priority[tokens].min(0)
    chance = -torch.expm1(-frequency[tokens] / threshold)
    multiplicity = (1 / chance).float().index_fill(0, spare_place, 0)

    places = torch.full((len(counts),), int(spare_place))  # of the named tokens, by their ids
    places[named] = torch.searchsorted(tokens, named)
    if teacher:
        # The teacher's last column is the probability of all tokens outside its top k. A top token that found no room
        # among the named ones gives its probability to that column, and points to the spare place.
        ids = places[teacher["teacher_ids"].long()]  # [labels, k]
        top, tail = teacher["teacher_logprobs"].float().split([ids.shape[1], 1], dim=1)
        is_kept = ids != spare_place
        kept = top.masked_fill(~is_kept, IMPOSSIBLE_LOGIT)
        left_out = top.masked_fill(is_kept, IMPOSSIBLE_LOGIT)
        tail = torch.cat([left_out, tail], 1).logsumexp(1, keepdim=True)
        teacher = {"teacher_ids": ids, "teacher_logprobs": torch.cat([kept, tail], 1)}
    return Sample(tokens, multiplicity, places[labels], teacher)
