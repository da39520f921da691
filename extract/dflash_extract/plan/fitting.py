"""A new codec's tables. They go into the store, so no reader has to reproduce them."""

import functools
import math

import torch
from torch import Tensor

from dflash_shared.devices import is_out_of_memory
from dflash_shared.store import codecs
from dflash_shared.store.quantiser import nearest
from dflash_shared.terminal import note

_CPU = torch.device("cpu")


def fit_codec(
    codec_id: str, mean: Tensor, std: Tensor, sample: Tensor | None = None, device: torch.device = _CPU
) -> codecs.Codec:
    """mean, std: [layers, width]. sample: [tokens, layers, width], which only the joint codec needs.

    They and the tables are on the CPU. The joint codec's components, which take minutes there, are found on `device`.
    """
    if codec_id == codecs.EXACT:
        return codecs.Exact()
    per_byte = int(codecs.VALUES_PER_BYTE[codec_id])
    if codec_id != codecs.JOINT:
        return codecs.Rotated(_quantiser_tables(mean, std, _lloyd_max(2 ** (8 // per_byte))))
    assert sample is not None
    tables = _quantiser_tables(mean, std, _codebook(per_byte))
    standard = (sample - mean).div_(tables["scale"]).flatten(1)
    basis, spread = _principal_components(standard, codecs.joint_components(codec_id, *mean.shape), device)
    common = _quantiser_tables(torch.zeros_like(spread)[None], spread[None], _lloyd_max(16))
    common["basis"] = basis.unflatten(0, mean.shape).bfloat16()
    return codecs.Joint(tables | {f"joint_{name}": table for name, table in common.items()})


def _quantiser_tables(mean: Tensor, std: Tensor, levels: Tensor) -> dict[str, Tensor]:
    width = mean.shape[1]
    rows = max(n for n in range(1, math.isqrt(width) + 1) if width % n == 0)
    signs = torch.randint(2, (width,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    # A channel that was still in the sample may move later, and must not then swamp the others.
    spread = std.maximum(0.05 * std.median(1, keepdim=True).values).clamp(min=1e-6)
    rotation = {"left": _hartley(rows), "right": _hartley(width // rows)}
    return {"mean": mean, "scale": spread * signs, "levels": levels} | rotation


def _principal_components(rows: Tensor, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The directions `[columns, count]` and the spread along each. Too few rows leave the last ones zero."""
    basis, spread = torch.zeros(rows.shape[1], count), torch.ones(count)
    if not len(rows):
        return basis, spread
    rank = min(count + count // 4, *rows.shape)
    try:
        singular, directions = _leading_directions(rows, rank, device if device.type == "cuda" else _CPU)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        note("the device has no room to fit the codec; fitting it on the CPU, which is slower")
        singular, directions = _leading_directions(rows, rank, _CPU)
    found = min(count, int((singular > 1e-3 * singular[0]).sum()))
    basis[:, :found], spread[:found] = directions[:, :found], singular[:found] / math.sqrt(len(rows))
    return basis, spread


def _leading_directions(rows: Tensor, rank: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Singular values `[rank]` and their directions `[columns, rank]`, by a randomised method with a fixed seed."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        _, singular, directions = torch.svd_lowrank(rows.to(device), q=rank, niter=4)
    return singular.cpu(), directions.cpu()


def _hartley(size: int) -> Tensor:
    """Orthogonal, and like a Hadamard matrix it spreads any one channel over all; but it has every size."""
    index = torch.arange(size, dtype=torch.float64)
    angles = 2 * math.pi * index.outer(index) / size
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


@functools.cache
def _lloyd_max(count: int) -> Tensor:
    """The levels with the least squared error for a standard Gaussian."""
    levels = math.sqrt(3) * torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)
    far = torch.tensor([40.0], dtype=torch.float64)
    for _ in range(500):
        edges = torch.cat([-far, (levels[1:] + levels[:-1]) / 2, far])
        density = torch.exp(-edges.square() / 2) / math.sqrt(2 * math.pi)
        levels = -density.diff() / torch.special.ndtr(edges).diff()
    return levels.float()


@functools.cache
def _codebook(size: int) -> Tensor:
    """The same for `size` Gaussian values at once: 256 points, by k-means."""
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(1 << 16)
    points = torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
    centres = points[:256].clone()
    for _ in range(30):
        owners = nearest(points, centres).long()
        sums = torch.zeros_like(centres).index_add_(0, owners, points)
        centres = sums / owners.bincount(minlength=256).clamp(min=1)[:, None]
    return centres
