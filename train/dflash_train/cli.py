"""The commands of `dflash-train`. Each takes its flags, calls one function and prints the result.

A command imports that function only when it is called, so that `--help` does not wait for torch.
"""

import signal
from dataclasses import asdict
from typing import Annotated

import typer

from dflash_shared.cli_builder import AsJson, new_app, plain_errors, with_settings
from dflash_shared.errors import DFlashError
from dflash_shared.storage.json_text import to_json
from dflash_shared.terminal import note
from dflash_train.evaluation.readable import readable
from dflash_train.settings import BenchSettings, CompareSettings, EvalSettings, ExportSettings, TrainSettings

_SIGNAL_EXIT_BASE = 128  # shells report an end by signal n as the status 128 + n

app = new_app("Train DFlash drafters from a store, without the target.", "dflash-train run --store store --out run")


@app.command(epilog="Example: dflash-train run --store store --out run")
@plain_errors
@with_settings(TrainSettings, config_file=True)
def run(
    settings: TrainSettings,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the run's size, FLOPs, memory and read rate. Needs no GPU.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a drafter. The same command again resumes."""
    if dry_run:
        _print_account(settings, as_json)
        return
    if as_json:
        raise DFlashError("--json is for --dry-run; add that, or read metrics.jsonl in the run")
    from dflash_train.training.train import train

    outcome = train(settings)
    if outcome is None:  # under torchrun, only rank 0 reports
        return
    if outcome.signal:
        note(f"stopped, with step {outcome.step:,} saved; the same command again continues")
        raise typer.Exit(_SIGNAL_EXIT_BASE + outcome.signal)
    print(f"{settings.out} holds a drafter trained for {outcome.step:,} steps")


def _print_account(settings: TrainSettings, as_json: bool) -> None:
    from dflash_train.training.dry_run import planned_account

    account = planned_account(settings)
    if as_json:
        print(to_json(asdict(account)))
    else:
        print(account)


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
    if as_json:
        print(to_json(result))
    else:
        print(readable(result))


@app.command(epilog="Example: dflash-train export run --out drafter")
@plain_errors
@with_settings(ExportSettings)
def export(run: Annotated[str, typer.Argument(help="The run.")], settings: ExportSettings) -> None:
    """Write a drafter in a layout that engines load."""
    from dflash_train.export.export import export

    export(run, settings)
    print(f"{settings.out} holds the drafter; its README.md says how to serve it")


@app.command(epilog="Example: dflash-train bench drafter --store store --engine vllm")
@plain_errors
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
    from dflash_train.serving.readable import readable_bench

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary drafters are deleted
    result = bench(drafter, settings)
    print(to_json(result) if as_json else readable_bench(result))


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

    stop_signal = sweep(file, out, jobs, index, dry_run)
    if stop_signal:
        note("stopped; the same command again continues")
        raise typer.Exit(_SIGNAL_EXIT_BASE + stop_signal)


@app.command(epilog="Example: dflash-train report sweep")
@plain_errors
@with_settings(CompareSettings)
def report(
    folders: Annotated[
        list[str], typer.Argument(help="A sweep or a run, finished or not; or runs, exports and Hub ids to replay.")
    ],
    settings: CompareSettings,
    baseline: Annotated[str | None, typer.Option(metavar="NAME", help="The variant to compare with.")] = None,
    out: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where to write. Default: the sweep, or the first run.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print a table, and write report.csv and report.html."""
    from dflash_train.report.write import report

    report(folders, settings, baseline, out, as_json)
