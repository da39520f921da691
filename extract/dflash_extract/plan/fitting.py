"""Fitting a new codec's tables. They go into the store, so no reader has to reproduce them."""

import functools
import math

import torch
from torch import Tensor

from dflash_shared.devices import is_out_of_memory
from dflash_shared.store import codecs
from dflash_shared.store.quantiser import nearest
from dflash_shared.terminal import note

_CPU = torch.device("cpu")
_BYTE_VALUES = 256
_JOINT_LEVELS = 16  # each joint component gets 4 bits
_MIN_SPREAD_SHARE = 0.05  # of the median channel's standard deviation
_MIN_SINGULAR_SHARE = 1e-3  # of the largest singular value; a direction below it is dropped


def fit_codec(
    codec_id: str, mean: Tensor, std: Tensor, sample: Tensor | None = None, device: torch.device = _CPU
) -> codecs.Codec:
    """mean, std: [layers, width]. sample: [tokens, layers, width], which only the joint codec needs.

    These and the tables are on the CPU. The joint codec's components would take minutes there, and so are found on
    `device`.
    """
    if codec_id == codecs.EXACT:
        return codecs.Exact()
    if codec_id == codecs.JOINT:
        assert sample is not None
        return _fit_joint(mean, std, sample, device)
    bits = 8 // int(codecs.VALUES_PER_BYTE[codec_id])
    return codecs.Rotated(_quantiser_tables(mean, std, _lloyd_max(2**bits)))


def _fit_joint(mean: Tensor, std: Tensor, sample: Tensor, device: torch.device) -> codecs.Codec:
    """Fit one quantiser for what the layers have in common, and one for what each layer has left."""
    tables = _quantiser_tables(mean, std, _codebook(int(codecs.VALUES_PER_BYTE[codecs.JOINT])))
    standardised = (sample - mean).div_(tables["scale"]).flatten(1)  # [tokens, layers * width]
    count = codecs.joint_components(codecs.JOINT, *mean.shape)
    basis, spread = _principal_components(standardised, count, device)
    # The components are quantised like a single layer whose mean is zero.
    common = _quantiser_tables(torch.zeros_like(spread)[None], spread[None], _lloyd_max(_JOINT_LEVELS))
    common["basis"] = basis.unflatten(0, mean.shape).bfloat16()
    return codecs.Joint(tables | {f"joint_{name}": table for name, table in common.items()})


def _quantiser_tables(mean: Tensor, std: Tensor, levels: Tensor) -> dict[str, Tensor]:
    """The tables that a `Quantiser` standardises, rotates and rounds with."""
    width = mean.shape[1]
    # A state is rotated as a matrix, from both sides. The squarer that matrix is, the less work it takes.
    rows = max(divisor for divisor in range(1, math.isqrt(width) + 1) if width % divisor == 0)
    # Random signs keep a pattern among the channels from lining up with the rotation.
    signs = torch.randint(2, (width,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    # A channel that was still in the sample may move later, and must not then swamp the others.
    least_spread = _MIN_SPREAD_SHARE * std.median(1, keepdim=True).values
    spread = std.maximum(least_spread).clamp(min=1e-6)
    return {
        "mean": mean,
        "scale": spread * signs,
        "levels": levels,
        "left": _hartley(rows),
        "right": _hartley(width // rows),
    }


def _principal_components(rows: Tensor, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Find the directions `[columns, count]` and the spread along each. Too few rows leave the last ones zero."""
    basis = torch.zeros(rows.shape[1], count)
    spread = torch.ones(count)
    if not len(rows):
        return basis, spread
    rank = min(count + count // 4, *rows.shape)  # a randomised method is more accurate with some to spare
    if device.type != "cuda":
        device = _CPU
    try:
        singular, directions = _leading_directions(rows, rank, device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        note("the device has no room to fit the codec; fitting it on the CPU, which is slower")
        singular, directions = _leading_directions(rows, rank, _CPU)
    found = min(count, int((singular > _MIN_SINGULAR_SHARE * singular[0]).sum()))
    basis[:, :found] = directions[:, :found]
    spread[:found] = singular[:found] / math.sqrt(len(rows))
    return basis, spread


def _leading_directions(rows: Tensor, rank: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Find singular values `[rank]` and their directions `[columns, rank]` by a randomised SVD with a fixed seed."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        _, singular, directions = torch.svd_lowrank(rows.to(device), q=rank, niter=4)
    return singular.cpu(), directions.cpu()


def _hartley(size: int) -> Tensor:
    """An orthogonal matrix that spreads each channel over all, as a Hadamard matrix does, but exists in every size."""
    index = torch.arange(size, dtype=torch.float64)
    angles = 2 * math.pi * index.outer(index) / size
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


@functools.cache
def _lloyd_max(count: int) -> Tensor:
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
def _codebook(size: int) -> Tensor:
    """Find the points `[256, size]` to which `size` Gaussian values are rounded together, by k-means."""
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(1 << 16)
    points = torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
    centres = points[:_BYTE_VALUES].clone()
    for _ in range(30):
        owners = nearest(points, centres).long()
        sums = torch.zeros_like(centres).index_add_(0, owners, points)
        centres = sums / owners.bincount(minlength=_BYTE_VALUES).clamp(min=1)[:, None]
    return centres
