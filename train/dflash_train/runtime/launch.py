"""Running a function on every rank of a training run: under torchrun, in this process, or in workers of our own.

The ranks of a job connect, test their links, and then do the work.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from dflash_shared.devices import enough_memory
from dflash_shared.elastic import ElasticWorkers, join_workers
from dflash_shared.errors import DFlashError
from dflash_shared.processes import launched_rank, require_one_launcher
from dflash_shared.timeouts import SLOW, allowing_for_s3
from dflash_train.runtime.devices import take_device, worker_count
from dflash_train.runtime.ranks import CHECK_NETWORK, Ranks, one_line
from dflash_train.runtime.signals import stop_requests
from dflash_train.settings import TrainSettings

T = TypeVar("T")
Work = Callable[[Ranks, torch.device], T]

PROBE_SECONDS = 50.0
_PROBE_VALUES = 1 << 18  # that a rank sends in one collective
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
        return workers.result(settings.stall_seconds)


def _run_rank(settings: TrainSettings, work: Work[T]) -> T | None:
    rank, world_size = launched_rank()
    device = take_device(settings, int(os.environ.get("LOCAL_RANK", 0)) if world_size > 1 else 0)
    paths = (settings.store, settings.out, *(settings.add_store or ()))
    ranks = Ranks(rank, world_size, allowing_for_s3(settings.stall_seconds, paths))
    with ranks.watchdog.running():
        if world_size == 1:
            ranks.expect_slow("starting or compiling")
            return work(ranks, device)

        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        timeout = timedelta(seconds=SLOW * ranks.stall_seconds)
        try:
            ranks.kv_store = join_workers(ranks.stall_seconds)
            dist.init_process_group(backend, store=ranks.kv_store, rank=rank, world_size=world_size, timeout=timeout)
            ranks.cpu_group = dist.new_group(backend="gloo", timeout=timeout)
        except (RuntimeError, ValueError) as error:
            raise DFlashError(f"the workers could not connect ({one_line(error)}); {CHECK_NETWORK}") from None

        with enough_memory("free the GPUs of other programs"), ranks.naming_lost_rank():
            _probe_collectives(ranks, device)
            ranks.expect_slow("starting or compiling")
            result = work(ranks, device)
            ranks.on_rank_0(lambda: None)  # no rank leaves while rank 0 still needs it
        dist.destroy_process_group()  # not after an error, when it could wait for a collective that never ends
        return result if ranks.is_main else None


def _probe_collectives(ranks: Ranks, device: torch.device) -> None:
    """Try each collective that a step uses, so that a link that hangs or corrupts is found in the first minute.

    On GPUs that are joined only by PCIe, NCCL copies directly between them. Where the IOMMU or a switch's ACS gets in
    the way, such a copy never ends or delivers wrong bytes, and NCCL reports nothing.
    """
    fix = _CHECK_LINKS if device.type == "cuda" else CHECK_NETWORK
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
