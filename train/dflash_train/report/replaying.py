"""`dflash-train report RUN RUN…`: replaying runs and published drafters on the same documents, to compare them."""

from collections.abc import Sequence
from dataclasses import replace

from dflash_shared.errors import DFlashError
from dflash_shared.storage.location import Location
from dflash_shared.store.reader import open_store
from dflash_train.drafter.finite import NotFinite
from dflash_train.evaluation.evaluate import score_drafter
from dflash_train.formats.costs import Costs, Shape
from dflash_train.formats.run_folder import RunInfo, run_at
from dflash_train.formats.run_stores import find_store
from dflash_train.report.gather import RunRecord, Study, VariantRecord, read_metrics
from dflash_train.settings import CompareSettings, EvalSettings
from dflash_train.sweep.file import described
from dflash_train.sweep.folder import read_info

_ANY_SEED = 0  # results are paired by seed, and these are to be paired whatever seeds they were trained with


def replayed_study(names: Sequence[str], settings: CompareSettings, costs: Costs | None) -> Study:
    """Score each drafter. The first is the baseline."""
    _require_drafters(names)
    runs = {name: run_at(name) for name in names}
    store = str(settings.store or _store_of_first_run(runs))
    store_id = open_store(store).manifest.id  # so that an append meanwhile gives no drafter other documents
    variants = []
    for name, run in runs.items():
        checkpoint = settings.checkpoint if run else "last"  # an export has just one
        evaluation = EvalSettings.model_validate(settings.model_dump() | {"store": store, "checkpoint": checkpoint})
        variants.append(_replayed(name, run, runs[names[0]], evaluation, store_id, costs))
    return Study(" and ".join(names), f"split {settings.split} of {store}", names[0], variants, costs)


def first_run(names: Sequence[str]) -> str | None:
    return next((name for name in names if run_at(name)), None)


def _require_drafters(names: Sequence[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise DFlashError(f"{name} is given twice; give each drafter once")
        if read_info(Location(name)):
            raise DFlashError(f"{name} is a sweep, which is reported alone, as its [eval] says; give its runs instead")


def _store_of_first_run(runs: dict[str, RunInfo | None]) -> str:
    for name, run in runs.items():
        if run:
            return str(find_store(name, run, run.store_id, "give --store").path)
    raise DFlashError("none of these is a run, which would name its store; give --store")


def _replayed(
    name: str,
    run: RunInfo | None,
    baseline: RunInfo | None,
    evaluation: EvalSettings,
    store_id: str,
    costs: Costs | None,
) -> VariantRecord:
    record = RunRecord(_ANY_SEED, name, steps=0, metrics=[], documents=None)
    changes = {}
    if run:
        record = replace(record, steps=int(str(run.settings["steps"])), metrics=read_metrics(Location(name)))
    if run and baseline:
        changes = {key: value for key, value in run.settings.items() if baseline.settings.get(key) != value}
    try:
        documents, facts = score_drafter(name, evaluation, store_id, costs)
    except NotFinite as error:
        return VariantRecord(name, described(changes), [replace(record, failure=str(error), has_diverged=True)])
    # A drafter with a reduced vocabulary has a loss that is like no other's.
    kind = f"{facts['drafter']} of {name}" if "loss" in facts else facts["drafter"]
    return VariantRecord(
        name, described(changes), [replace(record, documents=documents)], kind, Shape(**facts["shape"])
    )
