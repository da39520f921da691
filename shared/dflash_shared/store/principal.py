"""The codec of `--bits`, which spends them on the leading principal components of all of a token's layers together.

Below 2 bits a value there is too little for every channel. But the layers are snapshots of one residual stream, and
most of their variance lies in a few directions, so the bits go there:

1. Standardise each channel, and project the layers together onto the components, from the largest down.
2. Cut the components into *bands*. The first band spends a byte on each component, the next a byte on two, and so on.
   The components after the last band get nothing.
3. Scale each band to unit size, and round each byte's components together to the nearest row of the band's codebook.
4. End each band with a gain, the factor that gives it its size back.
5. Above 1 bit a value, round what is left of all the channels too, as one more band: the *remainder*.

The basis is rotated within each band, so that a band's values all look like draws from one Gaussian, which is what the
codebooks are made for. `dflash_extract.calibrate` fits the tables.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.devices import tf32_matmuls
from dflash_shared.store.quantiser import GAIN_BYTES, gain_from_bytes, gain_to_bytes, nearest

BAND_DENSITIES = (1, 2, 3, 4, 6, 8)  # components in a byte, for each band
TABLES = ("mean", "scale", "joint_basis", "band_bytes", "codebooks", "remainder_codebook", "layer_place")
MIN_TOKEN_BYTES = 1 + GAIN_BYTES


def token_bytes(bits: float, layers: int, hidden_size: int) -> int:
    """Return how many bytes a token takes, the gains included."""
    return math.floor(round(bits * layers * hidden_size, 6) / 8)  # rounded first, since 0.6 * 2880 is just under 1728


def most_components(layers: int, hidden_size: int) -> int:
    """Decoding is one matmul with the basis. This many components keep it under 3% of a 27B drafter's training step."""
    return min(layers * hidden_size, math.floor(1.75 * hidden_size))


class _Band:
    """Where a band is: its columns of the basis (or the remainder's channels), and its codes and gain in a token."""

    def __init__(self, first_component: int, first_byte: int, byte_count: int, codebook: Tensor) -> None:
        self.codebook = codebook.contiguous()  # [256, components in a byte]
        self.components = slice(first_component, first_component + byte_count * codebook.shape[1])
        self.codes = slice(first_byte, first_byte + byte_count)
        self.gain = slice(self.codes.stop, self.codes.stop + GAIN_BYTES)


class _Tables:
    """The tables on one device, as they are used."""

    def __init__(self, tables: Mapping[str, Tensor], band_bytes: Sequence[int], device: torch.device) -> None:
        self.mean = tables["mean"].to(device)
        self.scale = tables["scale"].to(device)

        # Lay the bands end to end, in the basis and in a token's bytes. An empty band has no gain either.
        self.bands: list[_Band] = []
        components, size = 0, 0
        for count, codebook in zip(band_bytes[:-2], tables["codebooks"].split(BAND_DENSITIES, dim=1), strict=True):
            if count:
                self.bands.append(_Band(components, size, count, codebook.to(device)))
                components, size = self.bands[-1].components.stop, self.bands[-1].gain.stop
        self.basis = tables["joint_basis"].flatten(0, 1)[:, :components].contiguous().to(device)  # in bfloat16

        self.remainder: _Band | None = None
        if remainder_bytes := band_bytes[-2]:
            self.remainder = _Band(0, size, remainder_bytes, tables["remainder_codebook"].to(device))
        hidden_size = self.mean.shape[1]
        channels = tables["layer_place"][:, None] * hidden_size + torch.arange(hidden_size)
        self.remainder_channels = channels.flatten().to(device)  # where these layers' channels are in the remainder


