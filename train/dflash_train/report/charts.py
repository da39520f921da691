"""The curves on the report's page, as pixel positions. `page.jinja` turns them into SVG."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from dflash_train.data.noise import noise_level, noise_ramp_steps
from dflash_train.evaluation.scores import by_position
from dflash_train.report.compare import Table
from dflash_train.report.gather import RunRecord, Study
from dflash_train.settings import ResolvedSettings

# Of the area inside the axes, in pixels.
WIDTH = 440
HEIGHT = 220
_MOST_POINTS = 200  # in a curve; a longer one is averaged down
_MOST_GAPS = 6  # between an axis's ticks, roughly
_FINEST_GAP = 1e-5  # as a share of the largest value, so that rounding cannot merge the ticks of a huge loss
_TITLE_BY_METRIC = {
    "val_acceptance_length": "Validation acceptance length",
    "val_loss": "Validation loss",
    "loss": "Training loss, each by its own definition",
}

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]  # each one's pixel and text
    y_ticks: list[tuple[float, str]]
    curves: list[Points]  # one for each variant, in pixels


def charts(study: Study, tables: list[Table]) -> list[Chart]:
    """Every chart for which some variant has a point."""
    curves: dict[tuple[str, str], list[Points]] = defaultdict(list)  # by title and x label, one for each variant
    for variant in study.variants:
        lines = [(table.concurrency, line) for table in tables for line in table.lines if line.variant is variant]
        speed_ups: Points = [(x, line.value.value) for x, line in lines if x and line.value]
        curves["Predicted speed-up, at the best number of speculative tokens", "concurrency"].append(speed_ups)

        # In a comparison the runs that diverged are left out, since their losses would flatten every other curve.
        runs = [run for run in variant.runs if len(study.variants) == 1 or not (run.scores and run.scores.diverged)]
        for metric, title in _TITLE_BY_METRIC.items():
            curves[title, "step"].append(_metric_curve(runs, metric))
        curves["Noise level, each in its own scale", "step"].append(_noise_curve(runs))

        shares = by_position(variant.documents) if variant.documents else []
        positions: Points = [(position, share) for position, share in enumerate(shares, 1) if share is not None]
        curves["Share of steps that accept a position", "position"].append(positions)
    return [_chart(title, x_label, own) for (title, x_label), own in curves.items() if any(own)]


def _metric_curve(runs: list[RunRecord], metric: str) -> Points:
    """A metric at each step, as the mean over the seeds that have got so far."""
    values_by_step = defaultdict(list)
    for run in runs:
        for line in run.metrics:
            value = line.get(metric)
            if isinstance(value, int | float) and math.isfinite(value):
                values_by_step[line["step"]].append(value)

    # Neighbouring steps are averaged, so that a long run keeps the page small.
    steps = sorted(values_by_step)
    size = max(1, math.ceil(len(steps) / _MOST_POINTS))
    groups = [steps[first : first + size] for first in range(0, len(steps), size)]
    return [(fmean(group), fmean(fmean(values_by_step[step]) for step in group)) for group in groups]


def _noise_curve(runs: list[RunRecord]) -> Points:
    """The full schedule of the first run that has begun. Logged steps alone could miss the ramp and its peak."""
    info = next((run.info for run in runs if run.metrics and run.info), None)
    if info is None:
        return []
    unrecorded = {"store": "", "out": "", "continuation": info.continuation}
    settings = ResolvedSettings.model_validate(info.settings | unrecorded)
    first = settings.continuation.step + 1
    peak = max(first, noise_ramp_steps(settings) + 1)
    evenly_spread = range(first, settings.steps, max(1, (settings.steps - first) // _MOST_POINTS))
    return [(step, noise_level(step, settings)) for step in sorted({*evenly_spread, peak, settings.steps})]


def _chart(title: str, x_label: str, curves: list[Points]) -> Chart:
    """Choose axes that hold all the curves, and turn values into pixels."""
    points = [point for curve in curves for point in curve]
    x_ticks = _ticks([x for x, _ in points], least_gap=1)
    y_ticks = _ticks([y for _, y in points], least_gap=1e-4)

    def x_pixel(x: float) -> float:
        return round(WIDTH * (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def y_pixel(y: float) -> float:
        return round(HEIGHT * (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]), 1)  # SVG counts downwards

    return Chart(
        title=title,
        x_label=x_label,
        x_ticks=[(x_pixel(x), f"{x:,.0f}") for x in x_ticks],
        y_ticks=[(y_pixel(y), f"{y:,.6g}") for y in y_ticks],
        curves=[[(x_pixel(x), y_pixel(y)) for x, y in curve] for curve in curves],
    )


def _ticks(values: list[float], least_gap: float) -> list[float]:
    """At least two round numbers that enclose the values. They are 1, 2 or 5 times a power of ten apart."""
    least_gap = max(least_gap, _FINEST_GAP * max(map(abs, values)))
    rough_gap = max((max(values) - min(values)) / _MOST_GAPS, least_gap)
    power = 10 ** math.floor(math.log10(rough_gap))
    round_gaps = [power * factor for factor in (1, 2, 5, 10)]
    gap = min(gap for gap in round_gaps if gap >= rough_gap)
    first = math.floor(min(values) / gap)
    last = max(math.ceil(max(values) / gap), first + 1)
    return [gap * number for number in range(first, last + 1)]
