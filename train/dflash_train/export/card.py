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

from dflash_shared.engine_targets import RELEASES
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.export.engines import ENGINES, DraftVocab, why_engine_refuses
from dflash_train.export.markdown import code, code_block
from dflash_train.export.speed import HEADING, NOT_MEASURED
from dflash_train.export.usage import MERGED, merging, usage
from dflash_train.formats.choosing import DOCUMENTS, INTERVAL, SCORE
from dflash_train.formats.costs import local_model
from dflash_train.formats.history import DataInfo, Stage
from dflash_train.formats.run_folder import RunInfo

# The others go by their names.
_ENGINE_TITLES = {"vllm": "vLLM", "sglang": "SGLang", "tensorrt-llm": "TensorRT-LLM", "dflash": "The dflash package"}
_ADVICE = {
    "vllm": 'To quantise the drafter, add `"quantization": "fp8"` to the speculative config.',
    "sglang": "To quantise the drafter, add `--speculative-draft-model-quantization fp8`.",
    "llama.cpp": (
        "`convert_hf_to_gguf.py` is at the top of its source tree, and `DRAFTER` must be a folder. To quantise the "
        "drafter, add `--outtype q8_0`. On a CPU the build must be native (`cmake -B build -DGGML_NATIVE=ON`): with a "
        "generic one, verifying a draft can cost more than it saves."
    ),
    "tensorrt-llm": "This command was written from its source and manual, and has not been run.",
}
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
        *_serving(info, layout, vocab),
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


def _serving(info: RunInfo, layout: str, vocab: DraftVocab | None) -> list[str]:
    """Only a model from the Hub has a revision. Any other is a local path, and gets a placeholder."""
    target = info.target.model_copy()
    replacing = "Replace `DRAFTER` with this drafter's folder or Hub id"
    if not target.revision:
        target.model = "TARGET"
        replacing += ", and `TARGET` with the target's folder"
    if target.base_model == info.target.model:
        target.base_model = target.model
    elif target.base_model and not target.base_revision:
        target.base_model = "BASE"
        replacing += ", and `BASE` with the base model's folder"

    paragraphs = [f"{replacing}."]
    if target.remote_code:
        paragraphs.append("The target runs code of its own, so read that before you pass `--trust-remote-code`.")
    if target.base_model:
        merge = f"The target is a PEFT adapter. First write the merged model to `{MERGED}`, with peft 0.22 or later:"
        paragraphs += [merge, merging(target)]
    for engine in ENGINES[layout]:
        paragraphs.append(f"### {_ENGINE_TITLES.get(engine, engine)}")
        if why := why_engine_refuses(engine, info.drafter, info.target, vocab):
            paragraphs.append(f"Not usable: {why}.")
        else:
            advice = f"It is for {RELEASES[engine]} or later. {_ADVICE.get(engine, '')}"
            paragraphs += [usage(engine, info.drafter, target), advice.rstrip()]
    return paragraphs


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
