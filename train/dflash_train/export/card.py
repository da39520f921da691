"""An export's model card and lineage, which are made to be published.

They hold no local path, and name sources and files only with `--describe-data`. Text from the user appears only as
code, so that the Hub renders none of it as markup.
"""

import json
from collections import defaultdict
from importlib.metadata import version
from pathlib import PurePosixPath
from typing import Any, cast

import tomli_w

from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.export.engines import ADVICE, ENGINES, VERSIONS, DraftVocab, usage, why_engine_refuses
from dflash_train.export.markdown import code, code_block
from dflash_train.export.speed import HEADING, NOT_MEASURED
from dflash_train.formats.choosing import DOCUMENTS, INTERVAL, SCORE
from dflash_train.formats.costs import local_model
from dflash_train.formats.history import DataInfo, Stage
from dflash_train.formats.run_folder import RunInfo

_ENGINE_TITLES = {"vllm": "vLLM", "sglang": "SGLang", "dflash": "The dflash package"}  # the others go by their names
_SHOWN_FILES = 10
_PRIVATE_SETTINGS = ("init", "from_checkpoint", "mix")  # their values are paths or source names
_DRAFT_VOCAB = "\n\nThis export drafts only the {:,} commonest tokens, and may accept less than the whole LM head did."


def public_lineage(info: RunInfo, step: int, describe_data: bool) -> list[Stage]:
    """Return the stages without paths, and without names unless `describe_data` is set.

    A source that this run's `--mix` leaves out is never named, even in an earlier stage that trained on it.
    """
    mix = cast(dict[str, float], info.settings.get("mix") or {})
    excluded = {name for name, weight in mix.items() if not weight}
    stages = [stage.model_copy(deep=True) for stage in info.stages(step)]
    for stage in stages:
        stage.init = stage.init and "another drafter"  # a relative path cannot be told from a Hub id
        if stage.data:
            shares: dict[str, float] = defaultdict(float)
            for name, share in stage.data.shares.items():
                if describe_data and name not in excluded:
                    shares[PurePosixPath(name).name] += share  # a source whose stem is ambiguous is named by its path
            if not describe_data or excluded.intersection(stage.data.shares):  # a file may bear its source's name
                stage.data.files = []
            stage.data.shares = dict(shares)
    return stages


def model_card(
    info: RunInfo, stages: list[Stage], record: dict[str, Any], layout: str, vocab: DraftVocab | None = None
) -> str:
    """Return the card as Markdown. `stages` are from `public_lineage`, and `record` is the checkpoint's."""
    title = DRAFTERS[info.drafter.drafter].kind.title
    is_on_hub = bool(info.target.revision)
    paragraphs = [
        _metadata(info),
        f"# A {title} drafter for {code(info.target.model if is_on_hub else local_model(info.target))}",
        _introduction(info, stages[-1].last_step),
        HEADING,
        NOT_MEASURED,
        "## Acceptance",
        _acceptance(record) + (_DRAFT_VOCAB.format(vocab.size) if vocab else ""),
        "## Serving",
        "Replace `DRAFTER` with this drafter's folder or Hub id"
        + ("." if is_on_hub else ", and `TARGET` with the target's."),
    ]
    for engine in ENGINES[layout]:
        paragraphs += [f"### {_ENGINE_TITLES.get(engine, engine)}", _serving(engine, info, vocab)]
    paragraphs += [
        "## Data",
        _data(stages[-1].data),
        _longest_context(stages),
        "## Lineage",
        _lineage(stages),
        "## Recipe",
        _recipe(info),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _metadata(info: RunInfo) -> str:
    """Return the YAML header that the Hub reads."""
    lines = ["---"]
    # Only a target from the Hub has a revision, and the Hub refuses an upload with any other base model.
    if info.target.revision:
        lines.append(f"base_model: {json.dumps(info.target.model)}")
    lines += [f"tags: [speculative-decoding, {info.drafter.drafter}]", "---"]
    return "\n".join(lines)


def _introduction(info: RunInfo, step: int) -> str:
    target = info.target
    weights = f"revision {code(target.revision)}" if target.revision else f"fingerprint {code(target.fingerprint)}"
    return (
        f"It drafts {info.drafter.drafted} tokens at a time for that model at {weights}, and is of no use without it. "
        f"Exported by dflash-offline {version('dflash-offline')} at step {step:,} of {info.settings['steps']:,}."
    )


def _acceptance(record: dict[str, Any]) -> str:
    if SCORE not in record:
        return "Not measured at this step. `dflash-train eval` measures it on any store of the target."
    interval = "no interval"
    if record.get(INTERVAL):
        interval = "95% interval {:.2f} to {:.2f}".format(*record[INTERVAL])
    count = f"{record[DOCUMENTS]:,} " if record.get(DOCUMENTS) else ""
    return (
        f"**{record[SCORE]:.2f}** tokens for each pass of the target ({interval}), by replaying {count}held-out "
        "documents of the data below. That equals live decoding only where the answers are the target's own."
    )


def _serving(engine: str, info: RunInfo, vocab: DraftVocab | None) -> str:
    why = why_engine_refuses(engine, info.drafter, info.target, vocab)
    if why:
        return f"Not usable: {why}."
    target = info.target if info.target.revision else info.target.model_copy(update={"model": "TARGET"})
    example = usage(engine, info.drafter, target, "DRAFTER")
    advice = f"It needs {VERSIONS[engine]}. {ADVICE.get(engine, '')}"
    return f"{code_block(example.language, example.code)}\n\n{advice.rstrip()}"


def _data(data: DataInfo | None) -> str:
    if data is None:
        return "Not recorded."
    files = ", from " * bool(data.files) + ", ".join(code(file) for file in data.files[:_SHOWN_FILES])
    if len(data.files) > _SHOWN_FILES:
        files += " and more"
    if len(data.shares) > 1:
        largest = sorted(data.shares, key=data.shares.__getitem__, reverse=True)[:_SHOWN_FILES]
        files += (
            " (by supervised tokens: " + ", ".join(f"{data.shares[name]:.0%} {code(name)}" for name in largest) + ")"
        )
    whose = "are the target's own" if data.own_answers else "are not known to be the target's own"
    return (
        f"{data.documents:,} documents with {data.tokens:,} tokens{files}. The answers {whose}. "
        f"States were stored as {code(data.codec)}."
    )


def _longest_context(stages: list[Stage]) -> str:
    lengths = [stage.data.longest_document for stage in stages if stage.data and stage.data.longest_document]
    if not lengths:
        return "The longest context trained on was not recorded."
    return f"The longest context trained on is {max(lengths):,} tokens. Acceptance may fall on longer ones."


def _lineage(stages: list[Stage]) -> str:
    """List every run that the weights went through, the earliest first."""
    lines = []
    for number, stage in enumerate(stages, 1):
        start = "random weights"
        if stage.after_step:
            start = "the checkpoint above"
        elif stage.init:
            start = f"the weights of {stage.init}"
        steps = f"Steps {stage.after_step + 1:,} to {stage.last_step:,}"
        lines.append(f"{number}. {steps}, from {start}. Data: {_data(stage.data)}")
    return "\n".join(lines)


def _recipe(info: RunInfo) -> str:
    settings = {name: value for name, value in info.settings.items() if value is not None}  # TOML has no null
    left_out = [f"# {name} was set, and is not shown\n" for name in _PRIVATE_SETTINGS if settings.pop(name, None)]
    return code_block("toml", "".join(left_out) + tomli_w.dumps(settings).strip())
