"""Gated DeltaNet layers: choosing the kernel that runs them, and running Qwen3.5's over a packed row.

A layer carries one token to later ones in two ways: a short convolution, and the delta rule's recurrent state.
Both must start afresh at each document, or go on from a piece's parent (see `lineage`). transformers' own layer can do
the first only with two compiled packages, and in some releases it ignores the boundaries without a word.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dflash_extract.target import lineage
from dflash_extract.target.delta_check import require_plain_recurrence, require_triton_for
from dflash_shared.errors import reason

_FLA_RULES = "fla.ops.gated_delta_rule"  # fla is the flash-linear-attention package
_FLA_DEVICES = ("cuda",)
_PACKED_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


@dataclass(frozen=True)
class DeltaKernel:
    """What runs the delta rule: flash-linear-attention, or else a slow loop in torch."""

    name: str  # for the manifest
    warning: str | None = None  # why it is the slow loop

    @property
    def is_fla(self) -> bool:
        return self.warning is None


def delta_kernel(model: nn.Module, device: torch.device) -> DeltaKernel | None:
    """Find and check the kernel for the model's Gated DeltaNet layers, or return None if it has none.

    transformers' own layers choose theirs by the same test, but do not tell the user.
    """
    layers = [module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet")]
    if not layers:
        return None
    slow = "the target's Gated DeltaNet layers run as a slow Python loop, because flash-linear-attention"
    if device.type not in _FLA_DEVICES:
        return DeltaKernel("torch", f"{slow} needs an NVIDIA or AMD GPU")
    try:
        import_module(_FLA_RULES)
    except Exception as error:  # a Triton that does not fit raises all kinds
        cure = "install it with `pip install 'dflash-offline[fla]'`"
        return DeltaKernel("torch", f"warning: {slow} cannot be imported ({reason(error)}); {cure}")
    require_triton_for(device)
    require_plain_recurrence(_run_in_fla, layers[0], device, next(layers[0].parameters()).dtype)
    return DeltaKernel(f"flash-linear-attention {import_module('fla').__version__}")


def take_packed_rows(model: nn.Module, use_fla: bool) -> None:
    """Replace the forward pass of each Gated DeltaNet layer by one that takes the documents' boundaries."""
    layers: list[Any] = [module for module in model.modules() if type(module).__name__ in _PACKED_CLASSES]
    for layer in layers:
        layer.use_fla = use_fla
        layer.forward = MethodType(_packed_forward, layer)


def _packed_forward(
    layer: Any,
    hidden_states: Tensor,
    *,
    document_positions: Tensor,
    document_numbers: Tensor,
    host_bounds: Tensor,
    device_bounds: Tensor,
    **_: Any,
) -> Tensor:
    """hidden_states: [1, length, width]. The named arguments come from `PackedInputs.model_inputs`."""
    sizes = [layer.key_dim, layer.key_dim, layer.value_dim]
    projected = layer.in_proj_qkv(hidden_states)
    filters = layer.conv1d.weight[:, 0]
    from_parents = terms_from_parents(projected, filters, host_bounds)

    def convolved(part: int, head_size: int) -> Tensor:
        """They are convolved apart so that each comes out contiguous, as the delta rule's kernel wants it."""
        inputs = projected.split(sizes, dim=-1)[part]
        terms = from_parents.split(sizes, dim=-1)[part]
        inherited = terms[document_numbers, document_positions.clamp(max=terms.shape[1] - 1)]
        total = _convolved(inputs, filters.split(sizes)[part], document_positions) + inherited
        return F.silu(total).to(inputs.dtype).unflatten(-1, (-1, head_size))  # [1, length, heads, size]

    query = convolved(0, layer.head_k_dim)
    key = convolved(1, layer.head_k_dim)
    value = convolved(2, layer.head_v_dim)

    step = F.softplus(layer.in_proj_a(hidden_states).float() + layer.dt_bias)
    log_decay = -step * layer.A_log.float().exp()
    write_strength = layer.in_proj_b(hidden_states).sigmoid()
    query = _unit_length(query)
    key = _unit_length(key)
    mixed = delta_rule(query, key, value, log_decay, write_strength, host_bounds, device_bounds, layer.use_fla)

    gate = layer.in_proj_z(hidden_states).view_as(mixed)
    return layer.out_proj(layer.norm(mixed, gate).flatten(2))


def _convolved(inputs: Tensor, filters: Tensor, positions: Tensor) -> Tensor:
    """Convolve each channel causally, stopping at the start of a token's document or piece.

    inputs: [1, length, channels]. filters: [channels, taps], the last tap for the token itself.
    """
    length = inputs.shape[1]
    taps = filters.shape[1]
    filters = filters.T.float()
    padded = F.pad(inputs, (0, 0, taps - 1, 0))
    total = inputs * filters[-1]
    for back in range(1, taps):
        tap = taps - 1 - back
        is_same_document = positions[..., None] >= back
        earlier = torch.where(is_same_document, padded[:, tap : tap + length], 0)
        total = total.addcmul(earlier, filters[tap])
    return total


