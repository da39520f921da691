"""The noise that training adds to stored states as they are read, and its level at each step. Steps count from 1."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dflash_shared.store.reader import Document
from dflash_train.data.streams import Stream, torch_generator
from dflash_train.settings import ResolvedSettings


def noise_level(step: int, settings: ResolvedSettings) -> float:
    """0 at the first step, `noise_start` once the ramp is over, and `noise_end` at the last step."""
    if not settings.noise_layers:
        return 0.0
    done, last = step - 1, settings.steps - 1
    ramp = min(share_of_steps(settings.noise_warmup, settings.steps), last)
    if done < ramp:
        return settings.noise_start * done / ramp
    progress = (done - ramp) / max(last - ramp, 1)
    left = {"cosine": cosine_decay(progress), "linear": 1 - progress, "constant": 1.0}[settings.noise_schedule]
    return settings.noise_start * left + settings.noise_end * (1 - left)


def draw_noise(
    documents: Sequence[Document],
    step: int,
    settings: ResolvedSettings,
    shape: tuple[int, int, int],
    device: torch.device,
) -> Tensor | None:
    """shape: `[layers, tokens, width]`. Each document and layer draws its own, so packing does not change it."""
    if not settings.noise_start or not settings.noise_layers:
        return None
    level = noise_level(step, settings)
    noise = torch.zeros(shape, device=device)
    starts = accumulate((len(each.tokens) for each in documents), initial=0)
    for document, start in zip(documents, starts, strict=False):
        for layer in settings.noise_layers:
            own = noise[settings.layers.index(layer), start : start + len(document.tokens)]
            generator = torch_generator(device, settings.seed, Stream.NOISE, step, document.index, layer)
            if settings.noise_type == "gaussian":
                own.normal_(0, level, generator=generator)
            else:
                own.uniform_(-level, level, generator=generator)
    return noise


def add_noise(states: Tensor, noise: Tensor | None, unit: Tensor | None) -> Tensor:
    """unit: [layers, width], what the noise is measured in, if not in the states' own units."""
    if noise is None:
        return states
    by_token = noise.transpose(0, 1)
    return states.add_(by_token if unit is None else by_token * unit)


def share_of_steps(fraction: float, steps: int) -> int:
    return max(1, round(fraction * steps)) if fraction else 0


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
