"""Ending a run whose numbers are no longer finite. Nothing here waits for a device.

A step's loss and gradient norm come to the host anyway, and weights that have gone wrong show in the next step's. So
the weights themselves are checked only in a checkpoint's host copy, before it is written.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from dflash_train.drafter.finite import NotFinite, is_finite

_LARGEST_WEIGHT = math.sqrt(torch.finfo(torch.float32).max)  # beyond this, the squares in a norm overflow


def diverged(step: int, sign: str) -> NotFinite:
    """Return the error for a run that has diverged. sign: a clause that says what showed it."""
    return NotFinite(f"{sign}, so the run diverged by step {step}; lower --lr, with a new --out")


def require_usable_state(weights: Mapping[str, Tensor], optimizer_state: Mapping[str, Tensor], step: int) -> None:
    """Refuse to make a checkpoint of these tensors if no training or drafting could go on from them."""
    for name, tensor in {**weights, **optimizer_state}.items():
        if not is_finite(tensor):
            raise diverged(step, f"{name} is not finite")
    for name, weight in weights.items():
        if weight.numel() and max(-weight.min(), weight.max()) > _LARGEST_WEIGHT:
            raise diverged(step, f"the square of {name} is not finite")
