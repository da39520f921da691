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
_KEPT_BYTES = 1 << 30


def pick_device(name: str) -> torch.device:
    """Resolve the value of --device, and check that a tensor can be made there."""
    if name == "auto":
        name = _best_device_type()
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DFlashError(f"--device {name} cannot be used ({reason(error)}); try auto or cpu") from None
    if device.type == "cpu":
        _keep_freed_memory()
    return device


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    # Only CUDA's allocator has an exception of its own. The others are known by their messages.
    message = str(error)
    return "out of memory" in message or "allocate memory" in message


@contextmanager
def enough_memory(cure: str) -> Iterator[None]:
    """If the block runs out of memory, raise a `DFlashError` that ends with the advice in `cure`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DFlashError(f"the device ran out of memory; {cure}") from None


@contextmanager
def tf32_matmuls() -> Iterator[None]:
    """Let a GPU round the inputs of float32 matmuls to TF32's 11 bits, which makes them about 7 times as fast."""
    was_allowed = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = was_allowed


def _best_device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def _keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it hands each large tensor back to the kernel, and the next one pays a page fault for every page.
    """
    library, _version = platform.libc_ver()
    if library == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, _KEPT_BYTES)
