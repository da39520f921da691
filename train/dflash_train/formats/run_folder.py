"""A run on disk: its resolved config, and what it trains on which store."""

import json
from pathlib import Path, PurePosixPath

import tomli_w
from pydantic import BaseModel

from dflash_shared.drafter_files import RUN_FILE, RUN_VERSION
from dflash_shared.errors import DFlashError
from dflash_shared.settings import CONFIG_VERSION, require_same, require_version
from dflash_shared.storage.local import is_vacant, write_atomically
from dflash_shared.store.layout import Manifest, TargetInfo
from dflash_train.drafter.config import DrafterConfig
from dflash_train.settings import IMPLIED_SETTINGS, ResolvedSettings

METRICS_FILE, VALIDATION_FILE = "metrics.jsonl", "validation.json"


class DataInfo(BaseModel):
    """For the model card."""

    files: list[str]
    documents: int
    tokens: int
    codec: str
    own_answers: bool

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "DataInfo":
        weights = {(each.sampling or {}).get("weights") for each in manifest.sources}
        return cls(
            files=list(dict.fromkeys(PurePosixPath(each.file).name for each in manifest.sources)),
            own_answers=weights == {manifest.target.fingerprint},
            **manifest.splits["train"].model_dump(include={"documents", "tokens", "codec"}),
        )


class RunInfo(BaseModel):
    format_version: int = RUN_VERSION
    store_id: str
    target: TargetInfo
    drafter: DrafterConfig
    settings: dict[str, object]  # those that decide the result
    start: DrafterConfig | None = None  # the shape of --init
    data: DataInfo | None = None


def read_run(run: Path) -> RunInfo:
    file = run / RUN_FILE
    try:
        values = json.loads(file.read_bytes())
        require_version(values["format_version"], RUN_VERSION, run)
        return RunInfo.model_validate(values | {"settings": IMPLIED_SETTINGS | values["settings"]})
    except (ValueError, LookupError, TypeError):
        raise DFlashError(f"{file} does not describe a run; give a folder that `dflash-train run` wrote") from None


def check_destination(run: Path, wanted: RunInfo, epochs: int | None) -> None:
    """The folder must be vacant, or a run that this very request began."""
    if is_vacant(run):
        return
    if not (run / RUN_FILE).is_file():
        raise DFlashError(f"{run} exists and is not a run; choose a new or empty folder as --out")
    saved = read_run(run)
    if saved.store_id != wanted.store_id:
        raise DFlashError(f"{run} was trained from another store; repeat its --store or choose another --out")
    # The steps last, since under --epochs they follow from the other settings.
    require_same(saved.settings, {n: v for n, v in wanted.settings.items() if n != "steps"}, run, "--out")
    before, now = saved.settings["steps"], wanted.settings["steps"]
    if epochs and before != now:
        raise DFlashError(
            f"{run} has {before} steps and --epochs {epochs} gives {now}; repeat its length or choose another --out"
        )
    require_same(saved.settings, wanted.settings, run, "--out")


def write_run(run: Path, info: RunInfo, settings: ResolvedSettings) -> None:
    write_atomically(run / RUN_FILE, info.model_dump_json(indent=2))
    unused = set() if settings.rank else {"rank", "sample_from_anchor"}  # another --drafter then gets its defaults
    if not settings.train_vocab:
        unused.add("vocab_correction")
    config = {"format_version": CONFIG_VERSION} | settings.model_dump(mode="json", exclude_none=True, exclude=unused)
    write_atomically(run / "config.toml", tomli_w.dumps(config))
