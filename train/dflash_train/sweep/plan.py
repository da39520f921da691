"""Turns a sweep file into jobs, one for each variant and seed. Nothing is written.

Every run is checked against its stores here, so that a fault in the last variant is found before the first one has
trained for hours.

A run is known by its store, its resolved settings and its starting weights, not by its variant's name. So a renamed
variant or a grown grid repeats no work, and a changed setting gets a new run. These digests are in the names of
stored files: a change to what goes into one makes every existing sweep start again.
"""

import hashlib
import json
import re
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note
from dflash_train.data.selection import open_stores
from dflash_train.evaluation.evaluate import replayed_documents, require_draft_length, require_tree_support
from dflash_train.evaluation.speed_up import read_costs
from dflash_train.run.checkpoints import record_of
from dflash_train.run.continuing import with_earlier_stores
from dflash_train.run.resolve import drafter_config
from dflash_train.settings import EvalSettings, ReplaySettings, ResolvedSettings
from dflash_train.sweep.file import SweepFile, Values, Variant, described
from dflash_train.sweep.folder import PlannedRun, PlannedVariant, SweepInfo
from dflash_train.sweep.job import Job
from dflash_train.training.metrics import require_trackers
from dflash_train.training.opening import Origin
from dflash_train.upgrade import earlier_sweep_runs, match_earlier_run, warn_of_earlier_runs
from dflash_train.weights.loading import require_same_shape

Identity = dict[str, Any]  # as sweep.json holds it

_SEEN_IN_RESULTS = {"precision", "eval_every", "eval_documents"}  # though a lone run may be resumed with others
_COUNTED_OTHERWISE = {"store", "add_store", "keep_stores", "epochs"}  # as the stores' ids, and as a number of steps
_DIGEST_LENGTH = 10
_LONGEST_SLUG = 60


def plan(file: SweepFile, out: str, before: SweepInfo | None) -> tuple[SweepInfo, list[Job]]:
    """Return the new content of sweep.json, and the jobs. `before` is its present content, if `out` has one."""
    planner = _Planner(file, out, before)
    variants = []
    jobs: list[list[Job]] = []  # by variant and seed
    documents = {}  # by variant, a digest of those that it is evaluated on
    for variant in file.variants:
        try:
            own_jobs, kind, documents[variant.name] = planner.plan_variant(variant)
        except DFlashError as error:
            raise DFlashError(f'{file.path}, variant "{variant.name}": {error}') from None
        jobs.append(own_jobs)
        runs = [job.run for job in own_jobs]
        variants.append(PlannedVariant(name=variant.name, changes=described(variant.changes), drafter=kind, runs=runs))

    for name in documents:  # the report compares a variant with the baseline document by document
        if documents[name] != documents[file.baseline]:
            raise DFlashError(
                f'{file.path}: the stores of "{name}" and "{file.baseline}" hold other documents to evaluate on; '
                'name one for all as store = "PATH" under [eval]'
            )
    warn_of_earlier_runs(planner.earlier_runs, planner.kept_settings)

    info = SweepInfo(
        baseline=file.baseline,
        judged_on=f"split {file.replay.split} of {file.replay.store or 'the training store'}",
        variants=variants,
        known=planner.known,
        stores=planner.store_ids,
        costs=planner.costs,
    )
    # Jobs go seed by seed, so that an early report has every variant. Equal variants share the first one's job.
    by_scores_file: dict[str, Job] = {}
    for job in chain(*zip(*jobs, strict=True)):
        by_scores_file.setdefault(job.run.scores, job)
    return info, list(by_scores_file.values())


