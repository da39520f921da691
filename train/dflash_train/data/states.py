"""Stored states on their way into the drafter: decoded on its device, then noised if it is training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_shared.store.codecs import Codec
from dflash_shared.store.reader import Document, Store
from dflash_train.data.noise import add_noise, draw_noise
from dflash_train.data.streams import Stream, torch_generator
from dflash_train.settings import ResolvedSettings


class StateDecoder:
    def __init__(
        self,
        store: Store,
        layers: Sequence[int],
        device: torch.device,
        *,
        control: bool = False,
        compiled: bool = False,
    ) -> None:
        self._layers = layers
        self._control = control
        self._device = device
        self._mean, self._std = (each.to(device) for each in store.mean_and_std(layers))
        self._decode = torch.compile(_decode, dynamic=False, fullgraph=True) if compiled else _decode

    def clean(self, document: Document, seed: int = 0, step: int = 0) -> Tensor:
        """`[tokens, layers, width]`. For the control, random numbers with each channel's mean and spread."""
        if not self._control:
            return document.codec.decode([each.to(self._device) for each in document.encoded])
        generator = torch_generator(self._device, seed, Stream.CONTROL, step, document.index)
        shape = (len(document.tokens), *self._mean.shape)
        return self._mean + self._std * torch.randn(shape, generator=generator, device=self._device)

    def noised(self, documents: Sequence[Document], step: int, settings: ResolvedSettings, tokens: int) -> Tensor:
        """A whole row's states, padded to `[tokens, layers, width]`. The documents must be on the device."""
        noise = draw_noise(documents, step, settings, (len(self._layers), tokens, self._mean.shape[1]), self._device)
        unit = self._std if settings.noise_scale == "relative" else None
        if self._control:
            states = _joined([self.clean(each, settings.seed, step) for each in documents], tokens)
            return add_noise(states, noise, unit)
        codec = documents[0].codec  # one for all of a store's training documents
        codec.prepare(self._device)
        stored = [_joined(arrays, tokens) for arrays in zip(*(each.encoded for each in documents), strict=True)]
        return self._decode(codec, stored, noise, unit)


def _joined(parts: Sequence[Tensor], rows: int) -> Tensor:
    """One after another, and then zeros, up to that many rows."""
    padding = parts[0].new_zeros(rows - sum(map(len, parts)), *parts[0].shape[1:])
    return torch.cat([*parts, padding])


def _decode(codec: Codec, stored: list[Tensor], noise: Tensor | None, unit: Tensor | None) -> Tensor:
    return add_noise(codec.decode(stored), noise, unit)
