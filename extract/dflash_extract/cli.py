"""`dflash-extract`. Commands import their work when called, so that `--help` is quick."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dflash_extract.settings import ExtractSettings, GenerateSettings
from dflash_shared.commands import AsJson, new_app, plain_errors, with_settings
from dflash_shared.settings import shown

app = new_app("Run the target model once, and store what drafters learn from.")


@app.command()
@plain_errors
@with_settings(GenerateSettings)
def generate(settings: GenerateSettings) -> None:
    """Have the target answer prompts, keeping the token ids. The same command again resumes."""
    from dflash_extract.generate import generate

    print(f"{settings.out} holds {generate(settings):,} answers")


@app.command()
@plain_errors
@with_settings(ExtractSettings)
def run(settings: ExtractSettings) -> None:
    """Write the target's states for a set of conversations to a store. The same command again resumes."""
    from dflash_extract.extract import extract
    from dflash_extract.info import describe

    extract(settings)
    facts = describe(settings.store)
    print(f"{settings.store} holds {facts['documents']:,} documents and {facts['tokens']:,} tokens")


@app.command()
@plain_errors
def info(store: Annotated[Path, typer.Argument(help="The store's folder.")], as_json: AsJson = False) -> None:
    """Describe a store, finished or not."""
    from dflash_extract.info import describe

    facts = describe(store)
    print(json.dumps(facts) if as_json else "\n".join(f"{name:<23}{_readable(facts[name])}" for name in facts))


def _readable(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{name} ({_readable(each)})" if isinstance(each, dict) else f"{name} {_readable(each)}"
            for name, each in value.items()
        )
    return f"{value:,.0f}" if type(value) in (int, float) and value > 1 else shown(value)
