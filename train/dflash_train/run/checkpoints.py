"""Writing, verifying, choosing and pruning checkpoints. Each is a folder, `checkpoints/step-NNNNNNN`:

    model.safetensors      the drafter's full weights, however many ranks trained them
    optimizer.safetensors  the optimiser's state
    record.json            the checksums of those two and of itself, and what else a resume needs
    scores.json            the validation scores, added once the step is validated

No file ever changes. A folder gets its name only when it is complete, and loses it before it is deleted. So a crash
leaves no partial checkpoint, and the checksums catch later damage. We do not use torch's DCP, because it unpickles.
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

from dflash_shared.drafter_files import RUN_VERSION
from dflash_shared.errors import DFlashError, accessing
from dflash_shared.storage.location import PARTIAL, Location, sync, with_nfs_retries, write_atomically
from dflash_shared.storage.permissions import make_subfolder
from dflash_shared.storage.sealed import sealed, unsealed
from dflash_shared.terminal import note
from dflash_shared.upgrade.runs import incomplete_sharded_optimizer, optimizer_files, unrecorded_files, upgraded_record

FOLDER = "checkpoints"
MODEL = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
RECORD = "record.json"
SCORES = "scores.json"

# Keys of scores.json.
SCORE = "val_acceptance_length"
LOSS = "val_loss"
DOCUMENTS = "val_documents"  # how many were scored
INTERVAL = "val_interval"  # of the score, at 95%
# Keys of record.json.
METRICS_LINE = "metrics_line"  # of a step that is due for validation; it is logged together with the scores
ONLY_TO_VALIDATE = "only_to_validate"  # the step would not have been saved without its validation
BRANCH_POINT = "branch_point"  # the last step before the decay of `--lr-schedule wsd`
SKIPPED = "skipped_in_a_row"  # how many consecutive steps up to this one were skipped, if any

Records = dict[int, dict[str, Any]]  # by step, sorted

_NAME = re.compile(r"step-(\d+)")  # a folder that is unfinished or set aside has a suffix


def folder_of(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:07d}"


def steps_of(run: Path) -> list[int]:
    """Return the steps that have a checkpoint, sorted."""
    parent = run / FOLDER
    # `glob` would hide an error, and the run would seem to have none.
    names = with_nfs_retries("list", parent, lambda: os.listdir(parent) if parent.is_dir() else [])
    return sorted(int(found[1]) for found in map(_NAME.fullmatch, names) if found)


def is_not_optimizer(key: str) -> bool:
    """Say whether a reader that wants only the weights needs this file of a remote run."""
    return not any(name.startswith("optimizer") for name in key.split("/"))


# Writing and deleting


def write(run: Path, step: int, files: Mapping[str, Mapping[str, Tensor]], record_fields: dict[str, Any]) -> None:
    """Write a checkpoint. files: the tensors, by the name of their file. record_fields: further entries to record."""
    folder = folder_of(run, step)
    unfinished = _new_partial_name(folder)
    try:
        with accessing("write", folder):
            make_subfolder(unfinished)
            checksums = {}
            for name, tensors in files.items():
                write_tensors(unfinished / name, tensors)
                checksums[name] = with_nfs_retries("read", unfinished / name, partial(_checksum, unfinished / name))
            record = {"format_version": RUN_VERSION, "files": checksums} | record_fields
            write_atomically(unfinished / RECORD, sealed(record))
            sync(unfinished)
            unfinished.rename(folder)
            sync(folder.parent)  # the new name must be safe from a power cut before an old checkpoint is deleted
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)  # after a failure, it would keep the disk full


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file, and wait until it is on the disk."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}

    def attempt() -> None:
        save_file(on_host, file, metadata or {"format_version": str(RUN_VERSION)})
        # safetensors makes the file private, but a server must read it. So it gets the permissions of its folder.
        file.chmod(file.parent.stat().st_mode & 0o666)
        sync(file)

    with_nfs_retries("write", file, attempt)


def write_scores(run: Path, step: int, scores: dict[str, Any]) -> None:
    write_atomically(folder_of(run, step) / SCORES, sealed(scores))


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


def _new_partial_name(folder: Path) -> Path:
    """No name is used twice, or a file from an earlier attempt could end up in a later checkpoint."""
    return folder.with_name(f"{folder.name}.{uuid.uuid4().hex}{PARTIAL}")


# Reading and verifying


def read_tensors(file: Path, fix: str = "restore it") -> dict[str, Tensor]:
    """Read a safetensors file. fix: what the error tells the user to do if it is missing or damaged."""

    def attempt() -> dict[str, Tensor]:
        try:
            file.open("rb").close()  # safetensors calls any file that it cannot open missing
            return load_file(file)
        except (SafetensorError, FileNotFoundError):
            raise DFlashError(f"{file} is missing or damaged; {fix}") from None

    return with_nfs_retries("read", file, attempt)


def record_of(run: Path, step: int) -> dict[str, Any]:
    """Return a checkpoint's record together with its scores. A missing or damaged file adds nothing."""
    folder = folder_of(run, step)
    return upgraded_record(_read_sealed(folder / RECORD) | _read_sealed(folder / SCORES))


