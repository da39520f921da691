"""Choosing the device that a stage runs on."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dflash_shared.errors import DFlashError, reason

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DFlashError(f"--device {name} cannot be used ({reason(error)}); try auto or cpu") from None
    if device.type == "cpu":
        _keep_freed_memory()
    return device


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an exception of its own.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in ("out of memory", "allocate memory"))
    )


@contextmanager
def enough_memory(cure: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DFlashError(f"the device ran out of memory; {cure}") from None


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and the next one pays a fault for every page."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
