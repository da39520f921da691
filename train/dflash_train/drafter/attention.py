"""The drafter's attention, in three implementations that compute the same.

    plain_attention         matmuls, for training on any device
    padded_flex_attention   FlexAttention, for training on a GPU
    cached_attention        scaled_dot_product_attention (SDPA) against a KV cache, for evaluation

A slot attends to its document's context before the anchor and to its own block, under one softmax. Each of the three
takes the blocks and a layer's pattern, prepares its masks, and returns an `Attend`: a function of
    query: [blocks, slots, heads, head size]
    key, value: [blocks, slots, kv heads, head size]
    context_key, context_value: [tokens, kv heads, head size]
whose result has the query's shape.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from dflash_train.data.blocks import AttentionPattern, Blocks

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
Attention = Callable[[Blocks, AttentionPattern], Attend]
_AttendToContext = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # see `_attend_to_context`

_TILE = 128  # FlexAttention skips work in tiles of this many queries and keys
_LONG_DOCUMENT = 8192  # tokens; beyond that, plain attention keeps no scores for the backward pass
_SCORES_AT_ONCE = 1 << 24  # for such a document
# In `cached_attention`, a group's slots are all keys for each other, nearly all masked.
# Larger groups waste more, but a GPU needs them.
_GPU_GROUP_SLOTS = 1024
_CPU_GROUP_SLOTS = 192
# All but cuDNN's, which builds a plan for each new length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def plain_attention(blocks: Blocks, pattern: AttentionPattern) -> Attend:
    """Attend a document at a time, so that a block costs only its own document's tokens."""
    sees_slot = blocks.sees_slot(pattern)
    first = blocks.first_context(pattern.window)
    attend_by_document = [_for_document(tokens, first[own], blocks.anchors[own]) for tokens, own in blocks.documents]
    token_counts = [tokens.stop - tokens.start for tokens, _ in blocks.documents]
    block_counts = [own.stop - own.start for _, own in blocks.documents]

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        # h kv heads, n blocks, g query heads for each kv head, q and k slots, t tokens, d head size
        kv_heads = key.shape[2]
        scaled = query.unflatten(2, (kv_heads, -1)) * query.shape[-1] ** -0.5
        grouped = scaled.permute(2, 0, 3, 1, 4).contiguous()  # [h, n, g, q, d]
        block_scores = torch.einsum("hngqd,nkhd->hngqk", grouped, key).masked_fill(~sees_slot, -torch.inf)

        documents = zip(
            _split(grouped, block_counts, dim=1),
            _split(block_scores, block_counts, dim=1),
            _split(context_key.permute(1, 2, 0), token_counts, dim=2),
            _split(context_value.transpose(0, 1), token_counts, dim=1),
            strict=True,
        )
        results = [to_context(*document) for to_context, document in zip(attend_by_document, documents, strict=True)]
        from_context, block_weights = zip(*results, strict=True)

        spare_blocks = len(query) - sum(block_counts)  # those that pad the sequence, and belong to no document
        padding = (0, 0, 0, 0, 0, 0, 0, spare_blocks)
        from_block = torch.einsum("hngqk,nkhd->hngqd", F.pad(torch.cat(block_weights, 1), padding), value)
        result = F.pad(torch.cat(from_context, 1), padding) + from_block
        return result.permute(1, 3, 0, 2, 4).flatten(2, 3)

    return attend


