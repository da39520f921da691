"""A run's checkpoints on disk. Each is a folder, `checkpoints/step-NNNNNNN`, with three files:

    model.safetensors      the drafter's weights, whole however many ranks trained them
    optimizer.safetensors  the optimiser's state
    record.json            the checksums of those two, any validation scores, and any steps not yet logged

A folder gets its name only when it is complete, and loses it before it is deleted. So a crash leaves no half
checkpoint, and the checksums catch damage that is done later.
"""

import json
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash_shared.drafter_files import RUN_VERSION
from dflash_shared.errors import DFlashError
from dflash_shared.storage.local import PARTIAL, sync, write_atomically
from dflash_shared.terminal import note

MODEL = "model.safetensors"
OPTIMIZER = "optimizer.safetensors"
RECORD = "record.json"
SHARDED_OPTIMIZER = "optimizer"  # a folder that earlier releases wrote under --fsdp, in place of OPTIMIZER

_CHECKSUM_BLOCK_BYTES = 4 * 1024 * 1024
_READ_WRITE_BITS = 0o666


class Best(NamedTuple):
    """The checkpoint with the highest validation score."""

    acceptance_length: float
    step: int


def steps_of(run: Path) -> list[int]:
    """Return the steps that have a checkpoint, in rising order."""
    steps = []
    for folder in run.glob("checkpoints/step-*"):
        number = folder.name.removeprefix("step-")
        if number.isdecimal():  # a folder that was set aside has a suffix
            steps.append(int(number))
    return sorted(steps)


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:07d}"


def is_not_optimizer(key: str) -> bool:
    """Say whether a reader that wants only the weights needs this file of a remote run."""
    return not key.endswith(OPTIMIZER) and f"/{SHARDED_OPTIMIZER}/" not in key


def record_of(run: Path, step: int) -> dict[str, Any]:
    """Return a checkpoint's record, or an empty dict if it is missing or cannot be read."""
    try:
        return dict(json.loads((folder_of(run, step) / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def best_of(run: Path) -> Best | None:
    """Return the best of the validated checkpoints, or None if there is none. A tie goes to the later step."""
    validated = []
    for step in steps_of(run):
        length = record_of(run, step).get("val_acceptance_length")
        if isinstance(length, float):
            validated.append(Best(length, step))
    return max(validated, default=None)


def write(
    run: Path, step: int, files: Mapping[str, Mapping[str, Tensor]], record_fields: dict[str, Any], keep: int
) -> None:
    """Write a checkpoint, and remove those that are neither among the latest `keep` nor the best.

    files: the tensors, by the name of their file. record_fields: further entries for the record.
    """
    partial = _partial_folder(run)
    shutil.rmtree(partial, ignore_errors=True)  # a crash may have left one
    partial.mkdir(parents=True)
    checksums = {}
    for name, tensors in files.items():
        write_tensors(partial / name, tensors)
        checksums[name] = _checksum(partial / name)
    record = {"format_version": RUN_VERSION, "files": checksums} | record_fields
    write_atomically(partial / RECORD, json.dumps(record))
    partial.rename(folder_of(run, step))
    sync(partial.parent)  # the new name must be safe from a power cut before an old checkpoint goes
    _remove_old(run, keep)


def _remove_old(run: Path, keep: int) -> None:
    best = best_of(run)
    for step in steps_of(run)[:-keep]:
        if best and step == best.step:
            continue
        # The folder is renamed first, so that a crash cannot leave half of it under a checkpoint's name.
        renamed = folder_of(run, step).rename(_partial_folder(run))
        shutil.rmtree(renamed)


def _partial_folder(run: Path) -> Path:
    return run / "checkpoints" / PARTIAL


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


def set_aside_after(run: Path, step: int) -> None:
    """Rename the checkpoints after this step, which are damaged, to make way for those that will replace them."""
    for later_step in steps_of(run):
        if later_step <= step:
            continue
        folder = folder_of(run, later_step)
        aside = folder.with_suffix(".damaged")
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)


def damaged_file(run: Path, step: int, *, weights_only: bool) -> Path | None:
    """Return the first file of a checkpoint that is missing or damaged, or None if all are whole."""
    folder = folder_of(run, step)
    checksums = record_of(run, step).get("files")
    if not isinstance(checksums, dict) or MODEL not in checksums:
        if (folder / RECORD).exists():
            return folder / RECORD
        # With no record there are no checksums, and only the structure of the files can be checked.
        checksums = dict.fromkeys([MODEL, *_optimizer_files(folder)], None)

    names = [MODEL] if weights_only else list(checksums)
    for name in names:
        if not _is_whole(folder / name, checksums[name]):
            return folder / name
    return None


def _optimizer_files(folder: Path) -> list[str]:
    shards = [f"{SHARDED_OPTIMIZER}/{file.name}" for file in (folder / SHARDED_OPTIMIZER).glob("*")]
    return shards or [OPTIMIZER]


def _is_whole(file: Path, expected_checksum: str | None) -> bool:
    try:
        with safe_open(file, "pt"):  # which checks the header against the file's length
            return expected_checksum in (None, _checksum(file))
    except (SafetensorError, OSError):
        return False


def read_optimizer(folder: Path) -> dict[str, Tensor]:
    """Read the optimiser's whole state from a checkpoint's folder."""
    if (folder / SHARDED_OPTIMIZER).is_dir():
        return _read_sharded_optimizer(folder / SHARDED_OPTIMIZER)
    return read_tensors(folder / OPTIMIZER)


def _read_sharded_optimizer(folder: Path) -> dict[str, Tensor]:
    """Join the files that the ranks of an earlier release each wrote."""
    import torch.distributed.checkpoint as dcp  # slow to import

    reader = dcp.HuggingFaceStorageReader(str(folder))  # this reader takes safetensors, and never a pickle
    entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    with warnings.catch_warnings():
        # torch warns that it is loading in one process, which is what we ask for.
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file, and wait until it is on the disk."""
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(on_host, file, metadata or {"format_version": str(RUN_VERSION)})
    except SafetensorError as error:
        raise DFlashError(f"{file} cannot be written ({error}); free some space and repeat the command") from None
    # safetensors makes the file private, but a server must read it. So it gets the permissions of its folder.
    file.chmod(file.parent.stat().st_mode & _READ_WRITE_BITS)
    sync(file)


def read_tensors(file: Path, cure: str = "restore it") -> dict[str, Tensor]:
    """Read a safetensors file. cure: what the error tells the user to do if it cannot be read."""
    try:
        return load_file(file)
    except (SafetensorError, FileNotFoundError):
        raise DFlashError(f"{file} is missing or damaged; {cure}") from None


def _checksum(file: Path) -> str:
    digest = xxhash.xxh3_64()
    with file.open("rb") as content:
        while block := content.read(_CHECKSUM_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
