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
    tokens: slice  # that some slot sees
    common: slice  # the part of those that every slot sees, which is nearly all of a long context


def cached_attention(blocks: Blocks, pattern: AttentionPattern) -> Attend:
    """Prepare the attention of one document's blocks, whose anchors must be in rising order."""
    groups = _groups(blocks, pattern.window)
    first = blocks.first_context(pattern.window)
    sees_slot = blocks.sees_slot(pattern)

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        results = []
        for group in groups:
            own = group.blocks
            keys = torch.cat([context_key[group.tokens], key[own].flatten(0, 1)])
            values = torch.cat([context_value[group.tokens], value[own].flatten(0, 1)])
            # The mask is made again in each layer, because those of all groups together would be large.
            mask = _mask(group, first[own], blocks.anchors[own], sees_slot, query.dtype)
            results.append(_fused_attention(query[own].flatten(0, 1), keys, values, mask))
        return torch.cat(results).view(query.shape)

    return attend


def _groups(blocks: Blocks, window: int | None) -> list[_Group]:
    anchors = blocks.anchors.tolist()
    group_slots = _GPU_GROUP_SLOTS if blocks.anchors.is_cuda else _CPU_GROUP_SLOTS
    group_size = max(1, group_slots // blocks.size)

    def first_seen_from(position: int) -> int:
        return 0 if window is None else max(0, position - window + 1)

    groups = []
    for start in range(0, len(anchors), group_size):
        own = slice(start, start + group_size)
        first_anchor = anchors[start]
        last_anchor = anchors[own][-1]
        last_slot = last_anchor + blocks.size - 1
        tokens = slice(first_seen_from(first_anchor), last_anchor)
        common = slice(min(first_seen_from(last_slot), first_anchor), first_anchor)
        groups.append(_Group(own, tokens, common))
    return groups


def _mask(group: _Group, first: Tensor, anchors: Tensor, sees_slot: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `[blocks * slots, tokens + blocks * slots]`: 0 where a query sees a key, and -inf where it does not."""

    def sees_tokens(start: int, stop: int) -> Tensor:
        index = torch.arange(start, stop, device=first.device)
        return (index >= first[:, :, None]) & (index < anchors[:, None, None])

    def additive(sees: Tensor) -> Tensor:
        return torch.where(sees, 0.0, -torch.inf).to(dtype)

    same_block = torch.eye(len(anchors), dtype=torch.bool, device=first.device)
    sees_block = same_block[:, None, :, None] & sees_slot[:, None, :]  # [blocks, slots, blocks, slots]
    # Comparing every token of a long context would take longer than a small drafter's attention.
    common_tokens = group.common.stop - group.common.start
    parts = [
        additive(sees_tokens(group.tokens.start, group.common.start)),
        first.new_zeros(common_tokens, dtype=dtype).expand(*first.shape, -1),
        additive(sees_tokens(group.common.stop, group.tokens.stop)),
        additive(sees_block.flatten(2)),
    ]
    return torch.cat(parts, 2).flatten(0, 1)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """query: [queries, heads, head size]. key, value: [keys, kv heads, head size]. The result has the query's shape."""
    # CUDA's kernel for masks has no `enable_gqa`. So the kv heads are the batch, and each is repeated without a copy.
    by_kv_head = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    repeats = by_kv_head.shape[1]
    key = key.transpose(0, 1)[:, None].expand(-1, repeats, -1, -1)
    value = value.transpose(0, 1)[:, None].expand(-1, repeats, -1, -1)
    with sdpa_kernel(_KERNELS):
        result = F.scaled_dot_product_attention(by_kv_head, key, value, attn_mask=mask)
    return result.permute(2, 0, 1, 3).flatten(1, 2)
