"""The runs of a sweep, each checked against its store before any of them starts.

A run is known by its store and resolved settings, not by its variant's name. So a renamed variant or a
grown grid repeats no work, and a changed setting gets a new run.
"""

import functools
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note
from dflash_train.drafter.model import Drafter
from dflash_train.evaluation.evaluate import judged_members, require_trees
from dflash_train.formats.fit import require_same_shape
from dflash_train.settings import IMPLIED_SETTINGS, EvalSettings, ResolvedSettings, TrainSettings
from dflash_train.sweep.file import SweepFile, described
from dflash_train.sweep.folder import PlannedRun, PlannedVariant, SweepInfo
from dflash_train.training.resolve import resolve
from dflash_train.training.trackers import require_trackers
from dflash_train.training.warm_start import starting_drafter

_SEEN_IN_RESULTS = ("precision", "eval_every", "eval_documents")  # though a run may be resumed with others


@dataclass(frozen=True)
class Job:
    label: str
    run: PlannedRun
    train: TrainSettings
    judge: EvalSettings
    store_ids: tuple[str, str]  # of the two, since either may be appended to before the job starts


class _Stores:
    """Each as it was when the sweep first met it, so that all runs have the same documents."""

    def __init__(self, ids: list[str]) -> None:
        self.ids = list(ids)
        self._open: dict[str, Store] = {}

    def __call__(self, path: Path | str) -> Store:
        if str(path) not in self._open:
            whole = open_store(path)
            store = self._open[str(path)] = functools.reduce(Store.as_of, self.ids, whole)
            if len(store.parts) < len(whole.parts):
                note(f"{path} has grown; this sweep keeps its documents, and one with a new --out would use all")
            self.ids += [store.manifest.id] * (store.manifest.id not in self.ids)
        return self._open[str(path)]


def plan(file: SweepFile, out: str, before: SweepInfo | None) -> tuple[SweepInfo, list[Job]]:
    """The jobs go seed by seed, so that an early report already has every variant."""
    known = dict(before.known) if before else {}
    names = {_digest(each | {"settings": IMPLIED_SETTINGS | each["settings"]}): name for name, each in known.items()}
    # A sweep from before that setting keeps its loss, so that its runs stay comparable.
    is_uncorrected = any("vocab_correction" not in each["settings"] for each in known.values())
    opened, variants = _Stores(before.stores if before else []), []
    documents: dict[str, str] = {}
    jobs: dict[tuple[int, str], Job] = {}
    for variant in file.variants:
        own = {"store": file.replay.store or variant.settings.store, "device": variant.settings.device}
        judge, runs = EvalSettings.model_validate(file.replay.model_dump() | own), []
        kept = {"vocab_correction": False} if is_uncorrected and variant.settings.vocab_correction is None else {}
        seeded = [variant.settings.model_copy(update={"seed": seed} | kept) for seed in file.seeds]
        try:
            start = starting_drafter(variant.settings, opened(variant.settings.store))
            resolved = [_checked(each, start, judge, opened) for each in seeded]
            documents[variant.name] = _judged_documents(opened(judge.store), judge)
        except DFlashError as error:
            raise DFlashError(f'{file.path}, variant "{variant.name}": {error}') from None
        ids = opened(variant.settings.store).manifest.id, opened(judge.store).manifest.id
        # The name of a drafter may come to stand for other weights.
        origin = {"start": xxhash.xxh3_64_hexdigest(start.fc.weight.detach().numpy().tobytes())} if start else {}
        for place, (seed, asked, settings) in enumerate(zip(file.seeds, seeded, resolved, strict=True)):
            telling = settings.model_dump(
                mode="json", include={*_SEEN_IN_RESULTS, *variant.changes} - {"store", "epochs"}
            )
            identity = {"store_id": ids[0], "settings": settings.result_settings() | telling} | origin
            slug = re.sub(r"[^a-z0-9.]+", "-", variant.name.lower())[:60].strip("-.") or "variant"
            name = names.setdefault(_digest(identity), f"{slug}-seed{seed}-{_digest(identity)}")
            known[name] = identity
            way = _digest([ids[1], file.replay.model_dump(mode="json", exclude={"store"})])
            runs.append(PlannedRun(seed=seed, name=name, steps=settings.steps, scores=f"scores/{way}/{name}.json"))
            train = asked.model_copy(update={"out": f"{out}/{runs[-1].folder}"})
            jobs.setdefault((place, runs[-1].scores), Job(f"{variant.name}, seed {seed}", runs[-1], train, judge, ids))
        variants.append(
            PlannedVariant(name=variant.name, changes=described(variant.changes), drafter=settings.drafter, runs=runs)
        )
    for name in (name for name in documents if documents[name] != documents[file.baseline]):
        raise DFlashError(
            f'{file.path}: the stores of "{name}" and "{file.baseline}" hold other documents to judge on; '
            'name one for all as store = "PATH" under [eval]'
        )
    judged_on = f"split {file.replay.split} of {file.replay.store or 'the training store'}"
    info = SweepInfo(baseline=file.baseline, judged_on=judged_on, variants=variants, known=known, stores=opened.ids)
    return info, [jobs[key] for key in sorted(jobs, key=lambda key: key[0])]


def _checked(asked: TrainSettings, start: Drafter | None, judge: EvalSettings, opened: _Stores) -> ResolvedSettings:
    require_trackers(asked)
    try:  # only its form, since the jobs may run elsewhere
        torch.device("cpu" if asked.device == "auto" else asked.device)
    except RuntimeError:
        raise DFlashError(f'"{asked.device}" is no device; use auto, cpu or cuda') from None
    store, judging = opened(asked.store), opened(judge.store)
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
