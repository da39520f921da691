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
# cuDNN's attention is left out, because it builds a new plan for every length that it meets.
_ANY_LENGTH_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FLASH_MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class PackedInputs:
    """A batch's documents as one row, on the host."""

    tokens: Tensor  # [1, length]
    positions: Tensor  # [1, length], within each token's document
    bounds: Tensor  # [documents + 1], where each begins and the last ends; padding counts as one more

    def model_inputs(self, device: torch.device) -> dict[str, Tensor]:
        """The model's keyword arguments. transformers hands those that it does not know down to every layer."""
        positions = self.positions.to(device, non_blocking=True)
        # flash-linear-attention waits for the device when it indexes the bounds. It caches that index for the later
        # layers, but not if the bounds are inference tensors.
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
    """Join documents, each `[tokens]`, into a row that is padded to a multiple of `multiple` tokens."""
    tokens = [document.long() for document in documents]
    positions = [torch.arange(len(document)) for document in documents]
    padding = -sum(map(len, documents)) % multiple
    if padding:
        tokens.append(torch.zeros(padding, dtype=torch.long))
        positions.append(torch.zeros(padding, dtype=torch.long))
    bounds = torch.tensor([0, *map(len, tokens)]).cumsum(0)
    return PackedInputs(torch.cat(tokens)[None], torch.cat(positions)[None], bounds)


def can_pack(model: Any) -> bool:
    """Whether the model is one of the listed families, in transformers' own code and with its default attention."""
    config = model.config.get_text_config(decoder=True)
    is_transformers_own = type(model).__module__.startswith("transformers.")
    return is_transformers_own and config.model_type in _FAMILIES and config._attn_implementation == "sdpa"


def take_packed_rows(model: Any, use_fla: bool) -> None:
    """Replace the layers that mix tokens. Afterwards the model must be called with `PackedInputs.model_inputs`."""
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
    """Adapt `attend_within_documents` to transformers' attention interface, which also returns the weights."""
    return attend_within_documents(query, key, value, host_bounds, scaling, sliding_window), None


# As a custom operator it is opaque to `torch.compile`, which would otherwise compile the loop anew for every batch.
@torch.library.custom_op("dflash::attend_within_documents", mutates_args=())
def attend_within_documents(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float, window: int | None
) -> Tensor:
    """query, key, value: [1, heads, length, size]. Returns `[1, length, heads, size]`."""
    output = _empty_output(query, key, value, bounds, scale, window)
    with sdpa_kernel(_ANY_LENGTH_KERNELS):
        for start, end in pairwise(bounds.tolist()):
            span = slice(start, end)
            attended = _attend(query[:, :, span], key[:, :, span], value[:, :, span], scale=scale, window=window)
            output[:, span] = attended.transpose(1, 2)
    return output


@attend_within_documents.register_fake
def _empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    heads, length = query.shape[1:3]
    return query.new_empty(1, length, heads, value.shape[-1])


def _attend(query: Tensor, key: Tensor, value: Tensor, *, scale: float, window: int | None) -> Tensor:
    """Compute one document's causal attention. Only a document longer than the sliding window needs a mask."""
    length = query.shape[2]
    visible = None
    if window is not None and length > window:
        visible = torch.ones(length, length, dtype=torch.bool, device=query.device).tril_().triu_(1 - window)
    suits_flash_attention = visible is None and query.dtype != torch.float32 and query.shape[-1] <= _FLASH_MAX_HEAD_SIZE
    if suits_flash_attention:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    # The next best kernel needs a key head for each query head.
    repeats = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(repeats, dim=1)
    value = value.repeat_interleave(repeats, dim=1)
    return F.scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None, scale=scale)