def _for_document(tokens: slice, first: Tensor, anchors: Tensor) -> _AttendToContext:
    """A long document takes a few blocks at a time, and their scores are computed again in the backward pass."""
    length = tokens.stop - tokens.start
    if length <= _LONG_DOCUMENT or not len(anchors):
        return functools.partial(_attend_to_context, mask=_context_mask(tokens, first, anchors))

    def some_blocks(own: slice, query: Tensor, scores: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        mask = _context_mask(tokens, first[own], anchors[own])
        attended, block_weights = _attend_to_context(query[:, own], scores[:, own], key, value, mask)
        return attended, block_weights.clone()  # as a view, it would keep all the weights

    def all_blocks(query: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        scores_of_a_block = query[:, 0, :, :, 0].numel() * length
        count = max(1, _SCORES_AT_ONCE // scores_of_a_block)
        groups = [slice(begin, begin + count) for begin in range(0, len(anchors), count)]
        results = [checkpoint(some_blocks, own, query, *rest, use_reentrant=False) for own in groups]
        attended, block_weights = zip(*results, strict=True)
        return torch.cat(attended, 1), torch.cat(block_weights, 1)

    return all_blocks


def _context_mask(tokens: slice, first: Tensor, anchors: Tensor) -> Tensor:
    """Return `[blocks, 1, slots, tokens]` for one document: 0 where a slot sees a token, and -inf where it does not."""
    index = torch.arange(tokens.start, tokens.stop, device=first.device)
    sees = (index >= first[:, None, :, None]) & (index < anchors[:, None, None, None])
    return torch.where(sees, 0.0, -torch.inf).bfloat16()  # so that adding it does not widen the scores' type


def _split(x: Tensor, sizes: list[int], dim: int) -> tuple[Tensor, ...]:
    """Split a tensor into parts of these sizes, and drop the padding that may follow the last."""
    padding = x.shape[dim] - sum(sizes)
    return x.split([*sizes, padding], dim)[:-1]


def _attend_to_context(
    query: Tensor, block_scores: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Return what one document's context adds to the result, and the softmax's weights on the block's own slots.

    query: [h, n, g, q, d]. block_scores: [h, n, g, q, k]. key: [h, d, t]. value: [h, t, d].
    """
    context_scores = query.flatten(1, 3).bmm(key).unflatten(1, query.shape[1:4]) + mask
    weights = torch.cat([context_scores, block_scores], -1).softmax(-1, dtype=torch.float32).to(value.dtype)
    context_weights, block_weights = weights.split([context_scores.shape[-1], block_scores.shape[-1]], -1)
    attended = context_weights.flatten(1, 3).bmm(value).view(query.shape)
    return attended, block_weights


def padded_flex_attention(blocks: Blocks, pattern: AttentionPattern, *, token_budget: int, max_anchors: int) -> Attend:
    """Attend over the packed sequence at once. All sequences are padded to one shape, so the kernel compiles once.

    The queries are all slots, block after block. The keys are the context's tokens, followed by all slots.
    """
    block_count = len(blocks.anchors)
    slots = block_count * blocks.size
    padded_tokens = math.ceil(token_budget / _TILE) * _TILE
    padded_slots = math.ceil(max_anchors * blocks.size / _TILE) * _TILE
    mask = _block_mask(blocks, pattern, padded_tokens, padded_slots)
    kernel = _flex_kernel(compiled=blocks.tokens.device.type == "cuda")

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        queries = _padded(query.flatten(0, 1), padded_slots)
        keys = torch.cat([_padded(context_key, padded_tokens), _padded(key.flatten(0, 1), padded_slots)])
        values = torch.cat([_padded(context_value, padded_tokens), _padded(value.flatten(0, 1), padded_slots)])
        heads_first = [x[None].transpose(1, 2) for x in (queries, keys, values)]
        result = kernel(*heads_first, block_mask=mask, enable_gqa=True).squeeze(0).transpose(0, 1)
        if slots < padded_slots:  # even a full-length slice would cost the backward pass a copy
            result = result[:slots]
        return result.unflatten(0, (block_count, blocks.size))

    return attend


def _padded(x: Tensor, length: int) -> Tensor:
    """Pad `[positions, heads, head size]` with zeros, up to that many positions."""
    return F.pad(x, (0, 0, 0, 0, 0, length - len(x))) if len(x) < length else x


def _block_mask(blocks: Blocks, pattern: AttentionPattern, padded_tokens: int, padded_slots: int) -> BlockMask:
    """Each query sees two runs of keys: part of the context, and part of its own block."""

    def by_query(bound: Tensor) -> Tensor:
        """Flatten `[blocks, slots]`. The queries that pad it get empty runs."""
        return F.pad(bound.flatten(), (0, padded_slots - bound.numel())).int()

    context_first = by_query(blocks.first_context(pattern.window))
    context_stop = by_query(blocks.anchors[:, None].expand(-1, blocks.size))

    sees_slot = blocks.sees_slot(pattern).int()
    block_numbers = torch.arange(len(blocks.anchors), device=blocks.tokens.device)
    first_seen = padded_tokens + blocks.size * block_numbers[:, None] + sees_slot.argmax(1)
    block_first = by_query(first_seen)
    block_stop = by_query(first_seen + sees_slot.sum(1))

    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        in_context = (k >= context_first[q]) & (k < context_stop[q])
        in_block = (k >= block_first[q]) & (k < block_stop[q])
        return in_context | in_block

    # List the partial and the full tiles of keys for each tile of queries. Working from the runs' bounds avoids a dense
    # mask. Compared with the key tiles, the bounds give [runs, query tiles, queries in a tile, key tiles].
    first = torch.stack([context_first, block_first]).view(2, -1, _TILE, 1)
    stop = torch.stack([context_stop, block_stop]).view(2, -1, _TILE, 1)
    tile_first = torch.arange(0, padded_tokens + padded_slots, _TILE, device=first.device)
    tile_stop = tile_first + _TILE
    sees_some = (first.maximum(tile_first) < stop.minimum(tile_stop)).any(0).any(1)
    sees_all = ((first <= tile_first) & (stop >= tile_stop)).any(0).all(1)

    def counts_and_indices(chosen: Tensor) -> tuple[Tensor, Tensor]:
        flags = chosen[None, None].int()  # [1, 1, query tiles, key tiles]
        return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()

    partial, full = counts_and_indices(sees_some & ~sees_all), counts_and_indices(sees_all)
    return BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=_TILE, mask_mod=visible)


@functools.cache
def _flex_kernel(*, compiled: bool) -> Callable[..., Tensor]:
    return torch.compile(flex_attention, dynamic=False) if compiled else flex_attention


def cached_attention(blocks: Blocks, pattern: AttentionPattern) -> Attend:
    """Attend to one document's KV cache, a group of neighbouring blocks at a time. The anchors must be ascending.

    SDPA never holds the scores and is not compiled for a shape. A group reads only the context that its slots see.
    """
    anchors = blocks.anchors.tolist()
    group_slots = _GPU_GROUP_SLOTS if blocks.anchors.is_cuda else _CPU_GROUP_SLOTS
    group_size = max(1, group_slots // blocks.size)
    first = blocks.first_context(pattern.window)
    sees_slot = blocks.sees_slot(pattern)

    def first_seen_from(position: int) -> int:
        return 0 if pattern.window is None else max(0, position - pattern.window + 1)

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        results = []
        for start in range(0, len(anchors), group_size):
            own = slice(start, start + group_size)
            first_anchor, last_anchor = anchors[start], anchors[own][-1]
            seen = slice(first_seen_from(first_anchor), last_anchor)
            common = slice(min(first_seen_from(last_anchor + blocks.size - 1), first_anchor), first_anchor)

            # The mask is made again in each layer, because those of all groups together would be large. It has a row
            # for each slot, and a column for each token that is seen and for each slot. All slots see the `common`
            # tokens. Comparing those too would take longer, in a long context, than a small drafter's attention.
            same_block = torch.eye(len(anchors[own]), dtype=torch.bool, device=first.device)
            sees_block = same_block[:, None, :, None] & sees_slot[:, None, :]  # [blocks, slots, blocks, slots]
            parts = [
                _context_mask(slice(seen.start, common.start), first[own], blocks.anchors[own])[:, 0],
                query.new_zeros(common.stop - common.start).expand(*first[own].shape, -1),
                _context_mask(slice(common.stop, seen.stop), first[own], blocks.anchors[own])[:, 0],
                torch.where(sees_block.flatten(2), 0.0, -torch.inf),
            ]
            mask = torch.cat([part.to(query.dtype) for part in parts], 2).flatten(0, 1)

            # CUDA's kernel for masks has no `enable_gqa`. So the kv heads are the batch, each repeated without a copy.
            queries = query[own].flatten(0, 1).unflatten(1, (key.shape[2], -1)).permute(1, 2, 0, 3)
            repeated = (-1, queries.shape[1], -1, -1)
            keys = torch.cat([context_key[seen], key[own].flatten(0, 1)]).transpose(0, 1)[:, None]
            values = torch.cat([context_value[seen], value[own].flatten(0, 1)]).transpose(0, 1)[:, None]
            with sdpa_kernel(_KERNELS):
                result = F.scaled_dot_product_attention(queries, keys.expand(repeated), values.expand(repeated), mask)
            results.append(result.permute(2, 0, 1, 3).flatten(1, 2))
        return torch.cat(results).view(query.shape)

    return attend
