"""Muon: an optimiser for matrices, which orthogonalises the momentum before it applies it.

For the 27B target's drafter, orthogonalising every matrix is more work than a packed sequence's forward and backward
passes, and `torch.optim.Muon` would have every rank do it all. Here each matrix has one owner:

1. Every rank updates the momentum of the rows that it holds.
2. One all-to-all brings each matrix's rows to its owner, which orthogonalises it.
3. A second one sends the rows back, and every rank updates its own.

To orthogonalise is to bring all singular values near 1, by Newton-Schulz steps. One step is x ← P x, where
P = a + b G + c G² and G is the Gram matrix x xᵀ. The next step's G is P G P, which can be had without x. So a group of
steps needs only small square matrices, and x is multiplied once, by the product of their P. In bfloat16, groups of
more than three would add rounding error.

Standard Muon takes five steps with one set of coefficients. Three steps cost half as much, and do nearly as well if
each has its own minimax coefficients (Amsel et al., "The Polar Express", arXiv:2505.16932). Ours take every singular
value from 0.005 to 1.02 into [0.47, 1.53].
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_train.runtime.ranks import Ranks, local_shard
from dflash_train.settings import ResolvedSettings

_ADAMW_UPDATE_RMS = 0.2  # updates are scaled to this usual size of AdamW's, so that one learning rate serves both

Shape = tuple[int, ...]
Coefficients = tuple[float, float, float]

_STANDARD = (3.4445, -4.7750, 2.0315)
_GROUPS_BY_STEPS: dict[int, list[list[Coefficients]]] = {
    3: [[(7.3851, -20.1775, 14.2126), (4.0756, -3.3914, 0.7276), (3.2360, -2.4302, 0.5047)]],
    5: [[_STANDARD] * 3, [_STANDARD] * 2],
}


class Muon(torch.optim.Optimizer):
    """With several ranks, the matrices must be sharded by rows, as FSDP shards them.

    dtype: that in which the directions are sent and orthogonalised.
    """

    grad_scale = torch.ones(())  # the gradients are divided by this; torch's fused optimisers use the same name

    def __init__(
        self,
        matrices: list[Any],
        settings: ResolvedSettings,
        ranks: Ranks,
        dtype: torch.dtype,
        *,
        compiled: bool = False,
    ) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": settings.weight_decay})
        self._ranks = ranks
        self._dtype = dtype
        self._momentum = settings.muon_momentum
        self._ns_steps = settings.muon_ns_steps
        self._nesterov = _nesterov
        if compiled:  # once for each shape, of which LiLiCorr has more than dynamo's usual limit
            self._nesterov = torch._dynamo.config.patch(recompile_limit=64)(torch.compile(_nesterov, dynamic=False))
        self._indices_by_owner = assign_owners([matrix.shape for matrix in matrices], ranks.world_size, self._ns_steps)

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
        own_rank, world_size = self._ranks.rank, self._ranks.world_size
        device = matrices[0].device
        matrices_by_owner = [[matrices[index] for index in indices] for indices in self._indices_by_owner]
        directions_by_owner = [[self._direction(matrix) for matrix in owned] for owned in matrices_by_owner]

        # Receive every rank's rows of the matrices that this rank owns.
        owned = matrices_by_owner[own_rank]
        shapes_by_holder = [[_shard_shape(each, rank, world_size) for each in owned] for rank in range(world_size)]
        directions_by_holder = _all_to_all(directions_by_owner, shapes_by_holder, self._dtype, device)

        updates_by_holder: list[list[Tensor]] = [[] for _ in range(world_size)]
        for shards in zip(*directions_by_holder, strict=True):  # those of one matrix
            update = orthogonalised(torch.cat(shards), self._ns_steps)
            for rank, rows in enumerate(update.split([len(shard) for shard in shards])):
                updates_by_holder[rank].append(rows)

        # The updates come back in the shapes in which the directions were sent.
        shapes_by_owner = [[_shard_shape(each, own_rank, world_size) for each in owned] for owned in matrices_by_owner]
        updates_by_owner = _all_to_all(updates_by_holder, shapes_by_owner, self._dtype, device)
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


def _shard_shape(matrix: Tensor, rank: int, world_size: int) -> Shape:
    """FSDP gives all ranks equally many rows, until they run out."""
    rows, columns = matrix.shape
    rows_per_rank = math.ceil(rows / world_size)
    return min(rows_per_rank, max(0, rows - rank * rows_per_rank)), columns


def _all_to_all(
    outgoing: list[list[Tensor]], incoming_shapes: list[list[Shape]], dtype: torch.dtype, device: torch.device
) -> list[list[Tensor]]:
    """Send the tensors `outgoing[r]` to each rank r, and return for each r the tensors that it sent here.

    They are packed into one flat buffer each way, so that one collective moves them all.
    """
    send_sizes = [sum(tensor.numel() for tensor in tensors) for tensors in outgoing]
    receive_sizes = [sum(map(math.prod, shapes)) for shapes in incoming_shapes]
    received = torch.empty(sum(receive_sizes), dtype=dtype, device=device)
    sent = torch.cat([received[:0], *(tensor.flatten() for tensor in chain(*outgoing))])  # a rank may own no matrix
    dist.all_to_all_single(received, sent, receive_sizes, send_sizes)
    pieces = iter(received.split([math.prod(shape) for shape in chain(*incoming_shapes)]))
    return [[next(pieces).view(shape) for shape in shapes] for shapes in incoming_shapes]


def orthogonalised(x: Tensor, steps: int) -> Tensor:
    rows, columns = x.shape
    if rows > columns:  # the transpose has the smaller Gram matrix
        return orthogonalised(x.T, steps).T

    first_group, *later_groups = _GROUPS_BY_STEPS[steps]
    gram = _symmetric_matmul(x, x.T)
    # Both bound G's eigenvalues. Standard Muon takes the trace; three steps need the tighter bound.
    bound = (gram.diagonal().sum() if steps == 5 else gram.norm()).clamp(min=1e-14)
    x = _group_factor(gram.div_(bound), first_group).div_(bound.sqrt()) @ x
    for group in later_groups:
        x = _group_factor(_symmetric_matmul(x, x.T), group) @ x
    return x


def orthogonalising_flops(shape: tuple[int, ...], steps: int) -> float:
    """Return the FLOPs of `orthogonalised` for a matrix of this shape."""
    short, long = sorted(shape)
    full = 2.0  # FLOPs for each multiplication
    symmetric = 1 + 1 / _strips(short)
    with_x = (symmetric + full) * long * short**2  # the Gram matrix at a group's start, and x's update at its end
    first_step = symmetric * short**3
    later_step = (full + 3 * symmetric) * short**3
    return sum(with_x + first_step + (len(group) - 1) * later_step for group in _GROUPS_BY_STEPS[steps])


def _group_factor(gram: Tensor, group: Sequence[Coefficients]) -> Tensor:
    """Return the product of the P of a group's steps."""
    # Rounding can give G negative eigenvalues, which the steps would blow up. This shift is larger than they are.
    gram.diagonal().mul_(1 + 2 * torch.finfo(gram.dtype).eps)
    factor = product = _polynomial(gram, *group[0])
    for coefficients in group[1:]:
        # P G is symmetric too, but mirroring it would bring negative eigenvalues back.
        gram = _symmetric_matmul(factor @ gram, factor)
        factor = _polynomial(gram, *coefficients)
        product = _symmetric_matmul(factor, product)
    return product


def _polynomial(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    result = _symmetric_matmul(gram, gram).mul_(c).add_(gram, alpha=b)
    result.diagonal().add_(a)
    return result


def _strips(size: int) -> int:
    """Thinner strips would be slow matmuls, and more than four would save little."""
    return min(4, max(1, size // 160))


def _symmetric_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right, which must be symmetric. Only strips of its upper triangle are computed."""
    size = len(left)
    product = left.new_empty(size, size)
    strips = _strips(size)
    for start, stop in pairwise(size * strip // strips for strip in range(strips + 1)):
        torch.mm(left[start:stop], right[:, start:], out=product[start:stop, start:])
        product[stop:, start:stop] = product[start:stop, stop:].T
    return product
