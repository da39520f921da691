"""Turning a sweep file into jobs, one for each variant and seed.

Every run is checked against its stores here, so that a fault in the last variant is found before the first one
has trained for hours. Nothing is written.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from dflash_shared.errors import DFlashError
from dflash_shared.store.reader import Store, open_store
from dflash_shared.terminal import note
from dflash_train.data.stores import open_stores
from dflash_train.evaluation.evaluate import replayed_documents, require_draft_length, require_tree_support
from dflash_train.formats.costs import read_costs
from dflash_train.formats.fit import require_same_shape
from dflash_train.settings import EvalSettings, ResolvedSettings, TrainSettings
from dflash_train.sweep.file import SweepFile, Variant, described
from dflash_train.sweep.folder import PlannedRun, PlannedVariant, SweepInfo
from dflash_train.sweep.identity import KnownRuns, digest, origin_digest, run_identity, scores_key
from dflash_train.sweep.job import Job
from dflash_train.training.continuing import with_earlier_stores
from dflash_train.training.origin import Origin
from dflash_train.training.resolve import drafter_config
from dflash_train.training.trackers import require_trackers


@dataclass(frozen=True)
class _VariantPlan:
    record: PlannedVariant  # what sweep.json says of it
    jobs: list[Job]  # one for each seed
    documents: str  # a digest of the documents that it is evaluated on


def plan(file: SweepFile, out: str, before: SweepInfo | None) -> tuple[SweepInfo, list[Job]]:
    """Return the new content of sweep.json, and the jobs. `before` is its present content, if `out` has one."""
    planner = _Planner(file, out, before)
    plans: dict[str, _VariantPlan] = {}
    for variant in file.variants:
        try:
            plans[variant.name] = planner.plan_variant(variant)
        except DFlashError as error:
            raise DFlashError(f'{file.path}, variant "{variant.name}": {error}') from None
    _require_same_documents(file, plans)
    if planner.known_runs.kept:
        kept = described(planner.known_runs.kept)
        note(f"warning: runs that an earlier release planned keep {kept}; put that under [base] for new runs too")
    if any(job.run.name in planner.known_runs.uncorrected for each in plans.values() for job in each.jobs):
        note("warning: some runs began with the biased sampled softmax; to compare new runs, sweep into another --out")

    info = SweepInfo(
        baseline=file.baseline,
        judged_on=f"split {file.replay.split} of {file.replay.store or 'the training store'}",
        variants=[variant_plan.record for variant_plan in plans.values()],
        known=planner.known_runs.identities,
        stores=planner.stores.ids,
        costs=planner.costs,
    )
    return info, _jobs_seed_by_seed(list(plans.values()), len(file.seeds))


class _PinnedStores:
    """Opens each store as it was when the sweep first met it, so that all runs have the same documents."""

    def __init__(self, ids: list[str]) -> None:
        self.ids = list(ids)  # of every store that the sweep has met
        self._by_path: dict[str, Store] = {}

    def open(self, path: Path | str) -> Store:
        if str(path) in self._by_path:
            return self._by_path[str(path)]
        latest = open_store(path)
        store = latest
        for store_id in self.ids:
            if store_id in store.ids:  # the others are those of the sweep's other stores
                store = store.as_of(store_id)
        if len(store.parts) < len(latest.parts):
            note(f"{path} has grown; this sweep keeps its documents, and one with a new --out would use all")
        for other in self._by_path.values():
            # Before format 3, an id left out the target's config and the sources' names.
            if (
                other.manifest.id == store.manifest.id
                and other.manifest.identified().id != store.manifest.identified().id
            ):
                raise DFlashError(
                    f"{path} and {other.path} differ but have one id, from an earlier release; "
                    "give one a new id with `dflash-extract convert`"
                )
        if store.manifest.id not in self.ids:
            self.ids.append(store.manifest.id)
        self._by_path[str(path)] = store
        return store


class _Planner:
    """Plans one variant at a time, and keeps the stores and runs that the variants have in common."""

    def __init__(self, file: SweepFile, out: str, before: SweepInfo | None) -> None:
        self._file = file
        self._out = out
        self.stores = _PinnedStores(before.stores if before else [])
        self.known_runs = KnownRuns(before.known if before else {})
        self.costs = read_costs(file.replay.costs) if file.replay.costs else None

    def plan_variant(self, variant: Variant) -> _VariantPlan:
        settings = with_earlier_stores(variant.settings.model_copy(update={"out": self._out}))
        stores = open_stores(settings, opener=self.stores.open)
        store_ids = [each.manifest.id for each in stores]
        with ExitStack() as held:
            origin = Origin.open(settings, stores[0], held)
            start_digest = origin_digest(origin)
        evaluation = self._evaluation_settings(variant)
        evaluation_store = self.stores.open(evaluation.store)

        jobs = []
        for seed in self._file.seeds:
            asked = settings.model_copy(update={"seed": seed})
            resolved = self._resolve_and_check(asked, origin, stores, evaluation)
            identity = run_identity(variant, resolved, store_ids, start_digest)
            name = self.known_runs.register(identity, variant, seed)
            asked = asked.model_copy(update=self.known_runs.kept_settings(name, identity))
            scores_file = scores_key(name, evaluation_store, self._file.replay)
            run = PlannedRun(seed=seed, name=name, steps=resolved.steps, scores=scores_file)
            job = Job(
                label=f"{variant.name}, seed {seed}",
                run=run,
                steps_before=resolved.continuation.step,
                train=asked.model_copy(update={"out": f"{self._out}/{run.folder}"}),
                evaluation=evaluation,
                train_store_ids=store_ids,
                evaluation_store_id=evaluation_store.manifest.id,
            )
            jobs.append(job)

        record = PlannedVariant(
            name=variant.name,
            changes=described(variant.changes),
            drafter=resolved.drafter,  # the same for every seed
            runs=[job.run for job in jobs],
        )
        return _VariantPlan(record, jobs, _documents_digest(evaluation_store, evaluation))

    def _evaluation_settings(self, variant: Variant) -> EvalSettings:
        """Complete [eval] with the variant's device, and with its store unless [eval] names one."""
        values = self._file.replay.model_dump()
        values["device"] = variant.settings.device
        if not values["store"]:
            values["store"] = variant.settings.store
        return EvalSettings.model_validate(values)

    def _resolve_and_check(
        self, asked: TrainSettings, origin: Origin, stores: list[Store], evaluation: EvalSettings
    ) -> ResolvedSettings:
        """Resolve a run's settings, and refuse them if it could not be trained and then evaluated."""
        require_trackers(asked)
        _require_device_name(asked.device)
        store = stores[0]
        evaluation_store = self.stores.open(evaluation.store)
        settings, _ = origin.resolve(asked, stores)

        target = store.manifest.target
        subject = "it"  # the caller puts the variant's name before these errors
        require_same_shape(target.shape, evaluation_store, subject)
        evaluation_store.require_layers(settings.layers, subject)
        require_tree_support(settings.drafter, evaluation)
        require_draft_length(evaluation.speculative_tokens or 1, drafter_config(settings, target), subject)
        if self.costs:
            self.costs.require_target(target)

        sure_checkpoints = ["last"]
        if settings.eval_every and store.manifest.splits["val"].documents:
            sure_checkpoints.append("best")
        if evaluation.checkpoint not in sure_checkpoints:
            cure = "use last, or best for runs that validate"
            raise DFlashError(f"checkpoint in [eval] cannot be found in every run; {cure}")
        return settings


