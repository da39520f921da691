"""How anchors are chosen. An anchor is the position in a document at which a block starts.

The drafter is given the anchor's token and learns to draft the tokens after it. A row has room for `--max-anchors`
blocks, so each step draws a new uniform sample of the positions that could be anchors.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dflash_shared.store.reader import Document
from dflash_train.data.streams import Stream, numpy_generator


def anchor_candidates(loss_mask: Tensor) -> Tensor:
    """The positions that can be anchors: the token there and the one after it are both supervised."""
    return torch.nonzero(loss_mask[:-1] & loss_mask[1:])[:, 0]


def sample_anchors(documents: Sequence[Document], max_anchors: int, seed: int, step: int) -> list[Tensor]:
    """Choose up to `max_anchors` of a row's candidates, uniformly. Returns each document's anchors, in rising order.

    Every candidate draws a random number, and the lowest numbers of the whole row win. A document draws from its
    own generator, so its numbers do not depend on the documents that it is packed with.
    """
    candidates = []
    draws = []
    copies: Counter[int] = Counter()  # `--mix` can put a document into a row twice
    for document in documents:
        positions = anchor_candidates(document.loss_mask)
        generator = numpy_generator(seed, Stream.ANCHORS, step, document.index)
        copies[document.index] += 1
        candidates.append(positions)
        draws.append(generator.random((copies[document.index], len(positions)))[-1])

    winning_draws = np.sort(np.concatenate(draws))[:max_anchors]
    threshold = winning_draws[-1]
    return [positions[torch.from_numpy(draw <= threshold)] for positions, draw in zip(candidates, draws, strict=True)]
