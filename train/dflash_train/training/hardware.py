"""What a device can do: its peak FLOP/s, which MFU is a share of, and its memory, with advice for when it runs out."""

import functools
import resource
import sys
import time

import psutil
import torch

from dflash_shared.errors import DFlashError
from dflash_shared.settings import flag
from dflash_train.runtime.precision import compute_dtype
from dflash_train.settings import LARGE_DEFAULTS, TrainSettings

# Dense bfloat16 TFLOP/s, from the makers' data sheets. The first key found in a GPU's name counts, so order matters.
_DATA_SHEET_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}
# Of the bfloat16 peak, as tests/bench/trace_step.py calculates them for the 27B recipe.
_MFU = 0.55
_FLOAT8_MFU = 0.7
_TIMED_MATMULS = 3  # the fastest counts, since the first may include a warmup
# What a 27B target's drafter has. A flag that is set above this is the likely cause of a lack of memory.
_USUAL_SIZES = {
    name: LARGE_DEFAULTS[name]
    for name in ("block_size", "max_anchors", "token_budget", "rows_per_step", "num_draft_layers", "rank")
} | {"intermediate_size": 17_408, "num_heads": 32, "head_dim": 128, "prefetch": 4}
_MARGIN = 2  # the estimate is of an uncompiled step, so only a run that is this many times too large is refused


def peak_memory(device: torch.device) -> int:
    """Return the most bytes in use since the process began: by tensors on a GPU, or else by the entire process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # macOS reports bytes, and Linux KiB
    return bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's peak FLOP/s: from its data sheet if we have that, or else as measured now."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        gpu_name = torch.cuda.get_device_name(device)
        for model, tflops in _DATA_SHEET_TFLOPS.items():
            if model in gpu_name:
                return tflops * 1e12
    return measured_flops(device, dtype)


def planned_flops(device: torch.device, precision: str) -> float:
    """Return the FLOP/s that a well-tuned step could reach, from which a run's read bandwidth is estimated."""
    is_absent = device.type == "cuda" and not torch.cuda.is_available()
    peak = _DATA_SHEET_TFLOPS["H100"] * 1e12 if is_absent else peak_flops(device, compute_dtype(device, precision))
    return peak * (_FLOAT8_MFU if precision == "float8" and device.type == "cuda" else _MFU)


def measured_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of a large matmul on this device."""
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.rand(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(_TIMED_MATMULS):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for the device
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def out_of_memory_fix(asked: TrainSettings) -> str:
    """Return advice for a lack of memory. It names the flags that were given unusually large values, if any were."""
    excess = {name: (getattr(asked, name) or 0) / usual for name, usual in _USUAL_SIZES.items()}
    largest_first = sorted(excess, key=excess.__getitem__, reverse=True)
    suspects = [f"{flag(name)} {getattr(asked, name)}" for name in largest_first if excess[name] > 1]
    if suspects:
        return f"lower {' or '.join(suspects)}, or add --fsdp"
    return "lower --prefetch, add --fsdp, or start anew with a lower --max-anchors"


def require_memory(needed_bytes: int, asked: TrainSettings, device: torch.device) -> None:
    """Refuse before anything is allocated. On a CPU the system would kill the process without a word."""
    if device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(device).total_memory
    else:
        total_bytes = psutil.virtual_memory().total
    if needed_bytes > _MARGIN * total_bytes:
        raise DFlashError(
            f"a step needs about {needed_bytes / 1e9:,.0f} GB and {device} has {total_bytes / 1e9:,.0f}; "
            f"{out_of_memory_fix(asked)}"
        )
