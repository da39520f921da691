"""The two files that describe a run. `checkpoints.py` has the rest of its folder.

`run.json` says what is trained on which store, and a resume is checked against it. `config.toml` has the settings with
their defaults filled in, so that `--config` can repeat the run.
"""

import json
from pathlib import Path, PurePosixPath

import tomli_w
from pydantic import BaseModel

from dflash_shared.drafter_files import RUN_FILE, RUN_VERSION
from dflash_shared.errors import DFlashError
from dflash_shared.settings import CONFIG_VERSION, require_same, require_version
from dflash_shared.storage.local import is_vacant, patiently, write_atomically
from dflash_shared.storage.sealed import sealed, unsealed
from dflash_shared.store.layout import Manifest, TargetInfo
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.kinds import DRAFTERS
from dflash_train.settings import IMPLIED_SETTINGS, ResolvedSettings

METRICS_FILE = "metrics.jsonl"
VALIDATION_FILE = "validation.json"
_CONFIG_FILE = "config.toml"


class DataInfo(BaseModel):
    """What the model card says about the training data. The run keeps it, so that an export needs no store."""

    files: list[str]
    documents: int
    tokens: int
    codec: str
    own_answers: bool  # whether the target itself generated all the answers

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "DataInfo":
        file_names = [PurePosixPath(source.file).name for source in manifest.sources]
        answered_by = set()  # the fingerprints of the models, and None where that is not known
        for source in manifest.sources:
            sampling = source.sampling or {}
            answered_by.add(sampling.get("weights"))
        split = manifest.splits["train"]
        return cls(
            files=list(dict.fromkeys(file_names)),  # each name once, in order
            documents=split.documents,
            tokens=split.tokens,
            codec=split.codec,
            own_answers=answered_by == {manifest.target.fingerprint},
        )


class RunInfo(BaseModel):
    """The content of `run.json`."""

    format_version: int = RUN_VERSION
    store_id: str
    target: TargetInfo
    drafter: DrafterConfig
    settings: dict[str, object]  # only those that decide the result, which a resume must repeat
    start: DrafterConfig | None = None  # the shape of --init
    data: DataInfo | None = None


def read_run(run: Path) -> RunInfo:
    file = run / RUN_FILE
    return parse_run(patiently("read", file, file.read_bytes), run)


def parse_run(content: bytes, run: Path | str) -> RunInfo:
    """Return what the `run.json` of this run holds, or raise if it is damaged."""
    file = f"{run}/{RUN_FILE}"
    try:
        # The version comes first, since a later release may compute its checksum in another way.
        require_version(json.loads(content)["format_version"], RUN_VERSION, run)
        values = unsealed(content)
        values["settings"] = IMPLIED_SETTINGS | values["settings"]  # an earlier release had fewer settings
        return RunInfo.model_validate(values)
    except (ValueError, LookupError, TypeError):
        raise DFlashError(
            f"{file} is damaged or does not describe a run; restore it, "
            "or copy the one that the run's command writes to a new --out"
        ) from None


def check_destination(run: Path, wanted: RunInfo, epochs: int | None) -> None:
    """Refuse the folder unless it is vacant, or holds a run with the same store and settings.

    epochs: `--epochs`, if that is how the length was given.
    """
    if is_vacant(run):
        return
    if not (run / RUN_FILE).is_file():
        raise DFlashError(f"{run} exists and is not a run; choose a new or empty folder as --out")
    saved = read_run(run)
    if saved.store_id != wanted.store_id:
        raise DFlashError(f"{run} was trained from another store; repeat its --store or choose another --out")

    # Under --epochs the steps follow from other settings. They are compared last, so that the error names the cause.
    all_but_steps = {name: value for name, value in wanted.settings.items() if name != "steps"}
    require_same(saved.settings, all_but_steps, run, "--out")
    saved_steps = saved.settings["steps"]
    wanted_steps = wanted.settings["steps"]
    if epochs and saved_steps != wanted_steps:
        raise DFlashError(
            f"{run} has {saved_steps} steps and --epochs {epochs} gives {wanted_steps}; "
            "repeat its length or choose another --out"
        )
    require_same(saved.settings, wanted.settings, run, "--out")


def write_run(run: Path, info: RunInfo) -> None:
    write_atomically(run / RUN_FILE, sealed(info.model_dump(mode="json"), indent=2))


def write_config(run: Path, settings: ResolvedSettings) -> None:
    # Settings that this run has no use for are left out. They then get their defaults if the file is used again with
    # another --drafter or --train-vocab.
    unused = set()
    if not settings.rank:
        unused.add("rank")
        if not DRAFTERS[settings.drafter].kind.drafts_from_anchor:
            unused.add("sample_from_anchor")
    if not settings.train_vocab:
        unused.add("vocab_correction")
    values = settings.model_dump(mode="json", exclude_none=True, exclude=unused)
    write_atomically(run / _CONFIG_FILE, tomli_w.dumps({"format_version": CONFIG_VERSION} | values))
