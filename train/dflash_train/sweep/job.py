"""One run of a sweep, as a process: it trains, judges and writes its scores. Its order comes on standard input."""

import json
import os
import sys
import threading
from typing import Any

import typer

from dflash_shared.cli_builder import plain_errors
from dflash_shared.storage.location import Location
from dflash_train.evaluation.evaluate import score_drafter
from dflash_train.evaluation.scores import Scores
from dflash_train.settings import EvalSettings, TrainSettings
from dflash_train.training.train import train


@plain_errors
def carry_out(order: dict[str, Any]) -> None:
    settings = TrainSettings.model_validate(order["train"])
    trained_from, judged_on = order["store_ids"]
    outcome = train(settings, trained_from)
    if outcome and outcome.signal:
        raise typer.Exit(128 + outcome.signal)
    documents, _ = score_drafter(str(settings.out), EvalSettings.model_validate(order["judge"]), judged_on)
    Location(order["sweep"]).write(order["scores"], Scores(documents=documents).model_dump_json().encode())


def _end_with_sweep() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    given = json.loads(sys.stdin.readline())
    threading.Thread(target=_end_with_sweep, daemon=True).start()
    try:
        carry_out(order=given)
    except typer.Exit as ending:
        sys.exit(ending.exit_code)
