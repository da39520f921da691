"""Starting the processes of a run: one for each local GPU, or those that torchrun has started."""

import math
import multiprocessing
import os
import re
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dflash_shared.devices import pick_device
from dflash_shared.errors import DFlashError
from dflash_shared.processes import end_with_parent, how_it_ended, launched_rank, require_one_launcher, started
from dflash_shared.terminal import note
from dflash_train.runtime.exchange_errors import ConnectionLost, connecting, exchanging
from dflash_train.runtime.ranks import ALONE, Ranks
from dflash_train.runtime.signals import Stop, stop_requests
from dflash_train.settings import TrainSettings

T = TypeVar("T")
Work = Callable[[Ranks, torch.device], T]

_PATIENCE = timedelta(minutes=20)  # enough for a slow reader or a compilation, and then a node is taken to be lost
_LEADER_PATIENCE = timedelta(hours=2)  # while it saves or uploads, or another worker validates
_EXIT_SECONDS = 10  # a dying worker's connections close before its exit status is known


def launch(settings: TrainSettings, rows_per_step: Callable[[], int], work: Work[T]) -> T | None:
    """The leader's result. None in the other processes of a torchrun."""
    rank, size = launched_rank()
    require_one_launcher(settings.workers)
    if size > 1:
        device = _device(settings, int(os.environ.get("LOCAL_RANK", 0)))
        with _joined(Ranks(rank, size), device, None) as ranks:
            result = work(ranks, device)
        return None if rank else result
    size = worker_count(settings, rows_per_step)
    return work(ALONE, _device(settings, 0)) if size == 1 else _supervise(settings, size, work)


def worker_count(settings: TrainSettings, rows_per_step: Callable[[], int]) -> int:
    """How many processes to start, where no torchrun has started them."""
    if settings.workers or not _on_gpus(settings):
        return settings.workers or 1
    gpus = torch.cuda.device_count()
    if settings.fsdp:
        return gpus
    rows = rows_per_step()
    size = math.ceil(rows / math.ceil(rows / gpus))  # as few as take a step in the same time
    if size < gpus:
        note(f"using {size} of {gpus} GPUs; a --rows-per-step that is a multiple of {gpus} uses all")
    return size


def planned_device(settings: TrainSettings, workers: int) -> torch.device:
    """The first worker's, where a GPU need not be present."""
    names_a_gpu = re.fullmatch(r"cuda(:\d+)?", settings.device)
    device = torch.device("cuda") if names_a_gpu else pick_device(settings.device)
    if workers > 1:
        _require_one_each(settings, device)
    return device


def _require_one_each(settings: TrainSettings, device: torch.device) -> None:
    has_one_each = device.type == "cuda" and settings.device in ("auto", "cuda")
    if device.type != "cpu" and not has_one_each:
        raise DFlashError(f"several processes cannot share --device {settings.device}; use cpu, or cuda for a GPU each")


def _on_gpus(settings: TrainSettings) -> bool:
    return settings.device in ("auto", "cuda") and torch.cuda.is_available()


def _device(settings: TrainSettings, local_rank: int) -> torch.device:
    if _on_gpus(settings) and local_rank >= torch.cuda.device_count():
        raise DFlashError(f"there are more processes than the {torch.cuda.device_count()} visible GPUs; start fewer")
    device = pick_device(f"cuda:{local_rank}" if _on_gpus(settings) else settings.device)
    if local_rank:
        _require_one_each(settings, device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


@contextmanager
def _joined(ranks: Ranks, device: torch.device, board: dist.Store | None) -> Iterator[Ranks]:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with connecting():
        dist.init_process_group(backend, store=board, rank=ranks.rank, world_size=ranks.world_size, timeout=_PATIENCE)
        ranks = replace(ranks, patient=dist.new_group(backend="gloo", timeout=_LEADER_PATIENCE))
    with exchanging():
        yield ranks
        ranks.by_leader(lambda: None)  # nobody leaves while another still needs it
    dist.destroy_process_group()


def _supervise(settings: TrainSettings, size: int, work: Work[T]) -> T:
    """This process only watches, so that it can end the rest when one fails in the middle of an exchange."""
    spawn = multiprocessing.get_context("spawn")
    queue = spawn.SimpleQueue()
    threads = max(1, torch.get_num_threads() // size)
    with tempfile.TemporaryDirectory(prefix="dflash-group-") as folder:
        shared = settings, work, os.path.join(folder, "board"), threads, queue
        children = [spawn.Process(target=_child, args=(Ranks(rank, size), *shared)) for rank in range(size)]
        with started(children), stop_requests(lambda: _ask_to_stop(children)) as stop:
            reports, failed = _watch(children, queue)
    if failed:
        raise _cause(reports, failed, stop)
    return reports[0]


def _watch(children: Sequence[BaseProcess], queue: SimpleQueue) -> tuple[dict[int, Any], dict[int, int]]:
    """Wait until all have ended or one has failed.

    Returns the results and errors that they sent, and the exit statuses of those that failed, both by rank.
    """
    reports: dict[int, Any] = {}
    deadline = None
    while True:
        statuses = [child.exitcode for child in children]  # first, so that each one that has ended has its report
        reports.update(queue.get() for _ in iter(queue.empty, True))
        running = [child.sentinel for child, status in zip(children, statuses, strict=True) if status is None]
        failed = {rank: status for rank, status in enumerate(statuses) if status}
        if not running or any(not isinstance(reports.get(rank), ConnectionLost) for rank in failed):
            return reports, failed
        if not failed:
            wait(running)
            continue
        # Those that have ended only lost a connection, so the worker at its other end is probably ending too.
        deadline = deadline or time.monotonic() + _EXIT_SECONDS
        if not wait(running, max(0, deadline - time.monotonic())):
            return reports, failed


def _ask_to_stop(children: Sequence[BaseProcess]) -> None:
    for child in children:
        child.terminate()


def _cause(reports: dict[int, Any], failed: dict[int, int], stop: Stop) -> BaseException:
    """The failure that explains the others. failed: exit statuses, by rank."""
    errors = [each for each in reports.values() if isinstance(each, Exception)]
    if causes := [each for each in errors if not isinstance(each, ConnectionLost)]:
        return causes[0]
    if stop.signal and -signal.SIGTERM in failed.values():  # before the first step, when there is nothing to save
        return KeyboardInterrupt()
    if crashes := [f"worker {rank} {how_it_ended(status)}" for rank, status in failed.items() if rank not in reports]:
        return DFlashError(f"{' and '.join(crashes)}; see any message above, and repeat the command to go on")
    return errors[0]


def _child(
    ranks: Ranks, settings: TrainSettings, work: Work[Any], board: str, threads: int, queue: SimpleQueue
) -> None:
    end_with_parent()
    torch.set_num_threads(threads)
    if "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all are on this machine, so no port need face outward
    try:
        device = _device(settings, ranks.rank)
        with _joined(ranks, device, dist.FileStore(board, ranks.world_size)) as joined:
            result = work(joined, device)
    except (DFlashError, OSError) as error:
        queue.put((ranks.rank, error))
        os._exit(1)  # a normal exit could wait for a collective that will never end
    except Exception:
        traceback.print_exc()
        os._exit(1)
    if ranks.is_leader:
        queue.put((ranks.rank, result))
