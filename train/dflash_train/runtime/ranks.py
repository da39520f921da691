"""The processes that train together. One process alone is a group too, and needs no communication."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from dflash_shared.errors import DFlashError

T = TypeVar("T")
Item = TypeVar("Item")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world_size: int = 1
    patient: Any = None  # a process group with a long timeout, in which to wait for another's slow work

    @property
    def is_leader(self) -> bool:
        """The leader alone writes the run's files and talks to the user."""
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Summed over the processes, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor, owner: int = 0) -> Tensor:
        """The owner's values, in place."""
        if self.world_size > 1:
            dist.broadcast(tensor, owner)
        return tensor

    def by_leader(self, work: Callable[[], T]) -> T:
        """Only the leader does the work, and all get its result or its refusal."""
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None]
        try:
            outcome = [work() if self.is_leader else None]
        except DFlashError as error:
            outcome = [error]
        dist.broadcast_object_list(outcome, 0, self.patient)
        if isinstance(outcome[0], DFlashError):
            raise outcome[0]
        return outcome[0]

    def share_out(self, items: Sequence[Item], work: Callable[[Sequence[Item]], list[T]]) -> list[T]:
        """What `work(items)` would give, one result an item, with each rank doing a part. Every rank must call this."""
        if self.world_size == 1:
            return work(items)
        parts: list[Any] = [None] * self.world_size
        dist.all_gather_object(parts, work(items[self.rank :: self.world_size]), self.patient)
        return [parts[place % self.world_size][place // self.world_size] for place in range(len(items))]


ALONE = Ranks()


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # a DTensor, whose module takes a second to import


def whole(tensor: Any) -> Tensor:
    """Gathered, if it is sharded, and then every process must ask."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_shard(tensor: Any) -> Tensor:
    """The rows that this rank holds, in the same memory. All of them, if it is not sharded."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def placed_like(tensor: Tensor, model: Any) -> Tensor:
    """tensor: whole, and the same in every process."""
    if not is_sharded(model):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
