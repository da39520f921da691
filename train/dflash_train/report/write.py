"""`dflash-train report`: writes the same figures as terminal tables or JSON, report.csv and report.html.

The page's curves are worked out here as pixel positions, which `page.jinja` turns into SVG.
"""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from statistics import fmean
from typing import Any, NamedTuple

import jinja2

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.storage.sealed import to_json
from dflash_shared.store.reader import manifest_files
from dflash_shared.terminal import aligned, note, printable
from dflash_train.evaluation.scores import Estimate, by_position
from dflash_train.evaluation.speed_up import assumptions, read_costs
from dflash_train.report import compare
from dflash_train.report.compare import Line, Table
from dflash_train.report.gather import RunRecord, Study, gather, replayed_study
from dflash_train.run.folder import run_at
from dflash_train.settings import CompareSettings
from dflash_train.sweep.folder import read_info

_FORMULA = re.compile(r"\s*[=+@-]")
WIDTH, HEIGHT = 440, 220  # of the area inside a chart's axes, in pixels
_MOST_POINTS = 200  # in a curve; a longer one is averaged down
_TITLE_BY_METRIC = {
    "val_acceptance_length": "Validation acceptance length",
    "val_loss": "Validation loss",
    "loss": "Training loss, each by its own definition",
    "noise": "Noise level, each in its own scale",
}

Points = list[tuple[float, float]]


def report(
    folders: Sequence[str], settings: CompareSettings, baseline: str | None, out: str | None, as_json: bool
) -> None:
    """Write report.csv and report.html, and print the tables. One sweep or run is reported from its own scores."""
    costs = read_costs(settings.costs) if settings.costs else None
    only_adds_costs = settings.model_fields_set == {"costs"} and read_info(Location(folders[0]))
    if len(folders) == 1 and (only_adds_costs or not settings.model_fields_set):
        study = gather(Location(folders[0]), costs)
        out = out or folders[0]
    else:
        study = replayed_study(folders, settings, costs)
        out = out or next(filter(run_at, folders), ".")
    if baseline is not None:
        names = [variant.name for variant in study.variants]
        if baseline not in names:
            given = " ".join(folders)
            raise DFlashError(f'--baseline "{baseline}" is no variant of {given}; choose among {"; ".join(names)}')
        study = replace(study, baseline=baseline)
    tables = compare.tables(study)
    rows = [_flat_row(table, line) for table in tables for line in table.lines]
    assumed = []
    if study.costs:
        replayed = [variant.documents[0].steps_by_draft_length for variant in study.variants if variant.shape]
        assumed = assumptions(study.costs)
        if any(len(lengths) < max(lengths) for lengths in replayed):
            assumed += ["no draft is shorter than those replayed; to try all, put costs under [eval] and sweep again"]

    spreadsheet = io.StringIO()
    # All text is quoted, because some spreadsheets also split cells at a semicolon or a tab.
    writer = csv.writer(spreadsheet, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(rows[0].keys())
    for row in rows:
        # Users name the variants, and a spreadsheet would compute a name such as `=1+1`. An apostrophe stops that.
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row.values())

    # The page is one file that loads nothing else. Escaping keeps users' names as text.
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.globals |= {"shown": shown, "width": WIDTH, "height": HEIGHT}
    template = environment.from_string(files(__package__).joinpath("page.jinja").read_text(encoding="utf-8"))
    page = template.render(study=study, tables=tables, charts=charts(study, tables), assumptions=assumed)

    destination = Location(out, inputs=[*folders, *(manifest_files(settings.store) if settings.store else ())])
    destination.write("report.csv", spreadsheet.getvalue().encode())
    destination.write("report.html", page.encode(errors="replace"))
    note(f"wrote {destination}/report.csv and {destination}/report.html")
    if as_json:
        result = {"baseline": study.baseline, "judged_on": study.evaluated_on, "rows": rows}
        print(to_json(result | {"assumptions": assumed} if assumed else result))
    else:
        print(printable(_terminal_text(study, tables, assumed)))


def shown(estimate: Estimate | None, sign: str = "") -> str:
    """An estimate as `1.234 ± 0.056`. sign: "+" shows the sign of a positive value too."""
    if not estimate:
        return ""
    margin = "" if estimate.margin is None else f" ± {estimate.margin:.3f}"
    return f"{estimate.value:{sign}.3f}{margin}"


