"""Two ways to compute the same attention: FlexAttention for a GPU, and plain products for any device.

Each takes the blocks and a layer's span, and returns a function of
    query: [blocks, slots, heads, head size]
    key, value: [blocks, slots, kv heads, head size]
    context_key, context_value: [tokens, kv heads, head size]
whose result has the query's shape.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dflash_train.data.blocks import AttentionPattern, Blocks

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
Attention = Callable[[Blocks, AttentionPattern], Attend]

_TILE = 128  # FlexAttention skips work in tiles of this size


def plain_attention(blocks: Blocks, pattern: AttentionPattern) -> Attend:
    """A document at a time, so that a block costs its own context and not the row."""
    sees_slot = blocks.sees_slot(pattern)
    first = blocks.first_context(pattern.window)
    hidden_tokens = [_outside(tokens, first[own], blocks.anchors[own]) for tokens, own in blocks.documents]
    lengths = [tokens.stop - tokens.start for tokens, _ in blocks.documents]
    counts = [own.stop - own.start for _, own in blocks.documents]

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        # h kv heads, n blocks, g query heads for each kv head, q and k slots, t tokens, d head size
        scaled = query.unflatten(2, (key.shape[2], -1)) * query.shape[-1] ** -0.5
        grouped = scaled.permute(2, 0, 3, 1, 4).contiguous()
        to_block = torch.einsum("hngqd,nkhd->hngqk", grouped, key).masked_fill(~sees_slot, -torch.inf)

        by_document = zip(
            _split(grouped, counts, dim=1),
            _split(to_block, counts, dim=1),
            _split(context_key.permute(1, 2, 0), lengths, dim=2),
            _split(context_value.transpose(0, 1), lengths, dim=1),
            hidden_tokens,
            strict=True,
        )
        from_context, on_block = zip(*(_attend_to_context(*each) for each in by_document), strict=True)
        padding = (0, 0, 0, 0, 0, 0, 0, len(query) - sum(counts))  # blocks that belong to no document
        from_block = torch.einsum("hngqk,nkhd->hngqd", F.pad(torch.cat(on_block, 1), padding), value)
        result = F.pad(torch.cat(from_context, 1), padding) + from_block
        return result.permute(1, 3, 0, 2, 4).flatten(2, 3)

    return attend


def _outside(tokens: slice, first: Tensor, anchors: Tensor) -> Tensor:
    """`[blocks, 1, slots, tokens]`: -inf for those of a document's tokens that a slot does not see, and else 0."""
    index = torch.arange(tokens.start, tokens.stop, device=first.device)
    sees = (index >= first[:, None, :, None]) & (index < anchors[:, None, None, None])
    return torch.where(sees, 0.0, -torch.inf).bfloat16()  # which leaves a sum in the scores' own type


def _split(whole: Tensor, sizes: list[int], dim: int) -> tuple[Tensor, ...]:
    """Without the padding that may follow the last part."""
    return whole.split([*sizes, whole.shape[dim] - sum(sizes)], dim)[:-1]


def _attend_to_context(
    query: Tensor, to_block: Tensor, key: Tensor, value: Tensor, hidden_tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """For one document: what its context adds to the result, and the weights that are left for the block's slots.

    query: [h, n, g, q, d]. to_block: the scores [h, n, g, q, k]. key: [h, d, t]. value: [h, t, d].
    """
    to_context = query.flatten(1, 3).bmm(key).unflatten(1, query.shape[1:4]) + hidden_tokens
    weights = torch.cat([to_context, to_block], -1).softmax(-1, dtype=torch.float32).to(value.dtype)
    on_context, on_block = weights.split([to_context.shape[-1], to_block.shape[-1]], -1)
    return on_context.flatten(1, 3).bmm(value).view(query.shape), on_block


def padded_flex_attention(blocks: Blocks, pattern: AttentionPattern, *, token_budget: int, max_anchors: int) -> Attend:
    """Pads every row to the same shape, so that the kernel compiles once."""
    count, size = len(blocks.anchors), blocks.size
    tokens, queries = (-(-length // _TILE) * _TILE for length in (token_budget, max_anchors * size))
    device = blocks.tokens.device
    # A query sees two runs of keys: part of the context, and part of its own block, which lies after it.
    sees_slot = blocks.sees_slot(pattern).int()
    own_first = tokens + size * torch.arange(count, device=device)[:, None] + sees_slot.argmax(1)
    bounds = (
        blocks.first_context(pattern.window),
        blocks.anchors[:, None].expand(-1, size),
        own_first,
        own_first + sees_slot.sum(1),
    )
    first, stop, block_first, block_stop = (F.pad(each.flatten(), (0, queries - count * size)).int() for each in bounds)

    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return ((k >= first[q]) & (k < stop[q])) | ((k >= block_first[q]) & (k < block_stop[q]))

    tiles = _tile_lists([(first, stop), (block_first, block_stop)], tokens + queries)
    mask = BlockMask.from_kv_blocks(*tiles, BLOCK_SIZE=_TILE, mask_mod=visible)
    kernel = _flex_kernel(compiled=device.type == "cuda")

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        own_queries = _padded(query.flatten(0, 1), queries)
        keys = torch.cat([_padded(context_key, tokens), _padded(key.flatten(0, 1), queries)])
        values = torch.cat([_padded(context_value, tokens), _padded(value.flatten(0, 1), queries)])
        heads_first = [each[None].transpose(1, 2) for each in (own_queries, keys, values)]
        result = kernel(*heads_first, block_mask=mask, enable_gqa=True).squeeze(0).transpose(0, 1)
        if count * size < queries:  # even a slice of the whole would cost the backward pass a copy
            result = result[: count * size]
        return result.unflatten(0, (count, size))

    return attend


def _padded(rows: Tensor, length: int) -> Tensor:
    return F.pad(rows, (0, 0, 0, 0, 0, length - len(rows))) if len(rows) < length else rows


def _tile_lists(runs: list[tuple[Tensor, Tensor]], keys: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each tile of queries, the count and the list of the key tiles that it sees in part, and then whole.

    runs: each query's first key and the key after its last. They give the tiles without a mask of queries by keys.
    """
    tile_first = torch.arange(0, keys, _TILE, device=runs[0][0].device)
    tile_stop = tile_first + _TILE
    first, stop = (torch.stack(each).view(len(runs), -1, _TILE, 1) for each in zip(*runs, strict=True))
    sees_some = (first.maximum(tile_first) < stop.minimum(tile_stop)).any(0).any(1)
    sees_all = ((first <= tile_first) & (stop >= tile_stop)).any(0).all(1)
    return *_listed(sees_some & ~sees_all), *_listed(sees_all)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """chosen: [query tiles, key tiles]. How many each row has, and their columns, which come before the others."""
    flags = chosen[None, None].int()
    return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()


@functools.cache
def _flex_kernel(*, compiled: bool) -> Callable[..., Tensor]:
    return torch.compile(flex_attention, dynamic=False) if compiled else flex_attention
