"""Measuring the states' mean and spread on a sample of documents, before any shard is written."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dflash_shared.devices import tf32_matmuls

_ROWS_AT_ONCE = 1024  # that are added to a covariance
_SINK_RATIO = 10.0  # a state this many times longer than its document's median is an attention sink


@dataclass(frozen=True)
class Statistics:
    mean: Tensor  # [layers, width]
    std: Tensor  # [layers, width]
    sample: Tensor  # [tokens, layers, width], in bfloat16, for fitting the joint codec
    # For fitting the codec of `--bits`:
    tokens: int  # that were measured
    first_tokens: Tensor  # [documents, layers, width]
    covariance: Tensor | None  # [layers * width, layers * width]


class _Covariance:
    """Sums the products of all channels as the tokens pass, since the tokens themselves would take far more memory."""

    def __init__(self, first_rows: Tensor) -> None:
        # Products are taken about a rough mean, or float32 would lose a small spread beside a large mean.
        self._origin = first_rows.mean(0)
        self._sum = torch.zeros_like(self._origin)
        self._products = first_rows.new_zeros(len(self._origin), len(self._origin), dtype=torch.float32)
        self._count = 0

    def add(self, rows: Tensor) -> None:
        """rows: [tokens, channels], which is overwritten."""
        rows -= self._origin
        self._sum += rows.sum(0)
        rows = rows.float()
        with tf32_matmuls():
            self._products.addmm_(rows.T, rows)
        self._count += len(rows)

    def finish(self) -> Tensor:
        offset = (self._sum / self._count).float()
        return self._products.div_(self._count).addr_(offset, offset, alpha=-1)


def measure_states(documents: Iterable[Tensor], kept_share: float = 0, *, with_covariance: bool = False) -> Statistics:
    """documents: each `[tokens, layers, width]`. `kept_share` of their tokens join the sample.

    First tokens and other attention sinks are left out: in SmolLM2 they reach 26,000 where the rest
    stay under 720, and would set the scale alone. The sums are taken on the states' device.
    """
    count = total = squares = torch.zeros((), dtype=torch.float64)
    kept = []
    first_tokens = []
    covariance = None
    for hidden in documents:
        first_tokens.append(hidden[0].float().cpu().clone())
        rows = _float64_copy(hidden[1:] if len(hidden) > 1 else hidden)
        norms = rows.norm(dim=-1, keepdim=True)
        is_usual = norms <= _SINK_RATIO * norms.median(0).values  # [tokens, layers, 1]

        usual_in_every_layer = is_usual.all(1)[:, 0].nonzero()[:, 0]
        available = len(usual_in_every_layer)
        chosen = np.linspace(0, available - 1, math.ceil(min(kept_share, 1) * available), dtype=int)
        kept.append(rows[usual_in_every_layer[chosen]].bfloat16().cpu())

        if with_covariance and available:
            covariance = covariance or _Covariance(rows[usual_in_every_layer[:_ROWS_AT_ONCE]].flatten(1))
            for some in usual_in_every_layer.split(_ROWS_AT_ONCE):
                covariance.add(rows[some].flatten(1))

        count = count + is_usual.sum(0).cpu()
        total = total + rows.mul_(is_usual).sum(0).cpu()  # this zeroes the sinks for the squares too
        squares = squares + rows.square_().sum(0).cpu()
        del rows  # before the next document is computed
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    return Statistics(
        mean=mean.float(),
        std=variance.sqrt().float(),
        sample=torch.cat(kept),
        tokens=int(count.min()),
        first_tokens=torch.stack(first_tokens),
        covariance=covariance.finish().cpu() if covariance else None,
    )


def _float64_copy(states: Tensor) -> Tensor:
    if states.is_mps:  # Apple's GPUs have no float64
        states = states.cpu()
    return states.to(torch.float64, copy=True)
