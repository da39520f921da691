"""Resuming a run: check that the command is the same, and find the checkpoint to resume from.

A resume is exact, although a checkpoint holds only this:
- The drafter's weights and the optimiser's state, as full tensors. So the number of ranks may change.
- The step, in the name of its folder, and the count of consecutive skipped steps.
- The metrics that are not yet in `metrics.jsonl`. If the step is due for validation and has no `scores.json`, the
  resume begins with that validation.

All else is a function of the settings, the seed and the step: the data order, the anchors, the noise, the sampled
softmax and the schedules. Each draw makes its generator anew (`data/streams.py`), so there is no RNG state and no
data loader state. That holds only for the same settings and documents. So a resume is refused if a setting that
decides the result has changed, and it leaves out what was appended to the store.
"""

import shutil
from pathlib import Path

from dflash_shared.errors import DFlashError
from dflash_shared.settings import require_same
from dflash_shared.storage.lease import is_vacant
from dflash_shared.storage.location import PARTIAL
from dflash_train.run import checkpoints
from dflash_train.run.checkpoints import BRANCH_POINT, record_of, steps_of
from dflash_train.run.folder import RunInfo, run_at
from dflash_train.settings import TrainSettings


def require_vacant_or_same_run(run: Path, wanted: RunInfo, asked: TrainSettings) -> None:
    """Refuse the folder unless it is vacant, or holds a run with the same stores and settings."""
    if is_vacant(run):
        return
    saved = run_at(run)
    if saved is None:
        raise DFlashError(f"{run} exists and is not a run; choose a new or empty folder as --out")
    if saved.store_id != wanted.store_id:
        raise DFlashError(f"{run} was trained from another store; repeat its --store or choose another --out")
    if saved.added_store_ids != wanted.added_store_ids:
        raise DFlashError(
            f"{run} was trained with other added stores; repeat each --add-store in order, or continue it in a new "
            f"--out with --from-checkpoint {asked.out} --epochs 1"
        )

    # Under --epochs the steps follow from other settings. They are compared last, so that the error names the cause.
    by_steps = ("steps", "warmup", "noise_warmup") if saved.parent else ("steps",)  # a continued run's warmups do too
    others = {name: value for name, value in wanted.settings.items() if name not in by_steps}
    require_same(saved.settings, others, run, "--out")
    saved_steps, wanted_steps = saved.settings["steps"], wanted.settings["steps"]
    if wanted_steps != saved_steps:
        branch_point = next((f":{step}" for step in steps_of(run) if BRANCH_POINT in record_of(run, step)), "")
        fix = f"extend it in a new --out with --from-checkpoint {asked.out}{branch_point} --steps {wanted_steps}"
        if wanted_steps < saved_steps:
            fix = "repeat its length or choose another --out"
        cause = f" by --epochs {asked.epochs}" if asked.epochs else ""
        raise DFlashError(f"{run} was made with --steps {saved_steps} (now {wanted_steps}{cause}); {fix}")
    require_same(saved.settings, wanted.settings, run, "--out")


def step_to_resume(run: Path) -> int:
    """Return the step of the latest intact checkpoint, or 0. Clear away later ones, and what a crash left."""
    steps_done = checkpoints.latest_intact(run, weights_only=False)
    for step in steps_of(run):
        if step > steps_done:
            checkpoints.set_aside(run, step)
    for folder in run.glob(f"{checkpoints.FOLDER}/*{PARTIAL}"):
        shutil.rmtree(folder, ignore_errors=True)
    return steps_done