def _flat_row(table: Table, line: Line) -> dict[str, Any]:
    """A table's line as a row of report.csv and of `--json`."""
    figures: dict[str, float | None] = {}
    for name, estimate in (("value", line.value), ("difference", line.difference)):
        low, high = estimate.bounds if estimate and estimate.bounds else (None, None)
        figures |= {name: estimate.value if estimate else None, f"{name}_low": low, f"{name}_high": high}
    seconds = [run.seconds for run in line.variant.runs if run.documents]
    return {
        "variant": line.variant.name,
        "measure": table.measure,
        "source": table.source,
        "source_name": table.source_name,
        "seeds": line.seeds,
        **figures,
        "verdict": line.verdict,
        "train_seconds": fmean(seconds) if seconds else 0.0,
        "changes": line.variant.changes,
        "failures": " | ".join(line.variant.failures),
        "concurrency": table.concurrency,
        "speculative_tokens": line.speculative_tokens,
        "trained_on": line.variant.trained_on,
    }


def _terminal_text(study: Study, tables: list[Table], assumed: list[str]) -> str:
    """The tables, then the runs that are not finished. Tables by file are left to the files."""
    intervals = "± is 95%, over seeds and conversations; with one seed, over the latter."
    paragraphs = [f"Evaluated on {study.evaluated_on}. {intervals}"]
    for table in tables:
        if table.source is not None and not table.source_name:
            continue
        heading = f"{table.measure} on {table.source_name}" if table.source_name else table.measure
        rows = [("variant", "seeds", heading, "difference", "")]
        for line in table.lines:
            name_on_one_line = " ".join(line.variant.name.split())
            seeds = f"{line.seeds}/{len(line.variant.runs)}"
            value = shown(line.value) + (f" with {line.speculative_tokens} tokens" if line.speculative_tokens else "")
            rows.append((name_on_one_line, seeds, value, shown(line.difference, "+"), line.verdict))
        paragraphs.append(aligned(rows))

    if unknown := study.of_unknown_training:
        paragraphs.append(f"Whether {', '.join(unknown)} was trained on the evaluated documents is not known.")
    if assumed:
        paragraphs.append("\n  ".join(["The predictions assume that:", *assumed]))
    runs = [(variant.name, run) for variant in study.variants for run in variant.runs]
    if unfinished := [f"{name}, seed {run.seed}: {run.state}" for name, run in runs if run.state != "finished"]:
        paragraphs.append("\n".join(unfinished))
    return "\n\n".join(paragraphs)


class Chart(NamedTuple):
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


def _chart(title: str, x_label: str, curves: list[Points]) -> Chart:
    """Choose axes that hold all the curves, and turn values into pixels."""
    xs = _ticks([x for curve in curves for x, _ in curve], least_gap=1)
    ys = _ticks([y for curve in curves for _, y in curve], least_gap=1e-4)

    def pixel(x: float, y: float) -> tuple[float, float]:  # SVG counts downwards
        return round(WIDTH * (x - xs[0]) / (xs[-1] - xs[0]), 1), round(HEIGHT * (ys[-1] - y) / (ys[-1] - ys[0]), 1)

    x_ticks = [(pixel(x, 0)[0], f"{x:,.0f}") for x in xs]
    y_ticks = [(pixel(0, y)[1], f"{y:,.6g}") for y in ys]
    return Chart(title, x_label, x_ticks, y_ticks, [[pixel(x, y) for x, y in curve] for curve in curves])


def _ticks(values: list[float], least_gap: float) -> list[float]:
    """Return at least two round numbers that enclose the values. They are 1, 2 or 5 times a power of ten apart."""
    least_gap = max(least_gap, 1e-5 * max(map(abs, values)))  # so that rounding cannot merge the ticks of a huge loss
    rough_gap = max((max(values) - min(values)) / 6, least_gap)  # for about six gaps
    power = 10 ** math.floor(math.log10(rough_gap))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_gap)
    first = math.floor(min(values) / gap)
    last = max(math.ceil(max(values) / gap), first + 1)
    return [gap * number for number in range(first, last + 1)]
