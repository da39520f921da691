"""`dflash-train`. Commands import their work when called, so that `--help` is quick."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from dflash_shared.cli_builder import AsJson, new_app, plain_errors, with_settings
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note
from dflash_train.evaluation.readable import readable
from dflash_train.settings import EvalSettings, ExportSettings, TrainSettings

app = new_app("Train DFlash drafters from a store, without the target.", "dflash-train run --store store --out run")


@app.command(epilog="Example: dflash-train run --store store --out run")
@plain_errors
@with_settings(TrainSettings, config_file=True)
def run(
    settings: TrainSettings,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the run's size, FLOPs and memory. Needs no GPU.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a drafter. The same command again resumes."""
    if as_json and not dry_run:
        raise DFlashError("--json is for --dry-run; add that, or read metrics.jsonl in the run")
    from dflash_train.training.train import planned_account, train

    if dry_run:
        account = planned_account(settings)
        print(json.dumps(asdict(account)) if as_json else account)
        return
    outcome = train(settings)
    if outcome and outcome.signal:
        note(f"stopped, with step {outcome.step:,} saved; the same command again continues")
        raise typer.Exit(128 + outcome.signal)
    if outcome:
        print(f"{settings.out} holds a drafter trained for {outcome.step:,} steps")


@app.command("eval", epilog="Example: dflash-train eval run --store store --tree-budget 16,64")
@plain_errors
@with_settings(EvalSettings)
def evaluate(
    drafter: Annotated[str, typer.Argument(help="A run, a drafter's folder or a Hub id.")],
    settings: EvalSettings,
    as_json: AsJson = False,
) -> None:
    """Measure acceptance length by replaying stored answers."""
    from dflash_train.evaluation.evaluate import evaluate

    result = evaluate(drafter, settings)
    print(json.dumps(result) if as_json else readable(result))


@app.command(epilog="Example: dflash-train export run --out drafter")
@plain_errors
@with_settings(ExportSettings)
def export(run: Annotated[str, typer.Argument(help="The run.")], settings: ExportSettings) -> None:
    """Write a drafter in a layout that engines load."""
    from dflash_train.export.export import export

    export(run, settings)
    print(f"{settings.out} holds the drafter; its README.md says how to serve it")


@app.command(epilog="Example: dflash-train sweep sweep.toml --out sweep")
@plain_errors
def sweep(
    file: Annotated[str, typer.Argument(help="TOML with the seeds, a base, and a grid or named variants.")],
    out: Annotated[str, typer.Option(metavar="PATH", help="Folder for the runs and their results.")],
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs at once. Default: one for each GPU.")
    ] = None,
    index: Annotated[int | None, typer.Option(metavar="N", min=0, help="Only this run, counted from 0.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file and list the runs.")] = False,
) -> None:
    """Train and judge variants over seeds. The same command again runs what is missing."""
    from dflash_train.sweep.runner import sweep

    if stopped_by := sweep(file, out, jobs, index, dry_run):
        note("stopped; the same command again continues")
        raise typer.Exit(128 + stopped_by)


@app.command(epilog="Example: dflash-train report sweep")
@plain_errors
def report(
    folder: Annotated[str, typer.Argument(help="A sweep or a run, finished or not.")],
    baseline: Annotated[str | None, typer.Option(metavar="NAME", help="The variant to compare with.")] = None,
    out: Annotated[str | None, typer.Option(metavar="PATH", help="Where to write. Default: the folder itself.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print a table, and write report.csv and report.html."""
    from dflash_train.report.write import report

    report(folder, baseline, out, as_json)
