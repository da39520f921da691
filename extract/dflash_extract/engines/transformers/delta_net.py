"""Gated DeltaNet layers: choosing and checking their kernel, and running Qwen3.5's over a packed sequence.

A layer carries one token to later ones in two ways: a short convolution, and the delta rule's recurrent state.
Both must start afresh at each document, or continue from a chunk's parent (see `prefix_cache`). transformers' own layer
can do the first only with two compiled packages, and in some releases it silently ignores the boundaries.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import pairwise
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dflash_extract.engines import prefix_cache
from dflash_shared.errors import DFlashError, reason

_FLA_RULES = "fla.ops.gated_delta_rule"  # fla is the flash-linear-attention package
_FLA_DEVICES = ("cuda",)
_PACKED_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
_BLACKWELL = (10, 12)  # major compute capabilities
_BLACKWELL_TRITON = "3.7.1"  # with an older one, flash-linear-attention's kernels can read outside their memory
_PROBE_BOUNDS = (0, 200, 270, 275)  # three sequences, which end inside their fourth, second and first block of 64


class DeltaKernel(NamedTuple):
    """What runs the delta rule: flash-linear-attention, or else a slow loop in torch."""

    name: str  # for the manifest
    warning: str | None = None  # why it is the slow loop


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
        fix = "install it with `pip install 'dflash-offline[fla]'`"
        return DeltaKernel("torch", f"warning: {slow} cannot be imported ({reason(error)}); {fix}")
    require_triton_for(device)
    require_plain_recurrence(_run_in_fla, layers[0], device, next(layers[0].parameters()).dtype)
    return DeltaKernel(f"flash-linear-attention {import_module('fla').__version__}")


def enable_packing(model: nn.Module, use_fla: bool) -> None:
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
    """hidden_states: [1, length, hidden]. The named arguments come from `packing.pack`."""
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
    """Convolve each channel causally, stopping at the start of a token's document or chunk.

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
    """Return what the tokens before each chunk add to its convolution: `[len(bounds), taps, channels]`.

    The second index is a position within the chunk. At the last one, and at all later ones, they add nothing.
    """
    terms = _empty_terms(inputs, filters, bounds).zero_()
    if cache := prefix_cache.current.get():
        window = filters.shape[1] - 1
        past, before = cache.update(inputs[0], window)
        indices = pad_sequence(list(before), batch_first=True, padding_side="left")
        indices = F.pad(indices, (window - indices.shape[1], 0))
        earlier = past[indices].float()  # [chunks, window, channels]
        for position in range(window):
            terms[: len(earlier), position] = (earlier[:, position:] * filters.T[: window - position]).sum(1)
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
    cache = prefix_cache.current.get()
    if cache is None:
        output, _ = run(inputs, (host_bounds, device_bounds), None, None)
        return output.contiguous()

    output = _empty_output(query, key, value).zero_()  # the padding is in no level
    fresh = value.new_zeros(value.shape[2], key.shape[3], value.shape[3], dtype=torch.float32)
    with cache.recurrent_states() as states:
        for level in cache.levels(value.device):
            initial = torch.stack([states[chunk.parent] if chunk.parent else fresh for chunk in level.chunks])
            own_inputs = [each[:, level.tokens] for each in inputs]
            output[:, level.tokens], finals = run(own_inputs, level.bounds, level.blocks, initial)
            states.update(zip(level.chunks, finals, strict=True))
    return output


@delta_rule.register_fake
def _empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(value.shape)


def _run_in_fla(
    inputs: Sequence[Tensor], bounds: tuple[Tensor, Tensor], blocks: Tensor | None, initial: Tensor | None
) -> tuple[Tensor, Any]:
    """initial: [chunks, heads, key size, value size]. If it is given, the final states are returned too."""
    query, key, value, log_decay, write_strength = inputs
    host_bounds, device_bounds = bounds
    return import_module(_FLA_RULES).chunk_gated_delta_rule(
        query,
        key,
        value,
        g=log_decay,
        beta=write_strength,
        initial_state=initial,
        output_final_state=initial is not None,
        chunk_indices=blocks,
        cu_seqlens=device_bounds,
        cu_seqlens_cpu=host_bounds.cpu(),
    )


