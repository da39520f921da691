"""What the leader and the followers each do to get a part's missing shards made.

The leader, rank 0, holds the store's lock and has written the plan. It posts the job, makes its own share, and shows
everyone's progress. A follower waits for the job, loads its own copy of the target and makes its share. Shards are
dealt out by rank, so the workers need not talk while they work.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial

import torch

from dflash_extract.plan.destination import Destination
from dflash_extract.plan.request import Request
from dflash_extract.settings import ExtractSettings
from dflash_extract.target.forward import Target
from dflash_extract.target.placement import worker_devices
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_extract.target.resuming import note_other_kernels, require_same_rounding, tuning_for
from dflash_extract.workers.shards import ShardMaker
from dflash_extract.workers.team import ShardWorkers, launched_workers, local_workers
from dflash_shared.devices import enough_memory
from dflash_shared.processes import launched_rank
from dflash_shared.storage.location import Location
from dflash_shared.store.layout import Shard
from dflash_shared.store.part import Part, open_part
from dflash_shared.terminal import note, progress

MEMORY_CURE = "raise --gpus-per-worker, lower --workers or --max-length, or use --dtype bfloat16"


@dataclass(frozen=True)
class Job:
    """What the leader tells the followers. They read the rest from the store."""

    part_number: int
    shards: list[Shard]
    revision: str | None  # the leader's commit of a Hub model, whose branch may have moved since

    def share_of(self, team: ShardWorkers) -> list[Shard]:
        dealt = self.shards[team.rank :: team.size]
        return [(split, shard) for split, shard in dealt]  # a job that came as JSON has lists for tuples


@contextmanager
def torchrun_team() -> Iterator[ShardWorkers | None]:
    """Join the workers that torchrun has started, or yield None if this process is alone."""
    _, world_size = launched_rank()
    if world_size == 1:
        yield None
        return
    with launched_workers().member() as team:
        yield team


def load_leaders_target(request: Request, destination: Destination) -> Target:
    """Load the target to suit what the store holds so far, and tell the user how it runs."""
    first_part = destination.first_part
    store_manifest = first_part.manifest if first_part else destination.begun
    tuning = tuning_for(request.settings, store_manifest)
    target = Target(request.pretrained, request.layers, request.devices[0], tuning)
    for remark in target.remarks:
        note(remark)
    if store_manifest:
        require_same_rounding(target, store_manifest, request.store)
    if destination.begun:
        note_other_kernels(target, destination.begun, destination.location)
    return target


def compute_shards(
    request: Request, part: Part, job: Job, load_target: Callable[[], Target], team: ShardWorkers | None
) -> None:
    """Lead the workers until the job's shards are committed. Without a team from torchrun, start one here."""
    if team is not None:
        _work_and_wait(request, part, job, load_target, team)
        return
    with _local_team(request, len(job.shards)) as local_team:
        _work_and_wait(request, part, job, load_target, local_team)


def follow(
    settings: ExtractSettings, team: ShardWorkers, *, devices: list[list[str]] | None = None, threads: int | None = None
) -> None:
    """Make this rank's share of the job. A leader that starts its followers gives them `devices` and `threads`."""
    job = Job(**team.wait("job"))
    shards = job.share_of(team)
    if not shards:
        return
    if threads:
        torch.set_num_threads(threads)

    part = open_part(Location(settings.store), job.part_number)
    manifest = part.manifest
    pinned_settings = settings.model_copy(update={"revision": job.revision})
    pretrained = PretrainedTarget(pinned_settings, manifest.settings["dtype"])
    pretrained.require_target_of(manifest, part.location)  # another node may have other files under the same name
    if devices:
        own_devices = devices[team.rank]
    else:
        [own_devices] = worker_devices(
            settings.device, pretrained.weight_bytes, settings.workers, settings.gpus_per_worker
        )

    with enough_memory(MEMORY_CURE):
        target = Target(pretrained, manifest.layers, own_devices, tuning_for(settings, manifest))
        require_same_rounding(target, manifest, part.location)
        note_other_kernels(target, manifest, part.location)
        ShardMaker(target, part, settings.batch_tokens, team.count).fill(shards)


@contextmanager
def _local_team(request: Request, shard_count: int) -> Iterator[ShardWorkers]:
    """Start as many followers as have both devices and work, and divide this process's CPU threads among all."""
    size = max(1, min(len(request.devices), shard_count))
    all_threads = torch.get_num_threads()
    threads = max(1, all_threads // size)
    torch.set_num_threads(threads)
    try:
        with local_workers(size, partial(follow, request.settings, devices=request.devices, threads=threads)) as team:
            yield team
    finally:
        torch.set_num_threads(all_threads)


def _work_and_wait(
    request: Request, part: Part, job: Job, load_target: Callable[[], Target], team: ShardWorkers
) -> None:
    team.post("job", asdict(job))  # first, so that the followers load their targets while the leader loads its own
    target = load_target() if job.shards else None

    total_tokens = sum(split.tokens for split in part.manifest.splits.values())
    missing_tokens = sum(int(part.shard_index(split, shard)["length"].sum()) for split, shard in job.shards)
    with progress("extract", total_tokens, "tokens", total_tokens - missing_tokens) as advance_bar:
        shown = 0

        def advance(own_tokens: int = 0) -> None:
            """Bring the bar up to the whole team's count. It raises if a follower has failed or the lock is lost."""
            nonlocal shown
            request.store.before_write()  # the followers write under the leader's lock too
            done = team.count(own_tokens)
            if done > shown:
                advance_bar(done - shown)
                shown = done

        if target is not None:
            ShardMaker(target, part, request.settings.batch_tokens, advance).fill(job.share_of(team))
        for rank in range(1, team.size):
            team.wait(f"done/{rank}", advance)
        advance()