@torch.library.custom_op("dflash::terms_from_parents", mutates_args=())
def terms_from_parents(inputs: Tensor, filters: Tensor, bounds: Tensor) -> Tensor:
    """Return what the tokens before each piece add to its convolution: `[len(bounds), taps, channels]`.

    The second index is a position within the piece. At the last one, and at all later ones, they add nothing.
    """
    terms = _empty_terms(inputs, filters, bounds).zero_()
    batch = lineage.current.get()
    if batch:
        reach = filters.shape[1] - 1
        recalled = batch.recall(inputs[0], reach)
        places = pad_sequence(list(recalled.before), batch_first=True, padding_side="left")
        places = F.pad(places, (reach - places.shape[1], 0))
        earlier = recalled.values[places].float()  # [pieces, reach, channels]
        for position in range(reach):
            terms[: len(earlier), position] = (earlier[:, position:] * filters.T[: reach - position]).sum(1)
    return terms


@terms_from_parents.register_fake
def _empty_terms(inputs: Tensor, filters: Tensor, bounds: Tensor) -> Tensor:
    channels, taps = filters.shape
    return inputs.new_empty(bounds.shape[0], taps, channels, dtype=torch.float32)


def _unit_length(heads: Tensor) -> Tensor:
    """Scale each head to length 1. The kernel could do it, but here the compiler fuses it with the convolution."""
    squares = heads.float().square().sum(-1, keepdim=True)
    return (heads * torch.rsqrt(squares + 1e-6)).to(heads.dtype)


# As a custom operator it is opaque to `torch.compile`, which calls it and does not trace it.
@torch.library.custom_op("dflash::delta_rule", mutates_args=())
def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    write_strength: Tensor,
    host_bounds: Tensor,
    device_bounds: Tensor,
    use_fla: bool,
) -> Tensor:
    """Apply the gated delta rule within each document. query, key, value: [1, length, heads, size]."""
    inputs = (query, key, value, log_decay, write_strength)
    run = _run_in_fla if use_fla else _run_in_torch
    batch = lineage.current.get()
    if batch is None:
        output, _ = run(inputs, host_bounds, device_bounds, None, None)
        return output.contiguous()

    output = _empty_output(query, key, value).zero_()  # the padding is in no wave
    fresh = value.new_zeros(value.shape[2], key.shape[3], value.shape[3], dtype=torch.float32)
    with batch.final_states() as states:
        for wave in batch.waves(value.device):
            initial = torch.stack([states[piece.parent] if piece.parent else fresh for piece in wave.pieces])
            own_inputs = [each[:, wave.places] for each in inputs]
            output[:, wave.places], finals = run(own_inputs, wave.host_bounds, wave.device_bounds, wave.chunks, initial)
            states.update(zip(wave.pieces, finals, strict=True))
    return output


@delta_rule.register_fake
def _empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(value.shape)


def _run_in_fla(
    inputs: Sequence[Tensor], host_bounds: Tensor, device_bounds: Tensor, chunks: Tensor | None, initial: Tensor | None
) -> tuple[Tensor, Any]:
    """initial: [pieces, heads, key size, value size]. If it is given, the final states are returned too."""
    query, key, value, log_decay, write_strength = inputs
    return import_module(_FLA_RULES).chunk_gated_delta_rule(
        query,
        key,
        value,
        g=log_decay,
        beta=write_strength,
        initial_state=initial,
        output_final_state=initial is not None,
        chunk_indices=chunks,
        cu_seqlens=device_bounds,
        cu_seqlens_cpu=host_bounds.cpu(),
    )


def _run_in_torch(
    inputs: Sequence[Tensor],
    host_bounds: Tensor,
    _device_bounds: Tensor,
    _chunks: Tensor | None,
    initial: Tensor | None,
) -> tuple[Tensor, Any]:
    """transformers' version needs a query head and a key head for each value head, and takes one piece at a time."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    query, key, value, log_decay, write_strength = inputs
    repeats = value.shape[2] // key.shape[2]
    query = query.repeat_interleave(repeats, dim=2)
    key = key.repeat_interleave(repeats, dim=2)
    output = _empty_output(query, key, value)
    finals = []
    for number, (start, end) in enumerate(pairwise(host_bounds.tolist())):
        span = slice(start, end)
        output[:, span], final = torch_chunk_gated_delta_rule(
            query[:, span],
            key[:, span],
            value[:, span],
            g=log_decay[:, span],
            beta=write_strength[:, span],
            initial_state=None if initial is None else initial[number, None],
            output_final_state=True,
        )
        finals += final.unbind()
    return output, finals
