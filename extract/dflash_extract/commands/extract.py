"""`dflash-extract run`: tokenise, calibrate, and have the workers write the shards.

Each step skips what the store has already, so the same command again resumes and repairs. Rank 0 holds the store's
lock and does the first two steps alone. The other workers are torchrun's, or it starts them itself.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.startup import engine_devices, note_other_kernels, open_target, require_same_rounding
from dflash_extract.inputs.sources import data_files
from dflash_extract.plan.request import Request
from dflash_extract.plan.steps import Extraction, prepared
from dflash_extract.settings import ExtractSettings
from dflash_extract.write.queue import ShardQueue
from dflash_extract.write.writer import missing_shards
from dflash_shared.devices import enough_memory
from dflash_shared.elastic import LOOPBACK, ElasticWorkers, join_workers, loopback_store
from dflash_shared.errors import DFlashError
from dflash_shared.processes import WorkerLost, end_now, launched_rank, repeating
from dflash_shared.storage.lease import holder_of, under_lease
from dflash_shared.store.layout import Shard
from dflash_shared.store.part import open_part
from dflash_shared.terminal import note, progress
from dflash_shared.timeouts import Watchdog, stalled

_MEMORY_FIX = "raise --gpus-per-worker, lower --workers or --max-length, or use --dtype bfloat16"
_POLL_SECONDS = 0.2
EXIT_SECONDS = 30.0  # for torchrun's other workers to end, once the store is complete


@dataclass(frozen=True)
class Job:
    """What rank 0 tells the other workers. They read the rest from the store."""

    part_number: int
    shards: list[Shard]
    revision: str | None  # rank 0's commit of a Hub model, whose branch may have moved since
    lease: str | None  # rank 0's, on S3: the others write only while it holds


def extract(settings: ExtractSettings) -> bool:
    """Return whether this process should report the result. Under torchrun, only rank 0 does."""
    rank, world_size = launched_rank()
    with enough_memory(_MEMORY_FIX):
        if world_size == 1:
            _run_rank_0(settings, None)
            return True
        try:
            with _torchrun_job(rank, world_size, settings.stall_seconds) as kv_store:
                if rank == 0:
                    _run_rank_0(settings, kv_store)
                else:
                    _run_other_rank(settings, kv_store, rank)
        except dist.DistError:
            raise WorkerLost("the other workers cannot be reached; check their nodes and repeat the command") from None
    return rank == 0


def _run_rank_0(settings: ExtractSettings, torchrun_store: dist.Store | None) -> None:
    with data_files(settings) as files:
        request = Request(settings, files)
        with prepared(request) as remaining:
            if remaining is None or not remaining.shards:
                return
            job = Job(remaining.part_number, remaining.shards, request.pretrained.revision, holder_of(request.store))
            if torchrun_store is None:
                _write_on_this_machine(request, remaining, job)
                return
            torchrun_store.set("job", json.dumps(asdict(job)))
            queue = ShardQueue(torchrun_store, job.shards, settings)
            with _progress_bar(remaining) as show:
                queue.write_shards(0, remaining.load_target(), remaining.part, show)
                if timeout := queue.wait_for_others(launched_rank()[1], show):
                    raise timeout


def _write_on_this_machine(request: Request, remaining: Extraction, job: Job) -> None:
    """Start as many more workers as have both devices and work, and write the shards together with them."""
    settings, part = request.settings, remaining.part
    count = min(len(request.devices), len(job.shards))
    if count == 1:
        target = remaining.load_target()
        with _progress_bar(remaining) as show:
            ShardQueue(dist.HashStore(), job.shards, settings).write_shards(0, target, part, show)
        return

    kv_store = loopback_store()
    kv_store.set("job", json.dumps(asdict(job)))
    queue = ShardQueue(kv_store, job.shards, settings)
    threads = max(1, torch.get_num_threads() // count)
    work = partial(_run_local_worker, settings, kv_store.port, request.devices)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        workers = stack.enter_context(ElasticWorkers(work, count - 1, threads, first_rank=1))
        target = remaining.load_target()
        show = stack.enter_context(_progress_bar(remaining))

        def show_or_raise(tokens: int) -> None:
            workers.raise_if_failed()
            show(tokens)

        queue.write_shards(0, target, part, show_or_raise)
        timeout = queue.wait_for_others(count, show_or_raise)

    # The others have been ended by now, so none of them can wake up and overwrite these shards.
    if timeout or workers.restarts:
        if timeout:
            note(f"warning: {timeout.what_happened}; writing its shards again")
        lost = missing_shards(part.location, part.manifest, recheck=False)
        ShardQueue(dist.HashStore(), lost, settings).write_shards(0, target, part)


def _run_local_worker(settings: ExtractSettings, port: int, devices: list[list[str]]) -> None:
    rank = 1 + launched_rank()[0]
    with enough_memory(_MEMORY_FIX):
        _run_other_rank(settings, dist.TCPStore(LOOPBACK, port), rank, devices[rank])


def _run_other_rank(
    settings: ExtractSettings, kv_store: dist.Store, rank: int, devices: list[str] | None = None
) -> None:
    """Wait for rank 0's job, load the same target, and write shards."""
    while not kv_store.check(["job"]):  # `wait` would keep other threads from using the store
        time.sleep(_POLL_SECONDS)
    job = Job(**json.loads(kv_store.get("job")))
    queue = ShardQueue(kv_store, [(split, shard) for split, shard in job.shards], settings)  # JSON has no tuples
    part = open_part(under_lease(settings.store, job.lease), job.part_number)
    manifest = part.manifest

    # Under torchrun, these are still the flags as they were typed, which rank 0 has completed.
    sizes = {name: manifest.settings.get(name) for name in ("max_length", "shard_tokens", "processor_kwargs")}
    settings = settings.model_copy(update={"revision": job.revision, **sizes})
    pretrained = PretrainedTarget(settings, manifest.settings["dtype"], manifest.settings["engine"])
    pretrained.require_target_of(manifest, part.location)  # another node may have other files under the same name
    if manifest.has_images:
        pretrained.load_with_vision_tower()
    if devices is None:
        [devices] = engine_devices(pretrained, settings.device, settings.workers, settings.gpus_per_worker)
    target = open_target(pretrained, manifest.layers, devices, settings)
    require_same_rounding(target, manifest, part.location)
    note_other_kernels(target, manifest, part.location)
    queue.write_shards(rank, target, part)


