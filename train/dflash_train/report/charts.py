"""The geometry of the page's charts. The template turns it into SVG."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from dflash_train.evaluation.scores import by_position
from dflash_train.report.gather import Study, VariantRecord

WIDTH, HEIGHT = 440, 220  # of the area inside the axes
_MOST_POINTS = 200
Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    across: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    curves: list[Points]  # one for each variant, in pixels


def charts(study: Study) -> list[Chart]:
    logged = {
        "Validation acceptance length": "val_acceptance_length",
        "Validation loss": "val_loss",
        "Training loss, each by its own definition": "loss",
        "Noise level, each in its own scale": "noise",
    }
    wanted = [(title, "step", [_logged(each, key) for each in study.variants]) for title, key in logged.items()]
    wanted.append(("Share of steps that accept a position", "position", list(map(_positions, study.variants))))
    return [_chart(*each) for each in wanted if any(each[2])]


def _logged(variant: VariantRecord, key: str) -> Points:
    """The mean over the seeds that have got so far."""
    values = defaultdict(list)
    for line in (line for run in variant.runs for line in run.metrics):
        if isinstance(line.get(key), int | float) and math.isfinite(line[key]):
            values[line["step"]].append(line[key])
    points = [(step, fmean(values[step])) for step in sorted(values)]
    size = -(-len(points) // _MOST_POINTS) or 1
    groups = (points[first : first + size] for first in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _positions(variant: VariantRecord) -> Points:
    documents = [each for run in variant.runs for each in run.documents or ()]
    return [(n, share) for n, share in enumerate(by_position(documents) if documents else (), 1) if share is not None]


def _chart(title: str, across: str, curves: list[Points]) -> Chart:
    xs = _ticks([x for curve in curves for x, _ in curve], least_gap=1)
    ys = _ticks([y for curve in curves for _, y in curve], least_gap=1e-4)

    def x_of(x: float) -> float:
        return round(WIDTH * (x - xs[0]) / (xs[-1] - xs[0]), 1)

    def y_of(y: float) -> float:
        return round(HEIGHT * (ys[-1] - y) / (ys[-1] - ys[0]), 1)

    placed = [[(x_of(x), y_of(y)) for x, y in curve] for curve in curves]
    return Chart(title, across, [(x_of(x), f"{x:,.0f}") for x in xs], [(y_of(y), f"{y:,.6g}") for y in ys], placed)


def _ticks(values: list[float], least_gap: float) -> list[float]:
    """Round numbers that enclose the values."""
    rough = max((max(values) - min(values)) / 6, least_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first, last = math.floor(min(values) / gap), math.ceil(max(values) / gap)
    return [gap * number for number in range(first, max(last, first + 1) + 1)]
