"""The one tensor in which the engine's first rank leaves a batch's states for the worker.

The two processes share it where it lies, so states do not leave the GPU and no file piles up. On a CPU it maps a
temporary file that has no name, which the system deletes when the last of the two ends.
"""

import inspect
import math
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from dflash_shared.errors import accessing


@dataclass(frozen=True)
class BufferHandle:
    """What a child process needs to open the buffer. It has either a file's descriptor or a handle of CUDA's."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    descriptor: int | None = None
    cuda_arguments: tuple[Any, ...] = ()

    def open(self) -> Tensor:
        if self.descriptor is not None:
            size = math.prod(self.shape)
            return torch.from_file(f"/dev/fd/{self.descriptor}", True, size, dtype=self.dtype).view(self.shape)
        named = inspect.signature(rebuild_cuda_tensor).bind(*self.cuda_arguments).arguments
        named["storage_device"] = 0  # the engine sees only its own GPUs, and this is the first
        return rebuild_cuda_tensor(**named)


class SharedBuffer:
    """The worker's side: `tensor`, and the `handle` to send."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        if device.type == "cuda":
            self.tensor = torch.empty(shape, dtype=dtype, device=device)
            _, arguments = reduce_tensor(self.tensor)
            self.handle = BufferHandle(shape, dtype, cuda_arguments=arguments)
            return
        with accessing("write", "the temporary folder, TMPDIR"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it closes with this object)
            # Writing it out finds a full disk now. A write through the mapping would crash the engine.
            for _ in range(shape[0]):
                self._file.write(bytes(math.prod(shape[1:]) * dtype.itemsize))
            self._file.flush()
        self.handle = BufferHandle(shape, dtype, descriptor=self._file.fileno())
        self.tensor = self.handle.open()


def finish_queued_work(tensor: Tensor) -> None:
    """Wait for the tensor's GPU. One process's kernels are not ordered with another's."""
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
