"""The attention of replay: some blocks of one document, against that document's cached keys and values.

It computes what `attention.py` does, in torch's fused kernel, which never holds the scores and is not compiled for a
shape. Blocks go through it in groups. A group reads only the stretch of context that one of its slots sees.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_train.data.blocks import AttentionPattern, Blocks
from dflash_train.drafter.attention import Attend

# A group's slots are all keys for each other, nearly all masked. Larger groups waste more, but a GPU needs them.
_GPU_GROUP_SLOTS = 1024
_CPU_GROUP_SLOTS = 192
# All but cuDNN's, which builds a plan for each new length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Group(NamedTuple):
    """Some neighbouring blocks, and the tokens that they can see."""

    blocks: slice
    tokens: slice


def cached_attention(blocks: Blocks, pattern: AttentionPattern) -> Attend:
    """Prepare the attention of one document's blocks, whose anchors must be in rising order."""
    groups = _groups(blocks, pattern.window)
    first = blocks.first_context(pattern.window)
    sees_slot = blocks.sees_slot(pattern)

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        results = []
        for own, tokens in groups:
            keys = torch.cat([context_key[tokens], key[own].flatten(0, 1)])
            values = torch.cat([context_value[tokens], value[own].flatten(0, 1)])
            # The mask is made again in each layer, because those of all groups together would be large.
            sees = _visible_keys(tokens, first[own], blocks.anchors[own], sees_slot)
            results.append(_fused_attention(query[own].flatten(0, 1), keys, values, sees))
        return torch.cat(results).view(query.shape)

    return attend


def group_slots(device: torch.device) -> int:
    return _GPU_GROUP_SLOTS if device.type == "cuda" else _CPU_GROUP_SLOTS


def _groups(blocks: Blocks, window: int | None) -> list[_Group]:
    anchors = blocks.anchors.tolist()
    group_size = max(1, group_slots(blocks.anchors.device) // blocks.size)
    groups = []
    for start in range(0, len(anchors), group_size):
        own = slice(start, start + group_size)
        first_token = 0 if window is None else max(0, anchors[start] - window + 1)
        groups.append(_Group(own, tokens=slice(first_token, anchors[own][-1])))
    return groups


def _visible_keys(tokens: slice, first: Tensor, anchors: Tensor, sees_slot: Tensor) -> Tensor:
    """Return `[blocks * slots, tokens + blocks * slots]`: whether each query of a group sees each key."""
    index = torch.arange(tokens.start, tokens.stop, device=first.device)
    in_context = (index >= first[:, :, None]) & (index < anchors[:, None, None])
    same_block = torch.eye(len(anchors), dtype=torch.bool, device=first.device)
    in_block = same_block[:, None, :, None] & sees_slot[:, None, :]  # [blocks, slots, blocks, slots]
    return torch.cat([in_context, in_block.flatten(2)], 2).flatten(0, 1)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, sees: Tensor) -> Tensor:
    """query: [queries, heads, head size]. key, value: [keys, kv heads, head size]. The result has the query's shape."""
    # CUDA's kernel for masks has no `enable_gqa`. So the kv heads are the batch, and each is repeated without a copy.
    by_kv_head = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    repeats = by_kv_head.shape[1]
    key = key.transpose(0, 1)[:, None].expand(-1, repeats, -1, -1)
    value = value.transpose(0, 1)[:, None].expand(-1, repeats, -1, -1)
    with sdpa_kernel(_KERNELS):
        result = F.scaled_dot_product_attention(by_kv_head, key, value, attn_mask=sees)
    return result.permute(2, 0, 1, 3).flatten(1, 2)
