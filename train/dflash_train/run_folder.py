"""A run on disk: its resolved config, what it trains and on which store, and its checkpoints."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import tomli_w
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.files import PARTIAL, is_vacant, sync, write_atomically
from dflash_shared.settings import CONFIG_VERSION, require_same, require_version
from dflash_shared.store.layout import TargetInfo
from dflash_train.model import DrafterConfig
from dflash_train.settings import ResolvedSettings

RUN_VERSION = 1
RUN_FILE, METRICS_FILE = "run.json", "metrics.jsonl"
MODEL, OPTIMIZER = "model.safetensors", "optimizer.safetensors"


class RunInfo(BaseModel):
    format_version: int = RUN_VERSION
    store_id: str
    target: TargetInfo
    drafter: DrafterConfig
    settings: dict[str, object]  # those that decide the result


def read_run(run: Path) -> RunInfo:
    file = run / RUN_FILE
    try:
        values = json.loads(file.read_bytes())
        require_version(values["format_version"], RUN_VERSION, run)
        return RunInfo.model_validate(values)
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
    config = {"format_version": CONFIG_VERSION} | settings.model_dump(mode="json", exclude_none=True)
    write_atomically(run / "config.toml", tomli_w.dumps(config))


def checkpoint_steps(run: Path) -> list[int]:
    """S3 cannot rename, so there the weights are sent last, and a folder without them does not count."""
    names = (file.parent.name.removeprefix("step-") for file in run.glob(f"checkpoints/step-*/{MODEL}"))
    return sorted(int(name) for name in names if name.isdigit())


def holds_no_optimizer(key: str) -> bool:
    return not key.endswith(OPTIMIZER)


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:07d}"


def save_checkpoint(run: Path, step: int, files: Mapping[str, Mapping[str, Tensor]], keep: int) -> None:
    """A folder gets its final name when it is whole, and loses it before it is taken apart."""
    partial = run / "checkpoints" / PARTIAL
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    for name, tensors in files.items():
        write_tensors(partial / name, tensors, {"format_version": str(RUN_VERSION)})
    shutil.rmtree(checkpoint_folder(run, step), ignore_errors=True)
    partial.rename(checkpoint_folder(run, step))
    for old in checkpoint_steps(run)[:-keep]:
        shutil.rmtree(checkpoint_folder(run, old).rename(partial))


def write_tensors(file: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    try:
        save_file({name: each.detach().cpu().contiguous() for name, each in tensors.items()}, file, metadata)
    except SafetensorError as error:
        raise DFlashError(f"{file} cannot be written ({error}); free some space and repeat the command") from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors makes it private, and a server must read it
    sync(file)


def read_checkpoint(file: Path) -> dict[str, Tensor]:
    return read_tensors(file, "remove its folder to go back to an earlier one")


def read_tensors(file: Path, cure: str) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (SafetensorError, FileNotFoundError):
        raise DFlashError(f"{file} is missing or damaged; {cure}") from None
