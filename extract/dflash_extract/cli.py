"""The `dflash-extract` command line. Each command calls one function and prints its result.

A command imports that function only when it runs, so that `--help` does not wait for torch.
"""

from typing import Annotated, Any

import typer

from dflash_extract.settings import ConvertSettings, ExtractSettings, GenerateSettings, PreviewSettings, VerifySettings
from dflash_shared.cli_builder import AsJson, new_app, plain_errors, with_settings
from dflash_shared.errors import DFlashError
from dflash_shared.settings import shown
from dflash_shared.storage.json_text import to_json
from dflash_shared.store.sources import abridged, largest_first
from dflash_shared.terminal import printable

_NAME_WIDTH = 23  # of the first column in a table of facts

app = new_app(
    "Run the target model once, and store what drafters learn from.",
    "dflash-extract run --model Qwen/Qwen3-8B --data answers.jsonl --store store",
)
StoreArgument = Annotated[str, typer.Argument(help="The store: a folder or `s3://BUCKET/PREFIX`.")]


@app.command(epilog="Example: dflash-extract generate --model Qwen/Qwen3-8B --data prompts.jsonl --out answers.jsonl")
@plain_errors
@with_settings(GenerateSettings)
def generate(settings: GenerateSettings) -> None:
    """Have the target answer prompts, keeping the token ids. The same command again resumes."""
    if not settings.temperature and (settings.top_k or settings.top_p < 1):
        raise DFlashError("--top-k and --top-p have no effect on greedy decoding; give a --temperature as well")
    if settings.server is not None and settings.chat_template:
        raise DFlashError("--chat-template has no effect on a --server; give the template to the server itself")

    from dflash_extract.generate.driver import generate

    print(f"{settings.out} holds {generate(settings):,} answers")


@app.command(epilog="Example: dflash-extract preview --model Qwen/Qwen3-8B --data answers.jsonl")
@plain_errors
@with_settings(PreviewSettings)
def preview(settings: PreviewSettings, as_json: AsJson = False) -> None:
    """Show documents with their supervised tokens marked, and a summary of lengths. No weights are loaded."""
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
@plain_errors
@with_settings(ExtractSettings)
def run(settings: ExtractSettings, as_json: AsJson = False) -> None:
    """Write the target's states for a set of conversations to a store. The same command again resumes and repairs."""
    from dflash_extract.commands.dry_run import dry_run, in_words
    from dflash_extract.commands.extract import extract

    if settings.dry_run:
        facts = dry_run(settings)
        if as_json:
            print(to_json(facts))
        else:
            _print_table(in_words(facts))
        return
    should_report = extract(settings)
    if should_report:
        _print_written(str(settings.store), as_json, plan_only=settings.plan_only)


@app.command(epilog="Example: dflash-extract info store")
@plain_errors
def info(store: StoreArgument, as_json: AsJson = False) -> None:
    """Describe a store, finished or not."""
    from dflash_extract.commands.info import describe

    facts = describe(store)
    if as_json:
        print(to_json(facts))
    else:
        _print_table(facts)


@app.command(epilog="Example: dflash-extract verify store")
@plain_errors
@with_settings(VerifySettings)
def verify(store: StoreArgument, settings: VerifySettings, as_json: AsJson = False) -> None:
    """Check every file of a store against its checksum, and name the bad ones."""
    from dflash_extract.commands.verify import PLACEHOLDERS, verify

    result = verify(store, settings)
    if as_json:
        print(to_json(result))
    else:
        _print_verified(store, result)
    if any(problem["cause"].startswith(PLACEHOLDERS) for problem in result["problems"]):
        raise DFlashError(f"{store} holds {PLACEHOLDERS}; extract its data to a new store, which leaves such rows out")
    if not result["ok"]:
        cure = "repeat the command that wrote them, with its --append if any"
        if result["documents_recomputed"]:  # then the files match their checksums, and a repair would keep them
            cure = f"delete the files named, then {cure}"
        raise DFlashError(f"{store} has damaged or missing files; {cure}")


@app.command(epilog="Example: dflash-extract convert store small --bits 1")
@plain_errors
@with_settings(ConvertSettings)
def convert(
    store: StoreArgument,
    copy: Annotated[str, typer.Argument(help="Where to write the new store.")],
    settings: ConvertSettings,
    as_json: AsJson = False,
) -> None:
    """Copy a store with fewer bits or fewer layers, without the target. The same command again resumes."""
    from dflash_extract.commands.convert import convert

    convert(store, copy, settings)
    _print_written(copy, as_json)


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
    if facts["empty_sources"]:
        summary += f"; nothing came from {', '.join(abridged(facts['empty_sources']))}"
    print(printable(summary))


def _print_verified(store: str, result: dict[str, Any]) -> None:
    for problem in result["problems"]:
        for file in problem["files"]:
            print(f"{problem['record']}: {file} is {problem['cause']}")
    if result["ok"]:
        summary = f"{store} is whole"
        if result["documents_recomputed"]:
            summary += f", and {result['documents_recomputed']} documents match the target"
        print(summary)


def _print_table(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        if name == "bits" and value is None:  # --codec chose the coding
            continue
        lines = [_readable(value)]
        if name == "remarks" and value:
            lines = [_readable({remark: count}) for remark, count in value.items()]
        if name == "sources" and value:
            lines = abridged([_readable({source: counts}) for source, counts in largest_first(value).items()])
        if name == "empty_sources":
            lines = [_readable(abridged(value))]
        print(printable(f"{name:<{_NAME_WIDTH}}{lines[0]}"))
        for line in lines[1:]:
            print(printable(" " * _NAME_WIDTH + line))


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