@contextmanager
def _torchrun_job(rank: int, world_size: int, stall_seconds: float) -> Iterator[dist.Store]:
    """Make torchrun's workers end together: all succeed when rank 0 has finished the store, and all fail with any one.

    A node whose workers have all ended waits only 300 seconds for the others, and then takes the key-value store with
    it. Tokenising can take hours, so no timeout would fit the wait for rank 0: it counts upwards while it runs.
    """
    kv_store = join_workers(stall_seconds)
    watchdog = Watchdog()
    watchdog.set(stall_seconds, stalled(kv_store.get("name/0").decode(), "extracting", stall_seconds))
    last_count = 0

    def look() -> None:
        nonlocal last_count
        with suppress(dist.DistError):  # the watchdog reports it
            if rank > 0 and kv_store.check(["finished"]):
                kv_store.set(f"left/{rank}", "")
                os._exit(0)  # the main thread has nothing to do, or is still loading the target
            if kv_store.check(["failure"]):
                end_now(DFlashError(kv_store.get("failure").decode()))
            count = kv_store.add("count", int(rank == 0))
            if count != last_count:
                last_count = count
                watchdog.reset()

    try:
        with watchdog.running(), repeating(_POLL_SECONDS, look):
            yield kv_store
            if rank > 0:
                threading.Event().wait()
    except DFlashError as error:
        kv_store.compare_set("failure", "", f"worker {rank}: {error}")
        raise

    kv_store.set("finished", "")
    for other in range(1, world_size):
        try:
            kv_store.wait([f"left/{other}"], timedelta(seconds=EXIT_SECONDS))
        except dist.DistStoreError:  # only a failure makes the launcher end that worker
            name = kv_store.get(f"name/{other}").decode()
            raise WorkerLost(f"{name} does not end; the store is complete, so only check its node") from None


@contextmanager
def _progress_bar(remaining: Extraction) -> Iterator[Callable[[int], None]]:
    """Show a bar for the part, and yield the function that takes the count of tokens that the workers have done."""
    part = remaining.part
    total_tokens = sum(split.stored_tokens for split in part.manifest.splits.values())
    missing_tokens = sum(part.shard_length(split, shard) for split, shard in remaining.shards)
    shown = 0

    def show(counted: int) -> None:
        nonlocal shown
        done = min(counted, missing_tokens)  # a shard that ran out of memory is counted twice
        if done > shown:
            advance(done - shown)
            shown = done

    with progress("extract", total_tokens, "tokens", total_tokens - missing_tokens) as advance:
        yield show
