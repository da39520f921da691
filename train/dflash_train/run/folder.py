"""The files that describe a run, and the one parser of each. `checkpoints.py` and `history.py` have the others.

run.json         what is trained on which stores; a resume is checked against it
config.toml      the settings with their defaults filled in, so that `--config` can repeat the run
metrics.jsonl    a line for each logged step
validation.json  the latest validation, document by document
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, Field

from dflash_shared.drafter_files import RUN_FILE, RUN_VERSION
from dflash_shared.errors import DFlashError
from dflash_shared.settings import CONFIG_VERSION, read_toml, require_version
from dflash_shared.storage.local import is_remote, with_nfs_retries, write_atomically
from dflash_shared.storage.location import Location
from dflash_shared.storage.sealed import from_json, sealed, unsealed
from dflash_shared.store.layout import TargetInfo
from dflash_shared.store.reader import Store, open_store
from dflash_shared.upgrade import upgraded_metrics, upgraded_run
from dflash_train.drafter.config import DrafterConfig
from dflash_train.run.history import DataInfo, Stage
from dflash_train.settings import Continuation, ResolvedSettings

METRICS_FILE = "metrics.jsonl"
VALIDATION_FILE = "validation.json"
SETTINGS_FILE = "config.toml"


class Parent(BaseModel):
    """What a run records of its `--from-checkpoint`, so that it can be resumed after that is gone."""

    step: int
    tokens_seen: int
    store_ids: list[str]
    settings: dict[str, Any]
    continuation: Continuation


class RunInfo(BaseModel):
    """The content of `run.json`."""

    format_version: int = RUN_VERSION
    store_id: str
    target: TargetInfo
    drafter: DrafterConfig
    settings: dict[str, Any]  # only those that decide the result, which a resume must repeat
    start: DrafterConfig | None = None  # the shape of --init or --from-checkpoint
    data: DataInfo | None = None
    added_store_ids: list[str] = []
    store_paths: list[str] = []  # absolute, in the order of `store_ids`
    parent: Parent | None = None
    continuation: Continuation = Continuation()
    earlier_stages: list[Stage] = []
    has_recorded_draw: bool = False  # if so, `--fraction` stands for the documents in its history
    warning: str = Field(default="", exclude=True)  # from the upgrade of an earlier format, for whoever resumes the run

    @property
    def store_ids(self) -> list[str]:
        return [self.store_id, *self.added_store_ids]

    def stages(self, step: int) -> list[Stage]:
        """Return all the training that led to this run's checkpoint at a step."""
        own = Stage(
            init=self.settings["init"],
            after_step=self.continuation.step,
            last_step=step,
            store_ids=self.store_ids,
            data=self.data,
        )
        return [*self.earlier_stages, own]


def recorded_settings(run: RunInfo | Parent) -> ResolvedSettings:
    """Return the settings that decide a run's result. The others have their defaults."""
    return ResolvedSettings.model_validate(run.settings | {"store": "", "out": "", "continuation": run.continuation})


def read_run(run: Path) -> RunInfo:
    """Read the `run.json` of a local run, which must have one."""
    file = run / RUN_FILE
    return parse_run(with_nfs_retries("read", file, file.read_bytes), run)


def run_at(place: Path | str) -> RunInfo | None:
    """Read the `run.json` in a folder or on S3, if there is one."""
    content = Location(place).read(RUN_FILE)
    return None if content is None else parse_run(content, place)


def parse_run(content: bytes, run: Path | str) -> RunInfo:
    try:
        # The version comes first, since a later release may compute its checksum in another way.
        require_version(json.loads(content)["format_version"], RUN_VERSION, run)
        return RunInfo.model_validate(upgraded_run(unsealed(content)))
    except (ValueError, LookupError, TypeError):
        raise DFlashError(
            f"{run}/{RUN_FILE} is damaged or does not describe a run; restore it, "
            "or copy the one that the run's command writes to a new --out"
        ) from None


def write_run(run: Path, info: RunInfo) -> None:
    write_atomically(run / RUN_FILE, sealed(info.model_dump(mode="json"), indent=2))


def write_config(run: Path, settings: ResolvedSettings) -> None:
    # Settings that this run has no use for are left out. They then get their defaults if the file is used again with
    # another --drafter.
    unused = set(settings.continuation.derived_ramps)  # which would be wrong for another length
    if not settings.rank:
        unused.add("rank")
        if not settings.sample_from_anchor:
            unused.add("sample_from_anchor")
    if settings.init:
        unused.add("local_start")
    values = settings.model_dump(mode="json", exclude_none=True, exclude=unused)
    write_atomically(run / SETTINGS_FILE, tomli_w.dumps({"format_version": CONFIG_VERSION} | values))


def read_metrics(run: Location) -> list[dict[str, Any]]:
    """Return the lines of a run's `metrics.jsonl`, without any that is half written or damaged."""
    lines = []
    for text in (run.read(METRICS_FILE) or b"").splitlines():
        with suppress(ValueError):
            lines.append(from_json(text))
    return [upgraded_metrics(line) for line in lines if isinstance(line, dict) and isinstance(line.get("step"), int)]


def find_store(run: str | Path, info: RunInfo, store_id: str, fix: str) -> Store:
    """Open one of the run's stores, with all that has been appended since. `fix` ends the error if it is gone.

    A path may have come to stand for another store, so the id decides.
    """
    number = info.store_ids.index(store_id)
    paths = info.store_paths[number : number + 1]
    with suppress(DFlashError, LookupError):
        # The path as it was given still holds if the run and the store were moved together.
        config = read_toml(f"{run}/{SETTINGS_FILE}")
        given = [config["store"], *config.get("add_store", ())][number]
        paths.append(given)
        if not is_remote(given) and not is_remote(run):
            paths += [str(folder / given) for folder in Path(run).resolve().parents]

    for path in dict.fromkeys(paths):
        with suppress(DFlashError):
            store = open_store(path)
            if store_id in store.ids:
                return store
    where = f"at {paths[0]}" if paths else f"with the id {store_id}"
    raise DFlashError(f"{run} was trained on a store {where}, which cannot be opened or has been replaced; {fix}")
