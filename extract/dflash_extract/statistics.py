"""Each channel's mean and spread, which relative noise and the drafter's input scale are measured in."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

_SINK_RATIO = 10.0


def sample_documents(count: int) -> np.ndarray:
    """Positions spread across the corpus: one document in 32, from 8 to 256 of them."""
    return np.linspace(0, count - 1, min(count, max(8, min(256, count // 32)))).astype(int)


def channel_statistics(documents: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """documents: each `[tokens, layers, width]`. Returns the mean and standard deviation, `[layers, width]`.

    First tokens and other attention sinks are left out: they reach 26,000 where the rest stay under
    720, and would set the scale alone.
    """
    count = total = squares = torch.zeros((), dtype=torch.float64)
    for hidden in documents:
        rows = (hidden[1:] if len(hidden) > 1 else hidden).cpu().double()
        norms = rows.norm(dim=-1, keepdim=True)
        usual = norms <= _SINK_RATIO * norms.median(0).values
        rows = rows * usual
        count, total, squares = count + usual.sum(0), total + rows.sum(0), squares + rows.square().sum(0)
    mean = total / count
    return mean.float(), (squares / count - mean.square()).clamp(min=0).sqrt().float()
