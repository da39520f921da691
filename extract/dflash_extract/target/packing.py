"""Running a batch's documents end to end in one row, so that batches are full and alike in shape.

Most of a layer treats each token alone, and does not mind where documents meet. Attention and Gated DeltaNet mix
tokens, so here they are replaced by versions that take the boundaries. A family that mixes tokens in any other
way would leak between documents, so only those that are listed are packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_extract.target import delta_net

_FAMILIES = {
    "gemma3_text", "gemma4_text", "granite", "llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text",
    "qwen3_5_moe_text",
}  # fmt: skip
_ATTENTION_NAME = "dflash_packed"
# Not cuDNN's, which builds a new plan for every length that it meets.
_ANY_LENGTH_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class PackedInputs:
    tokens: Tensor  # [1, length]
    positions: Tensor  # [1, length], within each token's document
    bounds: Tensor  # [documents + 1], where each begins and the last ends; padding counts as one more

    def model_inputs(self, device: torch.device) -> dict[str, Tensor]:
        """transformers hands the names that it does not know down to every layer."""
        positions = self.positions.to(device, non_blocking=True)
        # flash-linear-attention waits for the device to index the bounds. It keeps the result for the later
        # layers, but not that of inference tensors.
        with torch.inference_mode(False):
            host_bounds = self.bounds.clone()  # reading these does not wait for the device
            device_bounds = self.bounds.to(device, non_blocking=True, copy=True)
        return {
            "input_ids": self.tokens.to(device, non_blocking=True),
            "position_ids": positions,
            "document_positions": positions.clone(),
            "host_bounds": host_bounds,
            "device_bounds": device_bounds,
        }


def pack(documents: Sequence[Tensor], multiple: int = 1) -> PackedInputs:
    """documents: each `[tokens]`. The row is padded to a multiple of `multiple`."""
    tokens = [each.long() for each in documents]
    positions = [torch.arange(len(each)) for each in documents]
    if padding := -sum(map(len, documents)) % multiple:
        tokens.append(torch.zeros(padding, dtype=torch.long))
        positions.append(torch.zeros(padding, dtype=torch.long))
    bounds = torch.tensor([0, *map(len, tokens)]).cumsum(0)
    return PackedInputs(torch.cat(tokens)[None], torch.cat(positions)[None], bounds)


def can_pack(model: Any) -> bool:
    config = model.config.get_text_config(decoder=True)
    is_transformers_own = type(model).__module__.startswith("transformers.")
    return is_transformers_own and config.model_type in _FAMILIES and config._attn_implementation == "sdpa"


def take_packed_rows(model: Any, use_fla: bool) -> None:
    """From now on, `model` must be called with `PackedRow.model_inputs`."""
    transformers.AttentionInterface.register(_ATTENTION_NAME, _attention)
    model.config.get_text_config(decoder=True)._attn_implementation = _ATTENTION_NAME
    delta_net.take_packed_rows(model, use_fla)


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
    return attend_within_documents(query, key, value, host_bounds, scaling, sliding_window), None


# An operator, so that `torch.compile` calls it as it is and does not compile the loop for every batch.
@torch.library.custom_op("dflash::attend_within_documents", mutates_args=())
def attend_within_documents(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float, window: int | None
) -> Tensor:
    """query, key, value: [1, heads, length, size]. Returns `[1, length, heads, size]`."""
    output = _empty_output(query, key, value, bounds, scale, window)
    with sdpa_kernel(_ANY_LENGTH_KERNELS):
        for start, end in pairwise(bounds.tolist()):
            own = (each[:, :, start:end] for each in (query, key, value))
            output[:, start:end] = _attend(*own, scale=scale, window=window).transpose(1, 2)
    return output


@attend_within_documents.register_fake
def _empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    heads, length = query.shape[1:3]
    return query.new_empty(1, length, heads, value.shape[-1])


def _attend(query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None) -> Tensor:
    """One document's causal attention."""
    length, visible = query.shape[2], None
    if window is not None and length > window:
        visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril_().triu_(1 - window)
    if visible is None and query.dtype != torch.float32 and query.shape[-1] <= 256:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    # FlashAttention cannot do the rest, and the next best kernel needs a key head for each query head.
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    return F.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None, scale=scale)
