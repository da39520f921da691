"""Turns vectors into a few bits a value, and back. Every lossy codec is built on this.

Rounding hidden states as they are fails, because a few channels are far larger than the rest and take up the full
range. So encoding first makes every value look like a draw from one standard Gaussian:

1. Standardise: subtract each channel's mean and divide by its scale.
2. Rotate, which spreads any value that is still large over all channels.
3. Divide the vector by its root mean square, so that large and small tokens fit the same levels.
4. Replace each value by the index of the nearest level, and pack the indices into bytes. The levels are those with
   the least squared error for a Gaussian.
5. Append a gain: the one factor that best scales the rounded vector back to the rotated one.

Decoding looks up the levels, rotates back, and applies the gain, the scale and the mean. The tables for all this are
fitted once, by `dflash_extract.calibrate`, and are kept in the store.
"""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

GAIN_BYTES = 2  # one bfloat16

# How many values to encode at once.
_GPU_VALUES = 1 << 25  # about 1 GB of temporaries beside the target
_CACHED_VALUES = 1 << 17  # on a CPU, pieces that stay in its cache encode several times faster

# How many points `nearest` scores at once.
_GPU_POINTS = 1 << 18  # 256 MB of scores
_CACHED_POINTS = 1 << 9  # what a CPU's cache holds

# A value's level is looked up in a fine grid over [-reach, reach], which is several times faster than a search.
_GRID_CELLS = 1 << 14
_GRID_REACH = 6.0


def packed_columns(hidden_size: int, values_per_byte: int) -> int:
    """Return how many bytes one encoded vector takes."""
    return math.ceil(hidden_size / values_per_byte) + GAIN_BYTES


