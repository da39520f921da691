"""A run's checkpoints on disk. Each is a folder, `checkpoints/step-NNNNNNN`, with these files:

    model.safetensors      the drafter's weights, whole however many ranks trained them
    optimizer.safetensors  the optimiser's state
    record.json            the checksums of those two and of itself, and what a resume needs besides
    scores.json            the validation scores, added once the step is validated

No file ever changes. A folder gets its name only when it is complete, and loses it before it is deleted. So a crash
leaves no half checkpoint, and the checksums catch later damage. `choosing.py` says which ones are used and kept.
"""

import os
import re
import shutil
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash_shared.drafter_files import RUN_FILE, RUN_VERSION
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.storage.local import PARTIAL, patiently, sync, write_atomically
from dflash_shared.storage.location import Location
from dflash_shared.storage.permissions import make_subfolder
from dflash_shared.storage.sealed import is_sealed, sealed, unsealed
from dflash_shared.terminal import note
from dflash_shared.upgrade import upgraded_record
from dflash_train.formats import sharded_optimizer

FOLDER = "checkpoints"
MODEL = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
RECORD = "record.json"
SCORES = "scores.json"
SHARDED_OPTIMIZER = "optimizer"  # a folder that earlier releases wrote under --fsdp, in place of OPTIMIZER

_NAME = re.compile(r"step-(\d+)")  # a folder that is unfinished or set aside has a suffix
_CHECKSUM_BLOCK_BYTES = 4 * 1024 * 1024
_READ_WRITE_BITS = 0o666


def steps_of(run: Path) -> list[int]:
    """Return the steps that have a checkpoint, in rising order."""
    parent = run / FOLDER
    # `glob` would hide an error, and the run would seem to have none.
    names = patiently("list", parent, lambda: os.listdir(parent) if parent.is_dir() else [])
    return sorted(int(found[1]) for found in map(_NAME.fullmatch, names) if found)


def name_of(step: int) -> str:
    return f"step-{step:07d}"


def folder_of(run: Path, step: int) -> Path:
    return run / FOLDER / name_of(step)


def is_not_optimizer(key: str) -> bool:
    """Say whether a reader that wants only the weights needs this file of a remote run."""
    return not key.endswith(OPTIMIZER) and f"/{SHARDED_OPTIMIZER}/" not in key


def record_of(run: Path, step: int) -> dict[str, Any]:
    """Return a checkpoint's record together with its scores. A missing or damaged file adds nothing."""
    folder = folder_of(run, step)
    return upgraded_record(_read_sealed(folder / RECORD)) | _read_sealed(folder / SCORES)


def _read_sealed(file: Path) -> dict[str, Any]:
    try:
        return unsealed(Location(file.parent).read(file.name) or b"")
    except ValueError:
        return {}


def write(run: Path, step: int, files: Mapping[str, Mapping[str, Tensor]], record_fields: dict[str, Any]) -> None:
    """Write a checkpoint. files: the tensors, by the name of their file. record_fields: further entries to record."""
    folder = folder_of(run, step)
    unfinished = _new_partial_name(folder)
    try:
        with accessing("write", folder):
            make_subfolder(unfinished)
            for name, tensors in files.items():
                write_tensors(unfinished / name, tensors)
            _write_record(unfinished, list(files), record_fields)
            sync(unfinished)
            unfinished.rename(folder)
            sync(folder.parent)  # the new name must be safe from a power cut before an old checkpoint goes
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)  # after a failure, it would keep the disk full


def _write_record(folder: Path, names: list[str], fields: dict[str, Any]) -> None:
    checksums = {name: patiently("read", folder / name, partial(_checksum, folder / name)) for name in names}
    write_atomically(folder / RECORD, sealed({"format_version": RUN_VERSION, "files": checksums} | fields))


def write_scores(run: Path, step: int, scores: dict[str, Any]) -> None:
    write_atomically(folder_of(run, step) / SCORES, sealed(scores))


def add_missing_records(run: Path) -> None:
    """Give a record to each checkpoint of the first release, which wrote none, so that all can be required to."""
    for step in steps_of(run):
        folder = folder_of(run, step)
        if not (folder / RECORD).exists() and not damaged_file(run, step, weights_only=False):
            _write_record(folder, _unrecorded_files(folder), {})


def remove(run: Path, step: int) -> None:
    """Delete a checkpoint. It is renamed first, so that a crash cannot leave half of it under a checkpoint's name."""
    folder = folder_of(run, step)
    with accessing("delete", folder):
        renamed = folder.rename(_new_partial_name(folder))
    # On NFS this fails while someone reads a file. The next resume then tries again.
    shutil.rmtree(renamed, ignore_errors=True)


def set_aside(run: Path, step: int) -> None:
    """Rename a damaged checkpoint, so that it no longer counts and can be replaced."""
    folder = folder_of(run, step)
    aside = folder.with_suffix(".damaged")
    shutil.rmtree(aside, ignore_errors=True)
    with accessing("rename", folder):
        folder.rename(aside)


