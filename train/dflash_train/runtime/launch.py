"""Running a piece of work on every rank of a training run.

There are three ways to get the ranks: torchrun has started them, this process is the only one, or this process
starts them. In the last case it does not train. It only watches, so that it can end the other ranks when one
fails in the middle of a collective, and say which one was at fault.
"""

import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from dflash_shared.errors import DFlashError
from dflash_shared.processes import Child, Children, launched_rank, require_one_launcher
from dflash_train.runtime.exchange_errors import ConnectionLost, connecting, exchanging
from dflash_train.runtime.placement import take_device, worker_count
from dflash_train.runtime.ranks import ALONE, Ranks
from dflash_train.runtime.signals import Stop, stop_requests
from dflash_train.settings import TrainSettings

T = TypeVar("T")
Work = Callable[[Ranks, torch.device], T]

_TIMEOUT = timedelta(minutes=20)  # enough for a slow reader or a compilation, and then a node is taken to be lost
_LONG_TIMEOUT = timedelta(hours=2)  # while the leader saves or uploads, or another rank validates
_EXIT_SECONDS = 10  # a dying rank's connections close up to this long before it is gone


def launch(settings: TrainSettings, rows_per_step: Callable[[], int], work: Work[T]) -> T | None:
    """Call `work` on every rank and return the leader's result. In a torchrun's other processes, return None."""
    require_one_launcher(settings.workers)
    rank, world_size = launched_rank()
    if world_size > 1:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        device = take_device(settings, local_rank)
        with _process_group(Ranks(rank, world_size), device, rendezvous=None) as ranks:
            result = work(ranks, device)
        return result if ranks.is_leader else None

    workers = worker_count(settings, rows_per_step)
    if workers == 1:
        return work(ALONE, take_device(settings, 0))
    return _run_in_children(settings, workers, work)


@contextmanager
def _process_group(ranks: Ranks, device: torch.device, rendezvous: dist.Store | None) -> Iterator[Ranks]:
    """Connect to the other ranks for the length of the block. Without `rendezvous`, torchrun says where they are."""
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with connecting():
        dist.init_process_group(
            backend, store=rendezvous, rank=ranks.rank, world_size=ranks.world_size, timeout=_TIMEOUT
        )
        ranks = replace(ranks, patient=dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT))
    with exchanging():
        yield ranks
        ranks.by_leader(lambda: None)  # nobody leaves while the leader still needs it
    # Not after an error, when this could wait for a collective that will never end.
    dist.destroy_process_group()


def _run_in_children(settings: TrainSettings, world_size: int, work: Work[T]) -> T:
    threads = max(1, torch.get_num_threads() // world_size)
    with tempfile.TemporaryDirectory(prefix="dflash-group-") as folder, Children() as children:
        rendezvous_file = os.path.join(folder, "rendezvous")
        for rank in range(world_size):
            rank_work = partial(_work_as_rank, Ranks(rank, world_size), settings, rendezvous_file, work)
            children.start(rank_work, environment=_loopback_only(), threads=threads)
        with stop_requests(children.ask_to_stop) as stop:
            _wait_for_end_or_failure(children)

    if any(child.status for child in children.started):
        raise _root_cause(children, stop)
    return children.started[0].result


def _loopback_only() -> dict[str, str]:
    """Return the variable that keeps gloo's ports off the network, since all ranks are on this machine."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if "lo" in interfaces and "GLOO_SOCKET_IFNAME" not in os.environ:
        return {"GLOO_SOCKET_IFNAME": "lo"}
    return {}


def _work_as_rank(ranks: Ranks, settings: TrainSettings, rendezvous_file: str, work: Work[T]) -> T | None:
    device = take_device(settings, ranks.rank)
    rendezvous = dist.FileStore(rendezvous_file, ranks.world_size)
    with _process_group(ranks, device, rendezvous) as connected:
        result = work(connected, device)
    return result if ranks.is_leader else None


def _wait_for_end_or_failure(children: Children) -> None:
    """Return once all ranks have ended, or once one has failed and the cause is known."""
    failed: list[Child] = []
    while children.running() and not failed:
        failed = [child for child in children.wait() if child.status]

    # If those only lost a connection, the rank at its other end is probably dying, and it is the one to blame.
    deadline = time.monotonic() + _EXIT_SECONDS
    while children.running() and all(isinstance(child.error, ConnectionLost) for child in failed):
        ended = children.wait(timeout=deadline - time.monotonic())
        if not ended:
            return
        failed += [child for child in ended if child.status]


def _root_cause(children: Children, stop: Stop) -> BaseException:
    """Return the failure that explains the others. A lost connection is the answer only if there is no other."""
    for error in children.errors:
        if not isinstance(error, ConnectionLost):
            return error

    # SIGTERM kills a rank only before its first step, when there is nothing to save.
    if stop.signal and any(child.status == -signal.SIGTERM for child in children.started):
        return KeyboardInterrupt()

    crashes = []
    for rank, child in enumerate(children.started):
        if child.status and child.error is None:
            crashes.append(f"worker {rank} {child.how_it_ended()}")
    if crashes:
        return DFlashError(f"{' and '.join(crashes)}; see any message above, and repeat the command to go on")
    return children.errors[0]
