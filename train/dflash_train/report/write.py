"""`dflash-train report`: the same figures for a terminal, a spreadsheet and a browser."""

import csv
import io
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from statistics import fmean
from typing import Any

import jinja2

from dflash_shared.errors import DFlashError
from dflash_shared.storage.json_text import to_json
from dflash_shared.storage.location import Location
from dflash_shared.store.reader import manifest_files
from dflash_shared.terminal import aligned, note, printable
from dflash_train.evaluation.intervals import Estimate
from dflash_train.evaluation.speed_up import assumptions
from dflash_train.formats.costs import read_costs
from dflash_train.report import charts, compare
from dflash_train.report.compare import Line, Table
from dflash_train.report.gather import Study, gather
from dflash_train.settings import CompareSettings
from dflash_train.sweep.folder import read_info

_FORMULA_STARTS = ("=", "+", "-", "@")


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
        from dflash_train.report.replaying import first_run, replayed_study  # only this needs the drafters' code

        study = replayed_study(folders, settings, costs)
        destination = Location(out or first_run(folders) or ".")
    if baseline is not None:
        study = _with_baseline(study, baseline, " ".join(folders))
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


def _with_baseline(study: Study, baseline: str, folder: str) -> Study:
    names = [variant.name for variant in study.variants]
    if baseline not in names:
        raise DFlashError(f'--baseline "{baseline}" is no variant of {folder}; choose among {"; ".join(names)}')
    return replace(study, baseline=baseline)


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
    value = low = high = None
    if estimate:
        value = estimate.value
        if estimate.bounds:
            low, high = estimate.bounds
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _spreadsheet(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    # All text is quoted, because some spreadsheets also split cells at a semicolon or a tab.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(rows[0].keys())
    for row in rows:
        writer.writerow(_never_a_formula(cell) for cell in row.values())
    return text.getvalue()


def _never_a_formula(cell: Any) -> Any:
    """Users name the variants, and a spreadsheet would compute a name such as `=1+1`. An apostrophe stops that."""
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell


def _terminal_text(study: Study, tables: list[Table]) -> str:
    """The tables, then the runs that are not finished. Tables by file are left to the files."""
    heading = f"Judged on {study.judged_on}. ± is 95%, over seeds and conversations; with one seed, over the latter."
    paragraphs = [heading]
    paragraphs += [_terminal_table(table) for table in tables if table.source is None or table.source_name]

    if unknown := study.of_unknown_training:
        paragraphs.append(f"Whether {', '.join(unknown)} was trained on the judged documents is not known.")
    if study.costs:
        paragraphs.append("\n  ".join(["The predictions assume that:", *_assumptions(study)]))

    unfinished = []
    for variant in study.variants:
        for run in variant.runs:
            if run.state != "finished":
                unfinished.append(f"{variant.name}, seed {run.seed}: {run.state}")
    if unfinished:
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
