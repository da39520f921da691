"""The curves on the report's page, as pixel positions. `page.jinja` turns them into SVG."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from dflash_train.data.noise import noise_level, noise_ramp_steps
from dflash_train.evaluation.scores import by_position
from dflash_train.report.compare import Table
from dflash_train.report.gather import RunRecord, Study, VariantRecord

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
    variants = study.variants
    speed_ups = [_speed_up_curve(variant, tables) for variant in variants]
    plots = [("Predicted speed-up, at the best number of speculative tokens", "concurrency", speed_ups)]
    for metric, title in _TITLE_BY_METRIC.items():
        plots.append((title, "step", [_metric_curve(_drawn_runs(variant, study), metric) for variant in variants]))
    noise = [_noise_curve(_drawn_runs(variant, study)) for variant in variants]
    plots.append(("Noise level, each in its own scale", "step", noise))
    positions = [_position_curve(variant) for variant in variants]
    plots.append(("Share of steps that accept a position", "position", positions))
    return [_chart(title, x_label, curves) for title, x_label, curves in plots if any(curves)]


def _drawn_runs(variant: VariantRecord, study: Study) -> list[RunRecord]:
    """In a comparison the runs that diverged are left out, since their losses would flatten every other curve."""
    if len(study.variants) == 1:
        return variant.runs
    return [run for run in variant.runs if not run.has_diverged]


def _metric_curve(runs: list[RunRecord], metric: str) -> Points:
    """A metric at each step, as the mean over the seeds that have got so far."""
    values_by_step = defaultdict(list)
    for run in runs:
        for line in run.metrics:
            value = line.get(metric)
            if isinstance(value, int | float) and math.isfinite(value):
                values_by_step[line["step"]].append(value)
    return _averaged_down([(step, fmean(values_by_step[step])) for step in sorted(values_by_step)])


def _averaged_down(points: Points) -> Points:
    """Replace neighbours by their mean, so that a long run keeps the page small."""
    group_size = max(1, math.ceil(len(points) / _MOST_POINTS))
    averaged = []
    for first in range(0, len(points), group_size):
        xs, ys = zip(*points[first : first + group_size], strict=True)
        averaged.append((fmean(xs), fmean(ys)))
    return averaged


def _noise_curve(runs: list[RunRecord]) -> Points:
    """The whole schedule of the first run that has begun. Logged steps alone could miss the ramp and its peak."""
    settings = next(filter(None, (run.read_settings() for run in runs)), None)
    if settings is None:
        return []
    first = settings.continuation.step + 1
    peak = max(first, noise_ramp_steps(settings) + 1)
    evenly_spread = range(first, settings.steps, max(1, (settings.steps - first) // _MOST_POINTS))
    return [(step, noise_level(step, settings)) for step in sorted({*evenly_spread, peak, settings.steps})]


def _speed_up_curve(variant: VariantRecord, tables: list[Table]) -> Points:
    return [
        (table.concurrency, line.value.value)
        for table in tables
        for line in table.lines
        if table.concurrency and line.variant is variant and line.value
    ]


def _position_curve(variant: VariantRecord) -> Points:
    """The share of steps that accept each drafted position, over the documents of all seeds."""
    documents = variant.documents
    if not documents:
        return []
    return [(position, share) for position, share in enumerate(by_position(documents), 1) if share is not None]


def _chart(title: str, x_label: str, curves: list[Points]) -> Chart:
    """Choose axes that hold all the curves, and turn values into pixels."""
    points = [point for curve in curves for point in curve]
    x_ticks = _ticks([x for x, _ in points], least_gap=1)
    y_ticks = _ticks([y for _, y in points], least_gap=1e-4)

    def x_pixel(x: float) -> float:
        return round(WIDTH * (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]), 1)

    def y_pixel(y: float) -> float:
        return round(HEIGHT * (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]), 1)  # SVG counts downwards

    def in_pixels(curve: Points) -> Points:
        return [(x_pixel(x), y_pixel(y)) for x, y in curve]

    return Chart(
        title=title,
        x_label=x_label,
        x_ticks=[(x_pixel(x), f"{x:,.0f}") for x in x_ticks],
        y_ticks=[(y_pixel(y), f"{y:,.6g}") for y in y_ticks],
        curves=[in_pixels(curve) for curve in curves],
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
