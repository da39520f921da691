"""`dflash-extract run`, top to bottom: check the request, plan, and share out the shards that are missing."""

from contextlib import ExitStack
from functools import partial

import torch

from dflash_extract.inputs.sources import data_files
from dflash_extract.plan import sizing
from dflash_extract.plan.planning import plan_files
from dflash_extract.plan.request import Request, note_other_kernels, require_same_rounding, tuning_for
from dflash_extract.settings import ExtractSettings
from dflash_extract.store import writer
from dflash_extract.target.forward import Target
from dflash_extract.target.placement import worker_devices
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_extract.workers.shards import ShardMaker
from dflash_extract.workers.team import ShardWorkers, launched_workers, local_workers
from dflash_shared.devices import enough_memory
from dflash_shared.processes import launched_rank
from dflash_shared.storage.lease import store_lock
from dflash_shared.storage.location import Location
from dflash_shared.store.layout import Shard
from dflash_shared.store.part import Part, open_part
from dflash_shared.terminal import note, progress

_MEMORY_CURE = "raise --gpus-per-worker, lower --workers or --max-length, or use --dtype bfloat16"


def extract(settings: ExtractSettings) -> bool:
    """False in the processes of a torchrun other than the first, which leave the report to it."""
    with enough_memory(_MEMORY_CURE):
        if launched_rank()[1] == 1:
            _lead(settings, None)
            return True
        with launched_workers().member() as team:
            if team.rank:
                _follow(settings, None, None, team)
            else:
                _lead(settings, team)
            return team.rank == 0


def _lead(asked: ExtractSettings, launched: ShardWorkers | None) -> None:
    with ExitStack() as stack:
        request = Request(asked, stack.enter_context(data_files(asked)))
        settings = request.settings
        stack.enter_context(store_lock(request.store))
        request.find_part()  # again, now that nobody else can write
        writer.ensure_plan(
            request.part, partial(plan_files, request), next(iter(request.earlier), None), recheck=settings.recheck
        )
        part = open_part(request.store, len(request.earlier))
        todo = writer.missing_shards(part.location, part.manifest, recheck=settings.recheck)
        if todo:
            sizing.require_room(request.store, sizing.shard_bytes(part, todo))
        else:
            note(f"{part.location} has all its shards already")
        if launched is None:
            size = max(1, min(len(request.devices), len(todo)))
            threads = max(1, torch.get_num_threads() // size)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
            team = stack.enter_context(local_workers(size, partial(_follow, settings, request.devices, threads)))
        else:
            team = launched
        job = {"part": len(request.earlier), "shards": todo, "revision": request.pretrained.revision}
        team.post("job", job)
        _work_and_wait(request, part, todo, team)
        writer.finish(part.location, part.manifest)


def _work_and_wait(request: Request, part: Part, todo: list[Shard], team: ShardWorkers) -> None:
    total = sum(split.tokens for split in part.manifest.splits.values())
    left = sum(int(part.shard_index(*shard)["length"].sum()) for shard in todo)
    target = request.target if todo else None
    with progress("extract", total, "tokens", total - left) as show:
        shown = 0

        def advance(tokens: int = 0) -> None:
            nonlocal shown
            request.store.before_write()  # the other workers write under this lock too
            done = team.count(tokens)
            if done > shown:
                show(done - shown)
                shown = done

        if target:
            ShardMaker(target, part, request.settings.batch_tokens, advance).fill(todo[:: team.size])
        for rank in range(1, team.size):
            team.wait(f"done/{rank}", advance)
        advance()


def _follow(
    settings: ExtractSettings, devices: list[list[str]] | None, threads: int | None, team: ShardWorkers
) -> None:
    job = team.wait("job")
    shards = [(split, shard) for split, shard in job["shards"][team.rank :: team.size]]
    if not shards:
        return
    if threads:
        torch.set_num_threads(threads)
    part = open_part(Location(settings.store), job["part"])
    pretrained = PretrainedTarget(
        settings.model_copy(update={"revision": job["revision"]}), part.manifest.settings["dtype"]
    )
    pretrained.require_target_of(part.manifest, part.location)
    placement = pretrained.weight_bytes, settings.workers, settings.gpus_per_worker
    own = devices[team.rank] if devices else worker_devices(settings.device, *placement)[0]
    with enough_memory(_MEMORY_CURE):
        target = Target(pretrained, part.manifest.layers, own, tuning_for(settings, part.manifest))
        require_same_rounding(target, part.manifest, part.location)
        note_other_kernels(target, part.manifest, part.location)
        ShardMaker(target, part, settings.batch_tokens, team.count).fill(shards)