def _run_in_torch(
    inputs: Sequence[Tensor], bounds: tuple[Tensor, Tensor], _blocks: Tensor | None, initial: Tensor | None
) -> tuple[Tensor, Any]:
    """transformers' version needs a query head and a key head for each value head, and takes one chunk at a time."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    query, key, value, *gates = inputs
    repeats = value.shape[2] // key.shape[2]
    inputs = (query.repeat_interleave(repeats, dim=2), key.repeat_interleave(repeats, dim=2), value, *gates)
    output = _empty_output(query, key, value)
    finals = []
    for number, (start, end) in enumerate(pairwise(bounds[0].tolist())):
        chunk = [each[:, start:end] for each in inputs]
        state = None if initial is None else initial[number, None]
        output[:, start:end], final = torch_chunk_gated_delta_rule(*chunk, initial_state=state, output_final_state=True)
        finals += final.unbind()
    return output, finals


def require_triton_for(device: torch.device) -> None:
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device)[0] not in _BLACKWELL:
        return
    found = import_module("triton").__version__  # its distribution has several names
    if Version(found) < Version(_BLACKWELL_TRITON):
        raise DFlashError(
            f"on Blackwell GPUs flash-linear-attention needs Triton {_BLACKWELL_TRITON}, and this is {found}; "
            "upgrade torch, which brings its own Triton"
        )


@torch.inference_mode()
def require_plain_recurrence(
    kernel: Callable[..., tuple[Tensor, Tensor]], layer: nn.Module, device: torch.device, dtype: torch.dtype
) -> None:
    """Compare a kernel with the recurrence on the device. It runs at this layer's sizes, so it is autotuned only once.

    A miscompiled kernel gives plausible states. Comparing packed with padded batches would not show it, as both use it.
    """
    value_heads = getattr(layer, "num_v_heads", 4)
    key_shape = (1, _PROBE_BOUNDS[-1], getattr(layer, "num_k_heads", value_heads), getattr(layer, "head_k_dim", 128))
    value_shape = (1, _PROBE_BOUNDS[-1], value_heads, getattr(layer, "head_v_dim", 128))
    state_shape = (len(_PROBE_BOUNDS) - 1, value_heads, key_shape[3], value_shape[3])
    generator = torch.Generator().manual_seed(0)

    query, key = F.normalize(torch.randn(2, *key_shape, generator=generator), dim=-1).to(dtype)
    value = torch.randn(value_shape, generator=generator).to(dtype)
    log_decay = torch.rand(value_shape[:3], generator=generator) / -50  # slow, so that a state outlasts a block
    write_strength = torch.rand(value_shape[:3], generator=generator).to(dtype)
    inputs = [each.to(device) for each in (query, key, value, log_decay, write_strength)]
    initial = torch.randn(state_shape, generator=generator).to(device)
    bounds = (torch.tensor(_PROBE_BOUNDS), torch.tensor(_PROBE_BOUNDS, device=device))

    output, finals = kernel(inputs, bounds, None, initial)
    from_zeros, _ = kernel(inputs, bounds, None, None)  # which is compiled apart
    expected_output, expected_finals = _recurrence(inputs, initial)
    expected_from_zeros, _ = _recurrence(inputs, torch.zeros_like(initial))
    pairs = [(output[0], expected_output), (finals, expected_finals), (from_zeros[0], expected_from_zeros)]
    for found, expected in pairs:
        error = ((found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max().item()
        if not error < 0.03:  # or NaN; bfloat16 explains under 0.01, and a lost state gives about 1
            raise DFlashError(
                f"flash-linear-attention is {error:.0%} off the plain recurrence on {device}; upgrade triton and "
                "flash-linear-attention, or uninstall the latter to run those layers slowly in torch"
            )


def _recurrence(inputs: Sequence[Tensor], initial: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the rule a token at a time in float32. Returns the outputs `[tokens, heads, size]` and the last states."""
    query, key, value, log_decay, write_strength = (each[0].float() for each in inputs)
    query, key = (each.repeat_interleave(value.shape[1] // key.shape[1], dim=1)[..., None] for each in (query, key))
    outputs = []
    finals = []
    for state, (start, end) in zip(initial, pairwise(_PROBE_BOUNDS), strict=True):  # [heads, key size, value size]
        for token in range(start, end):
            state = state * log_decay[token, :, None, None].exp()
            correction = write_strength[token, :, None] * (value[token] - (key[token] * state).sum(1))
            state = state + key[token] * correction[:, None]
            outputs.append((query[token] * state).sum(1) / state.shape[1] ** 0.5)
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)
