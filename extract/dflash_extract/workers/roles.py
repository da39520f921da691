"""What the leader and the followers each do to get a part's missing shards made.

The leader, rank 0, holds the store's lock and has written the plan. It posts the job and shows everyone's progress.
A follower waits for the job. Then each loads its own copy of the target, and claims shards until all are done.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial

import torch

from dflash_extract.plan.request import Request
from dflash_extract.settings import ExtractSettings
from dflash_extract.store import writer
from dflash_extract.target.engines import engine_devices, open_target
from dflash_extract.target.pretrained import PretrainedTarget
from dflash_extract.target.resuming import note_other_kernels, require_same_rounding
from dflash_extract.target.runner import Runner
from dflash_extract.workers.claims import ShardClaims
from dflash_extract.workers.launch import local_team
from dflash_extract.workers.shards import ShardMaker
from dflash_extract.workers.stalls import StallWatch
from dflash_extract.workers.team import POLL_SECONDS, ShardWorkers
from dflash_shared.devices import enough_memory
from dflash_shared.storage.lease import under_lease
from dflash_shared.store.layout import Shard
from dflash_shared.store.part import Part, open_part
from dflash_shared.terminal import progress

MEMORY_CURE = "raise --gpus-per-worker, lower --workers or --max-length, or use --dtype bfloat16"


@dataclass(frozen=True)
class Job:
    """What the leader tells the followers. They read the rest from the store."""

    part_number: int
    shards: list[Shard]
    revision: str | None  # the leader's commit of a Hub model, whose branch may have moved since
    lease: str | None  # the leader's, on S3: the followers write only while it holds


def compute_shards(
    request: Request, part: Part, job: Job, load_target: Callable[[], Runner], team: ShardWorkers | None
) -> None:
    """Lead the workers until the job's shards are committed. Without a team from torchrun, start one here."""
    with nullcontext(team) if team else _team_of_own(request, len(job.shards)) as workers:
        workers.post("job", asdict(job))  # first, so that the followers load their targets while the leader does
        if not job.shards:
            return
        claims = ShardClaims(workers, job.shards)
        watch = StallWatch(workers, claims, finish=partial(writer.finish, part.location, part.manifest))
        with watch.watching():
            target = load_target()
            with _showing_progress(part, job.shards) as show:
                _work_until_all_done(target, part, request.settings, workers, claims, watch, show)


def dismiss(team: ShardWorkers | None) -> None:
    """Tell the followers that torchrun has started, if any, that there are no shards to make."""
    if team:
        team.post("job", asdict(Job(part_number=0, shards=[], revision=None, lease=None)))


def follow(
    settings: ExtractSettings, team: ShardWorkers, *, devices: list[list[str]] | None = None, threads: int | None = None
) -> None:
    """Help with the leader's job. A leader that starts its followers gives them `devices` and `threads`."""
    job = Job(**team.wait("job", poster=0))
    if not job.shards:
        return
    if threads:
        torch.set_num_threads(threads)

    shards = [(split, shard) for split, shard in job.shards]  # JSON has lists for tuples
    claims = ShardClaims(team, shards)
    watch = StallWatch(team, claims)
    with watch.watching(), enough_memory(MEMORY_CURE):
        part = open_part(under_lease(settings.store, job.lease), job.part_number)
        target = _load_followers_target(settings, job, part, devices[team.rank] if devices else None)
        _work_until_all_done(target, part, settings, team, claims, watch)


def _load_followers_target(settings: ExtractSettings, job: Job, part: Part, devices: list[str] | None) -> Runner:
    manifest = part.manifest
    # Under torchrun, these are still the flags as they were typed, which the leader has completed.
    sizes = {name: manifest.settings[name] for name in ("max_length", "shard_tokens")}
    pinned_settings = settings.model_copy(update={"revision": job.revision, **sizes})
    pretrained = PretrainedTarget(pinned_settings, manifest.settings["dtype"], manifest.settings["engine"])
    pretrained.require_target_of(manifest, part.location)  # another node may have other files under the same name
    if devices is None:
        [devices] = engine_devices(pretrained, settings.device, settings.workers, settings.gpus_per_worker)

    target = open_target(pretrained, manifest.layers, devices, pinned_settings)
    require_same_rounding(target, manifest, part.location)
    note_other_kernels(target, manifest, part.location)
    return target


def _work_until_all_done(
    target: Runner,
    part: Part,
    settings: ExtractSettings,
    team: ShardWorkers,
    claims: ShardClaims,
    watch: StallWatch,
    show: Callable[[int], None] = lambda _: None,
) -> None:
    """Make shards while there are any to claim. Then stay, in case a worker stalls and its shards must be redone."""

    def advance(tokens: int) -> None:
        if tokens:
            watch.batch_finished()
        team.raise_if_any_failed()
        show(team.count(tokens))

    if target.is_compiled:
        watch.allow_for_compiling()
    # A folder gets no allowance, because a mount that hangs on one node never gives up.
    using_store = nullcontext if part.location.folder else watch.using_s3
    maker = ShardMaker(target, part, settings.batch_tokens, advance, using_store)
    while True:
        with watch.holding_shards():
            maker.fill(iter(claims.take, None))
        is_last_turn = claims.are_all_done()
        advance(0)
        if is_last_turn:
            return
        time.sleep(POLL_SECONDS)


@contextmanager
def _team_of_own(request: Request, shard_count: int) -> Iterator[ShardWorkers]:
    """Start as many followers as have both devices and work, and divide this process's CPU threads among all."""
    size = max(1, min(len(request.devices), shard_count))
    all_threads = torch.get_num_threads()
    threads = max(1, all_threads // size)
    work = partial(follow, request.settings, devices=request.devices, threads=threads)
    torch.set_num_threads(threads)
    try:
        with local_team(size, request.settings.stall_seconds, work) as team:
            yield team
    finally:
        torch.set_num_threads(all_threads)


@contextmanager
def _showing_progress(part: Part, shards: list[Shard]) -> Iterator[Callable[[int], None]]:
    """Show a bar for the whole part, and yield the function that takes the team's count of tokens."""
    total_tokens = sum(split.rows for split in part.manifest.splits.values())
    missing_tokens = sum(part.shard_length(split, shard) for split, shard in shards)
    shown = 0

    def show(counted: int) -> None:
        nonlocal shown
        done = min(counted, missing_tokens)  # a shard that is redone is counted twice
        if done > shown:
            advance_bar(done - shown)
            shown = done

    with progress("extract", total_tokens, "tokens", total_tokens - missing_tokens) as advance_bar:
        yield show
