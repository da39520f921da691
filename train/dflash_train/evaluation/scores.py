"""What replay found for each document, and its summary.

Runs and sweeps save these records, so that a report can compare them later without a store.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, model_validator

from dflash_shared.store.sources import stem
from dflash_train.evaluation.intervals import contributions, estimate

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
    # An earlier release's scores have neither of these.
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


def summarise(documents: Sequence[DocumentScore]) -> dict[str, Any]:
    """The figures that `dflash-train eval --json` prints. The manual explains the keys."""
    tokens = np.array([document.tokens for document in documents])
    steps = np.array([document.steps for document in documents])
    sampled = [document.sampled for document in documents]

    trees = []
    for budget in documents[0].tree_steps:
        tree_steps = np.array([document.tree_steps[budget] for document in documents])
        trees.append({"budget": budget} | _acceptance(tokens, tree_steps))

    top_k_accuracy = {}
    for k in TOP_K:
        hits = [document.within_top[k] for document in documents]
        top_k_accuracy[k] = _shares_by_slot(hits, sampled)

    return _acceptance(tokens, steps) | {
        "loss": sum(document.loss for document in documents) / int(np.sum(sampled)),
        "tokens": int(tokens.sum()),
        "documents": len(documents),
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


def ratio_interval(tokens: np.ndarray, steps: np.ndarray) -> tuple[float, float] | None:
    """The acceptance length's 95% interval. Documents are the samples, since one's steps are not independent."""
    return estimate(contributions(tokens[None], steps[None])).bounds


def _by_source(documents: Sequence[DocumentScore]) -> dict[str, dict[str, Any]]:
    counts = defaultdict(list)
    for document in documents:
        counts[document.source_name or stem(document.source)].append((document.tokens, document.steps))
    return {name: _of_some(own) for name, own in counts.items()}


def _by_context_length(documents: Sequence[DocumentScore]) -> list[dict[str, Any]]:
    counts = defaultdict(list)
    for document in documents:
        for up_to, own in document.by_context.items():
            counts[up_to].append(own)
    return [{"up_to": up_to} | _of_some(counts[up_to]) for up_to in sorted(counts)]


def _of_some(counts: list[tuple[int, int]]) -> dict[str, Any]:
    """counts: the tokens and steps of each document that has any of the kind."""
    tokens, steps = np.array(counts).T
    length = float(tokens.sum() / steps.sum())
    return {"acceptance_length": length, "interval": ratio_interval(tokens, steps), "documents": len(counts)}


def _acceptance(tokens: np.ndarray, steps: np.ndarray) -> dict[str, Any]:
    return {
        "acceptance_length": float(tokens.sum() / steps.sum()),
        "interval": ratio_interval(tokens, steps),
        "steps": int(steps.sum()),
    }


def _shares_by_slot(hits: list[list[int]], tries: list[list[int]]) -> list[float | None]:
    """Both are `[documents][slots]`. A slot that was never tried gets None."""
    totals = zip(np.sum(hits, 0), np.sum(tries, 0), strict=True)
    return [float(hit / tried) if tried else None for hit, tried in totals]
