"""Chooses the device that a stage runs on, and turns running out of its memory into a plain error."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dflash_shared.errors import DFlashError, reason

# Options of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def pick_device(name: str) -> torch.device:
    """Resolve the value of --device, and check that a tensor can be made there."""
    if name == "auto":
        available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
        name = next(kind for kind in available if available[kind])
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DFlashError(f"--device {name} cannot be used ({reason(error)}); try auto or cpu") from None
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Keep up to 1 GiB of freed memory for reuse. By default glibc hands each large tensor back to the kernel, and
        # the next one pays a page fault for every page.
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
    return device


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # Only CUDA's allocator has an exception of its own. The others are known by their messages.
    return isinstance(error, RuntimeError) and ("out of memory" in str(error) or "allocate memory" in str(error))


@contextmanager
def enough_memory(fix: str) -> Iterator[None]:
    """If the block runs out of memory, raise a `DFlashError` that ends with the advice in `fix`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DFlashError(f"the device ran out of memory; {fix}") from None


@contextmanager
def tf32_matmuls() -> Iterator[None]:
    """Let a GPU round the inputs of float32 matmuls to TF32's 11 bits, which makes them about 7 times as fast."""
    was_allowed = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = was_allowed
