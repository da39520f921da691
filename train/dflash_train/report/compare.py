"""Each variant's figures, and their differences from the baseline's on the same seeds and documents."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dflash_train.evaluation.intervals import Estimate, contributions, estimate
from dflash_train.evaluation.scores import DocumentScore
from dflash_train.report.gather import Study, VariantRecord

CHAIN, LOSS = "acceptance length", "loss"
_MOST_SOURCES = 20
Terms = Callable[[DocumentScore], tuple[float, float] | None]  # of a ratio, or None to leave the document out


@dataclass(frozen=True)
class Line:
    variant: VariantRecord
    value: Estimate | None
    difference: Estimate | None
    verdict: str


@dataclass(frozen=True)
class Table:
    measure: str
    source: str | None  # None is all
    lines: list[Line]


def tables(study: Study) -> list[Table]:
    """The first is acceptance length over all documents."""
    documents = next((run.documents for variant in study.variants for run in variant.runs if run.documents), [])

    def tree(budget: int) -> Terms:
        return lambda each: (each.tokens, each.tree_steps[budget])

    def within(source: str) -> Terms:
        return lambda each: (each.tokens, each.steps) if each.source == source else None

    found = [Table(CHAIN, None, _lines(study, lambda each: (each.tokens, each.steps)))]
    if not documents:
        return found
    found += [Table(f"{CHAIN}, tree of {size}", None, _lines(study, tree(size))) for size in documents[0].tree_steps]
    found.append(Table(LOSS, None, _lines(study, lambda each: (each.loss, sum(each.sampled)), is_loss=True)))
    sources, counts = np.unique([each.source for each in documents], return_counts=True)
    for source in sources[np.argsort(-counts, kind="stable")][:_MOST_SOURCES].tolist() if len(sources) > 1 else ():
        found.append(Table(CHAIN, source, _lines(study, within(source), named_as=documents)))
    return found


def _lines(
    study: Study, terms: Terms, *, is_loss: bool = False, named_as: list[DocumentScore] | None = None
) -> list[Line]:
    def by_seed(variant: VariantRecord) -> dict[int, np.ndarray]:
        found = {}
        for run in variant.runs:
            documents = run.documents or []
            if named_as and documents:  # stores with the same documents may have got them from other paths
                documents = [
                    a.model_copy(update={"source": b.source}) for a, b in zip(documents, named_as, strict=True)
                ]
            if pairs := list(filter(None, map(terms, documents))):
                found[run.seed] = contributions(*np.array(pairs, float).T[:, None])[0]
        return found

    baseline = next(each for each in study.variants if each.name == study.baseline)
    theirs, lines = by_seed(baseline), []
    for variant in study.variants:
        own = by_seed(variant)
        value = estimate(np.stack(list(own.values()))) if own else None
        paired = [own[seed] - theirs[seed] for seed in own if seed in theirs]
        if not own:
            lines.append(Line(variant, None, None, "no result"))
        elif variant is baseline or not paired:
            lines.append(Line(variant, value, None, "baseline" if variant is baseline else "no seed in common"))
        elif is_loss and (variant.drafter, _slots(variant)) != (baseline.drafter, _slots(baseline)):
            lines.append(Line(variant, value, None, "another block size or kind"))
        else:
            difference = estimate(np.stack(paired))
            lines.append(Line(variant, value, difference, _verdict(difference, is_loss)))
    return lines


def _slots(variant: VariantRecord) -> int:
    return next(len(run.documents[0].sampled) for run in variant.runs if run.documents)


def _verdict(difference: Estimate, lower_is_better: bool) -> str:
    if difference.margin is None or abs(difference.value) <= difference.margin:
        return "no clear difference"
    word = "better" if (difference.value < 0) == lower_is_better else "worse"
    return word if difference.seeds > 1 else f"{word} on one seed"
