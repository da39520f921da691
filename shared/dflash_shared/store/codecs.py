"""Codecs for anchor-layer states. One encodes on the target's device and decodes on the drafter's.

Plain 4-bit rounding keeps 1 to 6 dB of signal over error, because a few channels are huge. So the
integer codecs standardise each channel and rotate, which makes a token's values close to Gaussian, and
then round to the levels that are best for a Gaussian. The joint codec first takes out what the layers
have in common.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError
from dflash_shared.store.quantiser import Quantiser, packed_columns

EXACT, JOINT = "bf16/1", "joint/1"
VALUES_PER_BYTE = {EXACT: 0.5, "int8/1": 1, "int4/1": 2, "int2/1": 4, JOINT: 5}  # in a layer's own array
ID_BY_NAME = {codec_id.split("/")[0]: codec_id for codec_id in VALUES_PER_BYTE}
LAYER_TABLES = ("mean", "scale", "joint_basis")  # the tables that have one row for each layer

_QUANTISER_TABLES = ("mean", "scale", "left", "right", "levels")
_VALUES_PER_COMPONENT = 30  # so the joint components, at 4 bits each, cost 0.13 bits a value


class Codec(Protocol):
    """Maps states `[tokens, layers, width]` to the rows of the store's arrays, and back.

    The arrays are `[tokens, columns]`, in the order of `layout.state_arrays`.
    """

    tables: Mapping[str, Tensor]

    def encode(self, states: Tensor) -> list[Tensor]: ...

    def decode(self, stored: Sequence[Tensor]) -> Tensor: ...

    def prepare(self, device: torch.device) -> None:
        """Move what `decode` needs to a device now. It would do so itself, but must not while it is compiled."""


class Exact:
    def __init__(self) -> None:
        self.tables: Mapping[str, Tensor] = {}

    def encode(self, states: Tensor) -> list[Tensor]:
        return list(states.bfloat16().unbind(1))

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(stored), 1).float()

    def prepare(self, device: torch.device) -> None:
        pass


class Rotated:
    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self.tables = tables
        self._quantiser = Quantiser(tables)

    def encode(self, states: Tensor) -> list[Tensor]:
        # From bfloat16, so that converting an exact store gives what extracting it anew would.
        return list(self._quantiser.encode(states.bfloat16().float()).unbind(1))

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        return self._quantiser.decode(torch.stack(list(stored), 1))

    def prepare(self, device: torch.device) -> None:
        self._quantiser.prepare(device)


class Joint:
    """The principal components of all layers together, finely, and then what each layer has left, coarsely.

    Coding the rest, and not dropping it, bounds the harm of text that is unlike the sample.
    """

    def __init__(self, tables: Mapping[str, Tensor]) -> None:
        self.tables = tables
        self._rest = Quantiser({name: tables[name] for name in _QUANTISER_TABLES})
        self._common = Quantiser({name: tables[f"joint_{name}"] for name in _QUANTISER_TABLES})
        self._decoders: dict[torch.device, Tensor] = {}
        self._encoders: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def encode(self, states: Tensor) -> list[Tensor]:
        states = states.bfloat16().float()
        mean, encoder = self._encoder(states.device)
        common = self._common.encode(((states - mean).flatten(1) @ encoder)[:, None])
        rest = self._rest.encode(states - self._explained(common).view_as(states))
        return [*rest.unbind(1), common[:, 0]]

    def decode(self, stored: Sequence[Tensor]) -> Tensor:
        rest = self._rest.decode(torch.stack(list(stored[:-1]), 1))
        return rest.add_(self._explained(stored[-1][:, None]).view_as(rest))

    def prepare(self, device: torch.device) -> None:
        self._rest.prepare(device)
        self._common.prepare(device)
        if device not in self._decoders:
            basis = self.tables["joint_basis"].float() * self.tables["scale"][..., None]
            self._decoders[device] = basis.flatten(0, 1).T.to(device)

    def _explained(self, common: Tensor) -> Tensor:
        self.prepare(common.device)
        return self._common.decode(common)[:, 0] @ self._decoders[common.device]

    def _encoder(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._encoders:
            # Least squares, since the basis is no longer orthogonal once `convert` has dropped layers.
            basis = self.tables["joint_basis"].float().flatten(0, 1)
            encoder = basis @ torch.linalg.pinv(basis.T @ basis, rtol=1e-3, hermitian=True)
            encoder /= self.tables["scale"].flatten()[:, None]
            self._encoders[device] = self.tables["mean"].to(device), encoder.to(device)
        return self._encoders[device]


def make_codec(codec_id: str, tables: Mapping[str, Tensor]) -> Codec:
    return Exact() if codec_id == EXACT else Joint(tables) if codec_id == JOINT else Rotated(tables)


def table_names(codec_id: str) -> tuple[str, ...]:
    require_known(codec_id)
    joint = ("joint_basis", *(f"joint_{name}" for name in _QUANTISER_TABLES))
    return () if codec_id == EXACT else _QUANTISER_TABLES + (joint if codec_id == JOINT else ())


def require_known(codec_id: str) -> None:
    if codec_id not in VALUES_PER_BYTE:
        raise DFlashError(f"the store's codec {codec_id} is unknown to this release; upgrade dflash-offline")


def stored_row(codec_id: str, width: int) -> tuple[int, str]:
    """Columns and Zarr type of one token's state in one layer."""
    require_known(codec_id)
    return (width, "uint16") if codec_id == EXACT else (packed_columns(width, int(VALUES_PER_BYTE[codec_id])), "uint8")


def joint_components(codec_id: str, layers: int, width: int) -> int:
    """For a new store. A multiple of 8, so that their rotation splits into two small ones."""
    return 8 * math.ceil(layers * width / _VALUES_PER_COMPONENT / 8) if codec_id == JOINT else 0


def joint_columns(components: int) -> int:
    return packed_columns(components, 2) if components else 0
