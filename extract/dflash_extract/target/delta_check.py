"""Checks a kernel for the gated delta rule against the plain recurrence, on the device, before the target runs.

A miscompiled kernel gives plausible states, and comparing packed rows with padded ones would not show it, since both
use that kernel.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import pairwise

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor, nn

from dflash_shared.errors import DFlashError

_BOUNDS = (0, 200, 270, 275)  # three sequences, which end inside their fourth, second and first chunk of 64 tokens
_TOLERANCE = 0.03  # bfloat16 explains under 0.01 of an output's length, and a lost state about 1
_BLACKWELL = (10, 12)  # major compute capabilities
_BLACKWELL_TRITON = "3.7.1"  # with an older one, flash-linear-attention's kernels can read outside their memory
_FIX = "upgrade triton and flash-linear-attention, or uninstall the latter to run those layers slowly in torch"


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
    """kernel: `delta_net._run_in_fla`. It runs at this layer's sizes, so it is autotuned only once."""
    value_heads = getattr(layer, "num_v_heads", 4)
    key_shape = (1, _BOUNDS[-1], getattr(layer, "num_k_heads", value_heads), getattr(layer, "head_k_dim", 128))
    value_shape = (1, _BOUNDS[-1], value_heads, getattr(layer, "head_v_dim", 128))
    generator = torch.Generator().manual_seed(0)

    query, key = F.normalize(torch.randn(2, *key_shape, generator=generator), dim=-1).to(dtype)
    value = torch.randn(value_shape, generator=generator).to(dtype)
    log_decay = torch.rand(value_shape[:3], generator=generator) / -50  # slow, so that a state outlasts a chunk
    write_strength = torch.rand(value_shape[:3], generator=generator).to(dtype)
    inputs = [each.to(device) for each in (query, key, value, log_decay, write_strength)]
    initial = torch.randn(len(_BOUNDS) - 1, value_heads, key_shape[3], value_shape[3], generator=generator).to(device)
    bounds = torch.tensor(_BOUNDS)

    output, finals = kernel(inputs, bounds, bounds.to(device), None, initial)
    from_zeros, _ = kernel(inputs, bounds, bounds.to(device), None, None)  # which is compiled apart
    expected_output, expected_finals = _recurrence(inputs, initial)
    expected_from_zeros, _ = _recurrence(inputs, torch.zeros_like(initial))
    for found, expected in (
        (output[0], expected_output),
        (finals, expected_finals),
        (from_zeros[0], expected_from_zeros),
    ):
        error = ((found - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max().item()
        if not error < _TOLERANCE:  # NaN too
            raise DFlashError(f"flash-linear-attention is {error:.0%} off the plain recurrence on {device}; {_FIX}")


def _recurrence(inputs: Sequence[Tensor], initial: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the rule a token at a time in float32. Returns the outputs `[tokens, heads, size]` and the last states."""
    query, key, value, log_decay, write_strength = (each[0].float() for each in inputs)
    query, key = (each.repeat_interleave(value.shape[1] // key.shape[1], dim=1)[..., None] for each in (query, key))
    outputs = []
    finals = []
    for state, (start, end) in zip(initial, pairwise(_BOUNDS), strict=True):  # [heads, key size, value size]
        for token in range(start, end):
            state = state * log_decay[token, :, None, None].exp()
            correction = write_strength[token, :, None] * (value[token] - (key[token] * state).sum(1))
            state = state + key[token] * correction[:, None]
            outputs.append((query[token] * state).sum(1) / state.shape[1] ** 0.5)
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)
