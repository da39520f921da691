"""The `dflash-extract` command line. Each command calls one function and prints its result.

A command imports that function only when it runs, so that `--help` does not wait for torch.
"""

from contextlib import suppress
from typing import Annotated, Any

import typer

from dflash_extract.settings import (
    ConvertSettings,
    ExtractSettings,
    GenerateSettings,
    InfoSettings,
    PreviewSettings,
    RemoveSettings,
    VerifySettings,
)
from dflash_shared.cli_builder import AsJson, new_app, with_settings
from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag, shown
from dflash_shared.storage.sealed import to_json
from dflash_shared.store.sources import abridged, largest_first
from dflash_shared.terminal import printable

_NAME_WIDTH = 23  # of the first column in a table of facts

app = new_app(
    "Run a target model once, and store its hidden states for training DFlash drafters.",
    "dflash-extract run --model Qwen/Qwen3-8B --data answers.jsonl --store store",
)
StoreArgument = Annotated[str, typer.Argument(help="The store: a folder, `s3://` or, to read it, `hf://` URL.")]


@app.command(epilog="Example: dflash-extract generate --model Qwen/Qwen3-8B --data prompts.jsonl --out answers.jsonl")
@with_settings(GenerateSettings)
def generate(settings: GenerateSettings) -> None:
    """Generate the target model's answers to prompts, with their token ids. Repeat the command to resume."""
    if not settings.temperature and (settings.top_k or settings.top_p < 1):
        raise DFlashError("--top-k and --top-p have no effect on greedy decoding; give a --temperature as well")
    if settings.server is not None and settings.chat_template:
        raise DFlashError("--chat-template has no effect on a --server; give the template to the server itself")

    from dflash_extract.generate.driver import generate

    print(f"{settings.out} holds {generate(settings):,} answers")


@app.command(epilog="Example: dflash-extract preview --model Qwen/Qwen3-8B --data answers.jsonl")
@with_settings(PreviewSettings)
def preview(settings: PreviewSettings, as_json: AsJson = False) -> None:
    """Show tokenised conversations with their loss masks, and a summary of lengths. No weights are loaded."""
    from dflash_extract.commands.preview import preview, print_preview

    # Data that `run` would refuse is still shown if it has documents, since they help to find the fault.
    facts, refusal = preview(settings)
    if refusal and not facts["documents"]:
        raise refusal
    if as_json:
        print(to_json(facts))
    else:
        print_preview(facts)
    if refusal:
        raise refusal


@app.command(epilog="Example: dflash-extract run --model Qwen/Qwen3-8B --data answers.jsonl --store store")
@with_settings(ExtractSettings)
def run(settings: ExtractSettings, as_json: AsJson = False) -> None:
    """Write the target model's hidden states for a dataset to a store. Repeat the command to resume or repair."""
    from dflash_extract.commands.dry_run import dry_run, in_words
    from dflash_extract.commands.extract import extract

    if settings.dry_run:
        facts = dry_run(settings)
        print(to_json(facts) if as_json else _table(in_words(facts)))
    else:
        extract(settings)
        _print_written(str(settings.store), as_json, plan_only=settings.plan_only)


@app.command(epilog="Example: dflash-extract info store")
@with_settings(InfoSettings)
def info(store: StoreArgument, settings: InfoSettings, as_json: AsJson = False) -> None:
    """Show a store's model, layers, codec, token counts and size. It may be unfinished."""
    from dflash_extract.commands.info import describe, write_card

    facts = describe(store)
    if settings.card:
        write_card(store, facts, settings.describe_data)
    elif settings.describe_data:
        raise DFlashError("--describe-data has no effect alone; give --card as well")
    print(to_json(facts) if as_json else _table(facts))


