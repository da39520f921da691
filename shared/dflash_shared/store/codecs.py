"""Codecs for anchor-layer states. One encodes on the target's device and decodes on the drafter's."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_shared.errors import DFlashError


@dataclass(frozen=True)
class Codec:
    """Maps states `[tokens, layers, width]` to what is stored, `[tokens, layers, columns]`, and back."""

    id: str
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor]


BF16 = Codec("bf16/1", encode=lambda states: states.to(torch.bfloat16), decode=lambda stored: stored.float())
BY_NAME = {"bf16": BF16}


def codec_by_id(codec_id: str) -> Codec:
    for codec in BY_NAME.values():
        if codec.id == codec_id:
            return codec
    raise DFlashError(f"the store's codec {codec_id} is unknown to this release; upgrade dflash-offline")
