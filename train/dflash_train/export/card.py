"""An export's model card. Users' text appears only as code, so that it stays text on the Hub."""

import json
import re
from importlib.metadata import version
from typing import Any

import tomli_w

from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.export.engines import ENGINES, usage, why_engine_refuses
from dflash_train.formats.run_folder import RunInfo

_TITLES = {"vllm": "vLLM", "sglang": "SGLang", "dflash": "The dflash package"}
_SHOWN_FILES = 10


def model_card(info: RunInfo, step: int, record: dict[str, Any], layout: str, path: str) -> str:
    """record: the checkpoint's. path: where the commands find the drafter."""
    drafter, target = info.drafter, info.target
    # The Hub refuses an upload whose base model is not a Hub id.
    header = ["---", *([f"base_model: {json.dumps(target.model)}"] if target.revision else [])]
    header += [f"tags: [speculative-decoding, {drafter.drafter}]", "---"]
    revision = f"revision {_code(target.revision)}" if target.revision else f"fingerprint {_code(target.fingerprint)}"
    parts = [
        "\n".join(header),
        f"# A {DRAFTERS[drafter.drafter].title} drafter for {_code(target.model)}",
        f"It drafts {drafter.drafted} tokens at a time for that model at {revision}, and is of no use without it. "
        f"Exported by dflash-offline {version('dflash-offline')} at step {step:,} of {info.settings['steps']:,}.",
        "## Acceptance",
        _acceptance(record),
        "## Serving",
        f"Where the drafter is not at {_code(path)}, give its folder or Hub id in that place.",
    ]
    for engine in ENGINES[layout]:
        against = why_engine_refuses(engine, drafter, target)
        parts.append(f"### {_TITLES.get(engine, engine)}")
        parts.append(f"Not usable: {against}." if against else _block(*usage(engine, drafter, target, path)))
    recipe = tomli_w.dumps({name: value for name, value in info.settings.items() if value is not None})
    return "\n\n".join([*parts, "## Data", _data(info), "## Recipe", _block("toml", recipe.strip())]) + "\n"


def _acceptance(record: dict[str, Any]) -> str:
    if "val_acceptance_length" not in record:
        return "Not measured at this step. `dflash-train eval` measures it on any store of the target."
    return (
        f"**{record['val_acceptance_length']:.2f}** tokens for each pass of the target, by replaying held-out "
        "documents of the data below. That equals live decoding only where the answers are the target's own."
    )


def _data(info: RunInfo) -> str:
    if not (data := info.data):
        return "Not recorded."
    files = ", ".join(map(_code, data.files[:_SHOWN_FILES])) + " and more" * (len(data.files) > _SHOWN_FILES)
    whose = "are the target's own" if data.own_answers else "are not known to be the target's own"
    return (
        f"{data.documents:,} documents with {data.tokens:,} tokens, from {files}. The answers {whose}. "
        f"States were stored as {_code(data.codec)}."
    )


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