def _read_sealed(file: Path) -> dict[str, Any]:
    try:
        return unsealed(Location(file.parent).read(file.name) or b"")
    except ValueError:
        return {}


def damaged_file(run: Path, step: int, *, weights_only: bool) -> Path | None:
    """Return the first file of a checkpoint that is missing or damaged, or None if all are intact."""
    if damaged := _damaged_record(run, step):
        return damaged
    folder = folder_of(run, step)
    checksums = _read_sealed(folder / RECORD).get("files") or unrecorded_files(folder)
    for name in [MODEL] if weights_only else [MODEL, *optimizer_files(checksums)]:
        file = folder / name
        # A file that cannot be read, as after an error of the disk or the network, raises: it may well be intact.
        if name not in checksums or not with_nfs_retries("read", file, partial(_is_intact, file, checksums[name])):
            return file
    return None if weights_only else incomplete_sharded_optimizer(folder, checksums)


def _damaged_record(run: Path, step: int) -> Path | None:
    """The quick part of `damaged_file`, which reads no tensors."""
    folder = folder_of(run, step)
    if (folder / SCORES).exists() and not _read_sealed(folder / SCORES):
        return folder / SCORES
    if isinstance(_read_sealed(folder / RECORD).get("files"), dict) or unrecorded_files(folder):
        return None
    return folder / RECORD


def _is_intact(file: Path, expected_checksum: str | None) -> bool:
    try:
        checksum = _checksum(file)
        with safe_open(file, "pt"):  # which checks the header against the file's length
            return expected_checksum in (None, checksum)
    except (SafetensorError, FileNotFoundError):
        return False


def _checksum(file: Path) -> str:
    digest = xxhash.xxh3_64()
    with file.open("rb") as content:
        while block := content.read(4 * 1024 * 1024):
            digest.update(block)
    return digest.hexdigest()


# Choosing and pruning


def latest_intact(run: Path, *, weights_only: bool) -> int:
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
            f"{damaged_files[0]} is missing or damaged, and no other checkpoint is intact; restore or remove it"
        )
    return 0


def chosen_step(run: Path, checkpoint: str) -> int:
    """Return the step that `--checkpoint` names, after verifying its weights and its record."""
    steps = steps_of(run)
    if not steps:
        raise DFlashError(f"the run {run} has no checkpoint yet; repeat its `dflash-train run` command")
    if checkpoint == "last":
        return latest_intact(run, weights_only=True)
    if checkpoint == "best":
        for step in steps:
            if file := _damaged_record(run, step):
                raise DFlashError(f"{file} is missing or damaged, so the best is unknown; give a step as --checkpoint")

    best = best_step(run)
    choices = {"best": best} if best else {}
    choices |= {str(step): step for step in steps}
    if checkpoint not in choices:
        raise DFlashError(f"{run} has no --checkpoint {checkpoint}; give one of last, {', '.join(choices)}")
    if damaged := damaged_file(run, choices[checkpoint], weights_only=True):
        raise DFlashError(f"{damaged} is missing or damaged; choose another --checkpoint")
    return choices[checkpoint]


def best_step(run: Path) -> int | None:
    """Return the best of the checkpoints that were scored on the documents of the latest validation, if any was."""
    best_steps = _best_steps({step: record_of(run, step) for step in steps_of(run)})
    return best_steps[-1] if best_steps else None


def _best_steps(records: Records) -> list[int]:
    """Return the best step for each validation set. That of the latest validation comes last.

    A run keeps its store, so the number of documents in a validation says which they were. Ties go to the later step.
    """
    best_by_documents: dict[int | None, tuple[float, int]] = {}
    for step, record in records.items():
        if record.get(SCORE) is None:
            continue
        documents = record.get(DOCUMENTS)
        candidate = (record[SCORE], step)
        best_so_far = best_by_documents.pop(documents, candidate)  # so that it is put back at the end
        best_by_documents[documents] = max(best_so_far, candidate)
    return [step for _score, step in best_by_documents.values()]


def prune(run: Path, keep: int, records: Records) -> None:
    """Remove all checkpoints but the latest `keep` regular ones, the very latest, the best, and the branch point.

    records: a cache that this fills for its next call. Records never change, so each is read only once.
    """
    steps = steps_of(run)
    for step in sorted(set(steps) - set(records)):
        if file := _damaged_record(run, step):  # it may be the best, so it must not be deleted
            note(f"warning: {file} is missing or damaged; setting its checkpoint aside")
            set_aside(run, step)
        else:
            records[step] = record_of(run, step)

    present = {step: records[step] for step in steps if step in records}
    regular = [step for step, record in present.items() if ONLY_TO_VALIDATE not in record]
    kept = {*regular[-keep:], *list(present)[-1:], *_best_steps(present)}
    for step, record in present.items():
        if step not in kept and BRANCH_POINT not in record:
            remove(run, step)
