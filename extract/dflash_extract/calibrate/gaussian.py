"""The tables that every lossy codec needs, whatever the data: how to make values Gaussian, and how to round those."""

import functools
import math

import torch
from torch import Tensor

from dflash_shared.store.quantiser import nearest

_BYTE_VALUES = 256
_MIN_SPREAD_SHARE = 0.05  # of the median channel's standard deviation


def channel_scale(std: Tensor) -> Tensor:
    """Return what each channel is divided by. std: [layers, width]."""
    # A channel that was still in the sample may move later, and must not then swamp the others.
    least_spread = _MIN_SPREAD_SHARE * std.median(1, keepdim=True).values
    return std.maximum(least_spread).clamp(min=1e-6)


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
def codebook(size: int) -> Tensor:
    """Find the points `[256, size]` to which `size` Gaussian values are rounded together, by k-means."""
    points = _gaussian_points(size)
    centres = points[:_BYTE_VALUES].clone()
    for _ in range(30):
        owners = nearest(points, centres).long()
        sums = torch.zeros_like(centres).index_add_(0, owners, points)
        centres = sums / owners.bincount(minlength=_BYTE_VALUES).clamp(min=1)[:, None]
    return centres


def rounding_error(centres: Tensor) -> float:
    """Return the share of a Gaussian's variance that is lost by rounding to this codebook."""
    points = _gaussian_points(centres.shape[1])
    return float((points - centres[nearest(points, centres).long()]).square().mean())


def _gaussian_points(size: int) -> Tensor:
    """Return points `[many, size]` that cover a standard Gaussian more evenly than random ones would."""
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(1 << 16)
    return torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
