"""Stored states on their way into the drafter: decoded on its device, then noised if it is training."""

import torch
from torch import Tensor

from dflash_shared.store.reader import Document, Store
from dflash_train.config import DrafterConfig
from dflash_train.schedules import noise_level
from dflash_train.settings import ResolvedSettings
from dflash_train.streams import Stream, torch_generator


class StateDecoder:
    def __init__(self, store: Store, config: DrafterConfig, device: torch.device) -> None:
        self._config = config
        self._device = device
        self._mean, self._std = (each.to(device) for each in store.spread(config.layers))

    def clean(self, document: Document, seed: int = 0, step: int = 0) -> Tensor:
        """`[tokens, layers, width]`. For the control, random numbers with each channel's mean and spread."""
        if not self._config.control:
            return document.codec.decode([each.to(self._device) for each in document.encoded])
        generator = torch_generator(self._device, seed, Stream.CONTROL, step, document.index)
        shape = (len(document.tokens), *self._mean.shape)
        return self._mean + self._std * torch.randn(shape, generator=generator, device=self._device)

    def noised(self, document: Document, step: int, settings: ResolvedSettings) -> Tensor:
        states = self.clean(document, settings.seed, step)
        level = noise_level(step, settings)
        for layer in settings.noise_layers if level else ():
            position = self._config.layers.index(layer)
            generator = torch_generator(self._device, settings.seed, Stream.NOISE, step, document.index, layer)
            noise = torch.empty(states[:, position].shape, device=self._device)
            if settings.noise_type == "gaussian":
                noise.normal_(0, level, generator=generator)
            else:
                noise.uniform_(-level, level, generator=generator)
            if settings.noise_scale == "relative":
                noise *= self._std[position]
            states[:, position] += noise
        return states
