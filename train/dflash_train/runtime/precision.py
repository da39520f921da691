"""The dtype of matrix products: by default bfloat16 on a GPU and float32 elsewhere. Weights are always float32."""

import torch


def compute_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the dtype that --precision means on this device. With float8, it is that of all other matmuls."""
    if precision == "float8":
        return torch.bfloat16
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    if not torch.cuda.is_available():  # a dry run that plans for a GPU elsewhere
        return torch.bfloat16
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return a context in which products are taken in `dtype`. For float32 it turns autocast off."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
