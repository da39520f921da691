"""A run's checkpoints: safetensors, and a JSON record with their checksums. Each appears whole or not at all."""

import json
import shutil
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.storage.local import PARTIAL, sync, write_atomically
from dflash_shared.terminal import note
from dflash_train.formats.run_folder import RUN_VERSION

MODEL, OPTIMIZER, RECORD = "model.safetensors", "optimizer.safetensors", "record.json"
SHARDED_OPTIMIZER = "optimizer"  # a folder that earlier releases wrote under --fsdp, in place of OPTIMIZER


def steps_of(run: Path) -> list[int]:
    names = (folder.name.removeprefix("step-") for folder in run.glob("checkpoints/step-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:07d}"


def is_not_optimizer(key: str) -> bool:
    return not key.endswith(OPTIMIZER) and f"/{SHARDED_OPTIMIZER}/" not in key


def record_of(run: Path, step: int) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder_of(run, step) / RECORD).read_bytes()))
    return {}


def best_of(run: Path) -> tuple[float, int] | None:
    """The highest validation acceptance length among the checkpoints, and its step."""
    scores = ((record_of(run, step).get("val_acceptance_length"), step) for step in steps_of(run))
    return max(((score, step) for score, step in scores if isinstance(score, float)), default=None)


def write(run: Path, step: int, files: Mapping[str, Mapping[str, Tensor]], facts: dict[str, Any], keep: int) -> None:
    """Write a checkpoint, and remove those that are neither among the latest `keep` nor the best.

    A folder gets its final name when it is whole, and loses it before it is taken apart.
    """
    partial = run / "checkpoints" / PARTIAL
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    checksums = {}
    for name, tensors in files.items():
        write_tensors(partial / name, tensors)
        checksums[name] = _checksum(partial / name)
    write_atomically(partial / RECORD, json.dumps({"format_version": RUN_VERSION, "files": checksums} | facts))
    partial.rename(folder_of(run, step))
    sync(partial.parent)  # the new name must outlive a power cut before an old one goes
    best = best_of(run)
    for old in steps_of(run)[:-keep]:
        if not best or old != best[1]:
            shutil.rmtree(folder_of(run, old).rename(partial))


def latest_whole(run: Path, *, weights_only: bool) -> int:
    """0 if there is no checkpoint."""
    faults = []
    for step in reversed(steps_of(run)):
        if fault := damaged_file(run, step, weights_only=weights_only):
            faults.append(fault)
            continue
        for fault in faults:
            note(f"warning: {fault} is missing or damaged; using step {step}")
        return step
    if faults:
        raise DFlashError(f"{faults[0]} is missing or damaged, and no other checkpoint is whole; restore or remove it")
    return 0


def set_aside_after(run: Path, step: int) -> None:
    """Damaged checkpoints make way for those that will replace them, and are not deleted."""
    for later in (each for each in steps_of(run) if each > step):
        aside = folder_of(run, later).with_suffix(".damaged")
        shutil.rmtree(aside, ignore_errors=True)
        folder_of(run, later).rename(aside)


def damaged_file(run: Path, step: int, *, weights_only: bool) -> Path | None:
    folder, checksums = folder_of(run, step), record_of(run, step).get("files")
    if not isinstance(checksums, dict) or MODEL not in checksums:
        if (folder / RECORD).exists():
            return folder / RECORD
        parts = [f"{SHARDED_OPTIMIZER}/{each.name}" for each in (folder / SHARDED_OPTIMIZER).glob("*")]
        checksums = dict.fromkeys((MODEL, *(parts or [OPTIMIZER])))  # only their structure can be checked
    for name in [MODEL] if weights_only else checksums:
        try:
            with safe_open(folder / name, "pt"):
                if checksums[name] not in (None, _checksum(folder / name)):
                    return folder / name
        except (SafetensorError, OSError):
            return folder / name
    return None


def read_optimizer(folder: Path) -> dict[str, Tensor]:
    """The optimiser's whole state, from a checkpoint's folder."""
    if not (folder / SHARDED_OPTIMIZER).is_dir():
        return read_tensors(folder / OPTIMIZER)
    import torch.distributed.checkpoint as dcp  # slow to import

    reader = dcp.HuggingFaceStorageReader(str(folder / SHARDED_OPTIMIZER))  # safetensors, and no pickle
    listed: dict[str, Any] = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(each.size, dtype=each.properties.dtype) for name, each in listed.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # that it loads in one process, as it is asked to
        dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    on_host = {name: each.detach().cpu().contiguous() for name, each in tensors.items()}
    try:
        save_file(on_host, file, metadata or {"format_version": str(RUN_VERSION)})
    except SafetensorError as error:
        raise DFlashError(f"{file} cannot be written ({error}); free some space and repeat the command") from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors makes it private, and a server must read it
    sync(file)


def read_tensors(file: Path, cure: str = "restore it") -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (SafetensorError, FileNotFoundError):
        raise DFlashError(f"{file} is missing or damaged; {cure}") from None


def _checksum(file: Path) -> str:
    digest = xxhash.xxh3_64()
    with file.open("rb") as content:
        while block := content.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()
