"""The pieces that the schedules of the noise and of the learning rate are both made of."""

import math


def share_of_steps(share: float, steps: int) -> int:
    """That share of a run as a number of steps. A share above 0 gives at least one."""
    if not share:
        return 0
    return max(1, round(share * steps))


def cosine_decay(progress: float) -> float:
    """Half a cosine wave, from 1 down to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2
