"""Reads a sweep's TOML file, and turns it into jobs, one for each variant and seed. Nothing is written.

A variant's settings are those of [base], changed by one table of [variants] and by one point of [grid]. Every run is
checked against its stores here, so that a fault in the last variant is found before the first has trained for hours.

A run is known by its store, its resolved settings and its starting weights, not by its variant's name. So a renamed
variant or a grown grid repeats no work, and a changed setting gets a new run. These digests are in the names of
stored files: a change to what goes into one makes every existing sweep start again.
"""

import hashlib
import json
import math
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import xxhash
from pydantic import Field

from dflash_shared.errors import DFlashError
from dflash_shared.settings import Settings, read_toml
from dflash_shared.storage.location import is_remote
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note
from dflash_shared.upgrade.runs import earlier_sweep_runs, match_earlier_run, warn_of_earlier_runs
from dflash_train.data.selection import open_stores, pinned_to
from dflash_train.evaluation.evaluate import replayed_documents, require_can_draft
from dflash_train.evaluation.speed_up import read_costs
from dflash_train.run.checkpoints import record_of
from dflash_train.run.continuing import with_earlier_stores
from dflash_train.run.resolve import drafter_config
from dflash_train.settings import EvalSettings, ReplaySettings, ResolvedSettings, TrainSettings
from dflash_train.sweep.folder import PlannedRun, PlannedVariant, SweepInfo, described
from dflash_train.training.opening import Origin
from dflash_train.weights.loading import require_same_shape

Values = dict[str, Any]  # settings by name, as the file gives them

_MOST_RUNS = 10_000
# The settings that the sweep itself gives each run, and what to tell a user who sets one.
_SET_BY_THE_SWEEP = {"seed": "list the seeds as seeds = [0, 1, 2] at the top", "out": "give --out"}
_SEEN_IN_RESULTS = {"precision", "eval_every", "eval_documents"}  # though a lone run may be resumed with others
_COUNTED_OTHERWISE = {"store", "add_store", "keep_stores", "epochs"}  # as the stores' ids, and as a number of steps


class _Tables(Settings):
    """The top level of the file. What is inside the tables is checked later, variant by variant."""

    seeds: list[Annotated[int, Field(ge=0, lt=2**63, strict=True)]] = Field([0], min_length=1)
    baseline: str | None = None
    base: Values = Field(default_factory=dict)
    grid: Values = Field(default_factory=dict)
    variants: dict[str, Values] = Field(default_factory=dict)
    eval: Values = Field(default_factory=dict)


@dataclass(frozen=True)
class Variant:
    """One of the things that a sweep compares. It is trained once for each seed."""

    name: str
    changes: Values  # from the base
    settings: TrainSettings  # its `seed` and `out` are placeholders


@dataclass(frozen=True)
class SweepFile:
    path: str
    seeds: list[int]
    variants: list[Variant]
    baseline: str  # the name of the variant that the others are compared with
    replay: ReplaySettings  # the [eval] table


@dataclass(frozen=True)
class Job:
    """All that a process needs to know to carry out one run."""

    label: str  # its name in messages
    run: PlannedRun
    train: TrainSettings
    evaluation: EvalSettings
    # A store may be appended to before the job starts. Its id stands for the documents that it had when planned.
    train_store_ids: list[str]
    evaluation_store_id: str


def read_sweep(path: str) -> SweepFile:
    """Read and check a sweep file, as far as that can be done without its stores."""
    values = read_toml(path)
    for key in values:
        if key in TrainSettings.model_fields:
            fix = _SET_BY_THE_SWEEP.get(key, "move it under [base]")
            raise DFlashError(f"{path}: {key} stands outside a table; {fix}")
    tables = _Tables.checked(values, path)
    seeds = list(dict.fromkeys(tables.seeds))  # without repeats, in the file's order

    base = tables.base
    if "config" in base:  # [base] is laid over that file
        config_path = os.path.expanduser(str(base.pop("config")))
        if not is_remote(config_path):
            config_path = os.path.join(os.path.dirname(path), config_path)  # a relative one starts at the sweep file
        # A run's own config.toml will do, though it has that run's seed and folder.
        config = {key: value for key, value in read_toml(config_path).items() if key not in _SET_BY_THE_SWEEP}
        base = TrainSettings.merge(config, base)

    for key, choices in tables.grid.items():
        if not isinstance(choices, list) or not choices:
            raise DFlashError(f"{path}: {key} in [grid] is not a list of values; write {key} = [A, B]")
    named = tables.variants or {"": {}}  # a file with no grid either has one variant, "base"
    if len(seeds) * len(named) * math.prod(map(len, tables.grid.values())) > _MOST_RUNS:
        raise DFlashError(f"{path} asks for more than {_MOST_RUNS:,} runs; shorten its lists")

    variants = {}
    for (own_name, own), *choices in product(named.items(), *tables.grid.values()):
        point = dict(zip(tables.grid, choices, strict=True))
        name = " ".join(filter(None, (own_name, described(point)))) or "base"
        values = TrainSettings.merge(base, own | point)
        for key in values:
            if key in own and key in point:
                raise DFlashError(f'{path}: both [grid] and variant "{own_name}" set {key}; remove one of them')
            if key in _SET_BY_THE_SWEEP:
                raise DFlashError(f"{path}: a variant cannot set {key}; {_SET_BY_THE_SWEEP[key]}")
            if key in ("seeds", "baseline"):  # in TOML, a key that follows a table's heading belongs to that table
                raise DFlashError(f"{path}: {key} stands inside a table; move it above the first one")
        if "store" not in values:
            raise DFlashError(f'{path}: variant "{name}" has no store; add store = "PATH" under [base]')
        settings = TrainSettings.checked(values | {"out": "."}, f'{path}, variant "{name}"')
        variants[name] = Variant(name, own | point, settings)

    baseline = next(iter(variants)) if tables.baseline is None else tables.baseline
    if baseline not in variants:
        raise DFlashError(f'{path}: the baseline "{baseline}" is no variant; choose among {"; ".join(variants)}')
    replay = ReplaySettings.checked(tables.eval, f"{path}, [eval]")
    return SweepFile(path, seeds, list(variants.values()), baseline, replay)


