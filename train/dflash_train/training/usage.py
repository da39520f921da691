"""How much of its device a run uses: the peak memory, and the peak FLOP/s that MFU is a share of."""

import functools
import resource
import sys
import time

import torch

from dflash_train.runtime.precision import compute_dtype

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
_TIMED_PRODUCTS = 3  # the fastest counts, since the first may include a warm-up


def peak_memory(device: torch.device) -> int:
    """Return the most bytes in use since the process began: by tensors on a GPU, or else by the whole process."""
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
    """Return the FLOP/s that a well-tuned step could reach, from which a run's read rate is estimated."""
    is_absent = device.type == "cuda" and not torch.cuda.is_available()
    peak = _DATA_SHEET_TFLOPS["H100"] * 1e12 if is_absent else peak_flops(device, compute_dtype(device, precision))
    return peak * (_FLOAT8_MFU if precision == "float8" and device.type == "cuda" else _MFU)


def measured_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of a large matrix product on this device."""
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.rand(size, size, device=device, dtype=dtype)
    seconds = min(_seconds_to_square(matrix) for _ in range(_TIMED_PRODUCTS))
    return 2 * size**3 / seconds


def _seconds_to_square(matrix: torch.Tensor) -> float:
    began = time.perf_counter()
    (matrix @ matrix)[0, 0].item()  # reading a value waits for the device
    return time.perf_counter() - began