@app.command(epilog="Example: dflash-extract verify store")
@with_settings(VerifySettings)
def verify(store: StoreArgument, settings: VerifySettings, as_json: AsJson = False) -> None:
    """Check every file of a store against its checksum, and list the damaged ones."""
    from dflash_extract.commands.verify import PLACEHOLDERS, verify

    result = verify(store, settings)
    if as_json:
        print(to_json(result))
    elif result["ok"]:
        recomputed = result["documents_recomputed"]
        print(f"{store} is intact" + (f", and {recomputed} documents match the target" if recomputed else ""))
    else:
        for problem in result["problems"]:
            for file in problem["files"]:
                print(printable(f"{problem['record']}: {file} is {problem['cause']}"))
    if any(problem["cause"].startswith(PLACEHOLDERS) for problem in result["problems"]):
        raise DFlashError(f"{store} holds {PLACEHOLDERS}; extract its data to a new store, which skips such records")
    if not result["ok"]:
        fix = "repeat the command that wrote them, with its --append if any"
        if result["documents_recomputed"]:  # then the files match their checksums, and a repair would keep them
            fix = f"delete the files named, then {fix}"
        raise DFlashError(f"{store} has damaged or missing files; {fix}")


@app.command(epilog="Example: dflash-extract convert store small --bits 1")
@with_settings(ConvertSettings)
def convert(
    store: StoreArgument,
    copy: Annotated[str, typer.Argument(help="Folder or `s3://BUCKET/PREFIX` to write the new store to.")],
    settings: ConvertSettings,
    as_json: AsJson = False,
) -> None:
    """Copy, cut down or merge stores, without running the model. Repeat the command to resume."""
    from dflash_extract.commands.convert import convert

    convert(store, copy, settings)
    _print_written(copy, as_json)


@app.command(epilog="Example: dflash-extract remove store --source acme")
@with_settings(RemoveSettings)
def remove(store: StoreArgument, settings: RemoveSettings, as_json: AsJson = False) -> None:
    """Delete conversations from a store for good, by source or by content. Repeat the command to resume."""
    if not settings.source and not settings.data:
        raise DFlashError("nothing is named to remove; give --source NAME or --data FILE")
    if not settings.data and (unused := settings.model_fields_set - {"source", "yes"}):
        raise DFlashError(f"{flag(min(unused))} is about reading --data, and has no effect on --source; leave it out")

    from dflash_extract.commands.remove import remove

    def confirm() -> None:
        with suppress(typer.Abort):  # there is no input
            if settings.yes or typer.confirm("Remove them?", err=True):
                return
        raise DFlashError("nothing was removed; answer y, or give --yes")

    facts = remove(store, settings, confirm)
    print(to_json(facts) if as_json else f"removed {facts['documents']:,} documents from {store}")


def _print_written(store: str, as_json: bool, *, plan_only: bool = False) -> None:
    from dflash_extract.commands.info import describe

    facts = describe(store)
    if as_json:
        print(to_json(facts))
        return
    contents = f"{facts['documents']:,} documents and {facts['tokens']:,} tokens"
    if plan_only and not facts["complete"]:
        print(f"{store} is planned for {contents}; repeat the command without --plan-only")
        return
    summary = f"{store} holds {contents}"
    if not facts["complete"]:
        summary += ", counting an appended part that is unfinished"
    print(printable(summary))


def _table(facts: dict[str, Any]) -> str:
    table = []
    for name, value in facts.items():
        if name in ("bits", "images", "image_tokens") and not value:  # --codec chose the coding, or all is text
            continue
        lines = [_readable(value)]
        if name == "remarks" and value:
            lines = [_readable({warning: count}) for warning, count in value.items()]
        if name == "sources" and value:
            lines = abridged([_readable({source: counts}) for source, counts in largest_first(value).items()])
        if name == "empty_sources":
            lines = [_readable(abridged(value))]
        table += [f"{name:<{_NAME_WIDTH}}{lines[0]}", *(" " * _NAME_WIDTH + line for line in lines[1:])]
    return "\n".join(map(printable, table))


def _readable(value: Any) -> str:
    """Write a fact on one line. A dict becomes a list of its names and values, with inner dicts in brackets."""
    if isinstance(value, dict):
        entries = []
        for name, inner in value.items():
            text = _readable(inner)
            entries.append(f"{name} ({text})" if isinstance(inner, dict) else f"{name} {text}")
        return ", ".join(entries) or "none"
    if value == []:
        return "none"
    if type(value) in (int, float) and value > 2:  # a share and --bits keep their decimals
        return f"{value:,.0f}"
    return shown(value)
