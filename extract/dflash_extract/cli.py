"""`dflash-extract`. Commands import their work when called, so that `--help` is quick."""

import json
from typing import Annotated, Any

import typer

from dflash_extract.settings import ConvertSettings, ExtractSettings, GenerateSettings, PreviewSettings, VerifySettings
from dflash_shared.cli_builder import AsJson, new_app, plain_errors, with_settings
from dflash_shared.errors import DFlashError
from dflash_shared.settings import shown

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
    if settings.server is None:
        from dflash_extract.generate.local import generate
    elif settings.chat_template:
        raise DFlashError("--chat-template has no effect on a --server; give the template to the server itself")
    else:
        from dflash_extract.generate.regenerate import regenerate as generate

    print(f"{settings.out} holds {generate(settings):,} answers")


@app.command(epilog="Example: dflash-extract preview --model Qwen/Qwen3-8B --data answers.jsonl")
@plain_errors
@with_settings(PreviewSettings)
def preview(settings: PreviewSettings, as_json: AsJson = False) -> None:
    """Show documents with their supervised tokens marked, and a summary of lengths. No weights are loaded."""
    from dflash_extract.commands.preview import preview, print_preview

    facts, verdict = preview(settings)
    if facts["documents"] or not verdict:
        print(json.dumps(facts)) if as_json else print_preview(facts)
    if verdict:
        raise verdict


@app.command(epilog="Example: dflash-extract run --model Qwen/Qwen3-8B --data answers.jsonl --store store")
@plain_errors
@with_settings(ExtractSettings)
def run(settings: ExtractSettings, as_json: AsJson = False) -> None:
    """Write the target's states for a set of conversations to a store. The same command again resumes and repairs."""
    from dflash_extract.commands.extract import extract
    from dflash_extract.plan.planning import dry_run

    if settings.dry_run:
        facts = dry_run(settings)
        _print_facts(facts if as_json else _dry_run_in_words(facts), as_json)
    elif extract(settings):
        _print_written(str(settings.store), as_json)


@app.command(epilog="Example: dflash-extract info store")
@plain_errors
def info(store: StoreArgument, as_json: AsJson = False) -> None:
    """Describe a store, finished or not."""
    from dflash_extract.commands.info import describe

    _print_facts(describe(store), as_json)


@app.command(epilog="Example: dflash-extract verify store")
@plain_errors
@with_settings(VerifySettings)
def verify(store: StoreArgument, settings: VerifySettings, as_json: AsJson = False) -> None:
    """Check every file of a store against its checksum, and name the bad ones."""
    from dflash_extract.commands.verify import verify

    result = verify(store, settings)
    problems, recomputed = result["problems"], result["documents_recomputed"]
    lines = [f"{each['record']}: {file} is {each['cause']}" for each in problems for file in each["files"]]
    whole = f"{store} is whole" + (f", and {recomputed} documents match the target" if recomputed else "")
    print(json.dumps(result) if as_json else "\n".join(lines) or whole)
    if problems:
        cure = "delete the files named, then " if recomputed else ""
        raise DFlashError(
            f"{store} has damaged or missing files; {cure}repeat the command that wrote them, with its --append if any"
        )


@app.command(epilog="Example: dflash-extract convert store small --codec joint")
@plain_errors
@with_settings(ConvertSettings)
def convert(
    store: StoreArgument,
    copy: Annotated[str, typer.Argument(help="Where to write the new store.")],
    settings: ConvertSettings,
    as_json: AsJson = False,
) -> None:
    """Copy a store with a smaller codec or fewer layers, without the target. The same command again resumes."""
    from dflash_extract.commands.convert import convert

    convert(store, copy, settings)
    _print_written(copy, as_json)


def _dry_run_in_words(facts: dict[str, Any]) -> dict[str, Any]:
    """The same facts, with each estimate in its unit and with what it rests on."""
    from dflash_extract.plan.sizing import readable

    lines = dict(facts)
    lines["size"] = readable(lines.pop("bytes"))
    free = lines.pop("free_bytes")
    lines["free space"] = "unknown" if free is None else readable(free)
    for name, size in lines.pop("codecs").items():
        parts = f"{readable(size['fixed_bytes'])} fixed + {readable(size['bytes_per_token'])} a token"
        lines[f"with --codec {name}"] = f"{readable(size['bytes'])} = {parts}"
    memory, weights = readable(lines.pop("device_memory_bytes")), readable(lines.pop("weight_bytes"))
    lines["device memory"] = f"about {memory} for each worker, of which {weights} are weights"
    hours, rate = lines.pop("gpu_hours"), lines.pop("assumed_tflops")
    work = f"{lines.pop('flops'):.2g} FLOPs at an assumed {rate} TFLOP/s"
    lines["GPU-hours"] = f"{hours:,.2f}, for {work}" if hours >= 0.01 else f"under 0.01, for {work}"
    return lines


def _print_written(store: str, as_json: bool) -> None:
    from dflash_extract.commands.info import describe

    facts = describe(store)
    summary = f"{store} holds {facts['documents']:,} documents and {facts['tokens']:,} tokens"
    summary += "" if facts["complete"] else ", counting an appended part that is unfinished"
    print(json.dumps(facts) if as_json else summary)


def _print_facts(facts: dict[str, Any], as_json: bool) -> None:
    print(json.dumps(facts) if as_json else "\n".join(f"{name:<23}{_readable(facts[name])}" for name in facts))


def _readable(value: Any) -> str:
    if isinstance(value, dict):
        return (
            ", ".join(
                f"{name} ({_readable(each)})" if isinstance(each, dict) else f"{name} {_readable(each)}"
                for name, each in value.items()
            )
            or "none"
        )
    return f"{value:,.0f}" if type(value) in (int, float) and value > 1 else shown(value)