class Quantiser:
    """Maps float `[tokens, layers, hidden]` to each layer's uint8 `[tokens, columns]`: packed indices, then the gain.

    Its tables are `mean` and `scale`, both `[layers, hidden]`; `left` and `right`, the two factors of the rotation; and
    `levels`, whose shape chooses between two ways to round:

    - `[count]`: each value is rounded alone, and the indices fill a byte from its low bits up.
    - `[256, n]`: n values are rounded together to the nearest row of this codebook, and the byte is that row's number.
      This allows a fraction of a bit, such as 1.6 bits a value for n = 5.
    """

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self.tables = tables
        self._hidden_size = tables["mean"].shape[1]
        self._all_tables = dict(tables)
        self._tables_by_device: dict[torch.device, dict[str, Tensor]] = {}
        levels = tables["levels"]
        # `values_by_byte` is [256, values in a byte] either way, so that decoding is the same single lookup.
        self._all_tables["values_by_byte"] = levels
        if levels.ndim == 1:
            shifts = torch.arange(0, 8, int(math.log2(len(levels))), dtype=torch.uint8)
            self._all_tables["values_by_byte"] = levels[(torch.arange(256)[:, None] >> shifts) % len(levels)]
            # Each cell of the grid gets the index of the level that is nearest to its centre.
            centres = ((torch.arange(_GRID_CELLS) + 0.5) / _GRID_CELLS * 2 - 1) * _GRID_REACH
            boundaries = (levels[1:] + levels[:-1]) / 2
            self._all_tables["index_by_cell"] = torch.bucketize(centres, boundaries).to(torch.uint8)

    def encode(self, vectors: Tensor) -> list[Tensor]:
        if torch.compiler.is_compiling():
            # Fused code leaves few temporaries, and a loop would be compiled again for each length.
            return list(self._encode_piece(vectors).unbind(1))
        values_at_once = _GPU_VALUES if vectors.is_cuda else _CACHED_VALUES
        tokens_at_once = max(values_at_once // math.prod(vectors.shape[1:]), 1)
        return list(torch.cat([self._encode_piece(piece) for piece in vectors.split(tokens_at_once)]).unbind(1))

    def decode(self, layers: Sequence[Tensor]) -> Tensor:
        """Return float32 vectors. Autocast rounds only the rotation, before large channels get their size back."""
        stored = torch.stack(list(layers), 1)
        tables = self.prepare(stored.device)
        gain = gain_from_bytes(stored[..., -GAIN_BYTES:])
        values = self._look_up(stored[..., :-GAIN_BYTES])
        values = _rotate(values, tables["left"].T, tables["right"].T)  # orthogonal, so the transpose undoes it
        return values.float().mul_(gain).mul_(tables["scale"]).add_(tables["mean"])

    def prepare(self, device: torch.device) -> dict[str, Tensor]:
        """Return the tables on a device, where they are copied on first use."""
        if device not in self._tables_by_device:
            self._tables_by_device[device] = {name: table.to(device) for name, table in self._all_tables.items()}
        return self._tables_by_device[device]

    def _encode_piece(self, vectors: Tensor) -> Tensor:
        tables = self.prepare(vectors.device)
        values = (vectors - tables["mean"]).div_(tables["scale"])
        values = _rotate(values, tables["left"], tables["right"])

        # Scale each rotated vector to unit size, and round it to [tokens, layers, bytes].
        root_mean_square = values.norm(dim=-1, keepdim=True) / math.sqrt(self._hidden_size)
        root_mean_square = root_mean_square.clamp(min=1e-30)  # a token that equals the mean is all zeros here
        values_per_byte = tables["values_by_byte"].shape[1]
        padding = -self._hidden_size % values_per_byte  # fills up each vector's last byte
        groups = F.pad(values / root_mean_square, (0, padding)).view(-1, values_per_byte)
        if tables["levels"].ndim == 2:
            packed = nearest(groups, tables["values_by_byte"])
        else:
            cells = groups.mul_(_GRID_CELLS / 2 / _GRID_REACH).add_(_GRID_CELLS / 2).int().clamp_(0, _GRID_CELLS - 1)
            indices = tables["index_by_cell"].index_select(0, cells.flatten()).view_as(cells)
            packed, *later_indices = indices.unbind(1)
            for position, index in enumerate(later_indices, 1):
                packed = packed | (index << (position * 8 // values_per_byte))
        packed = packed.contiguous().view(*values.shape[:-1], -1)

        # The least-squares gain gives the vector its size back, and also corrects what rounding did to that size.
        rounded = self._look_up(packed)
        gain = torch.linalg.vecdot(values, rounded) / torch.linalg.vecdot(rounded, rounded)
        return torch.cat([packed, *gain_to_bytes(gain)], dim=-1)

    def _look_up(self, packed: Tensor) -> Tensor:
        """Replace each byte by the values that it stands for, and drop the padding."""
        values_by_byte = self.prepare(packed.device)["values_by_byte"]
        return F.embedding(packed.int(), values_by_byte).flatten(-2)[..., : self._hidden_size]


def nearest(points: Tensor, codebook: Tensor) -> Tensor:
    """Return the number of the codebook's row that is nearest to each point, as uint8 `[n]`.

    points: [n, size]. codebook: [256, size].
    """
    # The row c with the least |p - c|^2 is the one with the greatest p.c - |c|^2 / 2, which takes one matmul.
    offset = codebook.square().sum(1) / -2
    points_at_once = _GPU_POINTS if points.is_cuda else _CACHED_POINTS
    best_rows = []
    for piece in points.split(points_at_once):
        scores = (piece @ codebook.T).add_(offset)
        # NumPy's argmax is vectorised, and torch's on a CPU is not.
        best = torch.from_numpy(scores.numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)
        best_rows.append(best.byte())
    return torch.cat(best_rows)


def gain_to_bytes(gain: Tensor) -> tuple[Tensor, Tensor]:
    """Return the low and the high byte of each gain as a bfloat16. Both have a last dimension of 1."""
    bits = gain[..., None].bfloat16().view(torch.int16)  # torch 2.11 cannot compile a view of it as bytes
    low = (bits & 0xFF).byte()
    high = ((bits >> 8) & 0xFF).byte()
    return low, high


def gain_from_bytes(stored: Tensor) -> Tensor:
    # Two bytes can be viewed as one bfloat16 only at an even offset, which the end of a vector need not have.
    return stored.clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()


def _rotate(values: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Rotate vectors by the Kronecker product of two small orthogonal matrices.

    Each vector is folded into a matrix and multiplied from both sides. At hidden size 5,120 that is 35 times less
    work than one dense rotation.
    """
    folded = values.unflatten(-1, (len(left), len(right)))
    return (left @ (folded @ right)).flatten(-2)
