"""Decoding the stored hidden states on the drafter's device, and adding noise to them in training.

States travel to the device in their stored form, which is several times smaller than the decoded one. The store holds
clean states, and the noise is added after decoding, at the level in `schedules.py`. So one store serves every noise
setting, and evaluation sees no noise at all.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dflash_shared.store.codecs import Codec
from dflash_shared.store.reader import Document, Store
from dflash_train.data.streams import Stream, torch_generator
from dflash_train.schedules import noise_level
from dflash_train.settings import ResolvedSettings


class StateDecoder:
    """Gives the states that a drafter reads: `noised` ones for training, and `clean` ones for evaluation.

    A control run gets random numbers in their place, with each channel's mean and standard deviation. It shows how
    far a drafter gets on the tokens alone.
    """

    def __init__(
        self, store: Store, layers: list[int], device: torch.device, *, control: bool = False, compiled: bool = False
    ) -> None:
        self._is_control = control
        self._device = device
        self._has_one_codec = len({part.tables_id for part in store.parts}) == 1
        mean, std = store.mean_and_std(layers)
        self._mean = mean.to(device)
        self._std = std.to(device)
        self._decode_and_noise = _decode_and_noise
        if compiled:
            self._decode_and_noise = torch.compile(_decode_and_noise, dynamic=False, fullgraph=True)

    def clean(self, document: Document, seed: int = 0, step: int = 0) -> Tensor:
        """One document's states without noise: `[tokens, layers, hidden]`. Only a control uses `seed` and `step`."""
        if not self._is_control:
            return document.codec.decode([array.to(self._device) for array in document.encoded])
        generator = torch_generator(self._device, seed, Stream.CONTROL, step, document.index)
        shape = (len(document.tokens), *self._mean.shape)
        return self._mean + self._std * torch.randn(shape, generator=generator, device=self._device)

    def noised(self, documents: Sequence[Document], step: int, settings: ResolvedSettings, tokens: int) -> Tensor:
        """A packed sequence's states with this step's noise, padded to `[tokens, layers, hidden]`.

        The documents must be on the device already.
        """
        noise = self._draw_noise(documents, step, settings, tokens)
        unit = self._std if settings.noise_scale == "relative" else None
        # An added store or an appended part may have codec tables of its own, so their documents are decoded singly.
        if self._is_control or settings.add_store or not self._has_one_codec:
            states = [self.clean(document, settings.seed, step) for document in documents]
            return _decode_and_noise(None, [_join_and_pad(states, tokens)], noise, unit)

        codec = documents[0].codec
        codec.prepare(self._device)
        # A codec keeps a document in several arrays. Each is joined over the documents, to decode them in one call.
        by_array = zip(*(document.encoded for document in documents), strict=True)
        stored = [_join_and_pad(pieces, tokens) for pieces in by_array]
        return self._decode_and_noise(codec, stored, noise, unit)

    def _draw_noise(
        self, documents: Sequence[Document], step: int, settings: ResolvedSettings, tokens: int
    ) -> Tensor | None:
        """`[layers, tokens, hidden]`, so that each draw fills contiguous memory. Padding and other layers get zeros."""
        if not settings.noise_start or not settings.noise_layers:
            return None
        level = noise_level(step, settings)
        noise = torch.zeros(len(self._mean), tokens, self._mean.shape[1], device=self._device)
        start = 0
        for document in documents:
            end = start + len(document.tokens)
            for layer in settings.noise_layers:
                # A generator for each document and layer, so that neither packing nor other layers change the draw.
                generator = torch_generator(self._device, settings.seed, Stream.NOISE, step, document.index, layer)
                piece = noise[settings.layers.index(layer), start:end]
                if settings.noise_type == "gaussian":
                    piece.normal_(0, level, generator=generator)
                else:
                    piece.uniform_(-level, level, generator=generator)
            start = end
        return noise


def _join_and_pad(pieces: Sequence[Tensor], length: int) -> Tensor:
    """Concatenate along the first dimension, and fill up with zeros to that length."""
    missing = length - sum(map(len, pieces))
    padding = pieces[0].new_zeros(missing, *pieces[0].shape[1:])
    return torch.cat([*pieces, padding])


def _decode_and_noise(codec: Codec | None, stored: list[Tensor], noise: Tensor | None, unit: Tensor | None) -> Tensor:
    """One function, so that the compiler can fuse the noise into the decoding. With no codec, the states are given.

    unit: `[layers, hidden]`, each channel's standard deviation for relative noise. None for absolute noise.
    """
    states = codec.decode(stored) if codec else stored[0]
    if noise is None:
        return states
    noise = noise.transpose(0, 1)
    return states.add_(noise if unit is None else noise * unit)