class _Planner:
    """Plans one variant at a time, and keeps the stores and runs that the variants have in common."""

    def __init__(self, file: SweepFile, out: str, before: SweepInfo | None) -> None:
        self._file = file
        self._out = out
        self.costs = read_costs(file.replay.costs) if file.replay.costs else None
        self.store_ids = list(before.stores) if before else []  # of every store that the sweep has used
        self._stores: dict[str, Store] = {}  # by path
        self.known = dict(before.known) if before else {}  # every run ever planned in this folder, by name
        self._names = {_digest(identity): name for name, identity in self.known.items()}
        self.earlier_runs = earlier_sweep_runs(self.known)
        self.kept_settings: dict[str, Values] = {}  # of those among them that this plan has

    def plan_variant(self, variant: Variant) -> tuple[list[Job], str, str]:
        """Return a job for each seed, the kind of drafter, and a digest of the documents that it is evaluated on."""
        replay = self._file.replay
        settings = with_earlier_stores(variant.settings.model_copy(update={"out": self._out}))
        stores = open_stores(settings, opener=self._open_store)
        store_ids = [each.manifest.id for each in stores]
        with ExitStack() as held:
            origin = Origin.open(settings, stores[0], held)
            start_digest = _origin_digest(origin)
        from_variant = {"device": settings.device, "store": replay.store or variant.settings.store}
        evaluation = EvalSettings.model_validate(replay.model_dump() | from_variant)
        evaluation_store = self._open_store(evaluation.store)
        scores_folder = _scores_folder(evaluation_store, replay)

        jobs = []
        for seed in self._file.seeds:
            asked = settings.model_copy(update={"seed": seed})
            resolved, _ = origin.resolve(asked, stores)  # the seed decides the draw of `fraction` and an epoch's steps
            self._require_feasible(resolved, stores[0], evaluation, evaluation_store)
            name = self._name(_identity(variant, resolved, store_ids, start_digest), variant, seed)
            run = PlannedRun(seed=seed, name=name, steps=resolved.steps, scores=f"{scores_folder}/{name}.json")
            job = Job(
                label=f"{variant.name}, seed {seed}",
                run=run,
                steps_before=resolved.continuation.step,
                train=asked.model_copy(update=self.kept_settings.get(name, {}) | {"out": f"{self._out}/{run.folder}"}),
                evaluation=evaluation,
                train_store_ids=store_ids,
                evaluation_store_id=evaluation_store.manifest.id,
            )
            jobs.append(job)
        return jobs, resolved.drafter, _documents_digest(evaluation_store, evaluation)

    def _open_store(self, path: Path | str) -> Store:
        """Open a store as it was when the sweep first used it, so that all runs have the same documents."""
        if str(path) in self._stores:
            return self._stores[str(path)]
        latest = open_store(path)
        store = latest
        for store_id in self.store_ids:
            if store_id in store.ids:  # the others are those of the sweep's other stores
                store = store.as_of(store_id)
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
        if store.manifest.id not in self.store_ids:
            self.store_ids.append(store.manifest.id)
        self._stores[str(path)] = store
        return store

    def _name(self, identity: Identity, variant: Variant, seed: int) -> str:
        """Return the name of a run's folder. A run that is known already keeps the name that it has."""
        if match := match_earlier_run(self.earlier_runs, identity, variant.settings.model_fields_set):
            name, kept = match
            self.kept_settings[name] = kept
            return name
        slug = re.sub(r"[^a-z0-9.]+", "-", variant.name.lower())[:_LONGEST_SLUG].strip("-.") or "variant"
        name = self._names.setdefault(_digest(identity), f"{slug}-seed{seed}-{_digest(identity)}")
        self.known[name] = identity
        return name

    def _require_feasible(
        self, settings: ResolvedSettings, store: Store, evaluation: EvalSettings, evaluation_store: Store
    ) -> None:
        """Refuse a run that could not be trained and then evaluated."""
        require_trackers(settings)
        try:  # only the form of the name, since the jobs may run on another machine
            torch.device("cpu" if settings.device == "auto" else settings.device)
        except RuntimeError:
            raise DFlashError(f'"{settings.device}" is no device; use auto, cpu or cuda') from None

        target = store.manifest.target
        subject = "it"  # the caller puts the variant's name before these errors
        require_same_shape(target.shape, evaluation_store, subject)
        evaluation_store.require_layers(settings.layers, subject)
        require_tree_support(settings.drafter, evaluation)
        require_draft_length(evaluation.speculative_tokens or 1, drafter_config(settings, target), subject)
        if self.costs:
            self.costs.require_target(target)

        has_best = settings.eval_every and store.manifest.splits["val"].documents
        if evaluation.checkpoint not in (("last", "best") if has_best else ("last",)):
            fix = "use last, or best for runs that validate"
            raise DFlashError(f"checkpoint in [eval] cannot be found in every run; {fix}")


def _identity(variant: Variant, settings: ResolvedSettings, store_ids: list[str], start_digest: str | None) -> Identity:
    """Return all that sets this run apart from others."""
    # A setting that the variant changes counts even if it cannot change the result, since it may be what is timed.
    also_counted = (_SEEN_IN_RESULTS | set(variant.changes)) - _COUNTED_OTHERWISE
    counted = settings.result_settings() | settings.model_dump(mode="json", include=also_counted)
    identity: Identity = {"store_id": store_ids[0], "settings": counted}
    if store_ids[1:]:
        identity["added_store_ids"] = store_ids[1:]
    if start_digest:
        identity["start"] = start_digest
    return identity


def _origin_digest(origin: Origin) -> str | None:
    """Tell one start from another by its weights, since a name may come to stand for others."""
    if origin.parent and origin.parent_folder:
        return _digest([origin.parent.step, record_of(origin.parent_folder, origin.parent.step).get("files")])
    if origin.drafter is None:
        return None
    return xxhash.xxh3_64_hexdigest(origin.drafter.fc.weight.detach().numpy().tobytes())


def _scores_folder(store: Store, replay: ReplaySettings) -> str:
    """Each way to evaluate has a folder of its own, so a new [eval] trains nothing again."""
    settings = replay.model_dump(mode="json", exclude={"store", "speculative_tokens", "costs"})
    if replay.speculative_tokens or replay.costs:  # the scores are the same whatever the costs file holds
        settings["draft_lengths"] = [replay.speculative_tokens, bool(replay.costs)]
    linked = store.conversations(replay.split).ids
    if len(np.unique(linked)) < len(linked):  # so scores that were saved without conversations are not reused
        settings["by_conversation"] = True
    return f"scores/{_digest([store.manifest.id, settings])}"


def _documents_digest(store: Store, evaluation: EvalSettings) -> str:
    """Hash the documents that would be evaluated, so that two stores of the same documents give one digest."""
    documents = []
    numbers: dict[int, int] = {}
    for each in replayed_documents(store, evaluation):
        documents.append((numbers.setdefault(each.conversation, len(numbers)), each.answers["hash"].tolist()))
    return _digest(documents)


def _digest(value: Any) -> str:
    """Return a short hash of a JSON value."""
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]
