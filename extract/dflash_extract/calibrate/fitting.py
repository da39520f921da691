"""Fits a codec's tables to the statistics of the hidden states. They are stored, so no reader has to reproduce them.

Every lossy codec standardises the channels, rotates them so that they look Gaussian, and rounds them to levels that are
optimal for a Gaussian. `--codec` does that for each layer, and needs only the mean and the standard deviation. `--bits`
first finds the principal components of all layers together (PCA), and shares a token's bytes among them.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_extract.calibrate.sample import Statistics
from dflash_shared.store import codecs
from dflash_shared.store.principal import BAND_DENSITIES, MIN_TOKEN_BYTES, Principal, most_components
from dflash_shared.store.quantiser import GAIN_BYTES, nearest

_BYTE_VALUES = 256
_MIN_STD_SHARE = 0.05  # of the median channel's standard deviation
_ITERATIONS = 3
_SPARE_SHARE = 0.125  # the iteration is more accurate with some directions to spare
_PRICES = np.geomspace(1e-12, 1e8, 10_000)  # of a byte, in squared error; neighbours differ by under 0.5%
# A drafter gives larger components larger weights, so an error in one does more harm than its size says.
_HARM_EXPONENT = 1.4
_COMPONENT_BITS = 0.6  # a value, which the components keep at least when there is a remainder
_LEAST_VARIANCE = 1e-6  # a sample of few tokens leaves most components with none


def fit_codec(codec_id: str, mean: Tensor, std: Tensor) -> codecs.Codec:
    """Fit a codec of `--codec`. mean, std: [layers, hidden size]."""
    if codec_id == codecs.EXACT:
        return codecs.Exact()
    bits = 8 // int(codecs.VALUES_PER_BYTE[codec_id])
    hidden_size = mean.shape[1]
    # A state is rotated as a matrix, from both sides. The squarer that matrix is, the less work it takes.
    rows = max(divisor for divisor in range(1, math.isqrt(hidden_size) + 1) if hidden_size % divisor == 0)
    tables = {
        "mean": mean,
        "scale": channel_scale(std) * random_signs(hidden_size),
        "levels": lloyd_max(2**bits),
        "left": hartley(rows),
        "right": hartley(hidden_size // rows),
    }
    return codecs.Rotated(tables)


def fit_principal(statistics: Statistics, token_bytes: int, device: torch.device) -> Principal:
    """Fit the codec of `--bits`. The components are found on `device`; statistics and tables are on the CPU."""
    layers, hidden_size = statistics.mean.shape
    scale = channel_scale(statistics.std)
    assert statistics.covariance is not None
    flat_scale = scale.flatten().to(device)
    covariance = statistics.covariance.to(device, copy=True).div_(flat_scale).div_(flat_scale[:, None])

    # The statistics leave out first tokens, which are huge, but the basis must hold their direction too.
    # So each is counted here as if it had a usual token's length.
    first_tokens = ((statistics.first_tokens - statistics.mean) / scale).flatten(1).to(device)
    first_tokens = F.normalize(first_tokens, dim=1) * math.sqrt(len(covariance))
    covariance.addmm_(first_tokens.T, first_tokens, alpha=1 / statistics.tokens)
    variances, directions = leading_components(covariance, most_components(layers, hidden_size))

    codebooks, errors = zip(*map(codebook, BAND_DENSITIES), strict=True)
    weighted_variances = variances.clamp(min=_LEAST_VARIANCE).cpu().double() ** _HARM_EXPONENT
    remainder_bytes, remainder_density = _remainder_shape(layers * hidden_size, token_bytes)
    component_bytes = token_bytes - _used_bytes([remainder_bytes])
    band_bytes = share_bytes(weighted_variances.numpy(), errors, component_bytes)
    basis = _rotated_within_bands(directions, band_bytes)
    tables = {
        "mean": statistics.mean,
        "scale": scale,
        "joint_basis": basis.bfloat16().cpu().unflatten(0, (layers, hidden_size)),
        "band_bytes": torch.tensor([*band_bytes, remainder_bytes, component_bytes - _used_bytes(band_bytes)]),
        "codebooks": torch.cat(codebooks, dim=1),
        "remainder_codebook": codebook(remainder_density)[0],
        "layer_place": torch.arange(layers),
    }
    return Principal(tables)


def _remainder_shape(channels: int, token_bytes: int) -> tuple[int, int]:
    """Return the remainder's bytes and the channels in each.

    The components are limited in number, so beyond 1 bit a value, finer rounding of them gains almost nothing.
    """
    component_bytes = max(MIN_TOKEN_BYTES, math.ceil(_COMPONENT_BITS * channels / 8))
    spare_bytes = token_bytes - component_bytes - GAIN_BYTES
    if 8 * token_bytes <= channels or spare_bytes < 1:
        return 0, 1
    density = math.ceil(channels / spare_bytes)
    return math.ceil(channels / density), density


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


def share_bytes(variances: np.ndarray, errors: Sequence[float], token_bytes: int) -> list[int]:
    """Return each band's bytes, so that they fit a token with the least squared error. This is reverse water-filling.

    variances: the components', from the largest down, and weighted as their errors should be.
    errors: the share of variance that each band loses.
    """
    # What each band costs and saves against the next. What lies after the last takes no bytes, and loses everything.
    extra_bytes = -np.diff([*(1 / density for density in BAND_DENSITIES), 0])
    saved_shares = np.diff([*errors, 1])

    # At each price of a byte, put each component in the finest band whose smaller error is worth it.
    choices = set()
    for price in _PRICES:
        counts = []
        taken = 0
        for density, least_variance in zip(BAND_DENSITIES, price * extra_bytes / saved_shares, strict=True):
            worth_it = int(np.count_nonzero(variances > least_variance))
            counts.append(max(0, worth_it - taken) // density)
            taken += counts[-1] * density
        choices.add(tuple(counts))
    fitting = [list(choice) for choice in sorted(choices) if _used_bytes(choice) <= token_bytes]
    variance_before = np.concatenate([[0], variances.cumsum()])

    def kept_variance(band_bytes: list[int]) -> float:
        edges = np.cumsum([0, *np.multiply(band_bytes, BAND_DENSITIES)])
        return float(np.diff(variance_before[edges]) @ (1 - np.array(errors)))

    # With very few bytes, the gains of several bands can cost more than they bring.
    for band, density in enumerate(BAND_DENSITIES):
        single_band = [0] * len(BAND_DENSITIES)
        single_band[band] = min(token_bytes - GAIN_BYTES, len(variances) // density)
        fitting.append(single_band)
    return max(fitting, key=kept_variance)


def _used_bytes(band_bytes: Sequence[int]) -> int:
    return sum(count + GAIN_BYTES for count in band_bytes if count)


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


def channel_scale(std: Tensor) -> Tensor:
    """Return what each channel is divided by. std: [layers, hidden size]."""
    # A channel that was still in the sample may move later, and must not then swamp the others.
    least_std = _MIN_STD_SHARE * std.median(1, keepdim=True).values
    return std.maximum(least_std).clamp(min=1e-6)


def random_signs(count: int) -> Tensor:
    """They keep a pattern among some values from lining up with the rotation that follows."""
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(0)) * 2 - 1


def hartley(size: int) -> Tensor:
    """An orthogonal matrix that spreads each channel over all, as a Hadamard matrix does, but exists in every size."""
    index = torch.arange(size, dtype=torch.float64)
    angles = 2 * math.pi * index.outer(index) / size
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


@functools.cache
def lloyd_max(count: int) -> Tensor:
    """Find the `count` levels with the least squared error for a standard Gaussian."""
    levels = math.sqrt(3) * torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)
    far = torch.tensor([40.0], dtype=torch.float64)  # stands for infinity
    for _ in range(500):
        # Each level moves to the mean of the values that are nearest to it.
        edges = torch.cat([-far, (levels[1:] + levels[:-1]) / 2, far])
        density = torch.exp(-edges.square() / 2) / math.sqrt(2 * math.pi)
        levels = -density.diff() / torch.special.ndtr(edges).diff()
    return levels.float()


@functools.cache
def codebook(size: int) -> tuple[Tensor, float]:
    """Find the points `[256, size]` to which `size` Gaussian values are rounded together, and the variance lost."""
    # These cover a standard Gaussian more evenly than random points would.
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(1 << 16)
    points = torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
    if size == 1:
        centres = lloyd_max(_BYTE_VALUES)[:, None]
    else:
        centres = points[:_BYTE_VALUES].clone()
        for _ in range(30):  # k-means
            owners = nearest(points, centres).long()
            sums = torch.zeros_like(centres).index_add_(0, owners, points)
            centres = sums / owners.bincount(minlength=_BYTE_VALUES).clamp(min=1)[:, None]
    return centres, float((points - centres[nearest(points, centres).long()]).square().mean())
