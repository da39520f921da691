"""Stored states on their way into the drafter: decoded on its device, then noised if it is training."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dflash_shared.store.codecs import Codec
from dflash_shared.store.reader import Document, Store
from dflash_train.data.streams import Stream, torch_generator
from dflash_train.drafter.config import DrafterConfig
from dflash_train.settings import ResolvedSettings
from dflash_train.training.schedules import noise_level


class StateDecoder:
    def __init__(self, store: Store, config: DrafterConfig, device: torch.device, *, compiled: bool = False) -> None:
        self._config = config
        self._device = device
        self._mean, self._std = (each.to(device) for each in store.mean_and_std(config.layers))
        self._decode = torch.compile(_decode, dynamic=False, fullgraph=True) if compiled else _decode

    def clean(self, document: Document, seed: int = 0, step: int = 0) -> Tensor:
        """`[tokens, layers, width]`. For the control, random numbers with each channel's mean and spread."""
        if not self._config.control:
            return document.codec.decode([each.to(self._device) for each in document.encoded])
        generator = torch_generator(self._device, seed, Stream.CONTROL, step, document.index)
        shape = (len(document.tokens), *self._mean.shape)
        return self._mean + self._std * torch.randn(shape, generator=generator, device=self._device)

    def noised(self, documents: Sequence[Document], step: int, settings: ResolvedSettings, tokens: int) -> Tensor:
        """A whole row's states, padded to `[tokens, layers, width]`. The documents must be on the device."""
        noise = self._noise(documents, step, settings, tokens)
        unit = self._std if settings.noise_scale == "relative" else None
        if self._config.control:
            states = _joined([self.clean(each, settings.seed, step) for each in documents], tokens)
            return _add_noise(states, noise, unit)
        codec = documents[0].codec  # one for all of a store's training documents
        codec.prepare(self._device)
        stored = [_joined(arrays, tokens) for arrays in zip(*(each.encoded for each in documents), strict=True)]
        return self._decode(codec, stored, noise, unit)

    def _noise(
        self, documents: Sequence[Document], step: int, settings: ResolvedSettings, tokens: int
    ) -> Tensor | None:
        """`[layers, tokens, width]`. Each document and layer draws its own, so packing does not change it."""
        if not settings.noise_start or not settings.noise_layers:
            return None
        layers, level = self._config.layers, noise_level(step, settings)
        noise = torch.zeros(len(layers), tokens, self._config.width, device=self._device)
        starts = accumulate((len(each.tokens) for each in documents), initial=0)
        for document, start in zip(documents, starts, strict=False):
            for layer in settings.noise_layers:
                own = noise[layers.index(layer), start : start + len(document.tokens)]
                generator = torch_generator(self._device, settings.seed, Stream.NOISE, step, document.index, layer)
                if settings.noise_type == "gaussian":
                    own.normal_(0, level, generator=generator)
                else:
                    own.uniform_(-level, level, generator=generator)
        return noise


def _joined(parts: Sequence[Tensor], rows: int) -> Tensor:
    """One after another, and then zeros, up to that many rows."""
    padding = parts[0].new_zeros(rows - sum(map(len, parts)), *parts[0].shape[1:])
    return torch.cat([*parts, padding])


def _decode(codec: Codec, stored: list[Tensor], noise: Tensor | None, unit: Tensor | None) -> Tensor:
    return _add_noise(codec.decode(stored), noise, unit)


def _add_noise(states: Tensor, noise: Tensor | None, unit: Tensor | None) -> Tensor:
    """unit: [layers, width], what the noise is measured in, if not in the states' own units."""
    if noise is None:
        return states
    by_token = noise.transpose(0, 1)
    return states.add_(by_token if unit is None else by_token * unit)
