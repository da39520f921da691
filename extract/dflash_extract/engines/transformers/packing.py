"""Sequence packing: a batch's documents run end to end in one sequence, so that batches are full and alike in shape.

Most of a layer treats each token alone, and does not mind where documents meet. Attention and Gated DeltaNet mix
tokens, so here they are replaced by versions that take the boundaries. A family that mixes tokens in any other
way would leak between documents, so only those that are listed are packed.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_extract.engines import prefix_cache
from dflash_extract.engines.transformers import delta_net

PACKED_FAMILIES = {
    "gemma3_text", "gemma4_text", "granite", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text",
    "qwen3_5_moe_text", "qwen3_vl_text", "qwen3_vl_moe_text",
}  # fmt: skip
# Those whose image tokens are causal too. Gemma's see all of their image, which packed attention would not let them.
PACKED_WITH_IMAGES = {"idefics3", "llava", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"}
_ATTENTION_NAME = "dflash_packed"
# cuDNN's attention is left out, because it builds a new plan for every length that it meets.
_ANY_LENGTH_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FLASH_MAX_HEAD_SIZE = 256
_MASKED_QUERIES = 512  # at once, so that a mask grows no faster than the document


def pack(
    documents: Sequence[Tensor], multiple: int, first_positions: Sequence[int], device: torch.device
) -> dict[str, Tensor]:
    """Return the model's keyword arguments for one sequence of these documents, padded to a multiple of `multiple`.

    transformers hands the arguments that it does not know down to every layer.
    first_positions: where each begins in its document, if they are chunks.
    """
    tokens = [document.long() for document in documents]
    positions = [torch.arange(len(document)) for document in documents]
    if padding := -sum(map(len, documents)) % multiple:  # it counts as one more document
        tokens.append(torch.zeros(padding, dtype=torch.long))
        positions.append(torch.zeros(padding, dtype=torch.long))
    lengths = list(map(len, tokens))
    numbers = np.arange(len(lengths)).repeat(lengths)
    starts = np.pad(np.array(first_positions, np.int64), (0, len(lengths) - len(first_positions)))
    per_token = {
        "input_ids": torch.cat(tokens),
        "position_ids": torch.cat(positions) + torch.from_numpy(starts[numbers]),
        "document_positions": torch.cat(positions),  # within each token's document or chunk
        "document_numbers": torch.from_numpy(numbers),
    }
    inputs = {name: values[None].to(device, non_blocking=True) for name, values in per_token.items()}
    inputs["host_bounds"], inputs["device_bounds"] = prefix_cache.sequence_bounds(lengths, device)
    return inputs


def enable_packing(model: Any, use_fla: bool) -> bool:
    """Replace the layers that mix tokens, and say whether that was possible. The model then takes what `pack` returns.

    It must be one of the listed families, in transformers' own code and with its default attention.
    """
    config = model.config.get_text_config(decoder=True)
    is_transformers_own = type(model).__module__.startswith("transformers.")
    if not is_transformers_own or config.model_type not in PACKED_FAMILIES or config._attn_implementation != "sdpa":
        return False
    transformers.AttentionInterface.register(_ATTENTION_NAME, _attention)
    config._attn_implementation = _ATTENTION_NAME
    delta_net.enable_packing(model, use_fla)
    return True


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,  # transformers makes none for an attention that it does not know
    *,
    host_bounds: Tensor,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Adapt `attend_within_documents` to transformers' attention interface, which also returns the weights."""
    return attend_within_documents(query, key, value, host_bounds, scaling, sliding_window), None


# As a custom operator it is opaque to `torch.compile`, which would otherwise compile the loop anew for every batch.
@torch.library.custom_op("dflash::attend_within_documents", mutates_args=())
def attend_within_documents(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float, window: int | None
) -> Tensor:
    """query, key, value: [1, heads, length, size]. Returns `[1, length, heads, size]`."""
    output = _empty_output(query, key, value, bounds, scale, window)
    keys = _with_past(key, bounds, window)
    values = _with_past(value, bounds, window)
    with sdpa_kernel(_ANY_LENGTH_KERNELS):
        for (start, end), own_keys, own_values in zip(pairwise(bounds.tolist()), keys, values, strict=True):
            attended = _attend(query[:, :, start:end], own_keys, own_values, scale=scale, window=window)
            output[:, start:end] = attended.transpose(1, 2)
    return output


@attend_within_documents.register_fake
def _empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    heads, length = query.shape[1:3]
    return query.new_empty(1, length, heads, value.shape[-1])


def _with_past(heads: Tensor, bounds: Tensor, window: int | None) -> Iterator[Tensor]:
    """Cut keys or values `[1, heads, length, size]` at the bounds, and put before each chunk those that it sees."""
    before: Sequence[Tensor] = ()
    if cache := prefix_cache.current.get():
        past, before = cache.update(heads[0].transpose(0, 1), window and window - 1)
    for number, (start, end) in enumerate(pairwise(bounds.tolist())):
        own = heads[:, :, start:end]
        if number < len(before):  # the last may be padding
            own = torch.cat([past[before[number]].transpose(0, 1)[None], own], dim=2)
        yield own


def _attend(query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None) -> Tensor:
    """Compute one chunk's causal attention. The keys may begin before the queries, and end with them."""
    queries = query.shape[2]
    earlier = key.shape[2] - queries
    needs_mask = earlier > queries or (window is not None and key.shape[2] > window)
    suits_flash_attention = query.dtype != torch.float32 and query.shape[-1] <= _FLASH_MAX_HEAD_SIZE
    if needs_mask or not suits_flash_attention:  # the next best kernel needs a key head for each query head
        repeats = query.shape[1] // key.shape[1]
        key = key.repeat_interleave(repeats, dim=1)
        value = value.repeat_interleave(repeats, dim=1)
    if not needs_mask:
        if earlier:  # a few idle queries cost less than a mask
            query = F.pad(query, (0, 0, earlier, 0))
        attended = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=suits_flash_attention
        )
        return attended[:, :, earlier:]

    outputs = []
    end = earlier
    for block in query.split(_MASKED_QUERIES, dim=2):
        begin = end  # the index of the block's first query among the keys
        end += block.shape[2]
        first_seen = 0 if window is None else max(0, begin - window + 1)
        visible = torch.ones(end - begin, end - first_seen, dtype=torch.bool, device=query.device)
        visible.tril_(begin - first_seen)
        if window is not None:
            visible.triu_(begin - first_seen - window + 1)
        seen = slice(first_seen, end)
        outputs.append(F.scaled_dot_product_attention(block, key[:, :, seen], value[:, :, seen], visible, scale=scale))
    return torch.cat(outputs, dim=2)
