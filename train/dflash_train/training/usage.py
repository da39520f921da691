"""How much of its device a run uses: peak memory, and the rate of FLOPs that MFU is a share of."""

import functools
import resource
import sys
import time

import torch

from dflash_train.runtime.onednn import faster_products

# Dense bfloat16 TFLOP/s, from the makers' data sheets. The first name that is part of a GPU's own counts.
_DATA_SHEETS = {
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


def peak_memory(device: torch.device) -> int:
    """Bytes, since the process started: of a GPU's tensors, or else all that the process had resident."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """A second. The data sheet's figure if there is one, and else the rate of a large product, timed now."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        own_name = torch.cuda.get_device_name(device)
        for name, rate in _DATA_SHEETS.items():
            if name in own_name:
                return rate * 1e12
    return measured_flops(device, dtype)


def measured_flops(device: torch.device, dtype: torch.dtype) -> float:
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.rand(size, size, device=device, dtype=dtype)
    with faster_products(device, dtype, size):
        return 2 * size**3 / min(_seconds_to_square(matrix) for _ in range(3))


def _seconds_to_square(matrix: torch.Tensor) -> float:
    began = time.perf_counter()
    (matrix @ matrix)[0, 0].item()  # which waits for the device
    return time.perf_counter() - began
