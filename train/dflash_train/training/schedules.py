"""What follows from the number of a step alone: its learning rate, and whether it is logged and saved.

Steps count from 1.
"""

from dflash_train.data.curves import cosine_decay, share_of_steps
from dflash_train.settings import ResolvedSettings


def learning_rate(step: int, settings: ResolvedSettings) -> float:
    """The rate rises in a line and then falls along a cosine.

    It is 0 one step before the run and one step after it, so that no step of the run is wasted.
    """
    warmup_steps = share_of_steps(settings.warmup, settings.steps)
    if step <= warmup_steps:
        return settings.lr * step / warmup_steps
    share_of_decay = (step - 1 - warmup_steps) / (settings.steps - warmup_steps)
    return settings.lr * cosine_decay(share_of_decay)


def is_checkpoint_step(step: int, settings: ResolvedSettings) -> bool:
    return step == settings.steps or step % settings.checkpoint_every == 0


def is_log_step(step: int, settings: ResolvedSettings) -> bool:
    return step == 1 or step % settings.log_every == 0 or is_checkpoint_step(step, settings)
