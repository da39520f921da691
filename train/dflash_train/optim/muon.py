"""Muon: an optimiser for matrices, which orthogonalises the momentum before it applies it.

For the 27B target's drafter, orthogonalising every matrix is more work than a packed sequence's forward and backward
passes, and `torch.optim.Muon` would have every rank do it all. Here each matrix has one owner:

1. Every rank updates the momentum of the rows that it holds.
2. One all-to-all brings each matrix's rows to its owner, which orthogonalises it.
3. A second one sends the rows back, and every rank updates its own.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_train.optim.newton_schulz import orthogonalised, orthogonalising_flops
from dflash_train.runtime.ranks import Ranks, local_shard

_ADAMW_UPDATE_RMS = 0.2  # updates are scaled to this usual size of AdamW's, so that one learning rate serves both

Shape = tuple[int, ...]


class Muon(torch.optim.Optimizer):
    """With several ranks, the matrices must be sharded by rows, as FSDP shards them.

    dtype: that in which the directions are sent and orthogonalised.
    ns_steps: Newton-Schulz steps, 3 or 5.
    """

    grad_scale = torch.ones(())  # the gradients are divided by this; torch's fused optimisers use the same name

    def __init__(
        self,
        matrices: list[Any],
        weight_decay: float,
        ranks: Ranks,
        dtype: torch.dtype,
        *,
        momentum: float,
        ns_steps: int,
        compiled: bool = False,
    ) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self._ranks = ranks
        self._dtype = dtype
        self._momentum = momentum
        self._ns_steps = ns_steps
        self._nesterov = _nesterov
        if compiled:  # once for each shape, of which LiLiCorr has more than dynamo's usual limit
            self._nesterov = torch._dynamo.config.patch(recompile_limit=64)(torch.compile(_nesterov, dynamic=False))
        self._indices_by_owner = assign_owners([matrix.shape for matrix in matrices], ranks.world_size, ns_steps)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        matrices = group["params"]
        updates: Iterable[tuple[Tensor, Tensor]]
        if self._ranks.world_size == 1:  # a generator, so that only one update is in memory at a time
            updates = ((matrix, orthogonalised(self._direction(matrix), self._ns_steps)) for matrix in matrices)
        else:
            updates = self._distributed_updates(matrices)

        for matrix, update in updates:
            rows = local_shard(matrix)
            if group["weight_decay"]:
                rows.mul_(1 - group["lr"] * group["weight_decay"])
            # The root mean square of an orthogonal matrix is 1 / sqrt(its longer side).
            lr = group["lr"] * _ADAMW_UPDATE_RMS * math.sqrt(max(matrix.shape))
            rows.add_(update, alpha=-lr)

    def _direction(self, matrix: Any) -> Tensor:
        """Update the momentum of this rank's rows of a matrix, and return the direction to be orthogonalised."""
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        average = local_shard(state["momentum_buffer"])
        return self._nesterov(average, local_shard(matrix.grad), self.grad_scale, self._momentum, self._dtype)

    def _distributed_updates(self, matrices: list[Any]) -> Iterable[tuple[Tensor, Tensor]]:
        """Return each matrix with the update of this rank's rows. The nested lists go by rank, and then by matrix."""
        world_size = self._ranks.world_size
        device = matrices[0].device
        matrices_by_owner = [[matrices[index] for index in indices] for indices in self._indices_by_owner]
        directions_by_owner = [[self._direction(matrix) for matrix in owned] for owned in matrices_by_owner]

        # Receive every rank's rows of the matrices that this rank owns.
        own_matrices = matrices_by_owner[self._ranks.rank]
        shapes_by_holder = [_shard_shapes(own_matrices, rank, world_size) for rank in range(world_size)]
        directions_by_holder = _all_to_all(directions_by_owner, shapes_by_holder, self._dtype, device)

        updates_by_holder: list[list[Tensor]] = [[] for _ in range(world_size)]
        for shards in zip(*directions_by_holder, strict=True):  # those of one matrix
            update = orthogonalised(torch.cat(shards), self._ns_steps)
            for rank, rows in enumerate(update.split([len(shard) for shard in shards])):
                updates_by_holder[rank].append(rows)

        # The updates come back in the shapes in which the directions were sent.
        updates_by_owner = _all_to_all(updates_by_holder, _shapes(directions_by_owner), self._dtype, device)
        return zip(chain(*matrices_by_owner), chain(*updates_by_owner), strict=True)


def _nesterov(average: Tensor, gradient: Tensor, grad_scale: Tensor, momentum: float, dtype: torch.dtype) -> Tensor:
    """Update the gradients' average in place, and return Nesterov's look-ahead. Compiled, this is one pass."""
    scaled = gradient / grad_scale
    average.lerp_(scaled, 1 - momentum)
    return scaled.lerp_(average, momentum).to(dtype)


def assign_owners(shapes: Sequence[Shape], world_size: int, ns_steps: int) -> list[list[int]]:
    """Return the indices of the matrices that each rank owns.

    The costliest matrix is placed first, and each goes to the rank that has the least work so far.
    """
    costs = [orthogonalising_flops(shape, ns_steps) for shape in shapes]
    indices_by_owner: list[list[int]] = [[] for _ in range(world_size)]
    work_by_owner = [0.0] * world_size
    for index in sorted(range(len(shapes)), key=lambda index: -costs[index]):
        idlest = work_by_owner.index(min(work_by_owner))
        indices_by_owner[idlest].append(index)
        work_by_owner[idlest] += costs[index]
    return indices_by_owner


def _shard_shapes(matrices: list[Any], rank: int, world_size: int) -> list[Shape]:
    """Return the shape of a rank's shard of each matrix. FSDP gives all ranks equally many rows, until they run out."""
    shapes: list[Shape] = []
    for matrix in matrices:
        rows, columns = matrix.shape
        rows_per_rank = math.ceil(rows / world_size)
        rows_left = max(0, rows - rank * rows_per_rank)
        shapes.append((min(rows_per_rank, rows_left), columns))
    return shapes


def _all_to_all(
    outgoing: list[list[Tensor]], incoming_shapes: list[list[Shape]], dtype: torch.dtype, device: torch.device
) -> list[list[Tensor]]:
    """Send the tensors `outgoing[r]` to each rank r, and return for each r the tensors that it sent here.

    They are packed into one flat buffer each way, so that one collective moves them all.
    """
    send_buffer, send_sizes, send_views = _flat_buffer(_shapes(outgoing), dtype, device)
    for view, tensor in zip(chain(*send_views), chain(*outgoing), strict=True):
        view.copy_(tensor)
    receive_buffer, receive_sizes, incoming = _flat_buffer(incoming_shapes, dtype, device)
    dist.all_to_all_single(receive_buffer, send_buffer, receive_sizes, send_sizes)
    return incoming


def _shapes(tensors_by_rank: list[list[Tensor]]) -> list[list[Shape]]:
    return [[tensor.shape for tensor in tensors] for tensors in tensors_by_rank]


def _flat_buffer(
    shapes_by_rank: list[list[Shape]], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, list[int], list[list[Tensor]]]:
    """Return an empty flat buffer, the number of its values that belong to each rank, and its views of these shapes."""
    sizes = [sum(map(math.prod, shapes)) for shapes in shapes_by_rank]
    buffer = torch.empty(sum(sizes), dtype=dtype, device=device)
    pieces = iter(buffer.split([math.prod(shape) for shape in chain(*shapes_by_rank)]))
    views = [[next(pieces).view(shape) for shape in shapes] for shapes in shapes_by_rank]
    return buffer, sizes, views
