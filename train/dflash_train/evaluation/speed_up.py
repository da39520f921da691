"""Predicts the served speed-up from replayed acceptance and an engine's measured costs.

Without a drafter, a share p of the time goes to prefill and the rest to one step a token. With one, a step costs c
plain steps and yields A tokens, the acceptance length:

    speed-up = 1 / (p + (1 - p) * c / A)

`bench` measures p for each concurrency, and c for some shapes and numbers of speculative tokens.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from dflash_train.evaluation.scores import DocumentScore, tokens_per
from dflash_train.formats.costs import Costs, Shape


def step_cost(costs: Costs, shape: Shape, speculative_tokens: int, concurrency: int) -> float:
    """Interpolate c over the number of tokens, and then over the drafter's weights."""
    by_weights: dict[int, dict[int, float]] = defaultdict(dict)
    for row in costs.results:
        if row.shape and row.speculative_tokens and row.concurrency == concurrency:
            by_weights[row.shape.weights_for(speculative_tokens)][row.speculative_tokens] = row.step_cost

    sizes = sorted(by_weights)
    by_size = []
    for size in sizes:
        counts, measured = zip(*sorted(by_weights[size].items()), strict=True)
        cost = np.interp(speculative_tokens, counts, measured)
        # Past the longest draft that was timed, each token costs what the earlier ones did on average.
        by_size.append(cost + max(cost - 1, 0) * max(speculative_tokens / counts[-1] - 1, 0))
    # Outside the shapes that were timed, a step's time follows the weights of the target and the drafter together.
    weights = shape.weights_for(speculative_tokens)
    nearest = np.clip(weights, sizes[0], sizes[-1])
    scale = (costs.target_weights + weights) / (costs.target_weights + nearest)
    return float(np.interp(nearest, sizes, by_size) * scale)


def needed_acceptance(speed_up: float, cost: float, prefill_share: float) -> float:
    """Solve the formula for A. It is infinite if prefill alone takes too long."""
    decoding_share = 1 / speed_up - prefill_share
    return (1 - prefill_share) * cost / decoding_share if decoding_share > 0 else np.inf


def tokens_and_time(
    documents: Sequence[DocumentScore], costs: Costs, shape: Shape, speculative_tokens: int, concurrency: int
) -> list[tuple[float, float]]:
    """Return each document's tokens and its time, in units of a plain token's. Their sums' ratio is the speed-up."""
    share = costs.prefill_share[concurrency]
    cost = step_cost(costs, shape, speculative_tokens, concurrency)
    return [
        (each.tokens, share * each.tokens + (1 - share) * cost * each.steps_by_draft_length[speculative_tokens])
        for each in documents
    ]


def predictions(documents: Sequence[DocumentScore], costs: Costs, shape: Shape) -> list[dict[str, Any]]:
    """Return a row for each load and each number of speculative tokens that all the documents were replayed with."""
    rows = []
    tokens = sum(each.tokens for each in documents)
    lengths = set.intersection(*(set(each.steps_by_draft_length) for each in documents))
    for concurrency in sorted(costs.prefill_share):
        for length in sorted(lengths):
            speed_up = tokens_per(documents, tokens_and_time(documents, costs, shape, length, concurrency), floor=0.0)
            rows.append(
                {
                    "speculative_tokens": length,
                    "concurrency": concurrency,
                    "acceptance_length": tokens / sum(each.steps_by_draft_length[length] for each in documents),
                    "step_cost": step_cost(costs, shape, length, concurrency),
                    "speed_up": speed_up.value,
                    "interval": speed_up.ratio_bounds,
                }
            )
    return rows


def best_prediction(rows: Sequence[dict[str, Any]], concurrency: int) -> dict[str, Any]:
    return max((row for row in rows if row["concurrency"] == concurrency), key=lambda row: row["speed_up"])


def assumptions(costs: Costs, shapes: Sequence[Shape], longest_draft: int) -> list[str]:
    """Say what the predictions for these shapes rest on, beyond what was measured."""
    timed = [row for row in costs.results if row.shape]
    found = [
        f"it is served as it was for `bench`: {costs.setup}",
        f"decoding is greedy, with prompts of about {costs.prompt_tokens:,} tokens and answers of "
        f"{costs.answer_tokens:,}",
    ]
    untimed = set(range(1, longest_draft + 1)) - {row.speculative_tokens for row in timed}
    if untimed:
        found.append(
            f"the costs of {', '.join(map(str, sorted(untimed)))} speculative tokens, which were not timed, are in "
            "line with those that were"
        )
    if set(shapes) - {row.shape for row in timed}:
        found.append("a drafter of a shape or kind that was not timed costs what its number of weights suggests")
    return found
