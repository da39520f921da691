"""The files that describe a run, and the one parser of each. `checkpoints.py` has the others.

    run.json         what is trained on which stores; a resume is checked against it
    config.toml      the settings with their defaults filled in, so that `--config` can repeat the run
    metrics.jsonl    a line for each logged step
    validation.json  the latest validation, document by document
    documents.bin    hashes of the conversations and answers that it trained on, and held_out.bin of those held out

The hashes cover earlier runs too, through `--init` and `--from-checkpoint`. With them, `eval` and later runs keep
training data out of validation, and validation data out of training.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import numpy as np
import tomli_w
from pydantic import BaseModel, Field

from dflash_shared.drafter_files import RUN_FILE, RUN_VERSION
from dflash_shared.errors import DFlashError
from dflash_shared.settings import CONFIG_VERSION, read_toml, require_version
from dflash_shared.storage.location import Location, write_atomically
from dflash_shared.storage.sealed import from_json, sealed, unsealed
from dflash_shared.store.layout import TargetInfo
from dflash_shared.store.reader import Store, open_store
from dflash_shared.store.records import checksum
from dflash_shared.terminal import note
from dflash_shared.upgrade.runs import upgraded_metrics, upgraded_run
from dflash_train.data.selection import Selection
from dflash_train.drafter.config import DrafterConfig
from dflash_train.settings import Continuation, ResolvedSettings

# Both files have a line with a checksum, and then int64s.
DOCUMENTS_FILE = "documents.bin"  # `unhashed_stages`, and then `trained`
HELD_OUT_FILE = "held_out.bin"
METRICS_FILE = "metrics.jsonl"
VALIDATION_FILE = "validation.json"
SETTINGS_FILE = "config.toml"
Record = TypeVar("Record", bound=BaseModel)


class DataInfo(BaseModel):
    """What the model card says about the training data. The run keeps it, so that an export needs no store."""

    files: list[str]
    documents: int
    tokens: int
    codec: str
    own_answers: bool  # whether the target itself generated all the answers
    longest_document: int | None = None
    shares: dict[str, float] = {}  # of the supervised tokens, by source

    @classmethod
    def from_selection(cls, selection: Selection) -> "DataInfo":
        manifests = [store.manifest for store in selection.stores]
        shares = {source.name: source.share for source in selection.sources}
        sources = [source for manifest in manifests for source in manifest.sources if source.source_name in shares]
        # The fingerprints of the models, and None where that is not known.
        answered_by = {str((source.sampling or {}).get("weights")) for source in sources}
        codecs = []
        for manifest in manifests:
            codec_id, bits = manifest.splits["train"].codec, manifest.settings.get("bits")
            codecs.append(f"{codec_id} at {bits:g} bits a value" if bits else codec_id)
        lengths = selection.index["length"][selection.chosen]
        return cls(
            files=list(dict.fromkeys(PurePosixPath(source.file).name for source in sources)),  # each once, in order
            documents=len(lengths),
            tokens=int(lengths.sum()),
            codec=" and ".join(dict.fromkeys(codecs)),
            own_answers=answered_by == {manifests[0].target.fingerprint},
            longest_document=int(lengths.max()),
            shares=shares,
        )


class Stage(BaseModel):
    """One of the runs that trained a drafter."""

    init: str | None  # its `--init`
    after_step: int  # of the stage before, if it continued a checkpoint of that; otherwise 0
    last_step: int
    store_ids: list[str]
    data: DataInfo | None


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


def write_record(place: Location, key: str, record: BaseModel, indent: int | None = None) -> None:
    place.write(key, sealed(record.model_dump(mode="json"), indent).encode())


def read_record(place: Location, key: str, kind: type[Record], fix: str, upgrade: Callable = dict) -> Record | None:
    """Read a JSON file as `kind`, or return None if it is missing. `fix` ends the error if it is damaged."""
    content = place.read(key)
    if content is None:
        return None
    try:
        supported_version = kind.model_fields["format_version"].default
        # The version comes first, since a later release may compute its checksum in another way.
        require_version(json.loads(content)["format_version"], supported_version, f"{place}/{key}")
        return kind.model_validate(upgrade(unsealed(content)))
    except (ValueError, LookupError, TypeError):
        raise DFlashError(f"{place}/{key} is damaged; {fix}") from None


def run_at(place: Path | str) -> RunInfo | None:
    """Read the `run.json` in a folder or on S3, if there is one."""
    fix = "restore it, or copy the one that the run's command writes to a new --out"
    return read_record(Location(place), RUN_FILE, RunInfo, fix, upgraded_run)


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
    if settings.drafter != "dflash2":
        unused.add("strict_selector")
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
        # A run of an earlier release has only the path as it was given.
        config = read_toml(f"{run}/{SETTINGS_FILE}")
        paths.append([config["store"], *config.get("add_store", ())][number])

    for path in dict.fromkeys(paths):
        with suppress(DFlashError):
            store = open_store(path)
            if store_id in store.ids:
                return store
    where = f"at {paths[0]}" if paths else f"with the id {store_id}"
    raise DFlashError(
        f"{run} was trained on a store {where}, which cannot be opened or has been replaced or edited; {fix}"
    )


@dataclass(frozen=True)
class History:
    """All that a drafter's files say of its training. Another trainer's say nothing."""

    stages: list[Stage] = field(default_factory=list)  # the earliest first
    # The keys of conversations, and the hashes of answers or documents, sorted.
    trained: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    unhashed_stages: int = 0  # how many of the first stages have none among those, as an export has none
    held_out: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # by any of the stages

    def has_trained_on(self, hashes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.trained, hashes, "left") < np.searchsorted(self.trained, hashes, "right")


def read_history(run: Path, stages: list[Stage]) -> History:
    trained = _read_hashes(run, DOCUMENTS_FILE, "its documents are known only by their store")
    held_out = _read_hashes(run, HELD_OUT_FILE, "what it held out is known only from the stores")
    return History(stages, trained[1:], int(trained[0]) if len(trained) else len(stages), held_out)


def write_history(run: Path, selection: Selection, earlier: History) -> None:
    """Record what this run and the stages before it train on and hold out. The last file marks both as written."""
    trained = np.sort(np.append(selection.trained_hashes(), earlier.trained))  # `np.unique` is far slower
    trained = np.append(earlier.unhashed_stages, trained[np.diff(trained, prepend=-1) != 0])
    for name, hashes in (HELD_OUT_FILE, selection.held_out), (DOCUMENTS_FILE, trained):
        content = hashes.astype("<i8").tobytes()
        Location(run).write(name, checksum(content).encode() + b"\n" + content)


def _read_hashes(run: Path, name: str, consequence: str) -> np.ndarray:
    content = Location(run).read(name)
    expected, _, payload = (content or b"").partition(b"\n")
    if checksum(payload).encode() == expected:
        return np.frombuffer(payload, "<i8")
    if content is not None:
        note(f"warning: {run / name} is damaged, so {consequence}")
    return np.empty(0, np.int64)
