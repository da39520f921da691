"""How much each slot's loss counts.

The target accepts a block only up to its first wrong token, so an early slot matters more than a late one. All
tensors are [blocks, 1 + drafted], like `Blocks.tokens`. Column 0 is the anchor's token, and a column without a label
weighs nothing.
"""

import torch
from torch import Tensor

from dflash_train.settings import ResolvedSettings


def slot_weights(labelled: Tensor, label_probability: Tensor, settings: ResolvedSettings) -> Tensor:
    """Return the weights that `--weighting` asks for. label_probability: what the drafter gives each slot's label."""
    if settings.weighting == "decay":
        return decay_weights(labelled, settings.gamma)
    if settings.weighting == "tree":
        pass_probability = tree_pass_probability(labelled, label_probability, settings.tree_budget)
        return streak_weights(labelled, pass_probability, settings.streak_alpha)
    return streak_weights(labelled, label_probability, settings.streak_alpha)


def decay_weights(labelled: Tensor, gamma: float) -> Tensor:
    """Give slot k the fixed weight exp(-(k - 1) / gamma)."""
    slot_numbers = torch.arange(labelled.shape[1], device=labelled.device)
    distance_from_first = (slot_numbers - 1).clamp(min=0)
    return torch.exp(-distance_from_first / gamma) * labelled


def streak_weights(labelled: Tensor, pass_probability: Tensor, alpha: float) -> Tensor:
    """Weigh each slot by the part of the expected acceptance length that depends on it, as D-PACE does.

    A slot is accepted if it and all slots before it pass. The expected length is the sum of those chances, and a
    slot is a factor in its own term and in every later one.
    """
    # Smoothing towards 1 keeps the late slots learning while the early ones are still mostly wrong.
    smoothed = torch.where(labelled, (1 - alpha) * pass_probability + alpha, 1.0)
    accept_probability = smoothed.cumprod(1) * labelled
    sum_from_here_on = accept_probability.flip(1).cumsum(1).flip(1)
    return sum_from_here_on * labelled


def tree_pass_probability(labelled: Tensor, label_probability: Tensor, budget: int) -> Tensor:
    """Return the chance that a draft tree holds a slot's label, given that it holds the labels before.

    The tree is modelled as `budget` draws from the drafter. It then holds a prefix of probability P with the chance
    1 - (1 - P)^budget.
    """
    log_prefix = torch.where(labelled, label_probability.clamp(min=1e-30).log(), 0.0).cumsum(1)

    # P can be too small for a float. So the chance is written as P times a gain over one draw, and P stays a log.
    prefix = log_prefix.exp().clamp(1e-20, 1)  # below that, the gain is `budget` to the last bit
    gain = -torch.expm1(budget * torch.log1p(-prefix)) / prefix
    log_held = log_prefix + gain.log()

    # A conditional chance is the ratio of a prefix's chance to that of the prefix one shorter.
    return log_held.diff(prepend=torch.zeros_like(log_held[:, :1])).exp()
