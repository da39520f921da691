"""A run's schedules: each step's learning rate and noise level, and whether it is checkpointed. Steps count from 1."""

import math

from dflash_train.settings import ResolvedSettings


def share_of_steps(share: float, steps: int) -> int:
    """That share of a run as a number of steps. A share above 0 gives at least one."""
    return max(1, round(share * steps)) if share else 0


def cosine_decay(progress: float) -> float:
    """Half a cosine wave, from 1 down to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def default_noise(epochs: float) -> float:
    """The level after the ramp, in each channel's standard deviations. See "Noise" in docs/results.md.

    Noise keeps a drafter from memorising states that it sees again and again. In a first pass it only hides them.
    """
    repeats = max(epochs - 1, 0)
    return round(2.5 * repeats**2 / (repeats**2 + 11**2), 2)


def noise_level(step: int, settings: ResolvedSettings) -> float:
    """0 at the first step, linear warmup to `noise_start`, then decay to `noise_end` at the last step."""
    if not settings.noise_layers:
        return 0.0
    steps_done = step - 1
    steps_before_last = settings.steps - 1
    ramp_steps = noise_ramp_steps(settings)
    if steps_done < ramp_steps:
        return settings.noise_start * steps_done / ramp_steps

    progress = (steps_done - ramp_steps) / max(steps_before_last - ramp_steps, 1)
    schedules = {"cosine": cosine_decay(progress), "linear": 1 - progress, "constant": 1.0}
    share_of_start = schedules[settings.noise_schedule]
    level = settings.noise_start * share_of_start + settings.noise_end * (1 - share_of_start)
    highest = settings.continuation.highest_noise
    return level if highest is None else min(level, highest)


def noise_ramp_steps(settings: ResolvedSettings) -> int:
    return min(share_of_steps(settings.noise_warmup, settings.steps), settings.steps - 1)


def learning_rate(step: int, settings: ResolvedSettings) -> float:
    """Linear warmup, and then `--lr-schedule`.

    It is 0 one step before the run and, unless constant, one step after it, so that no step of the run is wasted.
    """
    begin = settings.continuation.rate_after_step  # where this schedule starts: 0, unless the run continues another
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
