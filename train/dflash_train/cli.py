"""The commands of `dflash-train`. Each takes its flags, calls one function and prints the result.

A command imports that function only when it is called, so that `--help` does not wait for torch.
"""

import signal
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from dflash_shared.cli_builder import AsJson, new_app, with_settings
from dflash_shared.errors import DFlashError
from dflash_shared.storage.sealed import to_json
from dflash_shared.terminal import note
from dflash_train.readable import readable, readable_bench, readable_estimate
from dflash_train.settings import (
    BenchSettings,
    CompareSettings,
    EvalSettings,
    ExportSettings,
    PilotSettings,
    TrainSettings,
)

_SIGNAL_EXIT_BASE = 128  # shells report an end by signal n as the status 128 + n
_DRY_RUN_HELP = "Only estimate the run's steps, FLOPs, memory and read bandwidth. Needs no GPU."

app = new_app("Train DFlash drafters from a store, without the target.", "dflash-train run --store store --out run")


@app.command(epilog="Example: dflash-train run --store store --out run")
@with_settings(TrainSettings, config_file=True)
def run(
    settings: TrainSettings,
    dry_run: Annotated[bool, typer.Option("--dry-run", help=_DRY_RUN_HELP, rich_help_panel="Options")] = False,
    as_json: AsJson = False,
) -> None:
    """Train a drafter. Repeat the command to resume."""
    if as_json and not dry_run:
        raise DFlashError("--json is for --dry-run; add that, or read metrics.jsonl in the run")
    from dflash_train.training import train

    if dry_run:
        estimate = train.dry_run(settings)
        print(to_json(estimate) if as_json else readable_estimate(estimate))
        return
    outcome = train.train(settings)
    if outcome is None:  # under torchrun, only rank 0 reports
        return
    if outcome.signal:
        note(f"stopped, with step {outcome.step:,} saved; the same command again continues")
        raise typer.Exit(_SIGNAL_EXIT_BASE + outcome.signal)
    print(f"{settings.out} holds a drafter trained for {outcome.step:,} steps")


@app.command("eval", epilog="Example: dflash-train eval run --store store --tree-budget 16,64")
@with_settings(EvalSettings)
def evaluate(
    drafter: Annotated[str, typer.Argument(help="A run, a drafter's folder or a Hub id.")],
    settings: EvalSettings,
    as_json: AsJson = False,
) -> None:
    """Measure acceptance length by replaying stored answers."""
    from dflash_train.evaluation.evaluate import evaluate

    result = evaluate(drafter, settings)
    print(to_json(result) if as_json else readable(result))


@app.command(epilog="Example: dflash-train export run --out drafter")
@with_settings(ExportSettings)
def export(
    run: Annotated[str, typer.Argument(help="The run to export: the --out of `dflash-train run`.")],
    settings: ExportSettings,
) -> None:
    """Write a drafter in a layout that engines load."""
    from dflash_train.export.export import export

    export(run, settings)
    print(f"{settings.out} holds the drafter; its README.md says how to serve it")


@app.command(epilog="Example: dflash-train bench drafter --store store --engine vllm")
@with_settings(BenchSettings)
def bench(
    settings: BenchSettings,
    drafter: Annotated[
        str | None,
        typer.Argument(help="A run, a drafter's folder or a Hub id. Without one, untrained shapes are timed."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the speed-up in a serving engine, and write its costs to a file."""
    from dflash_train.serving.bench import bench

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary drafters are deleted
    result = bench(drafter, settings)
    print(to_json(result) if as_json else readable_bench(result))


@app.command(epilog="Example: dflash-train sweep sweep.toml --out sweep")
def sweep(
    file: Annotated[str, typer.Argument(help="TOML file with the seeds, a base, and a grid or named variants.")],
    out: Annotated[str, typer.Option(metavar="PATH", help="Folder for the runs and their results.")],
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs to train in parallel. Default: one for each GPU.")
    ] = None,
    index: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Train only this run of the sweep, counted from 0.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check the sweep file and list its runs.")] = False,
) -> None:
    """Train and evaluate variants over seeds. Repeat the command to resume."""
    from dflash_train.sweep.runner import sweep

    stop_signal = sweep(file, out, jobs, index, dry_run)
    if stop_signal:
        note("stopped; the same command again continues")
        raise typer.Exit(_SIGNAL_EXIT_BASE + stop_signal)


@app.command(epilog="Example: dflash-train pilot --store sample --out pilot")
@with_settings(PilotSettings)
def pilot(settings: PilotSettings, as_json: AsJson = False) -> None:
    """Find the best three, four and five anchor layers. Repeat the command to resume."""
    from dflash_train.report.write import report
    from dflash_train.sweep.pilot import write_sweep

    out = f"{settings.out}/sweep"
    with redirect_stdout(sys.stderr):
        sweep(write_sweep(settings), out)
    report([out], CompareSettings(), None, None, as_json)


@app.command(epilog="Example: dflash-train report sweep")
@with_settings(CompareSettings)
def report(
    folders: Annotated[
        list[str], typer.Argument(help="A sweep or a run, finished or not; or runs, exports and Hub ids to replay.")
    ],
    settings: CompareSettings,
    baseline: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variant to compare the others with.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="PATH", help="Folder for the report. Default: the sweep, or the first run.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare drafters: print a table, and write report.csv and report.html."""
    from dflash_train.report.write import report

    report(folders, settings, baseline, out, as_json)
