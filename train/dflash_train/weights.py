"""How much each slot's loss counts. Tensors are `[blocks, slots]`, and unlabelled slots weigh nothing."""

import torch
from torch import Tensor


def decay_weights(labelled: Tensor, gamma: float) -> Tensor:
    """exp(-(k - 1) / gamma) for slot k: an early miss wastes all the slots after it."""
    behind_first = (torch.arange(labelled.shape[1], device=labelled.device) - 1).clamp(min=0)
    return torch.exp(-behind_first / gamma) * labelled


def streak_weights(labelled: Tensor, label_probability: Tensor, alpha: float) -> Tensor:
    """D-PACE: a slot weighs the part of the expected accepted length that depends on it."""
    smoothed = torch.where(labelled, (1 - alpha) * label_probability + alpha, 1.0)
    reached = smoothed.cumprod(1) * labelled
    return reached.flip(1).cumsum(1).flip(1) * labelled
