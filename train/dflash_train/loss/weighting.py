"""How much each slot's loss counts. Tensors are `[blocks, slots]`, and unlabelled slots weigh nothing."""

import torch
from torch import Tensor

from dflash_train.settings import ResolvedSettings


def slot_weights(labelled: Tensor, label_probability: Tensor, settings: ResolvedSettings) -> Tensor:
    if settings.weighting == "decay":
        return decay_weights(labelled, settings.gamma)
    if settings.weighting == "tree":
        label_probability = tree_passing(labelled, label_probability, settings.tree_budget)
    return streak_weights(labelled, label_probability, settings.streak_alpha)


def decay_weights(labelled: Tensor, gamma: float) -> Tensor:
    """exp(-(k - 1) / gamma) for slot k: an early miss wastes all the slots after it."""
    behind_first = (torch.arange(labelled.shape[1], device=labelled.device) - 1).clamp(min=0)
    return torch.exp(-behind_first / gamma) * labelled


def streak_weights(labelled: Tensor, label_probability: Tensor, alpha: float) -> Tensor:
    """D-PACE: a slot weighs the part of the expected accepted length that depends on it."""
    smoothed = torch.where(labelled, (1 - alpha) * label_probability + alpha, 1.0)
    reached = smoothed.cumprod(1) * labelled
    return reached.flip(1).cumsum(1).flip(1) * labelled


def tree_passing(labelled: Tensor, label_probability: Tensor, budget: int) -> Tensor:
    """The chance that a tree holds the labels up to a slot, if it holds those before.

    The tree is taken to hold a prefix if one of `budget` draws from the drafter would: 1 - (1 - P)^budget.
    """
    log_prefix = torch.where(labelled, label_probability.clamp(min=1e-30).log(), 0.0).cumsum(1)
    prefix = log_prefix.exp().clamp(1e-20, 1)  # below that, the gain over one draw is `budget` to the last bit
    log_held = log_prefix + (-torch.expm1(budget * torch.log1p(-prefix)) / prefix).log()
    return log_held.diff(prepend=torch.zeros_like(log_held[:, :1])).exp()
