"""Running a piece of work on every rank of a training run.

There are three ways to get the ranks: torchrun has started them, this process is the only one, or this process
starts them. In the last case it does not train. It only watches, so that it can end the other ranks when one
fails or stalls in the middle of a collective, and say which one was at fault. In the first two, the ranks watch
themselves (`stalls.py`).
"""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from dflash_shared.errors import DFlashError
from dflash_shared.heartbeats import START_SECONDS, Heartbeats, fresh_prefix
from dflash_shared.processes import Child, Children, end_now, launched_rank, require_one_launcher
from dflash_train.runtime.exchange_errors import ConnectionLost, connecting, exchanging
from dflash_train.runtime.placement import take_device, worker_count
from dflash_train.runtime.probe import PROBE_SECONDS, ProbeTimeout, probe_collectives
from dflash_train.runtime.progress import SLOW, no_collectives
from dflash_train.runtime.ranks import Ranks
from dflash_train.runtime.signals import Stop, stop_requests
from dflash_train.runtime.stalls import collective_counter, ending_at_a_stall, find_stall, reporting
from dflash_train.settings import TrainSettings

T = TypeVar("T")
Work = Callable[[Ranks, torch.device], T]

# The collectives' own time limits are a last resort, since they cannot say which rank is at fault.
_TIMEOUT = timedelta(minutes=30)  # longer than another rank waits out an outage of S3
_LONG_TIMEOUT = timedelta(hours=2)  # while the leader downloads or uploads checkpoints
_LOOPBACK = "127.0.0.1"
_STALL_CHECK_SECONDS = 0.2
_EXIT_SECONDS = 10  # a dying rank's connections close up to this long before it is gone


def launch(
    settings: TrainSettings, rows_per_step: Callable[[], int], work: Work[T], *, in_child: bool = False
) -> T | None:
    """Call `work` on every rank and return rank 0's result. In a torchrun's other processes, return None.

    in_child: start even a single rank as a child, so that a stall raises here and does not end this process.
    """
    require_one_launcher(settings.workers)
    rank, world_size = launched_rank()
    if world_size > 1:
        return _run_under_torchrun(Ranks(rank, world_size), settings, work)

    workers = worker_count(settings, rows_per_step)
    if workers > 1 or in_child:
        return _run_in_children(settings, workers, work)
    alone = Ranks()
    with ending_at_a_stall(dist.HashStore(), alone, settings.stall_seconds):
        return work(alone, take_device(settings, 0))


def _run_under_torchrun(ranks: Ranks, settings: TrainSettings, work: Work[T]) -> T | None:
    device = take_device(settings, int(os.environ.get("LOCAL_RANK", 0)))
    with ExitStack() as stack:
        with connecting():
            store, _, _ = next(dist.rendezvous("env://", timeout=_TIMEOUT))
            board = store.clone()  # a connection of its own, since the rendezvous blocks the other
            board.set_timeout(timedelta(seconds=max(START_SECONDS, settings.stall_seconds)))
            prefix = stack.enter_context(fresh_prefix(board, ranks.rank, ranks.world_size))
        with ending_at_a_stall(dist.PrefixStore(prefix, board), ranks, settings.stall_seconds):
            try:
                return _work_in_group(ranks, device, dist.PrefixStore(prefix, store), settings, work)
            except ProbeTimeout as error:
                end_now(str(error))


def _work_in_group(
    ranks: Ranks, device: torch.device, rendezvous: dist.Store, settings: TrainSettings, work: Work[T]
) -> T | None:
    """Connect to the other ranks, and do the work. Only the leader returns its result."""
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    slow_work = timedelta(seconds=SLOW * settings.stall_seconds)
    with connecting():
        dist.init_process_group(
            backend, store=rendezvous, rank=ranks.rank, world_size=ranks.world_size, timeout=_TIMEOUT + slow_work
        )
        ranks = replace(ranks, patient=dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT + slow_work))
    ranks.progress.count_collectives = collective_counter([dist.group.WORLD, ranks.patient])
    with exchanging():
        dist.barrier(ranks.patient)  # so that a slow start does not count against the probe
        probe_collectives(device, max(PROBE_SECONDS, settings.stall_seconds / 12))  # longer only if the user asks
        dist.barrier(ranks.patient)  # only one rank may have seen wrong values, and the others must not begin
        result = work(ranks, device)
        ranks.by_leader(lambda: None)  # nobody leaves while the leader still needs it
    # Not after an error, when this could wait for a collective that will never end.
    ranks.progress.count_collectives = no_collectives
    dist.destroy_process_group()
    return result if ranks.is_leader else None


def _run_in_children(settings: TrainSettings, world_size: int, work: Work[T]) -> T:
    threads = max(1, torch.get_num_threads() // world_size)
    store = _store_on_loopback()
    listener = Heartbeats(store, world_size, world_size + 1, settings.stall_seconds)  # we come after the last rank
    with listener.beating(), Children() as children:
        for rank in range(world_size):
            rank_work = partial(_work_as_child, Ranks(rank, world_size), settings, store.port, work)
            children.start(rank_work, environment=_loopback_only(), threads=threads)
        with stop_requests(children.ask_to_stop) as stop:

            def stall() -> str | None:
                return find_stall(listener, world_size, settings.stall_seconds, is_asked_to_stop=bool(stop.signal))

            _wait_for_end_or_failure(children, stall)

    if any(child.status for child in children.started):
        raise _root_cause(children, stop)
    return children.started[0].result


def _store_on_loopback() -> dist.TCPStore:
    """Return the store through which the children meet. Left to itself, it would listen on every interface."""
    listening = socket.create_server((_LOOPBACK, 0))
    _, port = listening.getsockname()
    return dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listening.detach())


def _loopback_only() -> dict[str, str]:
    """Return the variable that keeps gloo's ports off the network, since all ranks are on this machine."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if "lo" in interfaces and "GLOO_SOCKET_IFNAME" not in os.environ:
        return {"GLOO_SOCKET_IFNAME": "lo"}
    return {}


def _work_as_child(ranks: Ranks, settings: TrainSettings, port: int, work: Work[T]) -> T | None:
    device = take_device(settings, ranks.rank)
    with connecting():
        rendezvous = dist.TCPStore(_LOOPBACK, port, timeout=_TIMEOUT)
        board = dist.TCPStore(_LOOPBACK, port, timeout=_TIMEOUT)  # the rendezvous blocks its own connection
    with reporting(board, ranks, settings.stall_seconds):
        if ranks.world_size == 1:
            return work(ranks, device)
        return _work_in_group(ranks, device, rendezvous, settings, work)


def _wait_for_end_or_failure(children: Children, stall: Callable[[], str | None]) -> None:
    """Return once all ranks have ended, or once one has failed and the cause is known. Raise if one has stalled."""
    leader = children.started[0]
    failed: list[Child] = []
    while children.running() and not failed:
        failed = [child for child in children.wait(timeout=_STALL_CHECK_SECONDS) if child.status]
        error = stall()
        if error and not failed:
            if leader.result is not None:  # the work is done, and someone is only slow to exit
                return
            raise DFlashError(error)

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
