"""`--train-vocab`: a row is trained against a sample of the head.

The tokens that the row's loss names are taken for certain. The others are drawn by their frequency, and one that
had the chance p of being drawn counts 1/p times in the softmax. So the softmax's denominator is an unbiased
estimate of the whole head's, and the sample has one size for the compiler.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dflash_train.settings import ResolvedSettings

NEVER = -1e4  # the logit of a token that has no chance; -inf would make NaNs
_UNSEEN_COUNT = 0.1  # every token gets its turn, since all of them compete when the drafter is served
_NAMED_SHARE = 0.75  # at most; the rest of the sample must stand for all other tokens


@dataclass(frozen=True)
class Sample:
    """Some of the head's tokens, with a row's labels and teacher counted within them."""

    tokens: Tensor  # in rising order
    multiplicity: Tensor | None  # how many of the head's tokens each stands for
    labels: Tensor
    teacher: dict[str, Tensor]


def sample_size(settings: ResolvedSettings, vocab_size: int) -> int:
    """`--train-vocab`, raised if need be to hold the labels of any row. 0 is the whole head."""
    drafted = settings.block_size - 1 + settings.sample_from_anchor
    most_labels = min(settings.max_anchors * drafted, settings.token_budget)
    size = max(settings.train_vocab, math.ceil(most_labels / _NAMED_SHARE) + 1)
    return size if settings.train_vocab and size < vocab_size else 0


def draw_sample(
    labels: Tensor, teacher: dict[str, Tensor], counts: Tensor, size: int, generator: np.random.Generator
) -> Sample:
    """counts: how often each of the head's tokens occurs in the store."""
    named = _named_tokens(labels, teacher, len(counts), room=int(_NAMED_SHARE * size))
    frequency = (counts + _UNSEEN_COUNT).index_fill(0, named, torch.inf)
    priority = _priorities(frequency, generator)
    tokens = priority.topk(size, sorted=False).indices.sort().values

    # The lowest priority among them is the bar that the others had to clear. Its own token counts for nothing.
    bar, spare = priority[tokens].min(0)
    chance = -torch.expm1(-frequency[tokens] / bar)
    multiplicity = (1 / chance).float().index_fill(0, spare, 0)
    if teacher:
        teacher = _teacher_within(teacher, tokens, named, spare)
    return Sample(tokens, multiplicity, torch.searchsorted(tokens, labels), teacher)


def uncorrected_sample(
    labels: Tensor, teacher: dict[str, Tensor], counts: Tensor, size: int, generator: np.random.Generator
) -> Sample:
    """`--no-vocab-correction`: every token counts once, and the size grows to hold all."""
    ids = {name: each.long() for name, each in teacher.items() if name == "teacher_ids"}
    named = torch.cat([labels, *(each.flatten() for each in ids.values())]).unique()
    size = min(math.ceil(len(named) / size) * size, len(counts))
    priority = _priorities((counts + _UNSEEN_COUNT).index_fill(0, named, torch.inf), generator)
    tokens = priority.topk(size, sorted=False).indices.sort().values
    teacher = teacher | {name: torch.searchsorted(tokens, each) for name, each in ids.items()}
    return Sample(tokens, None, torch.searchsorted(tokens, labels), teacher)


def _priorities(frequency: Tensor, generator: np.random.Generator) -> Tensor:
    """The highest n of these are a sample of n tokens by frequency, without replacement."""
    return frequency / torch.from_numpy(generator.exponential(size=len(frequency)))


def _named_tokens(labels: Tensor, teacher: dict[str, Tensor], vocab_size: int, room: int) -> Tensor:
    """The labels, and the teacher's tokens; of those the likeliest, if there is no room for all."""
    mass = torch.zeros(vocab_size)
    if teacher:
        probabilities = teacher["teacher_logprobs"][:, :-1].float().exp().clamp(min=1e-30)
        mass.index_add_(0, teacher["teacher_ids"].flatten().long(), probabilities.flatten())
    mass[labels] = torch.inf
    return mass.topk(min(room, int(mass.count_nonzero())), sorted=False).indices


def _teacher_within(teacher: dict[str, Tensor], tokens: Tensor, named: Tensor, spare: Tensor) -> dict[str, Tensor]:
    """A token that found no room joins the teacher's last bucket, and its place points to the spare row."""
    ids, logprobs = teacher["teacher_ids"].long(), teacher["teacher_logprobs"].float()
    kept = torch.isin(ids, named)
    top, tail = logprobs[:, :-1], logprobs[:, -1:]
    tail = torch.cat([top.masked_fill(kept, NEVER), tail], 1).logsumexp(1, keepdim=True)
    return {
        "teacher_ids": torch.where(kept, torch.searchsorted(tokens, ids), spare),
        "teacher_logprobs": torch.cat([top.masked_fill(~kept, NEVER), tail], 1),
    }
