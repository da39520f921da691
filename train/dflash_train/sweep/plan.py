"""The runs of a sweep, each checked against its store before any of them starts.

A run is known by its store and resolved settings, not by its variant's name. So a renamed variant or a
grown grid repeats no work, and a changed setting gets a new run.
"""

import functools
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store, open_store
from dflash_train.evaluate import judged_members, require_trees
from dflash_train.fit import require_same_shape
from dflash_train.resolve import resolve
from dflash_train.settings import IMPLIED_SETTINGS, EvalSettings, ResolvedSettings, TrainSettings
from dflash_train.sweep.file import SweepFile, described
from dflash_train.sweep.folder import PlannedRun, PlannedVariant, SweepInfo
from dflash_train.trackers import require_trackers
from dflash_train.warm_start import starting_drafter


@dataclass(frozen=True)
class Job:
    label: str
    run: PlannedRun
    train: TrainSettings
    judge: EvalSettings


def plan(file: SweepFile, out: str, before: SweepInfo | None) -> tuple[SweepInfo, list[Job]]:
    """The jobs go seed by seed, so that an early report already has every variant."""
    known = dict(before.known) if before else {}
    names = {_digest(each | {"settings": IMPLIED_SETTINGS | each["settings"]}): name for name, each in known.items()}
    opened, variants = functools.cache(open_store), []
    documents: dict[str, str] = {}
    jobs: dict[tuple[int, str], Job] = {}
    for variant in file.variants:
        own = {"store": file.replay.store or variant.settings.store, "device": variant.settings.device}
        judge, runs = EvalSettings.model_validate(file.replay.model_dump() | own), []
        for place, seed in enumerate(file.seeds):
            asked = variant.settings.model_copy(update={"seed": seed})
            try:
                settings = _checked(asked, judge, opened)
                documents[variant.name] = documents.get(variant.name) or _judged_documents(opened(judge.store), judge)
            except DFlashError as error:
                raise DFlashError(f'{file.path}, variant "{variant.name}": {error}') from None
            identity = {"store_id": opened(asked.store).manifest.id, "settings": settings.binding()}
            slug = re.sub(r"[^a-z0-9.]+", "-", variant.name.lower())[:60].strip("-.") or "variant"
            name = names.setdefault(_digest(identity), f"{slug}-seed{seed}-{_digest(identity)}")
            known[name] = identity
            way = _digest([opened(judge.store).manifest.id, file.replay.model_dump(mode="json", exclude={"store"})])
            runs.append(PlannedRun(seed=seed, name=name, steps=settings.steps, scores=f"scores/{way}/{name}.json"))
            train = asked.model_copy(update={"out": f"{out}/{runs[-1].folder}"})
            jobs.setdefault((place, runs[-1].scores), Job(f"{variant.name}, seed {seed}", runs[-1], train, judge))
        variants.append(PlannedVariant(name=variant.name, changes=described(variant.changes), runs=runs))
    for name in (name for name in documents if documents[name] != documents[file.baseline]):
        raise DFlashError(
            f'{file.path}: the stores of "{name}" and "{file.baseline}" hold other documents to judge on; '
            'name one for all as store = "PATH" under [eval]'
        )
    judged_on = f"split {file.replay.split} of {file.replay.store or 'the training store'}"
    info = SweepInfo(baseline=file.baseline, judged_on=judged_on, variants=variants, known=known)
    return info, [jobs[key] for key in sorted(jobs, key=lambda key: key[0])]


def _checked(asked: TrainSettings, judge: EvalSettings, opened: Callable[[Path | str], Store]) -> ResolvedSettings:
    require_trackers(asked)
    store, judging = opened(asked.store), opened(judge.store)
    start = starting_drafter(asked, store)
    settings, target = resolve(asked, store, start.config if start else None), store.manifest.target
    require_same_shape((target.width, target.vocab_size, target.num_layers), judging, "it")
    judging.require_layers(settings.layers, "it")
    require_trees(settings.drafter, judge)
    validates = settings.eval_every and store.manifest.splits["val"].documents
    if judge.checkpoint not in ("last", *(["best"] if validates else [])):
        raise DFlashError("checkpoint in [eval] cannot be found in every run; use last, or best for runs that validate")
    return settings


def _judged_documents(store: Store, judge: EvalSettings) -> str:
    entries = (store.index(split)[index] for split, index in judged_members(store, judge))
    return _digest([(int(each["hash"]), int(each["supervised"])) for each in entries])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
