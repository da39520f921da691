"""The report's tables: each variant's figure, and its difference from the baseline's.

Differences are paired: they compare the same seed on the same conversation, which makes their intervals much narrower
than those of the figures themselves.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from operator import itemgetter

import numpy as np

from dflash_shared.store.sources import MOST_SOURCES_SHOWN
from dflash_train.evaluation.scores import DocumentScore, Estimate, by_conversation, contributions, estimate
from dflash_train.evaluation.speed_up import Costs, predictions, tokens_and_time
from dflash_train.report.gather import Study, VariantRecord

ACCEPTANCE = "acceptance length"

# Every figure is a ratio of two sums. A measure gives one document's numerator and denominator.
Measure = Callable[[DocumentScore], tuple[float, float]]


@dataclass(frozen=True)
class Line:
    """One variant in one table."""

    variant: VariantRecord
    value: Estimate | None
    difference: Estimate | None  # from the baseline
    verdict: str
    speculative_tokens: int | None = None  # in a table of speed-ups, the variant's best number

    @property
    def seeds(self) -> int:
        """How many seeds have a result."""
        return self.value.seeds if self.value else 0


@dataclass(frozen=True)
class Table:
    measure: str
    source: str | None  # a file, or the name of a source that is not one file; None for all documents
    lines: list[Line]
    source_name: str | None = None  # if its documents are all those of one source
    concurrency: int | None = None  # of a table of speed-ups


def tables(study: Study) -> list[Table]:
    """The speed-ups if there are costs, then acceptance length, that with each tree, the loss, and the sources."""

    def lines(measure: Measure, is_chosen: Sequence[bool] = ()) -> list[Line]:
        measures = {variant.name: measure for variant in study.variants}
        return _compared(study, measures, floor=0 if measure is _loss else 1, is_chosen=is_chosen)

    costs = study.costs
    found = [_speed_up_table(study, costs, concurrency) for concurrency in sorted(costs.prefill_share)] if costs else []
    found.append(Table(ACCEPTANCE, None, lines(_acceptance)))
    # All runs of a study are scored on the same documents.
    documents = next((run.documents for variant in study.variants for run in variant.runs if run.documents), [])
    if not documents:
        return found
    for budget in documents[0].tree_steps:
        found.append(Table(f"{ACCEPTANCE}, tree of {budget}", None, lines(partial(_acceptance, tree=budget))))
    found.append(Table("loss", None, lines(_loss)))

    # Documents are chosen by place: stores with the same documents may have got them from other paths.
    files = _largest_groups([document.source for document in documents])
    names = _largest_groups([document.source_name for document in documents])
    for is_chosen, label in (names | files).items():
        found.append(Table(ACCEPTANCE, label, lines(_acceptance, is_chosen), names.get(is_chosen)))
    return found


def _speed_up_table(study: Study, costs: Costs, concurrency: int) -> Table:
    """Rank the variants by predicted speed-up, each at its best number of speculative tokens."""
    tokens = {}
    measures: dict[str, Measure] = {}
    share = costs.prefill_share[concurrency]
    for variant in study.variants:
        if variant.shape:
            best = max(predictions(variant.documents, costs, variant.shape, concurrency), key=itemgetter("speed_up"))
            tokens[variant.name] = best["speculative_tokens"]
            measures[variant.name] = partial(tokens_and_time, best["speculative_tokens"], best["step_cost"], share)
    lines = [replace(line, speculative_tokens=tokens.get(line.variant.name)) for line in _compared(study, measures, 0)]
    lines.sort(key=lambda line: -line.value.value if line.value else 0)
    return Table(f"predicted speed-up at concurrency {concurrency}", None, lines, concurrency=concurrency)


def _acceptance(document: DocumentScore, tree: int = 0) -> tuple[float, float]:
    return document.tokens, document.tree_steps[tree] if tree else document.steps


def _loss(document: DocumentScore) -> tuple[float, float]:
    return document.loss, sum(document.sampled)


def _largest_groups(labels: list[str]) -> dict[tuple[bool, ...], str]:
    """The commonest labels, by which documents have them. A lone one would only repeat the first table."""
    distinct, counts = np.unique(labels, return_counts=True)
    if len(distinct) == 1:
        return {}
    largest_first = distinct[np.argsort(-counts, kind="stable")][:MOST_SOURCES_SHOWN].tolist()
    return {tuple(label == chosen for label in labels): chosen for chosen in largest_first}


def _compared(study: Study, measures: dict[str, Measure], floor: float, is_chosen: Sequence[bool] = ()) -> list[Line]:
    """measures: by variant. floor: the lowest value that they can have. is_chosen: by document; by default all."""
    values: dict[str, dict[int, np.ndarray]] = {}  # by variant and seed, one number for each conversation
    sizes = None  # the same for all runs
    for variant in study.variants:
        values[variant.name] = {}
        for run in variant.runs:
            if run.documents and variant.name in measures:
                documents = list(compress(run.documents, is_chosen)) if is_chosen else run.documents
                numerators, denominators = by_conversation(documents, list(map(measures[variant.name], documents)))
                values[variant.name][run.seed] = contributions(numerators[None], denominators[None])[0]
                sizes, _ = by_conversation(documents, list(map(_acceptance, documents)))

    baseline = {variant.name: variant for variant in study.variants}[study.baseline]
    baselines = values[baseline.name]
    is_loss = _loss in measures.values()

    def line(variant: VariantRecord) -> Line:
        own = values[variant.name]
        if not own:
            return Line(variant, None, None, "failed" if variant.failures else "no result")
        value = estimate(np.stack(list(own.values())), floor, sizes)
        leak = f"trained on {variant.trained_on:,} evaluated documents" if variant.trained_on else ""
        if variant is baseline:
            return Line(variant, value, None, f"baseline, {leak}" if leak else "baseline")

        paired = [own[seed] - baselines[seed] for seed in own if seed in baselines]
        if not paired:
            return Line(variant, value, None, "the baseline failed" if baseline.failures else "no seed in common")
        # Later slots are harder, and some kinds of drafter are told more, so losses compare only where these agree.
        if is_loss and len({(each.drafter, len(each.documents[0].sampled)) for each in (variant, baseline)}) > 1:
            return Line(variant, value, None, "another block size or kind")
        difference = estimate(np.stack(paired), sizes=sizes)
        if leak or baseline.trained_on:
            return Line(variant, value, difference, leak or "the baseline was trained on evaluated documents")
        if difference.margin is None or abs(difference.value) <= difference.margin:
            return Line(variant, value, difference, "no clear difference")
        word = "better" if (difference.value < 0) == is_loss else "worse"
        return Line(variant, value, difference, f"{word} on one seed" if difference.seeds == 1 else word)

    return [line(variant) for variant in study.variants]
