"""The two files that describe a run. `checkpoints.py` has the rest of its folder.

`run.json` says what is trained on which store, and a resume is checked against it. `config.toml` has the settings with
their defaults filled in, so that `--config` can repeat the run.
"""

import json
import shlex
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import BaseModel, Field

from dflash_shared.drafter_files import RUN_FILE, RUN_VERSION
from dflash_shared.errors import DFlashError
from dflash_shared.settings import CONFIG_VERSION, require_same, require_version
from dflash_shared.storage.local import is_remote, is_vacant, patiently, write_atomically
from dflash_shared.storage.location import Location
from dflash_shared.storage.sealed import sealed, unsealed
from dflash_shared.store.layout import TargetInfo
from dflash_shared.upgrade import upgraded_run
from dflash_train.drafter.config import DrafterConfig
from dflash_train.formats.choosing import branch_point
from dflash_train.formats.history import DataInfo, Stage
from dflash_train.settings import Continuation, ResolvedSettings, TrainSettings

METRICS_FILE = "metrics.jsonl"
VALIDATION_FILE = "validation.json"
SETTINGS_FILE = "config.toml"


class Parent(BaseModel):
    """What a run keeps of the one that it went on from, so that it can be resumed without that."""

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
    settings: dict[str, object]  # only those that decide the result, which a resume must repeat
    start: DrafterConfig | None = None  # the shape of --init or --from-checkpoint
    data: DataInfo | None = None
    added_store_ids: list[str] = []
    store_paths: list[str] = []  # absolute, in the order of `store_ids`
    parent: Parent | None = None  # of --from-checkpoint
    continuation: Continuation = Continuation()
    earlier_stages: list[Stage] = []
    has_recorded_draw: bool = False  # if so, `--fraction` stands for the documents in its history
    warning: str = Field(default="", exclude=True)  # from the upgrade of an earlier format, for whoever resumes the run

    @property
    def store_ids(self) -> list[str]:
        return [self.store_id, *self.added_store_ids]

    def stages(self, step: int) -> list[Stage]:
        """Return the lineage of this run's checkpoint at a step."""
        init = self.settings["init"]
        own = Stage(
            init=str(init) if init else None,
            after_step=self.continuation.step,
            last_step=step,
            store_ids=self.store_ids,
            data=self.data,
        )
        return [*self.earlier_stages, own]


def read_run(run: Path) -> RunInfo:
    file = run / RUN_FILE
    return parse_run(patiently("read", file, file.read_bytes), run)


def run_at(place: str) -> RunInfo | None:
    """Return the description of the run in a folder or on S3, or None if there is none."""
    content = Location(place).read(RUN_FILE)
    return parse_run(content, place) if content else None


def parse_run(content: bytes, run: Path | str) -> RunInfo:
    """Return what the `run.json` of this run holds, or raise if it is damaged."""
    file = f"{run}/{RUN_FILE}"
    try:
        # The version comes first, since a later release may compute its checksum in another way.
        require_version(json.loads(content)["format_version"], RUN_VERSION, run)
        return RunInfo.model_validate(upgraded_run(unsealed(content)))
    except (ValueError, LookupError, TypeError):
        raise DFlashError(
            f"{file} is damaged or does not describe a run; restore it, "
            "or copy the one that the run's command writes to a new --out"
        ) from None


def check_destination(run: Path, wanted: RunInfo, asked: TrainSettings) -> None:
    """Refuse the folder unless it is vacant, or holds a run with the same stores and settings."""
    if is_vacant(run):
        return
    if not (run / RUN_FILE).is_file():
        raise DFlashError(f"{run} exists and is not a run; choose a new or empty folder as --out")
    saved = read_run(run)
    if saved.store_id != wanted.store_id:
        raise DFlashError(f"{run} was trained from another store; repeat its --store or choose another --out")
    if saved.added_store_ids != wanted.added_store_ids:
        raise DFlashError(
            f"{run} was trained with other added stores; repeat each --add-store in order, or go on in a new run: "
            + command_to_go_on(asked, "--epochs 1")
        )

    # Under --epochs the steps follow from other settings. They are compared last, so that the error names the cause.
    by_steps = ("steps", "warmup", "noise_warmup") if saved.parent else ("steps",)  # a continued run's ramps do too
    require_same(
        saved.settings, {name: value for name, value in wanted.settings.items() if name not in by_steps}, run, "--out"
    )
    saved_steps = int(str(saved.settings["steps"]))
    wanted_steps = int(str(wanted.settings["steps"]))
    length = f"{run} was made with --steps {saved_steps} (now {wanted_steps})"
    if asked.epochs:
        length = f"{run} has {saved_steps} steps and --epochs {asked.epochs} gives {wanted_steps}"
    if wanted_steps > saved_steps:
        command = command_to_go_on(asked, f"--steps {wanted_steps}", branch_point(run))
        raise DFlashError(f"{length}; extend it in a new run: {command}")
    if wanted_steps < saved_steps:
        raise DFlashError(f"{length}; repeat its length or choose another --out")
    require_same(saved.settings, wanted.settings, run, "--out")


def command_to_go_on(asked: TrainSettings, length: str, step: int | None = None) -> str:
    """Return the command that continues the run at `--out` in a new folder. `length` is the flag for its steps."""
    out = str(asked.out).rstrip("/")
    if not is_remote(out) and Path(out).name in ("", ".."):
        out = str(Path(out).resolve())
    words = ["dflash-train", "run", "--store", str(asked.store)]
    for path in asked.add_store or ():
        words += ["--add-store", str(path)]
    words += ["--from-checkpoint", f"{out}:{step}" if step else out, "--out", f"{out}-more"]
    return f"{shlex.join(words)} {length}"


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
