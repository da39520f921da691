"""Running a function on every rank of a training run: under torchrun, in this process, or in workers of our own.

Ranks of a job connect, test their links, and then do the work. Whatever goes wrong between them surfaces as an
exception of NCCL or gloo, which is turned here into a message that names the worker or the setting at fault.
"""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from dflash_shared.errors import DFlashError
from dflash_shared.launch import ElasticWorkers, join_workers
from dflash_shared.processes import WorkerLost, launched_rank, require_one_launcher
from dflash_shared.storage.local import is_remote
from dflash_shared.timeouts import SLOW, stalled
from dflash_train.runtime.placement import take_device, worker_count
from dflash_train.runtime.ranks import Ranks
from dflash_train.runtime.signals import stop_requests
from dflash_train.settings import TrainSettings

T = TypeVar("T")
Work = Callable[[Ranks, torch.device], T]

_S3_STALL_SECONDS = 1800.0  # longer than a rank retries a request to S3, while the others wait in a collective
_ROLL_CALL_SECONDS = 5.0
PROBE_SECONDS = 50.0
_PROBE_VALUES = 1 << 18  # that a rank sends in one collective
_CHECK_NETWORK = "check that GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name an interface that every worker can reach"
_CHECK_LINKS = (
    "on PCIe GPUs set NCCL_P2P_DISABLE=1, or turn off ACS and boot with iommu=pt, and between nodes check "
    "NCCL_SOCKET_IFNAME or set NCCL_IB_DISABLE=1 (NCCL_DEBUG=INFO shows the link)"
)


def launch(
    settings: TrainSettings, rows_per_step: Callable[[], int], work: Work[T], *, in_child: bool = False
) -> T | None:
    """Call `work` on every rank and return rank 0's result. In torchrun's other processes, return None.

    in_child: start even a single rank as a child, so that a hang raises here and does not end this process.
    """
    require_one_launcher(settings.workers)
    _, world_size = launched_rank()
    if world_size > 1:
        return _run_rank(settings, work)
    count = worker_count(settings, rows_per_step)
    if count == 1 and not in_child:
        return _run_rank(settings, work)
    threads = max(1, torch.get_num_threads() // count)
    workers = ElasticWorkers(partial(_run_rank, settings, work), count, threads)
    with workers, stop_requests(workers.ask_to_stop):
        return workers.result()


def _run_rank(settings: TrainSettings, work: Work[T]) -> T | None:
    rank, world_size = launched_rank()
    device = take_device(settings, int(os.environ.get("LOCAL_RANK", 0)) if world_size > 1 else 0)
    stall_seconds = settings.stall_seconds
    paths = (settings.store, settings.out, *(settings.add_store or ()))
    if "stall_seconds" not in settings.model_fields_set and any(is_remote(path) for path in paths):
        stall_seconds = _S3_STALL_SECONDS
    ranks = Ranks(rank, world_size, stall_seconds)
    with ranks.watchdog.running():
        if world_size > 1:
            return _work_in_process_group(ranks, device, work)
        ranks.expect_slow("starting or compiling")
        return work(ranks, device)


def _work_in_process_group(ranks: Ranks, device: torch.device, work: Work[T]) -> T | None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=SLOW * ranks.stall_seconds)
    try:
        store = join_workers(ranks.stall_seconds)
        dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.world_size, timeout=timeout)
        ranks.cpu_group = dist.new_group(backend="gloo", timeout=timeout)
    except (RuntimeError, ValueError) as error:
        raise DFlashError(f"the workers could not connect ({_one_line(error)}); {_CHECK_NETWORK}") from None

    try:
        _probe_collectives(ranks, device)
        ranks.expect_slow("starting or compiling")
        result = work(ranks, device)
        ranks.on_rank_0(lambda: None)  # no rank leaves while rank 0 still needs it
    except RuntimeError as error:
        # gloo raises a plain RuntimeError, which names its source file.
        if not isinstance(error, dist.DistError) and not re.search("gloo|nccl", str(error), re.IGNORECASE):
            raise
        raise _explain_failed_collective(error, ranks, store) from None
    dist.destroy_process_group()  # not after an error, when it could wait for a collective that never ends
    return result if ranks.rank == 0 else None


def _explain_failed_collective(error: Exception, ranks: Ranks, store: dist.Store) -> DFlashError:
    """Find the rank at fault. The others' collectives fail too, so it is the one that does not get here."""
    ranks.watchdog.reset()
    keys = [f"failed/{rank}" for rank in range(ranks.world_size)]
    with suppress(dist.DistError):  # the store itself may have been on the node that is lost
        store.set(keys[ranks.rank], "")
        time.sleep(_ROLL_CALL_SECONDS)
        absent = [store.get(f"name/{rank}").decode() for rank, key in enumerate(keys) if not store.check([key])]
        if absent and "timed out" in str(error).lower():
            return stalled(" and ".join(absent), ranks.doing, ranks.stall_seconds)
        if absent:
            fix = "look for an error in that worker's output, and repeat the command to resume"
            return WorkerLost(f"the connection to {' and '.join(absent)} was lost ({_one_line(error)}); {fix}")
    fix = f"set NCCL_DEBUG=INFO to learn more, and {_CHECK_NETWORK}"
    return WorkerLost(f"a collective failed ({_one_line(error)}); {fix}")


def _one_line(error: Exception) -> str:
    """Keep all of NCCL's message, since the cause is often in its last line."""
    return " ".join(str(error).split())


def _probe_collectives(ranks: Ranks, device: torch.device) -> None:
    """Try each collective that a step uses, so that a link that hangs or corrupts is found in the first minute.

    On GPUs that are joined only by PCIe, NCCL copies directly between them. Where the IOMMU or a switch's ACS gets in
    the way, such a copy never ends or delivers wrong bytes, and NCCL reports nothing.
    """
    fix = _CHECK_LINKS if device.type == "cuda" else _CHECK_NETWORK
    seconds = max(PROBE_SECONDS, ranks.stall_seconds / 12)  # longer only if the user asks
    problem = f"the workers' first collectives did not finish in {seconds:g} s"
    ranks.watchdog.set(seconds, DFlashError(f"{problem}; {fix}, or raise --stall-seconds if the network is only slow"))

    # Rank r sends `table[r, s]` to rank s.
    rank, world_size = ranks.rank, ranks.world_size
    table = torch.arange(world_size**2, dtype=torch.float64, device=device).view(world_size, world_size, 1)
    table = table.expand(-1, -1, _PROBE_VALUES // world_size + 1)
    sent = table[rank].contiguous()
    reduced = sent.clone()
    dist.all_reduce(reduced)
    gathered = torch.empty_like(sent)
    dist.all_gather(list(gathered), sent[0])
    scattered = torch.empty_like(sent[0])
    dist.reduce_scatter(scattered, list(sent))
    exchanged = torch.empty_like(sent)
    dist.all_to_all_single(exchanged, sent)

    total = table.sum(0)
    pairs = [(reduced, total), (gathered, table[:, 0]), (scattered, total[rank]), (exchanged, table[:, rank])]
    if not all(torch.equal(result, expected) for result, expected in pairs):
        raise DFlashError(f"the workers' first collectives gave wrong values; {fix}")
    dist.barrier(ranks.cpu_group)  # only one rank may have seen wrong values, and the others must not begin
