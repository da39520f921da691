"""The noise that training adds to the stored states as it reads them. Steps count from 1.

The store holds clean states. `StateDecoder.noised` adds the noise on the device, after decoding and before the
drafter sees them. So one store serves every noise setting, and evaluation sees no noise at all.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_shared.store.reader import Document
from dflash_train.data.streams import Stream, torch_generator
from dflash_train.settings import ResolvedSettings


def share_of_steps(share: float, steps: int) -> int:
    """That share of a run as a number of steps. A share above 0 gives at least one."""
    if not share:
        return 0
    return max(1, round(share * steps))


def cosine_decay(progress: float) -> float:
    """Half a cosine wave, from 1 down to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


def noise_level(step: int, settings: ResolvedSettings) -> float:
    """The schedule: 0 at the first step, linear warmup to `noise_start`, then decay to `noise_end` at the last step."""
    if not settings.noise_layers:
        return 0.0
    steps_done = step - 1
    steps_before_last = settings.steps - 1
    ramp_steps = noise_ramp_steps(settings)
    if steps_done < ramp_steps:
        return settings.noise_start * steps_done / ramp_steps

    progress = (steps_done - ramp_steps) / max(steps_before_last - ramp_steps, 1)
    if settings.noise_schedule == "cosine":
        share_of_start = cosine_decay(progress)
    elif settings.noise_schedule == "linear":
        share_of_start = 1 - progress
    else:  # constant
        share_of_start = 1.0
    level = settings.noise_start * share_of_start + settings.noise_end * (1 - share_of_start)
    highest = settings.continuation.highest_noise
    return level if highest is None else min(level, highest)


def noise_ramp_steps(settings: ResolvedSettings) -> int:
    return min(share_of_steps(settings.noise_warmup, settings.steps), settings.steps - 1)


def draw_noise(
    documents: Sequence[Document],
    step: int,
    settings: ResolvedSettings,
    shape: tuple[int, int, int],
    device: torch.device,
) -> Tensor | None:
    """A packed sequence's noise at this step, or None if the run has no noise. Padding and the other layers get zeros.

    shape: `[layers, tokens, hidden]`. Layers come first so that each draw fills one contiguous piece of memory.
    """
    if not settings.noise_start or not settings.noise_layers:
        return None
    level = noise_level(step, settings)
    noise = torch.zeros(shape, device=device)
    start = 0
    for document in documents:
        end = start + len(document.tokens)
        for layer in settings.noise_layers:
            # One generator for each document and layer, so that neither packing nor the other layers change the draw.
            generator = torch_generator(device, settings.seed, Stream.NOISE, step, document.index, layer)
            piece = noise[settings.layers.index(layer), start:end]
            if settings.noise_type == "gaussian":
                piece.normal_(0, level, generator=generator)
            else:
                piece.uniform_(-level, level, generator=generator)
        start = end
    return noise


def add_noise(states: Tensor, noise: Tensor | None, unit: Tensor | None) -> Tensor:
    """Add what `draw_noise` gave to `states: [tokens, layers, hidden]`, in place.

    unit: `[layers, hidden]`, each channel's standard deviation for relative noise. None for absolute noise.
    """
    if noise is None:
        return states
    noise = noise.transpose(0, 1)
    if unit is not None:
        noise = noise * unit
    return states.add_(noise)
