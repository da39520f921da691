"""`dflash-train report`: writes the same figures as terminal tables or JSON, report.csv and report.html."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from statistics import fmean
from typing import Any

import jinja2

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.storage.sealed import to_json
from dflash_shared.store.reader import manifest_files
from dflash_shared.terminal import aligned, note, printable
from dflash_train.evaluation.intervals import Estimate
from dflash_train.evaluation.speed_up import assumptions, read_costs
from dflash_train.report import charts, compare
from dflash_train.report.compare import Line, Table
from dflash_train.report.gather import Study, gather, replayed_study
from dflash_train.run.folder import run_at
from dflash_train.settings import CompareSettings
from dflash_train.sweep.folder import read_info

_FORMULA = re.compile(r"\s*[=+@-]")


def report(
    folders: Sequence[str], settings: CompareSettings, baseline: str | None, out: str | None, as_json: bool
) -> None:
    """Write report.csv and report.html, and print the tables. One sweep or run is reported from its own scores."""
    costs = read_costs(settings.costs) if settings.costs else None
    only_adds_costs = settings.model_fields_set == {"costs"} and read_info(Location(folders[0]))
    if len(folders) == 1 and (only_adds_costs or not settings.model_fields_set):
        study = gather(Location(folders[0]), costs)
        destination = Location(out or folders[0])
    else:
        study = replayed_study(folders, settings, costs)
        destination = Location(out or next(filter(run_at, folders), "."))
    if baseline is not None:
        names = [variant.name for variant in study.variants]
        if baseline not in names:
            given = " ".join(folders)
            raise DFlashError(f'--baseline "{baseline}" is no variant of {given}; choose among {"; ".join(names)}')
        study = replace(study, baseline=baseline)
    tables = compare.tables(study)
    rows = [_flat_row(table, line) for table in tables for line in table.lines]

    inputs = [*folders, *(manifest_files(settings.store) if settings.store else ())]
    destination = Location(destination.path, inputs=inputs)
    destination.write("report.csv", _spreadsheet(rows).encode())
    destination.write("report.html", _page(study, tables).encode(errors="replace"))
    note(f"wrote {destination}/report.csv and {destination}/report.html")
    if as_json:
        assumed = {"assumptions": _assumptions(study)} if study.costs else {}
        print(to_json({"baseline": study.baseline, "judged_on": study.judged_on, "rows": rows} | assumed))
    else:
        print(printable(_terminal_text(study, tables)))


def _assumptions(study: Study) -> list[str]:
    if study.costs is None:
        return []
    replayed = [variant.documents[0].steps_by_draft_length for variant in study.variants if variant.shape]
    shapes = [variant.shape for variant in study.variants if variant.shape]
    found = assumptions(study.costs, shapes, max(map(max, replayed), default=0))
    if any(len(lengths) < max(lengths) for lengths in replayed):
        found.append("no draft is shorter than those replayed; to try all, put costs under [eval] and sweep again")
    return found


def shown(estimate: Estimate | None, sign: str = "") -> str:
    """An estimate as `1.234 ± 0.056`. sign: "+" shows the sign of a positive value too."""
    if not estimate:
        return ""
    text = f"{estimate.value:{sign}.3f}"
    if estimate.margin is not None:
        text += f" ± {estimate.margin:.3f}"
    return text


def _flat_row(table: Table, line: Line) -> dict[str, Any]:
    """A table's line as a row of report.csv and of `--json`."""
    seconds = [run.seconds for run in line.variant.runs if run.documents]
    return {
        "variant": line.variant.name,
        "measure": table.measure,
        "source": table.source,
        "source_name": table.source_name,
        "seeds": line.seeds,
        **_estimate_columns("value", line.value),
        **_estimate_columns("difference", line.difference),
        "verdict": line.verdict,
        "train_seconds": fmean(seconds) if seconds else 0.0,
        "changes": line.variant.changes,
        "failures": " | ".join(line.variant.failures),
        "concurrency": table.concurrency,
        "speculative_tokens": line.speculative_tokens,
        "trained_on": line.variant.trained_on,
    }


def _estimate_columns(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    low, high = estimate.bounds if estimate and estimate.bounds else (None, None)
    return {name: estimate.value if estimate else None, f"{name}_low": low, f"{name}_high": high}


def _spreadsheet(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    # All text is quoted, because some spreadsheets also split cells at a semicolon or a tab.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(rows[0].keys())
    for row in rows:
        # Users name the variants, and a spreadsheet would compute a name such as `=1+1`. An apostrophe stops that.
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row.values())
    return text.getvalue()


def _terminal_text(study: Study, tables: list[Table]) -> str:
    """The tables, then the runs that are not finished. Tables by file are left to the files."""
    heading = f"Judged on {study.judged_on}. ± is 95%, over seeds and conversations; with one seed, over the latter."
    paragraphs = [heading]
    paragraphs += [_terminal_table(table) for table in tables if table.source is None or table.source_name]

    if unknown := study.of_unknown_training:
        paragraphs.append(f"Whether {', '.join(unknown)} was trained on the judged documents is not known.")
    if study.costs:
        paragraphs.append("\n  ".join(["The predictions assume that:", *_assumptions(study)]))

    runs = [(variant.name, run) for variant in study.variants for run in variant.runs]
    if unfinished := [f"{name}, seed {run.seed}: {run.state}" for name, run in runs if run.state != "finished"]:
        paragraphs.append("\n".join(unfinished))
    return "\n\n".join(paragraphs)


def _terminal_table(table: Table) -> str:
    heading = f"{table.measure} on {table.source_name}" if table.source_name else table.measure
    rows = [("variant", "seeds", heading, "difference", "")]
    for line in table.lines:
        name_on_one_line = " ".join(line.variant.name.split())
        seeds = f"{line.seeds}/{len(line.variant.runs)}"
        value = shown(line.value) + (f" with {line.speculative_tokens} tokens" if line.speculative_tokens else "")
        rows.append((name_on_one_line, seeds, value, shown(line.difference, "+"), line.verdict))
    return aligned(rows)


def _page(study: Study, tables: list[Table]) -> str:
    """One HTML file that loads nothing else. Escaping keeps users' names as text."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("page.jinja").read_text(encoding="utf-8"))
    return template.render(
        study=study,
        tables=tables,
        charts=charts.charts(study, tables),
        assumptions=_assumptions(study),
        width=charts.WIDTH,
        height=charts.HEIGHT,
        shown=shown,
    )