def plan(file: SweepFile, out: str, before: SweepInfo | None) -> tuple[SweepInfo, list[Job]]:
    """Return the new content of sweep.json, and the jobs. `before` is its present content, if `out` has one."""
    info = SweepInfo(
        baseline=file.baseline,
        judged_on=f"split {file.replay.split} of {file.replay.store or 'the training store'}",
        variants=[],
        known=before.known if before else {},
        stores=before.stores if before else [],
        costs=read_costs(file.replay.costs) if file.replay.costs else None,
    )
    planner = _Planner(file, out, info)
    jobs: dict[str, list[Job]] = {}  # by variant and seed
    for variant in file.variants:
        try:
            jobs[variant.name] = planner.add(variant)
        except DFlashError as error:
            raise DFlashError(f'{file.path}, variant "{variant.name}": {error}') from None

    for name, documents in planner.documents.items():  # the report compares with the baseline document by document
        if documents != planner.documents[file.baseline]:
            raise DFlashError(
                f'{file.path}: the stores of "{name}" and "{file.baseline}" hold other documents to evaluate on; '
                'name one for all as store = "PATH" under [eval]'
            )
    warn_of_earlier_runs(planner.earlier_runs, planner.kept_settings)

    # Jobs go seed by seed, so that an early report has every variant. Equal variants share the first one's job.
    by_scores_file: dict[str, Job] = {}
    for job in chain(*zip(*jobs.values(), strict=True)):
        by_scores_file.setdefault(job.run.scores, job)
    return info, list(by_scores_file.values())