def _require_device_name(name: str) -> None:
    """Check only the form of the name, since the jobs may run on another machine."""
    if name == "auto":
        return
    try:
        torch.device(name)
    except RuntimeError:
        raise DFlashError(f'"{name}" is no device; use auto, cpu or cuda') from None


def _documents_digest(store: Store, evaluation: EvalSettings) -> str:
    """Hash the documents that would be evaluated, so that two stores of the same documents give one digest."""
    documents = []
    numbers: dict[int, int] = {}
    for each in replayed_documents(store, evaluation):
        documents.append((numbers.setdefault(each.conversation, len(numbers)), each.answers["hash"].tolist()))
    return digest(documents)


def _require_same_documents(file: SweepFile, plans: dict[str, _VariantPlan]) -> None:
    """The report compares a variant with the baseline document by document, so both need the same ones."""
    for name, variant_plan in plans.items():
        if variant_plan.documents != plans[file.baseline].documents:
            raise DFlashError(
                f'{file.path}: the stores of "{name}" and "{file.baseline}" hold other documents to judge on; '
                'name one for all as store = "PATH" under [eval]'
            )


def _jobs_seed_by_seed(plans: list[_VariantPlan], seeds: int) -> list[Job]:
    """Order the jobs so that an early report already has every variant. Equal variants share the first one's job."""
    by_scores_file: dict[str, Job] = {}
    for seed_number in range(seeds):
        for variant_plan in plans:
            job = variant_plan.jobs[seed_number]
            by_scores_file.setdefault(job.run.scores, job)
    return list(by_scores_file.values())
