"""What replay found for each document, and its summary.

Runs and sweeps save these records, so that a report can compare them later without a store.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field, model_validator

from dflash_shared.store.sources import stem
from dflash_train.evaluation.intervals import Estimate, contributions, estimate

SCORES_VERSION = 1
TOP_K = (1, 2, 4, 8, 16)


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
    # An earlier release's scores have none of these.
    conversation: int | None = None
    trained_on: bool | None = None
    source_name: str | None = None
    by_context: dict[int, tuple[int, int]] = {}  # tokens and steps, by the power of two that their context is within
    # With `--costs`: the steps that it takes with each smaller number of speculative tokens.
    shorter_steps: dict[int, int] = Field(default={}, exclude_if=lambda steps: not steps)

    @property
    def steps_by_draft_length(self) -> dict[int, int]:
        return self.shorter_steps | {len(self.reached): self.steps}


class Scores(BaseModel):
    """A file of scores."""

    format_version: int = SCORES_VERSION
    step: int | None = None  # for a validation, the step of the run at which it was made
    documents: list[DocumentScore]
    diverged: str | None = None  # why there are no documents, if the drafter was not finite

    @model_validator(mode="before")
    @classmethod
    def _without_scores_of_nan(cls, values: Any) -> Any:
        """Earlier releases scored a drafter whose outputs were NaN. Only a loss of null shows that."""
        losses = [document["loss"] for document in values["documents"] if isinstance(document, dict)]
        if None in losses:
            return values | {"documents": [], "diverged": "the drafter's outputs are not finite; lower --lr"}
        return values


def by_conversation(documents: Sequence[DocumentScore], terms: ArrayLike) -> np.ndarray:
    """Sum `terms: [documents, columns]` into `[columns, conversations]`, in the order of their first appearance."""
    numbers: dict[int, int] = {}
    keys = [-1 - n if each.conversation is None else each.conversation for n, each in enumerate(documents)]
    groups = [numbers.setdefault(key, len(numbers)) for key in keys]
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
    terms = [(document.tokens, document.steps) for document in documents]
    sampled = [document.sampled for document in documents]

    trees = []
    for budget in documents[0].tree_steps:
        tree_terms = [(document.tokens, document.tree_steps[budget]) for document in documents]
        trees.append({"budget": budget} | _acceptance(documents, tree_terms))

    top_k_accuracy = {}
    for k in TOP_K:
        hits = [document.within_top[k] for document in documents]
        top_k_accuracy[k] = _shares_by_slot(hits, sampled)

    return _acceptance(documents, terms) | {
        "loss": sum(document.loss for document in documents) / int(np.sum(sampled)),
        "tokens": sum(document.tokens for document in documents),
        "by_position": by_position(documents),
        "top_k_accuracy": top_k_accuracy,
        "tree_acceptance_length": trees[-1]["acceptance_length"] if trees else None,
        "trees": trees,
        "by_source": _by_source(documents),
        "by_context_length": _by_context_length(documents),
    }


def by_position(documents: Sequence[DocumentScore]) -> list[float | None]:
    """For each drafted slot, the share of steps that accepted it."""
    accepted = [document.accepted for document in documents]
    reached = [document.reached for document in documents]
    return _shares_by_slot(accepted, reached)


def _by_source(documents: Sequence[DocumentScore]) -> dict[str, dict[str, Any]]:
    groups = defaultdict(list)
    for document in documents:
        groups[document.source_name or stem(document.source)].append(document)
    return {name: _acceptance(own, [(each.tokens, each.steps) for each in own]) for name, own in groups.items()}


def _by_context_length(documents: Sequence[DocumentScore]) -> list[dict[str, Any]]:
    groups = []
    for up_to in sorted({up_to for document in documents for up_to in document.by_context}):
        own = [document for document in documents if up_to in document.by_context]
        groups.append({"up_to": up_to} | _acceptance(own, [document.by_context[up_to] for document in own]))
    return groups


def _acceptance(documents: Sequence[DocumentScore], terms: list[tuple[int, int]]) -> dict[str, Any]:
    """terms: each document's tokens and steps."""
    tokens, steps = np.sum(terms, 0).tolist()
    return {
        "acceptance_length": tokens / steps,
        "interval": tokens_per(documents, terms, floor=1.0).bounds,
        "steps": steps,
        "documents": len(documents),
        "conversations": by_conversation(documents, terms).shape[1],
    }


def _shares_by_slot(hits: list[list[int]], tries: list[list[int]]) -> list[float | None]:
    """Both are `[documents][slots]`. A slot that was never tried gets None."""
    totals = zip(np.sum(hits, 0), np.sum(tries, 0), strict=True)
    return [float(hit / tried) if tried else None for hit, tried in totals]
