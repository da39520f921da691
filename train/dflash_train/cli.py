"""`dflash-train`. Commands import their work when called, so that `--help` is quick."""

import json
from typing import Annotated, Any

import typer

from dflash_shared.commands import AsJson, new_app, plain_errors, with_settings
from dflash_shared.errors import DFlashError
from dflash_shared.terminal import note
from dflash_train.settings import TrainSettings

app = new_app("Train DFlash drafters from a store, without the target.")
Checkpoint = Annotated[
    str, typer.Option(metavar="last|best|STEP", help="Of a run; the best has the highest validation acceptance length.")
]

_MEANING = {
    "greedy": "The answers are the target's own and greedy, so this equals live decoding.",
    "sampled": "The answers were sampled from the target, so this equals live decoding in distribution.",
    "unknown": "The answers are not known to be the target's own, so this is only a proxy for live decoding.",
}


@app.command()
@plain_errors
@with_settings(TrainSettings, config_file=True)
def run(settings: TrainSettings) -> None:
    """Train a drafter. The same command again resumes."""
    from dflash_train.train import train

    outcome = train(settings)
    if outcome and outcome.signal:
        note(f"stopped, with step {outcome.step:,} saved; the same command again continues")
        raise typer.Exit(128 + outcome.signal)
    if outcome:
        print(f"{settings.out} holds a drafter trained for {outcome.step:,} steps")


@app.command("eval")
@plain_errors
def evaluate(
    drafter: Annotated[str, typer.Argument(help="A run, or an exported drafter.")],
    store: Annotated[str, typer.Option(metavar="PATH", help="The store whose answers are replayed.")],
    split: Annotated[str, typer.Option(metavar="val|train|all", help="Which documents.")] = "val",
    limit: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only this many, evenly spread.")] = None,
    device: Annotated[str, typer.Option(metavar="TEXT", help="Torch device; auto is the best one present.")] = "auto",
    checkpoint: Checkpoint = "last",
    as_json: AsJson = False,
) -> None:
    """Measure acceptance length by replaying stored answers."""
    from dflash_train.evaluate import evaluate

    result = evaluate(drafter, checkpoint, store, split, limit, device)
    print(json.dumps(result) if as_json else _readable(result))


@app.command()
@plain_errors
def export(
    run: Annotated[str, typer.Argument(help="The run.")],
    out: Annotated[str, typer.Option(metavar="PATH", help="Folder for config.json and model.safetensors.")],
    layout: Annotated[str, typer.Option("--format", metavar="dflash", help="The layout to write.")] = "dflash",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export in that folder.")] = False,
    checkpoint: Checkpoint = "last",
) -> None:
    """Write a drafter in the published DFlash layout."""
    if layout != "dflash":
        raise DFlashError(f"--format {layout} is not a layout that can be written; use dflash")
    from dflash_train.export import export

    export(run, checkpoint, out, overwrite)
    print(f"{out} holds the drafter")


def _readable(result: dict[str, Any]) -> str:
    interval = "95% interval {:.3f} to {:.3f}".format(*result["interval"]) if result["interval"] else "no interval"
    rates = "  ".join(f"{slot}: {rate:.1%}" for slot, rate in enumerate(result["by_position"], 1) if rate is not None)
    return (
        f"acceptance length {result['acceptance_length']:.3f} ({interval}; "
        f"{result['documents']:,} documents, {result['steps']:,} steps)\n"
        f"accepted by position  {rates}\n"
        f"loss {result['loss']:.3f} nats a slot\n"
        + ("This is a control, judged on random states." if result["control"] else _MEANING[result["answers"]])
    )
