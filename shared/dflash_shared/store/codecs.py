"""The codecs that shrink anchor-layer states, which are nearly all of a store's bytes.

| `--codec`              | Class     | Bits a value | How it works                                                  |
|------------------------|-----------|--------------|---------------------------------------------------------------|
| `bf16`                 | `Exact`   | 16           | Keeps the states in bfloat16                                  |
| `int8`, `int4`, `int2` | `Rotated` | 8, 4, 2      | Standardises, rotates and rounds each layer on its own        |
| `joint`                | `Joint`   | about 1.75   | Codes once what the layers share, and then what each has left |

`--bits` chooses a fourth class, `principal.Principal`, which takes 0.25 to 2 bits a value.

Plain 4-bit rounding keeps only 1 to 6 dB of signal over error, because a few channels are huge. `quantiser` explains
how the lossy codecs avoid that. A codec encodes on the target's device and decodes on the drafter's, so only the small
form travels. Each token is coded on its own, so any range of tokens can be decoded.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Protocol

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.store import principal
from dflash_shared.store.quantiser import Quantiser

# A codec's id is its name and the version of its format.
EXACT = "bf16/1"
JOINT = "joint/1"
PRINCIPAL = "principal/1"  # has no array for each layer, and no name in `--codec`
VALUES_PER_BYTE = {EXACT: 0.5, "int8/1": 1, "int4/1": 2, "int2/1": 4, JOINT: 5}  # in a layer's own array
ID_BY_NAME = {codec_id.split("/")[0]: codec_id for codec_id in VALUES_PER_BYTE}
LAYER_TABLES = ("mean", "scale", "joint_basis", "layer_place")  # the tables that have an entry for each layer

_QUANTISER_TABLES = ("mean", "scale", "left", "right", "levels")
_JOINT_TABLES = (*_QUANTISER_TABLES, "joint_basis", *(f"joint_{name}" for name in _QUANTISER_TABLES))


class Codec(Protocol):
    """Maps states `[tokens, layers, hidden]` to the store's arrays, and back to float32.

    The arrays are each `[tokens, columns]`, in the order of `Manifest.state_arrays`. Every codec rounds to bfloat16
    first, so that converting a `bf16` store gives what extracting it anew would.
    """

    tables: Mapping[str, Tensor]  # all that was fitted to the data; the store keeps them under `codec/`

    def encode(self, states: Tensor) -> list[Tensor]: ...

    def decode(self, stored: Sequence[Tensor]) -> Tensor: ...

    def prepare(self, device: torch.device) -> object:
        """Move the tables to a device. `decode` does so on first use, but must not while it is being compiled."""


class Exact:
    """Stores each layer in bfloat16. Validation always uses it, because a served drafter sees exact states."""

    tables: Mapping[str, Tensor] = MappingProxyType({})

    def encode(self, states: Tensor) -> list[Tensor]:
        return list(states.bfloat16().unbind(1))

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(stored), 1).float()

    def prepare(self, device: torch.device) -> None:
        pass


class Rotated(Quantiser):
    """Quantises each layer on its own. The number of levels in its tables makes it int8, int4 or int2."""

    def encode(self, states: Tensor) -> list[Tensor]:
        return super().encode(states.bfloat16().float())


class Joint:
    """Stores once what a token's layers have in common, and then what each layer has left.

    The layers are snapshots of one residual stream, so they are strongly correlated. A token is coded in two steps:

    1. Project all its layers together onto their leading principal components, and quantise those at 4 bits.
    2. Subtract what the rounded components explain, and quantise each layer's remainder at 1.6 bits.

    The arrays are each layer's remainder, and last the components. `--bits` has replaced this codec, so its tables
    are no longer fitted, but a store that has them can still be read, resumed and appended to.
    """

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self.tables = tables
        self._remainder = Quantiser({name: tables[name] for name in _QUANTISER_TABLES})
        # To this quantiser the components are a single layer: [tokens, 1, components].
        self._components = Quantiser({name: tables[f"joint_{name}"] for name in _QUANTISER_TABLES})
        self._projections: dict[torch.device, Tensor] = {}  # to the components: [layers * hidden, components]
        self._expansions: dict[torch.device, Tensor] = {}  # the way back: [components, layers * hidden]

    def encode(self, states: Tensor) -> list[Tensor]:
        states = states.bfloat16().float()
        centred = states - self._remainder.prepare(states.device)["mean"]
        if states.device not in self._projections:
            # This is a least-squares fit, because the basis is not orthogonal once `convert` has dropped layers.
            basis = self.tables["joint_basis"].float().flatten(0, 1)
            matrix = basis @ torch.linalg.pinv(basis.T @ basis, rtol=1e-3, hermitian=True)
            matrix /= self.tables["scale"].flatten()[:, None]
            self._projections[states.device] = matrix.to(states.device)
        components = centred.flatten(1) @ self._projections[states.device]
        [packed] = self._components.encode(components[:, None])
        # Subtract exactly what the decoder will add, so that the remainder takes up the components' rounding too.
        remainder = states - self._explained_by(packed).view_as(states)
        return [*self._remainder.encode(remainder), packed]

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        remainder = self._remainder.decode(stored[:-1])
        return remainder.add_(self._explained_by(stored[-1]).view_as(remainder))

    def prepare(self, device: torch.device) -> None:
        self._remainder.prepare(device)
        self._components.prepare(device)
        if device not in self._expansions:
            # The basis was fitted to standardised states, so each channel's scale is folded into it.
            basis = self.tables["joint_basis"].float() * self.tables["scale"][..., None]
            self._expansions[device] = basis.flatten(0, 1).T.to(device)

    def _explained_by(self, packed_components: Tensor) -> Tensor:
        """Return the components' share of the states, without the mean: `[tokens, layers * hidden]`."""
        self.prepare(packed_components.device)
        components = self._components.decode([packed_components])[:, 0]
        return components @ self._expansions[packed_components.device]


def load_codec(codec_id: str, read_table: Callable[[str], Tensor]) -> Codec:
    """Make a codec from the tables that it needs, which `read_table` gives by name."""
    if codec_id == EXACT:
        return Exact()
    if codec_id == JOINT:
        return Joint({name: read_table(name) for name in _JOINT_TABLES})
    if codec_id == PRINCIPAL:
        return principal.Principal({name: read_table(name) for name in principal.TABLES})
    return Rotated({name: read_table(name) for name in _QUANTISER_TABLES})


def name_of(codec_id: str) -> str:
    return codec_id.split("/")[0]


def require_known(codec_id: str) -> None:
    if codec_id not in (*VALUES_PER_BYTE, PRINCIPAL):
        raise DFlashError(f"the store's codec {codec_id} is unknown to this release; upgrade dflash-offline")