class _Planner:
    """Adds one variant at a time to `info`, with its stores and its runs."""

    def __init__(self, file: SweepFile, out: str, info: SweepInfo) -> None:
        self._file = file
        self._out = out
        self._info = info
        self._stores: dict[str, Store] = {}  # by path
        self._names = {_digest(identity): name for name, identity in info.known.items()}
        self.earlier_runs = earlier_sweep_runs(info.known)
        self.kept_settings: dict[str, Values] = {}  # of those among them that this plan has
        self.documents: dict[str, str] = {}  # by variant, a digest of those that it is evaluated on

    def add(self, variant: Variant) -> list[Job]:
        """Return a job for each seed."""
        replay = self._file.replay
        settings = with_earlier_stores(variant.settings.model_copy(update={"out": self._out}))
        stores = open_stores(settings, opener=self._open_store)
        store_ids = [each.manifest.id for each in stores]
        inputs: Values = {"store_id": store_ids[0]} | ({"added_store_ids": store_ids[1:]} if store_ids[1:] else {})
        with ExitStack() as held:  # one start is told from another by its weights: a name may come to stand for others
            origin = Origin.open(settings, stores[0], held)
            if origin.parent and origin.parent_folder:
                step = origin.parent.step
                inputs["start"] = _digest([step, record_of(origin.parent_folder, step).get("files")])
            elif origin.drafter is not None:
                inputs["start"] = xxhash.xxh3_64_hexdigest(origin.drafter.fc.weight.detach().numpy().tobytes())
        from_variant = {"device": settings.device, "store": replay.store or variant.settings.store}
        evaluation = EvalSettings.model_validate(replay.model_dump() | from_variant)
        evaluation_store = self._open_store(evaluation.store)
        scores_folder = _scores_folder(evaluation_store, replay)

        jobs = []
        for seed in self._file.seeds:
            asked = settings.model_copy(update={"seed": seed})
            resolved, _ = origin.resolve(asked, stores)  # the seed decides the draw of `fraction` and an epoch's steps
            self._require_feasible(resolved, stores[0], evaluation, evaluation_store)
            name = self._run_name(variant, resolved, inputs)
            run = PlannedRun(seed=seed, name=name, steps=resolved.steps, scores=f"{scores_folder}/{name}.json")
            job = Job(
                label=f"{variant.name}, seed {seed}",
                run=run,
                train=asked.model_copy(update=self.kept_settings.get(name, {}) | {"out": f"{self._out}/{run.folder}"}),
                evaluation=evaluation,
                train_store_ids=store_ids,
                evaluation_store_id=evaluation_store.manifest.id,
            )
            jobs.append(job)

        # Conversations are renumbered, so that two stores of the same documents give one digest.
        numbers: dict[int, int] = {}
        documents = replayed_documents(evaluation_store, evaluation)
        conversations = [numbers.setdefault(each.conversation, len(numbers)) for each in documents]
        self.documents[variant.name] = _digest([conversations, [each.answers["hash"].tolist() for each in documents]])
        runs = [job.run for job in jobs]
        own = PlannedVariant(name=variant.name, changes=described(variant.changes), drafter=resolved.drafter, runs=runs)
        self._info.variants.append(own)
        return jobs

    def _open_store(self, path: Path | str) -> Store:
        """Open a store as it was when the sweep first used it, so that all runs have the same documents."""
        if str(path) in self._stores:
            return self._stores[str(path)]
        latest = open_store(path)
        [store] = pinned_to([latest], self._info.stores)
        if len(store.parts) < len(latest.parts):
            note(f"{path} has grown; this sweep keeps its documents, and one with a new --out would use all")
        for other in self._stores.values():
            # Before format 3, an id left out the target's config and the sources' names.
            has_same_id = other.manifest.id == store.manifest.id
            if has_same_id and other.manifest.identified().id != store.manifest.identified().id:
                raise DFlashError(
                    f"{path} and {other.path} differ but have one id, from an earlier release; "
                    "give one a new id with `dflash-extract convert`"
                )
        if store.manifest.id not in self._info.stores:
            self._info.stores.append(store.manifest.id)
        self._stores[str(path)] = store
        return store

    def _run_name(self, variant: Variant, settings: ResolvedSettings, inputs: Values) -> str:
        """Return the name of a run's folder. A run that is known already keeps the name that it has."""
        # A setting that the variant changes counts even if it cannot change the result, since it may be what is timed.
        also_counted = (_SEEN_IN_RESULTS | set(variant.changes)) - _COUNTED_OTHERWISE
        counted = settings.result_settings() | settings.model_dump(mode="json", include=also_counted)
        identity = inputs | {"settings": counted}
        if match := match_earlier_run(self.earlier_runs, identity, variant.settings.model_fields_set):
            name, kept = match
            self.kept_settings[name] = kept
            return name
        slug = re.sub(r"[^a-z0-9.]+", "-", variant.name.lower())[:60].strip("-.") or "variant"
        name = self._names.setdefault(_digest(identity), f"{slug}-seed{settings.seed}-{_digest(identity)}")
        self._info.known[name] = identity
        return name

    def _require_feasible(
        self, settings: ResolvedSettings, store: Store, evaluation: EvalSettings, evaluation_store: Store
    ) -> None:
        """Refuse a run that could not be trained and then evaluated."""
        target = store.manifest.target
        subject = "it"  # the caller puts the variant's name before these errors
        require_same_shape(target.shape, evaluation_store, subject)
        evaluation_store.require_layers(settings.layers, subject)
        require_can_draft(subject, drafter_config(settings, target), evaluation.speculative_tokens, evaluation.budgets)
        if self._info.costs:
            self._info.costs.require_target(target)

        has_best = settings.eval_every and store.manifest.splits["val"].documents
        if evaluation.checkpoint not in (("last", "best") if has_best else ("last",)):
            fix = "use last, or best for runs that validate"
            raise DFlashError(f"checkpoint in [eval] cannot be found in every run; {fix}")


def _scores_folder(store: Store, replay: ReplaySettings) -> str:
    """Each way to evaluate has a folder of its own, so a new [eval] trains nothing again."""
    settings = replay.model_dump(mode="json", exclude={"store", "speculative_tokens", "costs"})
    if replay.speculative_tokens or replay.costs:  # the scores are the same whatever the costs file holds
        settings["draft_lengths"] = [replay.speculative_tokens, bool(replay.costs)]
    linked = store.conversations(replay.split).ids
    if len(np.unique(linked)) < len(linked):  # so scores that were saved without conversations are not reused
        settings["by_conversation"] = True
    return f"scores/{_digest([store.manifest.id, settings])}"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
