"""Fitting the codec of `--bits`: finding the states' principal components, and sharing a row's bytes among them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_extract.calibrate.gaussian import channel_scale, codebook, hartley, lloyd_max, random_signs, rounding_error
from dflash_extract.calibrate.statistics import Statistics
from dflash_shared.store.principal import BAND_DENSITIES, SMALLEST_ROW, Principal, most_components
from dflash_shared.store.quantiser import GAIN_BYTES

_ITERATIONS = 3
_SPARE_SHARE = 0.125  # the iteration is more accurate with some directions to spare
_PRICES = np.geomspace(1e-12, 1e8, 10_000)  # of a byte, in squared error; neighbours differ by under 0.5%
# A drafter gives larger components larger weights, so an error in one does more harm than its size says.
_HARM_EXPONENT = 1.4
_COMPONENT_BITS = 0.6  # a value, which the components keep at least when a row has a remainder
_LEAST_VARIANCE = 1e-6  # a sample of few tokens leaves most components with none


def fit_principal(statistics: Statistics, row_bytes: int, device: torch.device) -> Principal:
    """The components are found on `device`. The statistics and the tables are on the CPU."""
    layers, width = statistics.mean.shape
    scale = channel_scale(statistics.std)
    covariance = _standardised_covariance(statistics, scale, device)
    variances, directions = leading_components(covariance, most_components(layers, width))

    codebooks = [_band_codebook(density) for density in BAND_DENSITIES]
    errors = [rounding_error(each) for each in codebooks]
    weighted_variances = variances.clamp(min=_LEAST_VARIANCE).cpu().double() ** _HARM_EXPONENT
    remainder_bytes, remainder_density = _remainder_shape(layers * width, row_bytes)
    component_bytes = row_bytes - _used_bytes([remainder_bytes])
    band_bytes = share_bytes(weighted_variances.numpy(), errors, component_bytes)
    basis = _rotated_within_bands(directions, band_bytes)
    tables = {
        "mean": statistics.mean,
        "scale": scale,
        "joint_basis": basis.bfloat16().cpu().unflatten(0, (layers, width)),
        "band_bytes": torch.tensor([*band_bytes, remainder_bytes, component_bytes - _used_bytes(band_bytes)]),
        "codebooks": torch.cat(codebooks, dim=1),
        "remainder_codebook": _band_codebook(remainder_density),
        "layer_place": torch.arange(layers),
    }
    return Principal(tables)


def _remainder_shape(channels: int, row_bytes: int) -> tuple[int, int]:
    """Return the remainder's bytes and the channels in each.

    The components are limited in number, so beyond 1 bit a value, finer rounding of them gains almost nothing.
    """
    component_bytes = max(SMALLEST_ROW, math.ceil(_COMPONENT_BITS * channels / 8))
    spare_bytes = row_bytes - component_bytes - GAIN_BYTES
    if 8 * row_bytes <= channels or spare_bytes < 1:
        return 0, 1
    density = math.ceil(channels / spare_bytes)
    return math.ceil(channels / density), density


def _standardised_covariance(statistics: Statistics, scale: Tensor, device: torch.device) -> Tensor:
    assert statistics.covariance is not None
    covariance = statistics.covariance.to(device, copy=True)
    flat_scale = scale.flatten().to(device)
    covariance.div_(flat_scale).div_(flat_scale[:, None])

    # The statistics leave out first tokens, which are huge, but the basis must hold their direction too.
    # So each is counted here as if it had a usual token's length.
    first_tokens = ((statistics.first_tokens - statistics.mean) / scale).flatten(1).to(device)
    first_tokens = F.normalize(first_tokens, dim=1) * math.sqrt(len(covariance))
    return covariance.addmm_(first_tokens.T, first_tokens, alpha=1 / statistics.tokens)


def leading_components(covariance: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Find the largest variances `[count]` and their directions `[channels, count]`, by subspace iteration.

    At 25,600 channels that takes half the memory of a full eigendecomposition.
    """
    channels = len(covariance)
    tried = min(channels, math.ceil(count * (1 + _SPARE_SHARE)))
    subspace = torch.randn(channels, tried, generator=torch.Generator().manual_seed(0)).to(covariance.device)
    for _ in range(_ITERATIONS):
        subspace = torch.linalg.qr(covariance @ subspace).Q
    variances, directions = torch.linalg.eigh(subspace.T @ (covariance @ subspace))  # from the smallest up
    return variances.flip(0)[:count], subspace @ directions.flip(1)[:, :count]


def share_bytes(variances: np.ndarray, errors: Sequence[float], row_bytes: int) -> list[int]:
    """Return each band's bytes, so that they fit a row with the least squared error. This is reverse water-filling.

    variances: the components', from the largest down, and weighted as their errors should be.
    errors: the share of variance that each band loses.
    """
    choices = {tuple(_bytes_at_price(variances, errors, price)) for price in _PRICES}
    fitting = [list(choice) for choice in sorted(choices) if _used_bytes(choice) <= row_bytes]
    variance_before = np.concatenate([[0], variances.cumsum()])

    def kept_variance(band_bytes: list[int]) -> float:
        edges = np.cumsum([0, *np.multiply(band_bytes, BAND_DENSITIES)])
        return float(np.diff(variance_before[edges]) @ (1 - np.array(errors)))

    # In a very short row, the gains of several bands can cost more than they bring.
    fitting += _single_bands(len(variances), row_bytes)
    return max(fitting, key=kept_variance)


def _bytes_at_price(variances: np.ndarray, errors: Sequence[float], price: float) -> list[int]:
    """Put each component in the finest band whose smaller error is worth its price."""
    # What lies after the last band takes no bytes, and loses everything.
    bytes_per_component = [*(1 / density for density in BAND_DENSITIES), 0]
    errors = [*errors, 1]
    band_bytes = []
    taken = 0
    for band, density in enumerate(BAND_DENSITIES):
        extra_bytes = bytes_per_component[band] - bytes_per_component[band + 1]
        saved_share = errors[band + 1] - errors[band]
        worth_it = np.count_nonzero(variances > price * extra_bytes / saved_share)
        count = max(0, int(worth_it) - taken) // density
        band_bytes.append(count)
        taken += count * density
    return band_bytes


def _single_bands(components: int, row_bytes: int) -> list[list[int]]:
    """List the ways to give all of a row to one band."""
    choices = []
    for band, density in enumerate(BAND_DENSITIES):
        band_bytes = [0] * len(BAND_DENSITIES)
        band_bytes[band] = min(row_bytes - GAIN_BYTES, components // density)
        choices.append(band_bytes)
    return choices


def _used_bytes(band_bytes: Sequence[int]) -> int:
    return sum(count + GAIN_BYTES for count in band_bytes if count)


def _band_codebook(density: int) -> Tensor:
    if density == 1:
        return lloyd_max(256)[:, None]
    return codebook(density)


def _rotated_within_bands(directions: Tensor, band_bytes: Sequence[int]) -> Tensor:
    """Mix each band's directions evenly, so that its values have one variance. Those after the last become zeros."""
    basis = torch.zeros_like(directions)
    first = 0
    for count, density in zip(band_bytes, BAND_DENSITIES, strict=True):
        size = count * density
        if size:
            rotation = random_signs(size)[:, None] * hartley(size)
            band = slice(first, first + size)
            basis[:, band] = directions[:, band] @ rotation.to(directions.device)
        first += size
    return basis
