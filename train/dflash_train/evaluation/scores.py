"""Each replayed document's scores, and their summary with 95% confidence intervals over seeds and conversations.

Runs and sweeps save the scores, so that a report can compare them later without a store.

An acceptance length is a ratio of sums. It is first rewritten as the mean of one number for each seed and conversation,
since the documents of a conversation are not independent. A two-way analysis of variance then gives a Student margin
for the seeds and one for the conversations, and the two add as squares. Satterthwaite's pooled degrees of freedom would
give narrower intervals, but those cover only 92% when three seeds differ much.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field
from scipy.special import stdtrit

TOP_K = (1, 2, 4, 8, 16)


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


class DocumentScore(BaseModel):
    """The replay of one document's answers. Each list has an entry for each drafted slot."""

    source: str  # the file that the document came from
    tokens: int  # that were decoded
    steps: int  # passes of the target that it took; tokens / steps is the acceptance length
    tree_steps: dict[int, int]  # the same with a tree, for each budget
    reached: list[int]  # steps in which the answer had a token for that slot
    accepted: list[int]  # steps in which that slot's token was accepted
    loss: float  # cross-entropy, summed over the sampled slots
    sampled: list[int]  # how often that slot was sampled for the loss
    within_top: dict[int, list[int]]  # for each k, how many of those had their label among the drafter's top k
    conversation: int  # documents of one conversation are not independent samples
    trained_on: bool | None = None  # None if that is not known
    source_name: str
    by_context: dict[int, tuple[int, int]] = {}  # tokens and steps, by the power of two that their context is within
    # With `--costs`: the steps that it takes with each smaller number of speculative tokens.
    shorter_steps: dict[int, int] = Field(default={}, exclude_if=lambda steps: not steps)

    @property
    def steps_by_draft_length(self) -> dict[int, int]:
        return self.shorter_steps | {len(self.reached): self.steps}


class Scores(BaseModel):
    format_version: int = 1
    step: int | None = None  # for a validation, the step of the run at which it was made
    documents: list[DocumentScore]
    diverged: str | None = None  # why there are no documents, if the drafter was not finite


def by_conversation(documents: Sequence[DocumentScore], terms: ArrayLike) -> np.ndarray:
    """Sum `terms: [documents, columns]` into `[columns, conversations]`, in the order of their first appearance."""
    numbers: dict[int, int] = {}
    groups = [numbers.setdefault(document.conversation, len(numbers)) for document in documents]
    return np.stack([np.bincount(groups, column) for column in np.asarray(terms, float).T])


def tokens_per(documents: Sequence[DocumentScore], terms: ArrayLike, floor: float) -> Estimate:
    """Estimate the tokens for each step or unit of time. terms: `[documents, 2]`, the tokens and the other."""
    tokens, other = by_conversation(documents, terms)
    return estimate(contributions(tokens[None], other[None]), floor, sizes=tokens)


def count_trained_on(marks: Sequence[bool | None]) -> int | None:
    """Return how many documents the drafter was trained on, or None if its files do not tell."""
    return marks.count(True) or (None if None in marks else 0)


def summarise(documents: Sequence[DocumentScore]) -> dict[str, Any]:
    """The figures that `dflash-train eval --json` prints. The manual explains the keys."""
    trees = []
    for budget in documents[0].tree_steps:
        terms = [(document.tokens, document.tree_steps[budget]) for document in documents]
        trees.append({"budget": budget} | _acceptance(documents, terms))

    sources = defaultdict(list)
    for document in documents:
        sources[document.source_name].append(document)

    by_context_length = []
    for up_to in sorted({up_to for document in documents for up_to in document.by_context}):
        own = [document for document in documents if up_to in document.by_context]
        by_context_length.append({"up_to": up_to} | _acceptance(own, [each.by_context[up_to] for each in own]))

    sampled = [document.sampled for document in documents]
    return _acceptance(documents) | {
        "loss": sum(document.loss for document in documents) / int(np.sum(sampled)),
        "tokens": sum(document.tokens for document in documents),
        "by_position": by_position(documents),
        "top_k_accuracy": {k: _shares_by_slot([each.within_top[k] for each in documents], sampled) for k in TOP_K},
        "tree_acceptance_length": trees[-1]["acceptance_length"] if trees else None,
        "trees": trees,
        "by_source": {name: _acceptance(own) for name, own in sources.items()},
        "by_context_length": by_context_length,
    }


def _acceptance(documents: Sequence[DocumentScore], terms: Sequence[tuple[int, int]] = ()) -> dict[str, Any]:
    """terms: each document's tokens and steps, by default all that it has."""
    terms = terms or [(document.tokens, document.steps) for document in documents]
    tokens, steps = np.sum(terms, 0).tolist()
    return {
        "acceptance_length": tokens / steps,
        "interval": tokens_per(documents, terms, floor=1.0).bounds,
        "steps": steps,
        "documents": len(documents),
        "conversations": len({document.conversation for document in documents}),
    }


def by_position(documents: Sequence[DocumentScore]) -> list[float | None]:
    """For each drafted slot, the share of steps that accepted it."""
    return _shares_by_slot([each.accepted for each in documents], [each.reached for each in documents])


def _shares_by_slot(hits: list[list[int]], tries: list[list[int]]) -> list[float | None]:
    """Both are `[documents][slots]`. A slot that was never tried gets None."""
    totals = zip(np.sum(hits, 0), np.sum(tries, 0), strict=True)
    return [float(hit / tried) if tried else None for hit, tried in totals]
