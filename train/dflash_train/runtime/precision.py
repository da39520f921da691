"""The type of the products: by default bfloat16 on a GPU and float32 elsewhere. Weights are always float32."""

import torch

from dflash_train.settings import Precision


def compute_dtype(device: torch.device, precision: Precision = "auto") -> torch.dtype:
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    is_absent = not torch.cuda.is_available()  # a dry run may plan for a GPU elsewhere
    return torch.bfloat16 if is_absent or torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)
