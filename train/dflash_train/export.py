"""`dflash-train export`: a run's latest checkpoint as a folder that engines load."""

import filecmp
import json
import shutil
from pathlib import Path

from dflash_shared.errors import DFlashError
from dflash_shared.files import PARTIAL, is_vacant
from dflash_shared.remote import for_reading, for_writing
from dflash_train.checkpoints import MODEL, is_not_optimizer, write_tensors
from dflash_train.loading import load_run
from dflash_train.model import Drafter
from dflash_train.published import CONFIG_FILE, VERSION_KEY, to_published
from dflash_train.run_folder import RUN_FILE, RunInfo


def export(run: str, checkpoint: str, out: str, overwrite: bool) -> None:
    with for_reading(run, [RUN_FILE], is_not_optimizer) as folder:
        info, drafter = load_run(folder, checkpoint)
    if info.drafter.control:
        raise DFlashError(f"{run} is a control, which never saw real states; export a run trained without --control")
    with for_writing(out, [CONFIG_FILE]) as (folder, publish):
        _write(info, drafter, folder, overwrite)
        publish(MODEL)


def _write(info: RunInfo, drafter: Drafter, out: Path, overwrite: bool) -> None:
    if not is_vacant(out) and not _is_export(out):
        raise DFlashError(f"{out} exists and is not an exported drafter; choose a new or empty folder as --out")
    staged = out / f"export{PARTIAL}"
    staged.mkdir(parents=True, exist_ok=True)
    try:
        config = to_published(info.drafter, info.target)
        (staged / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        weights = {name: each.bfloat16() for name, each in drafter.served_weights().items()}
        write_tensors(staged / MODEL, weights, {"format": "pt"})
        names = (CONFIG_FILE, MODEL)
        if not overwrite and any(
            (out / n).exists() and not filecmp.cmp(staged / n, out / n, shallow=False) for n in names
        ):
            raise DFlashError(f"{out} holds another drafter; pass --overwrite or choose another --out")
        for name in names:
            (staged / name).replace(out / name)
    finally:
        shutil.rmtree(staged)


def _is_export(folder: Path) -> bool:
    file = folder / CONFIG_FILE
    return file.is_file() and VERSION_KEY.encode() in file.read_bytes()
