"""Muon: momentum whose singular values are all brought near 1 before it is applied.

For the 27B target's drafter, orthogonalising every matrix is more work than a row's forward and backward
passes, and torch's own Muon would have every rank do it all. Here each matrix has one owner:

1. Every rank updates the momentum of the rows that it holds.
2. One all-to-all brings each matrix's rows to its owner, which orthogonalises it.
3. A second one sends the rows back, and every rank updates its own.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_train.runtime.ranks import Ranks, local_shard

_MOMENTUM = 0.95
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ROUNDS = (3, 2)  # on one Gram matrix, and then on the next; in bfloat16 more on one would add error

Shape = tuple[int, ...]


class Muon(torch.optim.Optimizer):
    """With several ranks, the matrices must be sharded by rows, as FSDP does it."""

    grad_scale = torch.ones(())  # the gradients count as divided by this, as for torch's fused optimisers

    def __init__(
        self, matrices: list[Any], weight_decay: float, ranks: Ranks, dtype: torch.dtype, *, compiled: bool = False
    ) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self._ranks = ranks
        self._dtype = dtype
        self._look_ahead = torch.compile(_look_ahead, dynamic=False) if compiled else _look_ahead
        self._owned = share_out([each.shape for each in matrices], ranks.world_size)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (options,) = self.param_groups
        matrices = options["params"]
        updates: Iterable[tuple[Tensor, Tensor]]
        if self._ranks.world_size == 1:  # one matrix at a time, to save memory
            updates = ((each, orthogonalised(self._nesterov(each))) for each in matrices)
        else:
            updates = self._updates_by_owners(matrices)
        for matrix, update in updates:
            rows = local_shard(matrix)
            if options["weight_decay"]:
                rows.mul_(1 - options["lr"] * options["weight_decay"])
            # As large as AdamW's updates, so that one rate serves both.
            rate = options["lr"] * 0.2 * math.sqrt(max(matrix.shape))
            rows.add_(update, alpha=-rate)

    def _nesterov(self, matrix: Any) -> Tensor:
        """Update the momentum of this rank's rows. Returns their look-ahead direction."""
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        momentum = local_shard(state["momentum_buffer"])
        return self._look_ahead(momentum, local_shard(matrix.grad), self.grad_scale, self._dtype)

    def _updates_by_owners(self, matrices: list[Any]) -> list[tuple[Tensor, Tensor]]:
        """Each matrix, with the update of this rank's rows of it."""
        ranks = range(self._ranks.world_size)
        by_owner = [[matrices[index] for index in owned] for owned in self._owned]
        mine = by_owner[self._ranks.rank]
        like = torch.empty(0, dtype=self._dtype, device=matrices[0].device)

        directions = [[self._nesterov(each) for each in owned] for owned in by_owner]
        held_by = [[_shard_shape(each.shape, rank, len(ranks)) for each in mine] for rank in ranks]
        received = _all_to_all(directions, held_by, like)

        outgoing: list[list[Tensor]] = [[] for _ in ranks]
        for pieces in zip(*received, strict=True):
            update = orthogonalised(torch.cat(pieces))
            for rank, rows in enumerate(update.split([len(each) for each in pieces])):
                outgoing[rank].append(rows)

        returned = _all_to_all(outgoing, [[each.shape for each in owned] for owned in directions], like)
        return [pair for owned, rows in zip(by_owner, returned, strict=True) for pair in zip(owned, rows, strict=True)]


def _look_ahead(momentum: Tensor, gradient: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    """Compiled, this is one pass over the two."""
    scaled = gradient / divisor
    momentum.lerp_(scaled, 1 - _MOMENTUM)
    return scaled.lerp_(momentum, _MOMENTUM).to(dtype)


def share_out(shapes: Sequence[Shape], ranks: int) -> list[list[int]]:
    """Which matrices each rank owns. The dearest goes first, each to the rank that has the least work so far."""
    owned: list[list[int]] = [[] for _ in range(ranks)]
    work = [0.0] * ranks
    for index in sorted(range(len(shapes)), key=lambda each: -orthogonalising_flops(shapes[each])):
        idlest = work.index(min(work))
        owned[idlest].append(index)
        work[idlest] += orthogonalising_flops(shapes[index])
    return owned


def orthogonalising_flops(shape: Shape) -> float:
    short, long = sorted(shape)
    return sum(3.5 * long + (6.5 * rounds - 5) * short for rounds in _ROUNDS) * short**2


def _shard_shape(shape: Shape, rank: int, ranks: int) -> Shape:
    """FSDP gives each rank the same number of rows, until they run out."""
    rows, columns = shape
    each = math.ceil(rows / ranks)
    return max(0, min(each, rows - rank * each)), columns


def _all_to_all(outgoing: list[list[Tensor]], incoming: Sequence[Sequence[Shape]], like: Tensor) -> list[list[Tensor]]:
    """Send `outgoing[r]` to rank r. Returns, for each r, the tensors of shapes `incoming[r]` that it sent here."""
    sent_sizes = [sum(each.numel() for each in tensors) for tensors in outgoing]
    sent = like.new_empty(sum(sent_sizes))
    places = _views(sent, [[each.shape for each in tensors] for tensors in outgoing])
    for own_places, tensors in zip(places, outgoing, strict=True):
        for place, tensor in zip(own_places, tensors, strict=True):
            place.copy_(tensor)
    received_sizes = [sum(map(math.prod, shapes)) for shapes in incoming]
    received = like.new_empty(sum(received_sizes))
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes)
    return _views(received, incoming)


def _views(flat: Tensor, shapes: Sequence[Sequence[Shape]]) -> list[list[Tensor]]:
    """Cut `flat` into consecutive tensors of these shapes."""
    pieces = iter(flat.split([math.prod(shape) for own in shapes for shape in own]))
    return [[next(pieces).view(shape) for shape in own] for own in shapes]


def orthogonalised(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz rounds of x ← P x, where P = a + b G + c G² and G = x xᵀ.

    The next G is P G P, so several rounds need only square matrices, and x is multiplied once by all their P.
    For an MLP's matrices that saves a third of the work.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    for rounds in _ROUNDS:
        gram = _symmetric_product(x, x.T)
        factor = all_factors = _polynomial(gram)
        for _ in range(rounds - 1):
            # P G in full. Mirrored, its rounding gives G negative eigenvalues, and those grow without bound.
            gram = _symmetric_product(factor @ gram, factor)
            factor = _polynomial(gram)
            all_factors = _symmetric_product(factor, all_factors)
        x = all_factors @ x
    return x


def _polynomial(gram: Tensor) -> Tensor:
    result = _symmetric_product(gram, gram).mul_(_C).add_(gram, alpha=_B)
    result.diagonal().add_(_A)
    return result


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """The lower left quarter mirrors the upper right one, and need not be computed."""
    half = len(left) // 2
    product = left.new_empty(len(left), len(left))
    torch.mm(left[:half], right, out=product[:half])
    torch.mm(left[half:], right[:, half:], out=product[half:, half:])
    product[half:, :half] = product[:half, half:].T
    return product
