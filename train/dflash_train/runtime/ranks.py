"""The ranks that train together, the collectives between them, and the tensors that FSDP shards over them.

A process that trains alone has a `Ranks` too, whose collectives do nothing. So the rest of the code is the same
for one rank as for many.
"""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from dflash_shared.devices import is_out_of_memory
from dflash_shared.errors import DFlashError
from dflash_shared.processes import WorkerLost, worker_name
from dflash_shared.timeouts import SLOW, Watchdog, stalled

T = TypeVar("T")
Item = TypeVar("Item")

CHECK_NETWORK = "check that GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name an interface that every worker can reach"
_ROLL_CALL_SECONDS = 5.0
_WATCHDOG_DELAY_SECONDS = 15.0  # so that a rank which only waits for another times out in its collective first


class Ranks:
    """This process's place among the ranks. Every rank must call its methods, and in the same order."""

    def __init__(self, rank: int = 0, world_size: int = 1, stall_seconds: float = math.inf) -> None:
        self.rank = rank
        self.world_size = world_size
        self.stall_seconds = stall_seconds
        self.doing = "connecting"  # for the message of a timeout
        self.watchdog = Watchdog()
        self.kv_store: Any = None
        self.cpu_group: Any = None  # a gloo group with a long timeout, in which to wait for another rank's slow work

    @property
    def is_main(self) -> bool:
        """Rank 0 alone writes the run's files and prints."""
        return self.rank == 0

    def expect_slow(self, doing: str) -> None:
        """Lengthen the timeouts until the next step is done, for work that can take much longer than a step."""
        self._set_timeouts(doing, SLOW * self.stall_seconds)

    def step_done(self) -> None:
        self._set_timeouts("training", self.stall_seconds)

    def _set_timeouts(self, doing: str, seconds: float) -> None:
        self.doing = doing
        if self.cpu_group is not None:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
            seconds += _WATCHDOG_DELAY_SECONDS
        self.watchdog.set(seconds, stalled(worker_name(self.rank), doing, self.stall_seconds))

    @contextmanager
    def naming_lost_rank(self) -> Iterator[None]:
        """If a collective fails in the block, say why. It fails on all healthy ranks, so the one at fault is absent."""
        try:
            yield
        except RuntimeError as error:
            # gloo raises a plain RuntimeError, which names its source file.
            is_from_backend = isinstance(error, dist.DistError) or re.search("gloo|nccl", str(error), re.IGNORECASE)
            if not is_from_backend or self.world_size == 1 or is_out_of_memory(error):
                raise
            self.watchdog.reset()
            absent = []
            with suppress(dist.DistError):  # the store itself may have been on the node that is lost
                self.kv_store.set(f"failed/{self.rank}", "")
                time.sleep(_ROLL_CALL_SECONDS)
                for rank in range(self.world_size):
                    if not self.kv_store.check([f"failed/{rank}"]):
                        absent.append(self.kv_store.get(f"name/{rank}").decode())
            names = " and ".join(absent)
            if not absent:
                fix = f"raise --stall-seconds if a worker was only slow, or set NCCL_DEBUG=INFO and {CHECK_NETWORK}"
                raise WorkerLost(f"a collective failed ({one_line(error)}); {fix}") from None
            if "timed out" in str(error).lower():
                raise stalled(names, self.doing, self.stall_seconds) from None
            fix = "look for an error in its output, and repeat the command to resume"
            raise WorkerLost(f"the connection to {names} was lost ({one_line(error)}); {fix}") from None

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over the ranks, in place, and return it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor, owner: int = 0) -> Tensor:
        """Overwrite the tensor with the values that rank `owner` has, and return it."""
        if self.world_size > 1:
            dist.broadcast(tensor, owner)
        return tensor

    def on_rank_0(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone. Every rank then returns its result, or raises its DFlashError."""
        if self.world_size == 1:
            return work()
        message = [_result_or_error(work) if self.is_main else None]
        dist.broadcast_object_list(message, src=0, group=self.cpu_group)
        outcome: Any = message[0]
        if isinstance(outcome, DFlashError):
            raise outcome
        return outcome

    def share_out(self, items: Sequence[Item], work: Callable[[Sequence[Item]], list[T]]) -> list[T]:
        """Return what `work(items)` would, which is one result for each item, with each rank doing a share.

        A DFlashError in any share is raised on every rank.
        """
        if self.world_size == 1:
            return work(items)
        own_results = _result_or_error(lambda: work(items[self.rank :: self.world_size]))
        results_by_rank: list[Any] = [None] * self.world_size
        dist.all_gather_object(results_by_rank, own_results, group=self.cpu_group)

        results: list[Any] = [None] * len(items)
        for rank, share in enumerate(results_by_rank):
            if isinstance(share, DFlashError):
                raise share
            results[rank :: self.world_size] = share
        return results


ALONE = Ranks()


def one_line(error: Exception) -> str:
    """Keep all of NCCL's message, since the cause is often in its last line."""
    return " ".join(str(error).split())


def _result_or_error(work: Callable[[], T]) -> T | DFlashError:
    try:
        return work()
    except DFlashError as error:
        return error


def is_sharded(tensor: Tensor) -> bool:
    """Tell whether this is a DTensor, without the second that it takes to import that class."""
    return hasattr(tensor, "full_tensor")


def full_tensor(tensor: Any) -> Tensor:
    """Return the full tensor. For a sharded one this is an all-gather, so every rank must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_shard(tensor: Any) -> Tensor:
    """Return a view of the rows that this rank holds, which is all of them if the tensor is not sharded."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def placed_like(tensor: Tensor, other: Any) -> Tensor:
    """Shard `tensor` in the same way as `other`. Nothing is sent, so every rank must pass the same values."""
    if not is_sharded(other):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, other.device_mesh, other.placements, src_data_rank=None)
