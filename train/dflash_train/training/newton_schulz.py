"""Orthogonalising a matrix, which is the costly part of Muon: all its singular values are brought near 1.

One Newton-Schulz round is x ← P x, where P = a + b G + c G² and G is the Gram matrix x xᵀ. Five rounds are made.

The G of the next round is P G P, which can be had without x. So a group of rounds needs only small square matrices,
and x is multiplied once, by the product of their P. For an MLP's wide matrices that saves a third of the work.
"""

import torch
from torch import Tensor

_A = 3.4445
_B = -4.7750
_C = 2.0315
# Each group begins with a Gram matrix computed from x. In bfloat16, longer groups would add rounding error.
_ROUNDS_BY_GROUP = (3, 2)


def orthogonalised(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    if rows > columns:  # the transpose has the smaller Gram matrix
        return orthogonalised(matrix.T).T

    x = matrix / matrix.norm().clamp(min=1e-7)  # so that no singular value is above 1
    for rounds in _ROUNDS_BY_GROUP:
        gram = _symmetric_product(x, x.T)
        factor = _polynomial(gram)
        all_factors = factor
        for _ in range(rounds - 1):
            # P G is symmetric too, but is computed in full. If it were mirrored, its rounding would give G negative
            # eigenvalues, and those grow without bound.
            gram = _symmetric_product(factor @ gram, factor)
            factor = _polynomial(gram)
            all_factors = _symmetric_product(factor, all_factors)
        x = all_factors @ x
    return x


def orthogonalising_flops(shape: tuple[int, ...]) -> float:
    """Return the FLOPs of `orthogonalised` for a matrix of this shape."""
    short, long = sorted(shape)
    # A product takes 2 FLOPs for each multiplication, and a symmetric one three quarters of that.
    full = 2.0
    symmetric = 1.5
    with_x = (symmetric + full) * long * short**2  # the Gram matrix at a group's start, and x's update at its end
    first_round = symmetric * short**3
    later_round = (full + 3 * symmetric) * short**3
    return sum(with_x + first_round + (rounds - 1) * later_round for rounds in _ROUNDS_BY_GROUP)


def _polynomial(gram: Tensor) -> Tensor:
    """Return P = a + b G + c G²."""
    result = _symmetric_product(gram, gram).mul_(_C).add_(gram, alpha=_B)
    result.diagonal().add_(_A)
    return result


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """Return left @ right, which must be symmetric. Its lower left quarter is copied from the upper right one."""
    half = len(left) // 2
    product = left.new_empty(len(left), len(left))
    torch.mm(left[:half], right, out=product[:half])
    torch.mm(left[half:], right[:, half:], out=product[half:, half:])
    product[half:, :half] = product[:half, half:].T
    return product