class Principal:
    """Stores all of a token's layers in one array of bytes. Its tables are:

    mean, scale         [layers, hidden]
    joint_basis         [layers, hidden, components], with orthonormal columns, and zeros after the last band's
    band_bytes          [bands + 2]: each band's bytes without its gain, the remainder's, and those that pad a token
    codebooks           [256, sum of BAND_DENSITIES]: each band's codebook, side by side
    remainder_codebook  [256, channels in a byte]
    layer_place         [layers]: each layer's place among all that are stored

    With the tables of only some layers, it can decode those layers, but cannot encode.
    """

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self.tables = tables
        self._band_bytes = tables["band_bytes"].tolist()
        self._remainder_bytes, self._unused_bytes = self._band_bytes[-2:]
        self._tables_by_device: dict[torch.device, _Tables] = {}

    def encode(self, states: Tensor) -> list[Tensor]:
        tables = self.prepare(states.device)
        standardised = (states.bfloat16().float() - tables.mean).div_(tables.scale).flatten(1)
        # TF32 holds the bfloat16 basis exactly. It is too coarse for the search of a codebook, so that stays outside.
        with tf32_matmuls():
            components = standardised @ tables.basis.float()
        pieces = []
        for band in tables.bands:
            pieces += _encode_band(components[:, band.components], band.codebook)
        if tables.remainder:
            # Subtract what the decoder will have, so that the remainder takes up the components' rounding too.
            with tf32_matmuls():
                remainder = standardised.sub_(_from_components(torch.cat(pieces, dim=1), tables))
            padding = tables.remainder.components.stop - remainder.shape[1]  # fills up the last byte
            pieces += _encode_band(F.pad(remainder, (0, padding)), tables.remainder.codebook)
        return [F.pad(torch.cat(pieces, dim=1), (0, self._unused_bytes))]

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        [packed] = stored
        tables = self.prepare(packed.device)
        standardised = _from_components(packed, tables)
        if tables.remainder:
            standardised += _decode_band(packed, tables.remainder)[:, tables.remainder_channels]
        return standardised.unflatten(1, tables.mean.shape).mul_(tables.scale).add_(tables.mean)

    def span(self) -> Tensor | None:
        """Return columns `[layers * hidden, count]` that span all decoded states. None if there is a remainder."""
        if self._remainder_bytes:
            return None
        tables = self.prepare(torch.device("cpu"))
        return torch.column_stack([tables.scale.view(-1, 1) * tables.basis.float(), tables.mean.flatten()])

    def prepare(self, device: torch.device) -> _Tables:
        """Return the tables on a device, where they are copied on first use."""
        if device not in self._tables_by_device:
            self._tables_by_device[device] = _Tables(self.tables, self._band_bytes, device)
        return self._tables_by_device[device]


def _from_components(packed: Tensor, tables: _Tables) -> Tensor:
    """Return the standardised channels `[tokens, layers * hidden]` that the bands of components give."""
    components = torch.cat([_decode_band(packed, band) for band in tables.bands], dim=1)
    # Autocast takes the basis as it is, and rounds only this matmul, before large channels get their size back.
    basis = tables.basis if torch.is_autocast_enabled(packed.device.type) else tables.basis.float()
    return (components @ basis.T).float()


def _decode_band(packed: Tensor, band: _Band) -> Tensor:
    values = F.embedding(packed[:, band.codes].int(), band.codebook).flatten(1)
    return values * gain_from_bytes(packed[:, band.gain])


def _encode_band(values: Tensor, codebook: Tensor) -> list[Tensor]:
    """values: [tokens, the band's components]. Returns its codes and then its gain, each `[tokens, bytes]`."""
    root_mean_square = values.square().mean(1, keepdim=True).sqrt()
    unit_sized = values / root_mean_square.clamp(min=1e-30)  # a token that equals the mean is all zeros here
    codes = nearest(unit_sized.reshape(-1, codebook.shape[1]), codebook).view(len(values), -1)
    rounded = F.embedding(codes.int(), codebook).flatten(1)
    least_squares_gain = torch.linalg.vecdot(values, rounded) / torch.linalg.vecdot(rounded, rounded)
    return [codes, *gain_to_bytes(least_squares_gain)]
