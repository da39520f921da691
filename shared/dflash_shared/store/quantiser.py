"""Vectors to bytes and back: standardise, rotate, scale to unit size, and round to the nearest level."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

_GPU_VALUES = 1 << 25  # about 1 GB of temporaries beside the target
_CACHED_VALUES = 1 << 17  # on a CPU, pieces that stay in its cache encode several times faster
_GRID, _REACH = 1 << 14, 6.0  # a table over this range finds a level several times faster than a search


def packed_columns(width: int, values_per_byte: int) -> int:
    return math.ceil(width / values_per_byte) + 2


class Quantiser:
    """Maps `[tokens, layers, width]` to `[tokens, layers, columns]`: packed indices, then a bfloat16 gain.

    With `levels` of shape `[count]`, each value has an index, and a byte is filled from its low bits.
    With `[256, n]`, a byte picks n values at once.
    """

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self._tables = dict(tables)
        self._width = tables["mean"].shape[1]
        self._moved: dict[torch.device, dict[str, Tensor]] = {}
        levels = tables["levels"]
        self._scalar = levels.ndim == 1
        if self._scalar:
            shifts = torch.arange(0, 8, int(math.log2(len(levels))), dtype=torch.uint8)
            grid = ((torch.arange(_GRID) + 0.5) / _GRID * 2 - 1) * _REACH
            self._tables["by_cell"] = torch.bucketize(grid, (levels[1:] + levels[:-1]) / 2).to(torch.uint8)
            levels = levels[(torch.arange(256)[:, None] >> shifts) % len(levels)]
        self._tables["by_byte"] = levels

    def encode(self, vectors: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # few temporaries are left, and a loop would be compiled for each length
            return self._encode(vectors)
        rows = (_GPU_VALUES if vectors.is_cuda else _CACHED_VALUES) // math.prod(vectors.shape[1:])
        return torch.cat([self._encode(each) for each in vectors.split(max(rows, 1))])

    def _encode(self, vectors: Tensor) -> Tensor:
        tables = self._on(vectors.device)
        values = _rotate((vectors - tables["mean"]).div_(tables["scale"]), tables["left"], tables["right"])
        size = (values.norm(dim=-1, keepdim=True) / math.sqrt(self._width)).clamp(min=1e-30)
        per_byte = tables["by_byte"].shape[1]
        groups = F.pad(values / size, (0, -self._width % per_byte)).view(-1, per_byte)
        packed = _pack(groups, tables["by_cell"]) if self._scalar else nearest(groups, tables["by_byte"])
        packed = packed.view(*values.shape[:-1], -1)
        rounded = self._unpack(packed)
        gain = torch.linalg.vecdot(values, rounded) / torch.linalg.vecdot(rounded, rounded)
        bits = gain[..., None].bfloat16().view(torch.int16)  # torch 2.11 cannot compile a view of it as bytes
        return torch.cat([packed, (bits & 255).byte(), (bits >> 8 & 255).byte()], dim=-1)

    def prepare(self, device: torch.device) -> None:
        self._on(device)

    def decode(self, stored: Tensor) -> Tensor:
        """To float32. Under autocast the rotation alone is rounded, before the large channels get their size back."""
        tables = self._on(stored.device)
        gain = stored[..., -2:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()
        values = _rotate(self._unpack(stored[..., :-2]), tables["left"].T, tables["right"].T)
        return values.float().mul_(gain).mul_(tables["scale"]).add_(tables["mean"])

    def _unpack(self, packed: Tensor) -> Tensor:
        return F.embedding(packed.int(), self._on(packed.device)["by_byte"]).flatten(-2)[..., : self._width]

    def _on(self, device: torch.device) -> dict[str, Tensor]:
        if device not in self._moved:
            self._moved[device] = {name: table.to(device) for name, table in self._tables.items()}
        return self._moved[device]


def _pack(groups: Tensor, by_cell: Tensor) -> Tensor:
    """groups: [bytes, values in a byte], which is overwritten."""
    cells = groups.mul_(_GRID / 2 / _REACH).add_(_GRID / 2).int().clamp_(0, _GRID - 1)
    first, *others = by_cell.index_select(0, cells.flatten()).view_as(cells).unbind(1)
    for position, indices in enumerate(others, 1):
        first = first | indices << position * 8 // groups.shape[1]
    return first.contiguous()


def nearest(points: Tensor, codebook: Tensor) -> Tensor:
    """points: [n, size]. codebook: [256, size]. Returns each point's row of it, as a byte."""
    offset, found = codebook.square().sum(1) / -2, []
    for chunk in points.split(1 << 18 if points.is_cuda else 1 << 9):  # 256 MB of scores, or what a CPU's cache holds
        scores = (chunk @ codebook.T).add_(offset)
        # NumPy's search is vectorised, and torch's on a CPU is not.
        found.append((torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)).byte())
    return torch.cat(found)


def _rotate(values: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """By the Kronecker product of the two: at width 5,120, 35 times less work than one dense matrix."""
    return (left @ (values.unflatten(-1, (len(left), len(right))) @ right)).flatten(-2)
