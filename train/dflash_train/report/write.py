"""`dflash-train report`: the same figures for a terminal, a spreadsheet and a browser."""

import csv
import io
import json
from dataclasses import replace
from importlib.resources import files
from statistics import fmean
from typing import Any

import jinja2

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.terminal import note, printable
from dflash_train.evaluation.intervals import Estimate
from dflash_train.report import charts
from dflash_train.report.compare import Line, Table, tables
from dflash_train.report.gather import RunRecord, Study, gather


def report(folder: str, baseline: str | None, out: str | None, as_json: bool) -> None:
    study, place = gather(Location(folder)), Location(out or folder)
    names = [each.name for each in study.variants]
    if baseline not in (None, *names):
        raise DFlashError(f'--baseline "{baseline}" is no variant of {folder}; choose among {"; ".join(names)}')
    study = replace(study, baseline=baseline or study.baseline)
    found = tables(study)
    rows = [_row(table, line) for table in found for line in table.lines]
    place.write("report.csv", _spreadsheet(rows).encode())
    place.write("report.html", _page(study, found).encode(errors="replace"))
    note(f"wrote {place}/report.csv and {place}/report.html")
    summary = {"baseline": study.baseline, "judged_on": study.judged_on, "rows": rows}
    print(json.dumps(summary) if as_json else printable(_text(study, found)))


def seconds_of(run: RunRecord) -> float:
    return sum(line.get("seconds", 0) for line in run.metrics)


def shown(estimate: Estimate | None, sign: str = "") -> str:
    if not estimate:
        return ""
    return f"{estimate.value:{sign}.3f}" + ("" if estimate.margin is None else f" ± {estimate.margin:.3f}")


def _row(table: Table, line: Line) -> dict[str, Any]:
    row: dict[str, Any] = {"variant": line.variant.name, "measure": table.measure, "source": table.source}
    row["seeds"] = line.value.seeds if line.value else 0
    for name, estimate in (("value", line.value), ("difference", line.difference)):
        low, high = (estimate and estimate.bounds) or (None, None)
        row |= {name: estimate and estimate.value, f"{name}_low": low, f"{name}_high": high}
    seconds = [seconds_of(run) for run in line.variant.runs if run.documents]
    return row | {"verdict": line.verdict, "train_seconds": fmean(seconds or [0]), "changes": line.variant.changes}


def _spreadsheet(rows: list[dict[str, Any]]) -> str:
    def inert(cell: Any) -> Any:
        # A spreadsheet would compute it. Some split cells at a semicolon or a tab, so all text is quoted too.
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@") else cell

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([list(rows[0]), *(map(inert, row.values()) for row in rows)])
    return text.getvalue()


def _text(study: Study, found: list[Table]) -> str:
    lines = [f"Judged on {study.judged_on}. ± is 95%, over seeds and documents; with one seed, over documents only."]
    for table in (each for each in found if each.source is None):
        rows = [("variant", "seeds", table.measure, "difference", "")]
        for line in table.lines:
            seeds = f"{line.value.seeds if line.value else 0}/{len(line.variant.runs)}"
            name = " ".join(line.variant.name.split())
            rows.append((name, seeds, shown(line.value), shown(line.difference, "+"), line.verdict))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    open_runs = [(each.name, run) for each in study.variants for run in each.runs if run.state != "finished"]
    lines += [""] * bool(open_runs) + [f"{name}, seed {run.seed}: {run.state}" for name, run in open_runs]
    return "\n".join(lines)


def _page(study: Study, found: list[Table]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.jinja").read_text(encoding="utf-8"))
    drawing = {"charts": charts.charts(study), "width": charts.WIDTH, "height": charts.HEIGHT}
    return template.render(study=study, tables=found, shown=shown, seconds_of=seconds_of, **drawing)
