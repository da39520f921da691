"""Muon: momentum whose singular values are all brought near 1 before it is applied.

torch's own would have every process orthogonalise every matrix, which for the 27B target's drafter is
more work than a row's forward and backward passes. Here they share the matrices out.
"""

import math
from typing import Any

import torch
from torch import Tensor

from dflash_train.group import Group, placed_like, whole

_MOMENTUM = 0.95
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[Any], weight_decay: float, group: Group, dtype: torch.dtype) -> None:
        # By size, so that the matrices of one round take about the same time.
        super().__init__(sorted(matrices, key=torch.numel), {"lr": 0.0, "weight_decay": weight_decay})
        self._group, self._dtype = group, dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (options,), group = self.param_groups, self._group
        for first in range(0, len(options["params"]), group.size):
            matrices = options["params"][first : first + group.size]
            updates = [whole(self._nesterov(each).to(self._dtype)) for each in matrices]
            if group.rank < len(updates):
                updates[group.rank] = orthogonalised(updates[group.rank])
            for owner, (matrix, update) in enumerate(zip(matrices, updates, strict=True)):
                if options["weight_decay"]:
                    matrix.mul_(1 - options["lr"] * options["weight_decay"])
                # As large as AdamW's updates, so that one rate serves both.
                rate = options["lr"] * 0.2 * math.sqrt(max(matrix.shape))
                matrix.add_(placed_like(group.broadcast(update.contiguous(), owner), matrix), alpha=-rate)

    def _nesterov(self, matrix: Any) -> Tensor:
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        return matrix.grad.lerp(state["momentum_buffer"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)


def orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    for a, b, c in _NEWTON_SCHULZ:
        gram = _symmetric_product(x, x.T)
        x = torch.addmm(x, _symmetric_product(gram, gram).mul_(c).add_(gram, alpha=b), x, beta=a)
    return x


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """The lower left quarter mirrors the upper right one, and need not be computed."""
    half = len(left) // 2
    top = left[:half] @ right
    return torch.cat([top, torch.cat([top[:, half:].T, left[half:] @ right[:, half:]], 1)])
