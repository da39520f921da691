"""95% confidence intervals that treat both the seeds and the conversations as samples.

An acceptance length is a ratio of sums. It is first rewritten as the mean of one number for each seed and conversation,
since the documents of a conversation are not independent. A two-way analysis of variance then gives a Student margin
for the seeds and one for the conversations, and the two add as squares. Satterthwaite's pooled degrees of freedom would
give narrower intervals, but those cover only 92% when three seeds differ much.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    """A value, and the margin of error on each side of it."""

    value: float
    margin: float | None  # None for a single conversation
    seeds: int  # with one seed, the margin covers only the choice of conversations
    floor: float = -math.inf  # the lowest value that is possible

    @property
    def bounds(self) -> tuple[float, float] | None:
        if self.margin is None:
            return None
        return max(self.floor, self.value - self.margin), self.value + self.margin

    @property
    def ratio_bounds(self) -> tuple[float, float] | None:
        """The same interval for the value's logarithm, which keeps a ratio's lower bound above 0."""
        if self.margin is None:
            return None
        factor = math.exp(self.margin / self.value)
        return self.value / factor, self.value * factor


def contributions(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return the jackknife's pseudo-values of each seed's ratio of sums. All arrays are `[seeds, conversations]`.

    The mean of a seed's contributions is its ratio, and that mean varies as the ratio does. The delta method would give
    the same for conversations of one size, but too narrow an interval where a few are much larger than the rest.
    """
    totals = denominators.sum(1, keepdims=True)
    ratios = numerators.sum(1, keepdims=True) / totals
    count = numerators.shape[1]
    if count == 1:
        return ratios
    influence = (count - 1) * (numerators - ratios * denominators) / (totals - denominators)
    return ratios + influence - influence.mean(1, keepdims=True)


def estimate(values: np.ndarray, floor: float = -math.inf, sizes: np.ndarray | None = None) -> Estimate:
    """The mean of `values: [seeds, conversations]`, which are contributions or paired differences of them.

    sizes: `[conversations]`, their tokens. The degrees of freedom then follow Kish's effective sample size. Without
    that, the interval covers only 90% for 8 conversations of log-normal sizes.
    """
    seeds, conversations = values.shape
    mean = float(values.mean())
    if conversations == 1:
        return Estimate(mean, None, seeds, floor)

    samples = conversations if sizes is None else max(2, sizes.sum() ** 2 / np.square(sizes).sum())
    by_conversation = values.mean(0)
    conversation_variance = by_conversation.var(ddof=1) / conversations
    conversations_alone = _margin(conversation_variance, samples)
    if seeds == 1:
        return Estimate(mean, conversations_alone, seeds, floor)

    by_seed = values.mean(1)
    seed_variance = by_seed.var(ddof=1) / seeds
    # Both variances include what neither the seed nor the conversation explains. It must count only once.
    residuals = values - by_seed[:, None] - by_conversation + mean
    residual_variance = np.square(residuals).sum() / (seeds - 1) / (conversations - 1) / values.size
    seed_margin = _margin(seed_variance, seeds)
    conversation_margin = _margin(conversation_variance - residual_variance, samples)
    together = math.hypot(seed_margin, conversation_margin)
    # A few seeds can agree by chance, which must not make the interval narrower than the conversations alone do.
    return Estimate(mean, max(conversations_alone, together), seeds, floor)


def _margin(variance: float, count: float) -> float:
    """Student's 95% margin for a mean of `count` samples. variance: that of the mean."""
    return float(stdtrit(count - 1, 0.975)) * math.sqrt(max(variance, 0))
