"""What is measured on a sample of documents before any shard is written."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_SINK_RATIO = 10.0
JOINT_SAMPLE_TOKENS = 32768  # 38 for each of the joint codec's components at width 5,120


@dataclass(frozen=True)
class Statistics:
    mean: Tensor  # [layers, width]
    std: Tensor
    sample: Tensor  # [tokens, layers, width], in bfloat16


def sample_documents(count: int) -> np.ndarray:
    """Positions spread across the corpus: one document in 32, from 8 to 256 of them."""
    return np.linspace(0, count - 1, min(count, max(8, min(256, count // 32)))).astype(int)


def measure_states(documents: Iterable[Tensor], kept_of_each: int = 0) -> Statistics:
    """documents: each `[tokens, layers, width]`. Up to `kept_of_each` of a document's tokens join the sample.

    First tokens and other attention sinks are left out: in SmolLM2 they reach 26,000 where the rest
    stay under 720, and would set the scale alone. The sums are taken on the states' device.
    """
    count = total = squares = torch.zeros((), dtype=torch.float64)
    kept = []
    for hidden in documents:
        device = "cpu" if hidden.is_mps else hidden.device  # Apple's GPUs have no float64
        rows = (hidden[1:] if len(hidden) > 1 else hidden).to(device).to(torch.float64, copy=True)
        norms = rows.norm(dim=-1, keepdim=True)
        usual = norms <= _SINK_RATIO * norms.median(0).values
        ordinary = usual.all(1)[:, 0].nonzero()[:, 0]
        chosen = np.linspace(0, len(ordinary) - 1, min(kept_of_each, len(ordinary)), dtype=int)
        kept.append(rows[ordinary[chosen]].bfloat16().cpu())
        count = count + usual.sum(0).cpu()
        total = total + rows.mul_(usual).sum(0).cpu()
        squares = squares + rows.square_().sum(0).cpu()
    mean = total / count
    return Statistics(mean.float(), (squares / count - mean.square()).clamp(min=0).sqrt().float(), torch.cat(kept))
