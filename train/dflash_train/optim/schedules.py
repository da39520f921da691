"""Schedules: a step's learning rate, and whether it is logged and checkpointed. Steps count from 1."""

from dflash_train.data.noise import cosine_decay, share_of_steps
from dflash_train.settings import ResolvedSettings


def learning_rate(step: int, settings: ResolvedSettings) -> float:
    """Linear warmup, and then `--lr-schedule`.

    It is 0 one step before the run and, unless constant, one step after it, so that no step of the run is wasted.
    """
    begin = settings.continuation.rate_after_step
    if step <= begin + warmup_steps(settings):
        return settings.lr * (step - begin) / warmup_steps(settings)
    last_stable_step = _last_stable_step(settings)
    if step <= last_stable_step:
        return settings.lr
    share_of_decay = (step - 1 - last_stable_step) / (settings.steps - last_stable_step)
    if settings.lr_schedule == "cosine":
        return settings.lr * cosine_decay(share_of_decay)
    return settings.lr * (1 - share_of_decay)


def warmup_steps(settings: ResolvedSettings) -> int:
    return share_of_steps(settings.warmup, settings.steps - settings.continuation.rate_after_step)


def _last_stable_step(settings: ResolvedSettings) -> int:
    """The learning rate's decay begins after this step."""
    begin = settings.continuation.rate_after_step
    end_of_warmup = begin + warmup_steps(settings)
    if settings.lr_schedule == "constant":
        return settings.steps
    if settings.lr_schedule == "wsd":
        return max(end_of_warmup, settings.steps - share_of_steps(settings.lr_decay, settings.steps - begin))
    return end_of_warmup


def is_branch_point(step: int, settings: ResolvedSettings) -> bool:
    """A wsd run is extended from the last step before its decay, so that one is saved and kept."""
    return settings.lr_schedule == "wsd" and step == _last_stable_step(settings)


def is_checkpoint_step(step: int, settings: ResolvedSettings) -> bool:
    return step == settings.steps or step % settings.checkpoint_every == 0 or is_branch_point(step, settings)


def is_log_step(step: int, settings: ResolvedSettings) -> bool:
    return step == 1 or step % settings.log_every == 0 or is_checkpoint_step(step, settings)
