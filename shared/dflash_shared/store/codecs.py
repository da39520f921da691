"""Codecs for anchor-layer states. One encodes on the target's device and decodes on the drafter's.

Plain 4-bit rounding keeps 1 to 6 dB of signal over error, because a few channels are huge. So the
integer codecs standardise each channel and rotate, which makes a token's values close to Gaussian, and
then round to the levels that are best for a Gaussian.
"""

import math
from collections.abc import Mapping
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_shared.errors import DFlashError

EXACT = "bf16/1"
BITS = {EXACT: 16, "int8/1": 8, "int4/1": 4, "int2/1": 2}
ID_BY_NAME = {codec_id.split("/")[0]: codec_id for codec_id in BITS}
LAYER_TABLES, COMMON_TABLES = ("mean", "scale"), ("left", "right", "levels")


class Codec(Protocol):
    """Maps states `[tokens, layers, width]` to what is stored, `[tokens, layers, columns]`, and back."""

    tables: Mapping[str, Tensor]

    def encode(self, states: Tensor) -> Tensor: ...

    def decode(self, stored: Tensor) -> Tensor: ...


class Exact:
    def __init__(self) -> None:
        self.tables: Mapping[str, Tensor] = {}

    def encode(self, states: Tensor) -> Tensor:
        return states.bfloat16()

    def decode(self, stored: Tensor) -> Tensor:
        return stored.float()


class Rotated:
    """A stored row is one level's index for each channel, low bits first, and then a bfloat16 gain."""

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self.tables = tables
        self._bits = int(math.log2(len(tables["levels"])))
        self._moved: dict[torch.device, dict[str, Tensor]] = {}

    def encode(self, states: Tensor) -> Tensor:
        tables = self._on(states.device)
        levels = tables["levels"]
        # From bfloat16, so that converting an exact store gives what extracting it anew would.
        standard = (states.bfloat16().float() - tables["mean"]) / tables["scale"]
        values = _rotate(standard, tables["left"], tables["right"])
        size = values.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-30)
        codes = torch.bucketize(values / size, (levels[1:] + levels[:-1]) / 2)
        rounded = levels[codes]
        gain = (values * rounded).sum(-1, keepdim=True) / rounded.square().sum(-1, keepdim=True)
        per_byte = len(tables["shifts"])
        grouped = F.pad(codes.to(torch.uint8), (0, -codes.shape[-1] % per_byte)).unflatten(-1, (-1, per_byte))
        packed = (grouped << tables["shifts"]).sum(-1, dtype=torch.uint8)
        return torch.cat([packed, gain.bfloat16().view(torch.uint8)], dim=-1)

    def decode(self, stored: Tensor) -> Tensor:
        tables = self._on(stored.device)
        gain = stored[..., -2:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()
        values = F.embedding(stored[..., :-2].int(), tables["by_byte"]).flatten(-2)[..., : tables["mean"].shape[1]]
        return (
            _rotate(values, tables["left"].T, tables["right"].T).mul_(gain).mul_(tables["scale"]).add_(tables["mean"])
        )

    def _on(self, device: torch.device) -> dict[str, Tensor]:
        if device not in self._moved:
            levels, shifts = self.tables["levels"], torch.arange(0, 8, self._bits, dtype=torch.uint8)
            by_byte = levels[(torch.arange(256)[:, None] >> shifts) % len(levels)]
            tables = {**self.tables, "shifts": shifts, "by_byte": by_byte}
            self._moved[device] = {name: table.to(device) for name, table in tables.items()}
        return self._moved[device]


def bits_of(codec_id: str) -> int:
    if codec_id not in BITS:
        raise DFlashError(f"the store's codec {codec_id} is unknown to this release; upgrade dflash-offline")
    return BITS[codec_id]


def stored_row(codec_id: str, width: int) -> tuple[int, str]:
    """Columns and Zarr type of one token's state in one layer."""
    return (width, "uint16") if codec_id == EXACT else (math.ceil(width * bits_of(codec_id) / 8) + 2, "uint8")


def new_codec(codec_id: str, mean: Tensor, std: Tensor) -> Codec:
    """mean, std: [layers, width]. The tables go into the store, so nothing here has to be reproducible."""
    if codec_id == EXACT:
        return Exact()
    width = mean.shape[1]
    rows = max(n for n in range(1, math.isqrt(width) + 1) if width % n == 0)
    signs = torch.randint(2, (width,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    # A channel that was still in the sample may move later, and must not then swamp the others.
    spread = std.maximum(0.05 * std.median(1, keepdim=True).values).clamp(min=1e-6)
    rotation = {"left": _hartley(rows), "right": _hartley(width // rows)}
    return Rotated({"mean": mean, "scale": spread * signs, "levels": _lloyd_max(2 ** bits_of(codec_id))} | rotation)


def _rotate(values: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """By the Kronecker product of the two: at width 5,120, 35 times less work than one dense matrix."""
    return (left @ (values.unflatten(-1, (len(left), len(right))) @ right)).flatten(-2)


def _hartley(size: int) -> Tensor:
    """Orthogonal, and like a Hadamard matrix it spreads any one channel over all; but it has every size."""
    index = torch.arange(size, dtype=torch.float64)
    angles = 2 * math.pi * index.outer(index) / size
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


def _lloyd_max(count: int) -> Tensor:
    """The levels with the least squared error for a standard Gaussian."""
    levels = math.sqrt(3) * torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count)
    far = torch.tensor([40.0], dtype=torch.float64)
    for _ in range(500):
        edges = torch.cat([-far, (levels[1:] + levels[:-1]) / 2, far])
        density = torch.exp(-edges.square() / 2) / math.sqrt(2 * math.pi)
        levels = -density.diff() / torch.special.ndtr(edges).diff()
    return levels.float()
