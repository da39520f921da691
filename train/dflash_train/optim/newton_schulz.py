"""Newton-Schulz orthogonalisation, which is the costly part of Muon: it brings all singular values near 1.

One Newton-Schulz step is x ← P x, where P = a + b G + c G² and G is the Gram matrix x xᵀ. The next step's G is P G P,
which can be had without x. So a group of steps needs only small square matrices, and x is multiplied once, by the
product of their P. In bfloat16, groups of more than three would add rounding error.

Standard Muon takes five steps with one set of coefficients. Three steps cost half as much, and do nearly as well if
each has its own minimax coefficients (Amsel et al., "The Polar Express", arXiv:2505.16932). Ours take every singular
value from 0.005 to 1.02 into [0.47, 1.53].
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

Coefficients = tuple[float, float, float]

_STANDARD = (3.4445, -4.7750, 2.0315)
_GROUPS_BY_STEPS: dict[int, list[list[Coefficients]]] = {
    3: [[(7.3851, -20.1775, 14.2126), (4.0756, -3.3914, 0.7276), (3.2360, -2.4302, 0.5047)]],
    5: [[_STANDARD] * 3, [_STANDARD] * 2],
}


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
