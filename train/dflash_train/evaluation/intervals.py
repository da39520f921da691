"""95% intervals over seeds and documents, both of which are samples.

A ratio of sums is first written as the mean of one number for each seed and document. A two-way analysis of
variance then gives each of the two a Student margin, and they add as squares. Satterthwaite's pooled degrees of
freedom would be narrower, but cover only 92% when three seeds differ much.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    value: float
    margin: float | None  # None for a single document
    seeds: int  # with one, the margin covers documents only

    @property
    def bounds(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.value - self.margin, self.value + self.margin)


def contributions(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """All `[seeds, documents]`. A row's mean is that seed's ratio, and it varies as the ratio does."""
    ratios = numerators.sum(1, keepdims=True) / denominators.sum(1, keepdims=True)
    return ratios + (numerators - ratios * denominators) / denominators.mean(1, keepdims=True)


def estimate(values: np.ndarray) -> Estimate:
    """values: `[seeds, documents]`, contributions or their paired differences."""
    (seeds, documents), mean = values.shape, float(values.mean())
    if documents == 1:
        return Estimate(mean, None, seeds)
    by_seed, by_document = values.mean(1), values.mean(0)
    over_documents = by_document.var(ddof=1) / documents
    margin = _margin(over_documents, documents)
    if seeds > 1:
        # Each of the two spreads holds the residual, which must count once.
        residual = np.square(values - by_seed[:, None] - by_document + mean).sum() / (seeds - 1) / (documents - 1)
        apart = _margin(by_seed.var(ddof=1) / seeds, seeds), _margin(over_documents - residual / values.size, documents)
        margin = max(margin, math.hypot(*apart))  # a few seeds can agree by chance
    return Estimate(mean, margin, seeds)


def _margin(variance: float, count: int) -> float:
    return float(stdtrit(count - 1, 0.975)) * math.sqrt(max(variance, 0))
