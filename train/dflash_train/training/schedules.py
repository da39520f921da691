"""The learning rate, as a function of the step. Steps count from 1."""

from dflash_train.data.noise import cosine_decay, share_of_steps
from dflash_train.settings import ResolvedSettings


def learning_rate(step: int, settings: ResolvedSettings) -> float:
    """Up in a line, then down a cosine. It would be 0 one step outside the run, so no step is wasted."""
    ramp = share_of_steps(settings.warmup, settings.steps)
    if step <= ramp:
        return settings.lr * step / ramp
    return settings.lr * cosine_decay((step - 1 - ramp) / (settings.steps - ramp))
