"""The noise level and the learning rate, as functions of the step. Steps count from 1."""

import math

from dflash_train.settings import ResolvedSettings


def noise_level(step: int, settings: ResolvedSettings) -> float:
    """0 at the first step, `noise_start` once the ramp is over, and `noise_end` at the last step."""
    if not settings.noise_layers:
        return 0.0
    done, last = step - 1, settings.steps - 1
    ramp = min(_share(settings.noise_warmup, settings.steps), last)
    if done < ramp:
        return settings.noise_start * done / ramp
    progress = (done - ramp) / max(last - ramp, 1)
    left = {"cosine": _cosine(progress), "linear": 1 - progress, "constant": 1.0}[settings.noise_schedule]
    return settings.noise_start * left + settings.noise_end * (1 - left)


def learning_rate(step: int, settings: ResolvedSettings) -> float:
    """Up in a line, then down a cosine. It would be 0 one step outside the run, so no step is wasted."""
    ramp = _share(settings.warmup, settings.steps)
    if step <= ramp:
        return settings.lr * step / ramp
    return settings.lr * _cosine((step - 1 - ramp) / (settings.steps - ramp))


def _share(fraction: float, steps: int) -> int:
    return max(1, round(fraction * steps)) if fraction else 0


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