def remove_partial_folders(run: Path) -> None:
    """Delete what a crash left of the checkpoints that were being written or deleted."""
    for folder in run.glob(f"{FOLDER}/*{PARTIAL}"):
        shutil.rmtree(folder, ignore_errors=True)


def _new_partial_name(folder: Path) -> Path:
    """No name is used twice, or a file from an earlier attempt could end up in a later checkpoint."""
    return folder.with_name(f"{folder.name}.{uuid.uuid4().hex}{PARTIAL}")


def latest_whole(run: Path, *, weights_only: bool) -> int:
    """Return the latest step whose checkpoint is undamaged, or 0 if the run has no checkpoint.

    Damaged ones get a warning. If all are damaged, that is an error, so that a long run does not quietly start again.
    """
    damaged_files: list[Path] = []
    for step in reversed(steps_of(run)):
        damaged = damaged_file(run, step, weights_only=weights_only)
        if damaged is None:
            for file in damaged_files:
                note(f"warning: {file} is missing or damaged; using step {step}")
            return step
        damaged_files.append(damaged)
    if damaged_files:
        raise DFlashError(
            f"{damaged_files[0]} is missing or damaged, and no other checkpoint is whole; restore or remove it"
        )
    return 0


def damaged_record(run: Path, step: int) -> Path | None:
    """Return a checkpoint's record or its scores, if that file is damaged. Only the first release may lack a record."""
    record = folder_of(run, step) / RECORD
    scores = folder_of(run, step) / SCORES
    if scores.exists() and not _read_sealed(scores):
        return scores
    if isinstance(_read_sealed(record).get("files"), dict):
        return None
    if record.exists() or is_sealed(patiently("read", run / RUN_FILE, (run / RUN_FILE).read_bytes)):
        return record
    return None


def damaged_file(run: Path, step: int, *, weights_only: bool) -> Path | None:
    """Return the first file of a checkpoint that is missing or damaged, or None if all are intact."""
    folder = folder_of(run, step)
    if damaged := damaged_record(run, step):
        return damaged
    # With no record there are no checksums, and only the structure of the files can be checked.
    checksums = record_of(run, step).get("files") or dict.fromkeys(_unrecorded_files(folder))

    shards = [name for name in checksums if name.startswith(f"{SHARDED_OPTIMIZER}/")]
    names = [MODEL]
    if not weights_only:
        names += shards or [OPTIMIZER]
    for name in names:
        if name not in checksums or not _is_whole(folder / name, checksums[name]):
            return folder / name

    # A release recorded whichever ranks' files it found, so one can be missing from the record too.
    if shards and not weights_only and not sharded_optimizer.is_complete(folder, shards, MODEL):
        return folder / SHARDED_OPTIMIZER
    return None


def _unrecorded_files(folder: Path) -> list[str]:
    shards = [f"{SHARDED_OPTIMIZER}/{file.name}" for file in (folder / SHARDED_OPTIMIZER).glob("*")]
    return [MODEL, *(shards or [OPTIMIZER])]


def _is_whole(file: Path, expected_checksum: str | None) -> bool:
    """A file that cannot be read, as after an error of the disk or the network, raises: it may well be whole."""

    def attempt() -> bool:
        try:
            checksum = _checksum(file)
            with safe_open(file, "pt"):  # which checks the header against the file's length
                return expected_checksum in (None, checksum)
        except (SafetensorError, FileNotFoundError):
            return False

    return patiently("read", file, attempt)


def read_optimizer(folder: Path) -> dict[str, Tensor]:
    """Read the optimiser's whole state from a checkpoint's folder."""
    if (folder / SHARDED_OPTIMIZER).is_dir():
        return sharded_optimizer.read(folder / SHARDED_OPTIMIZER)
    return read_tensors(folder / OPTIMIZER)


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file, and wait until it is on the disk."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}

    def attempt() -> None:
        save_file(on_host, file, metadata or {"format_version": str(RUN_VERSION)})
        # safetensors makes the file private, but a server must read it. So it gets the permissions of its folder.
        file.chmod(file.parent.stat().st_mode & _READ_WRITE_BITS)
        sync(file)

    patiently("write", file, attempt)


def read_tensors(file: Path, cure: str = "restore it") -> dict[str, Tensor]:
    """Read a safetensors file. cure: what the error tells the user to do if it is missing or damaged."""

    def attempt() -> dict[str, Tensor]:
        try:
            file.open("rb").close()  # safetensors calls any file that it cannot open missing
            return load_file(file)
        except (SafetensorError, FileNotFoundError):
            raise DFlashError(f"{file} is missing or damaged; {cure}") from None

    return patiently("read", file, attempt)


def _checksum(file: Path) -> str:
    digest = xxhash.xxh3_64()
    with file.open("rb") as content:
        while block := content.read(_CHECKSUM_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
