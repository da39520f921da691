"""What replay found, document by document, so that runs can be compared later without a store."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from dflash_train.evaluation.intervals import contributions, estimate

SCORES_VERSION = 1
TOP_K = (1, 2, 4, 8, 16)


class DocumentScore(BaseModel):
    """The lists have an entry for each drafted slot."""

    source: str
    tokens: int
    steps: int
    tree_steps: dict[int, int]  # by budget
    reached: list[int]  # steps that have a token of the answer there
    accepted: list[int]
    loss: float  # summed over the sampled slots
    sampled: list[int]
    within_top: dict[int, list[int]]  # of those, by k


class Scores(BaseModel):
    format_version: int = SCORES_VERSION
    step: int | None = None  # of the run, for a validation
    documents: list[DocumentScore]


def summarise(documents: Sequence[DocumentScore]) -> dict[str, Any]:
    """docs/evaluation.md explains the keys."""
    tokens, steps = np.array([(each.tokens, each.steps) for each in documents]).T
    sampled, trees = [each.sampled for each in documents], []
    for budget in documents[0].tree_steps:
        own = np.array([each.tree_steps[budget] for each in documents])
        trees.append({"budget": budget} | _length(tokens, own))
    return _length(tokens, steps) | {
        "loss": sum(each.loss for each in documents) / int(np.sum(sampled)),
        "tokens": int(tokens.sum()),
        "documents": len(documents),
        "by_position": by_position(documents),
        "top_k_accuracy": {k: _shares([each.within_top[k] for each in documents], sampled) for k in TOP_K},
        "tree_acceptance_length": trees[-1]["acceptance_length"] if trees else None,
        "trees": trees,
    }


def by_position(documents: Sequence[DocumentScore]) -> list[float | None]:
    return _shares([each.accepted for each in documents], [each.reached for each in documents])


def ratio_interval(tokens: np.ndarray, steps: np.ndarray) -> tuple[float, float] | None:
    """Over whole documents, because the steps of one document are not independent."""
    return estimate(contributions(tokens[None], steps[None])).bounds


def _length(tokens: np.ndarray, steps: np.ndarray) -> dict[str, Any]:
    return {
        "acceptance_length": float(tokens.sum() / steps.sum()),
        "interval": ratio_interval(tokens, steps),
        "steps": int(steps.sum()),
    }


def _shares(parts: list[list[int]], wholes: list[list[int]]) -> list[float | None]:
    return [float(a / b) if b else None for a, b in zip(np.sum(parts, 0), np.sum(wholes, 0), strict=True)]
