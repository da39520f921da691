"""95% intervals that treat both the seeds and the documents as samples.

An acceptance length is a ratio of sums. It is first rewritten as the mean of one number for each seed and document.
A two-way analysis of variance then gives a Student margin for the seeds and one for the documents, and the two add as
squares. Satterthwaite's pooled degrees of freedom would give narrower intervals, but those cover only 92% when three
seeds differ much.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    """A value, and half the width of its interval."""

    value: float
    margin: float | None  # None for a single document
    seeds: int  # with one seed, the margin covers only the choice of documents

    @property
    def bounds(self) -> tuple[float, float] | None:
        if self.margin is None:
            return None
        return self.value - self.margin, self.value + self.margin

    @property
    def ratio_bounds(self) -> tuple[float, float] | None:
        """The same interval for the value's logarithm, which keeps a ratio's lower bound above 0."""
        if self.margin is None:
            return None
        factor = math.exp(self.margin / self.value)
        return self.value / factor, self.value * factor


def contributions(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Linearise each seed's ratio of sums (the delta method). All three arrays are `[seeds, documents]`.

    The mean of a seed's contributions is its ratio, and that mean varies as the ratio does.
    """
    ratios = numerators.sum(1, keepdims=True) / denominators.sum(1, keepdims=True)
    return ratios + (numerators - ratios * denominators) / denominators.mean(1, keepdims=True)


def estimate(values: np.ndarray) -> Estimate:
    """The mean of `values: [seeds, documents]`, which are contributions or paired differences of them."""
    seeds, documents = values.shape
    mean = float(values.mean())
    if documents == 1:
        return Estimate(mean, None, seeds)

    by_document = values.mean(0)
    document_variance = by_document.var(ddof=1) / documents
    documents_alone = _margin(document_variance, documents)
    if seeds == 1:
        return Estimate(mean, documents_alone, seeds)

    by_seed = values.mean(1)
    seed_variance = by_seed.var(ddof=1) / seeds
    # Both variances include what neither the seed nor the document explains. It must count once, so one gives it up.
    residuals = values - by_seed[:, None] - by_document + mean
    residual_variance = np.square(residuals).sum() / (seeds - 1) / (documents - 1) / values.size
    seed_margin = _margin(seed_variance, seeds)
    document_margin = _margin(document_variance - residual_variance, documents)
    together = math.hypot(seed_margin, document_margin)
    # A few seeds can agree by chance, which must not make the interval narrower than the documents alone do.
    return Estimate(mean, max(documents_alone, together), seeds)


def _margin(variance: float, count: int) -> float:
    """Student's 95% margin for a mean of `count` samples. variance: that of the mean."""
    return float(stdtrit(count - 1, 0.975)) * math.sqrt(max(variance, 0))
