"""`dflash-extract run`: tokenise, calibrate, and have the workers write the shards.

Each step skips what the store has already, so the same command again resumes and repairs. Rank 0 holds the store's
lock and does the first two steps alone. The other workers are torchrun's, or it starts them itself.

Each worker takes the next shard when it is ready, so a slow one simply writes fewer. The workers exchange no tensors
and need no process group, only counters in one of torch's key-value stores.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from dflash_extract.checkpoint.pretrained import PretrainedTarget
from dflash_extract.engines.runner import Runner
from dflash_extract.engines.startup import compare_kernels, engine_devices, open_target
from dflash_extract.inputs.sources import data_files
from dflash_extract.plan.request import Request
from dflash_extract.plan.steps import Extraction
from dflash_extract.settings import ExtractSettings
from dflash_extract.write.shards import ShardMaker
from dflash_extract.write.writer import missing_shards
from dflash_shared.devices import enough_memory
from dflash_shared.elastic import LOOPBACK, ElasticWorkers, join_workers, loopback_store
from dflash_shared.errors import DFlashError
from dflash_shared.processes import WorkerLost, end_now, launched_rank, repeating, worker_name
from dflash_shared.storage.lease import holder_of, under_lease
from dflash_shared.store.layout import Shard
from dflash_shared.store.part import Part, open_part
from dflash_shared.terminal import note, progress
from dflash_shared.timeouts import SLOW, Watchdog, allowing_for_s3, stalled

_MEMORY_FIX = "raise --gpus-per-worker, lower --workers or --max-length, or use --dtype bfloat16"
_POLL_SECONDS = 0.2
EXIT_SECONDS = 30.0  # for torchrun's other workers to end, once the store is complete


def extract(settings: ExtractSettings) -> None:
    """Make the store. Under torchrun only rank 0 returns, so that one process reports the result."""
    rank, world_size = launched_rank()
    job = _torchrun_job(rank, world_size, settings.stall_seconds) if world_size > 1 else nullcontext()
    try:
        with enough_memory(_MEMORY_FIX), job as torchrun_store:
            if torchrun_store is not None and rank > 0:
                _run_other_rank(settings, torchrun_store, rank)
                return
            with data_files(settings) as files:
                extraction = Extraction(Request(settings, files))
                extraction.run(partial(_run_rank_0, extraction, torchrun_store))
    except dist.DistError:
        raise WorkerLost("the other workers cannot be reached; check their nodes and repeat the command") from None


def _run_rank_0(extraction: Extraction, torchrun_store: dist.Store | None) -> None:
    """Write the shards together with torchrun's workers, or with as many of its own as have both devices and work."""
    request, part, shards = extraction.request, extraction.part, extraction.shards
    count = min(len(request.devices), len(shards))  # which is 1 under torchrun
    kv_store: Any = torchrun_store or (loopback_store() if count > 1 else dist.HashStore())
    job = {
        "part": len(extraction.destination.earlier),
        "shards": shards,
        "revision": request.pretrained.revision,  # a Hub model's branch may have moved since
        "lease": holder_of(request.store),  # on S3, the others write only while rank 0's holds
    }
    kv_store.set("job", json.dumps(job))  # the others read the rest from the store
    queue = ShardQueue(kv_store, shards, request.settings)

    workers = None
    with ExitStack() as stack:
        if count > 1:
            threads = max(1, torch.get_num_threads() // count)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
            work = partial(_run_local_worker, request.settings, kv_store.port, request.devices)
            workers = stack.enter_context(ElasticWorkers(work, count - 1, threads, first_rank=1))
        target = extraction.load_target()
        show = stack.enter_context(_progress_bar(part, shards, workers))
        queue.write_shards(0, target, part, show)
        timeout = queue.wait_for_others(max(count, launched_rank()[1]), show)
    if timeout and not workers:  # torchrun restarts its own
        raise timeout

    # The others have been ended by now, so none of them can wake up and overwrite these shards.
    if timeout:
        note(f"warning: {timeout.what_happened}; writing its shards again")
    if workers and (timeout or workers.restarts):
        lost = missing_shards(part.location, part.manifest, recheck=False)
        ShardQueue(dist.HashStore(), lost, request.settings).write_shards(0, target, part)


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
    job = json.loads(kv_store.get("job"))
    queue = ShardQueue(kv_store, [(split, shard) for split, shard in job["shards"]], settings)  # JSON has no tuples
    part = open_part(under_lease(settings.store, job["lease"]), job["part"])
    manifest = part.manifest

    # Under torchrun, these are still the flags as they were typed, which rank 0 has completed.
    sizes = {name: manifest.settings.get(name) for name in ("max_length", "shard_tokens", "processor_kwargs")}
    settings = settings.model_copy(update={"revision": job["revision"], **sizes})
    pretrained = PretrainedTarget(settings, manifest.settings["dtype"], manifest.settings["engine"])
    pretrained.require_target_of(manifest, part.location)  # another node may have other files under the same name
    if manifest.has_images:
        pretrained.load_with_vision_tower()
    if devices is None:
        [devices] = engine_devices(pretrained, settings.device, settings.workers, settings.gpus_per_worker)
    target = open_target(pretrained, manifest.layers, devices, settings)
    compare_kernels(target, manifest, part.location)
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
def _progress_bar(part: Part, shards: list[Shard], workers: ElasticWorkers | None) -> Iterator[Callable[[int], None]]:
    """Show a bar for the part, and yield the function that takes the count of tokens that the workers have done."""
    total_tokens = sum(split.stored_tokens for split in part.manifest.splits.values())
    missing_tokens = sum(part.shard_length(split, shard) for split, shard in shards)
    shown = 0

    def show(counted: int) -> None:
        nonlocal shown
        if workers:  # rank 0 calls this both while it works and while it waits, so it hears of a failure at once
            workers.raise_if_failed()
        done = min(counted, missing_tokens)  # a shard that ran out of memory is counted twice
        if done > shown:
            advance(done - shown)
            shown = done

    with progress("extract", total_tokens, "tokens", total_tokens - missing_tokens) as advance:
        yield show


class ShardQueue:
    """The shards of a job, shared by all workers with the same `kv_store`."""

    def __init__(self, kv_store: dist.Store, shards: Sequence[Shard], settings: ExtractSettings) -> None:
        self._kv_store = kv_store
        self._shards = shards
        self._batch_tokens = settings.batch_tokens
        self._stall_seconds = allowing_for_s3(settings.stall_seconds, [settings.store])
        self._longest_batch_seconds = self._stall_seconds

    def write_shards(self, rank: int, target: Runner, part: Part, show: Callable[[int], None] = lambda _: None) -> None:
        """Write shards until none is left to take. `show` gets the count of all workers' tokens after each batch."""
        if target.is_compiled:
            self._longest_batch_seconds = SLOW * self._stall_seconds  # the first one
        timeout = stalled(worker_name(rank), "extracting", self._stall_seconds)
        watchdog = Watchdog()
        watchdog.set(self._longest_batch_seconds, timeout)

        def batch_done(tokens: int) -> None:
            watchdog.set(self._stall_seconds, timeout)
            show(self._kv_store.add("tokens", tokens))

        def take() -> Iterator[Shard]:
            while (taken := self._kv_store.add("taken", 1)) <= len(self._shards):
                yield self._shards[taken - 1]

        self._kv_store.set(f"writing/{rank}", worker_name(rank))
        with watchdog.running():
            ShardMaker(target, part, self._batch_tokens, batch_done).fill(take())
        self._kv_store.set(f"writing/{rank}", "")

    def wait_for_others(self, worker_count: int, show: Callable[[int], None]) -> WorkerLost | None:
        """Wait for the workers that are still writing. If none of them finishes a batch in time, return that error."""
        last_tokens = 0
        idle_seconds = 0.0
        keys = [f"writing/{rank}" for rank in range(worker_count)]
        while True:
            names = [self._kv_store.get(key).decode() for key in keys if self._kv_store.check([key])]
            tokens = self._kv_store.add("tokens", 0)
            show(tokens)
            if not any(names):
                return None
            idle_seconds = idle_seconds + _POLL_SECONDS if tokens == last_tokens else 0.0
            if idle_seconds > self._longest_batch_seconds:
                return stalled(" and ".join(filter(None, names)), "extracting", self._stall_seconds)
            last_tokens = tokens
            time.sleep(_POLL_SECONDS)
