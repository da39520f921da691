"""Starting a job's workers with torch's elastic agent, which restarts them all when one of them fails.

The agent is either torchrun's or the one that `ElasticWorkers` runs in this process. To a worker they look the same.
"""

import logging
import os
import signal
import socket
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any, Self

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from dflash_shared.processes import Task, WorkerLost, exit_when_orphaned, how_it_ended, launched_rank, worker_name
from dflash_shared.terminal import note
from dflash_shared.timeouts import stalled

MAX_RESTARTS = 3
GRACE_SECONDS = 30
LOOPBACK = "127.0.0.1"
_START_SECONDS = 300.0  # for all workers to start, since imports from a network disk can take minutes
_POLL_SECONDS = 0.05

logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # we say in one line what has failed


class ElasticWorkers(LocalElasticAgent):
    """`count` processes on this machine that each call `work()`. None of them outlives the `with` block.

    This is the agent behind `elastic_launch`, with three changes: an error that the user must fix causes no restart,
    its store listens only on loopback, and it runs in a thread, where it leaves the signal handlers alone.
    """

    def __init__(self, work: Callable[[], Any], count: int, threads: int, first_rank: int = 0) -> None:
        environment = {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), "MKL_DYNAMIC": "FALSE"}
        if "lo" in [name for _, name in socket.if_nameindex()]:
            environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
        self._task = Task(work, environment)
        self._first_rank = first_rank  # by which messages name the first process
        self.restarts = 0
        self._is_stopping = False
        self._has_sent_sigterm = False
        self._is_closed = False
        program, *arguments = self._task.command
        spec = WorkerSpec(
            role="worker",
            local_world_size=count,
            entrypoint=program,
            args=tuple(arguments),
            rdzv_handler=_LoopbackRendezvous(),
            max_restarts=MAX_RESTARTS,
            monitor_interval=_POLL_SECONDS,
        )
        super().__init__(spec, DefaultLogsSpecs(log_dir=os.devnull))

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1)
        self._finished = self._thread.submit(self.run)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._thread.shutdown()
        self._task.__exit__()

    def result(self, stall_seconds: float) -> Any:
        """Wait for the workers, and return what one of them has returned. Raise the error that ended them."""
        idle_seconds = 0
        while not wait([self._finished], timeout=1).done:
            has_returned = self._task.result() is not None
            idle_seconds = 0 if self._task.has_run_lately() and not has_returned else idle_seconds + 1
            if has_returned and idle_seconds > GRACE_SECONDS:  # a worker only hangs as it exits
                return self._task.result()
            if idle_seconds > stall_seconds + GRACE_SECONDS:  # all are frozen, and their watchdogs with them
                names = [worker_name(each.global_rank, each.id) for each in self.get_worker_group().workers]
                raise stalled(" and ".join(names), "running", stall_seconds)
        self._finished.result()
        return self._task.result()

    def raise_if_failed(self) -> None:
        if self._finished.done():
            self._finished.result()

    def ask_to_stop(self) -> None:
        """Send SIGTERM to the workers, and restart them no more. A signal handler may call this."""
        self._is_stopping = True

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """Look at the workers, as the agent does in a loop. Raising ends the job, and a failed result restarts it."""
        if self._is_stopping and not self._has_sent_sigterm:  # only here are the workers known to have started
            self._has_sent_sigterm = True
            self._task.terminate()
        # The agent gives the others 30 s to end after a failure. They have nothing to save, so they are killed first.
        errors = self._task.take_errors()
        if errors or self._is_closed:
            self._task.kill()
        if self._is_closed:
            raise CancelledError
        result = super()._monitor_workers(worker_group)
        while errors and not result.is_failed():  # a killed process takes a moment to end
            time.sleep(_POLL_SECONDS)
            result = super()._monitor_workers(worker_group)
        if not result.is_failed():
            return result

        for error in errors + self._task.take_errors():
            if not isinstance(error, WorkerLost):
                raise error
        rank, failure = next(iter(result.failures.items()))
        if errors and isinstance(errors[0], WorkerLost):
            cause = errors[0]
        elif self._is_stopping and failure.exitcode == -signal.SIGTERM:
            raise KeyboardInterrupt  # SIGTERM kills a worker only before its first step, with nothing to save
        else:
            name = worker_name(self._first_rank + rank, failure.pid)
            fix = "see any message above, check the machine's memory, and repeat the command to resume"
            cause = WorkerLost(f"{name} {how_it_ended(failure.exitcode)}; {fix}")
        if self._is_stopping or self.restarts == MAX_RESTARTS:
            raise cause
        self.restarts += 1
        note(f"warning: {cause.what_happened}; restarting the workers ({self.restarts} of {MAX_RESTARTS})")
        return result


class _LoopbackRendezvous(StaticTCPRendezvous):
    def __init__(self) -> None:
        super().__init__(LOOPBACK, master_port=0, rank=0, world_size=1, run_id="dflash", timeout=int(_START_SECONDS))

    def next_rendezvous(self) -> RendezvousInfo:
        store = loopback_store()
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(LOOPBACK, store.port))


def loopback_store() -> dist.TCPStore:
    """Host a key-value store on a free port. Left to itself, a TCPStore would listen on every interface."""
    listening = socket.create_server((LOOPBACK, 0))
    _, port = listening.getsockname()
    return dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listening.detach())


def join_workers(stall_seconds: float) -> dist.Store:
    """Wait for all workers that the agent has started. Return a key-value store in which `name/RANK` names each one.

    The agent's store outlives a restart, and nodes need not count the same number of restarts. So rank 0 picks a new
    random prefix for the keys, and tells it to each worker under a key that this worker has picked at random.
    """
    if dist.is_torchelastic_launched():
        exit_when_orphaned(os.getppid())
    rank, world_size = launched_rank()
    seconds = max(_START_SECONDS, stall_seconds)
    agent_store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
    nonce = uuid.uuid4().hex
    agent_store.set(f"dflash/arrived/{rank}", nonce)
    prefix = nonce if rank == 0 else agent_store.get(f"dflash/prefix/{nonce}").decode()
    store = dist.PrefixStore(prefix, agent_store)
    store.set(f"name/{rank}", worker_name(rank))

    deadline = time.monotonic() + seconds
    while absent := [other for other in range(world_size) if not store.check([f"name/{other}"])]:
        if time.monotonic() > deadline:
            raise stalled(f"worker {absent[0]}", "starting", stall_seconds)
        for other in absent:
            if rank == 0 and agent_store.check([f"dflash/arrived/{other}"]):
                their_nonce = agent_store.get(f"dflash/arrived/{other}").decode()
                agent_store.set(f"dflash/prefix/{their_nonce}", prefix)
        time.sleep(_POLL_SECONDS)
    return store
