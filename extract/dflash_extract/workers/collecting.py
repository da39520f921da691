"""Bringing a shard's batches from the device into arrays on the host, without making the device wait."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    array: str
    places: Tensor  # [rows], in the shard
    values: Tensor  # [rows, ...], on any device


class Collector:
    """One shard's arrays. A thread puts each batch in its place while the next is computed."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._arrays: dict[str, Tensor] = {}
        self._thread = ThreadPoolExecutor(1)
        self._placing: Future[None] | None = None

    def add(self, batch: list[Rows]) -> None:
        """Waits only for the batch before this one, so the device always has one queued."""
        batch = [each._replace(values=each.values.contiguous()) for each in batch]
        gpus = {each.values.device for each in batch if each.values.is_cuda}
        computed = [torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(blocking=True)) for gpu in gpus]
        self._wait()
        self._placing = self._thread.submit(self._place, batch, computed)

    def arrays(self) -> dict[str, Tensor]:
        """Waits for the last batch. Rows that no batch had are zero."""
        self._wait()
        self._thread.shutdown()
        return self._arrays

    def _wait(self) -> None:
        if self._placing:
            self._placing.result()

    def _place(self, batch: list[Rows], computed: list[torch.cuda.Event]) -> None:
        for event in computed:
            event.synchronize()
        for name, places, values in batch:
            if name not in self._arrays:
                self._arrays[name] = torch.zeros(self._length, *values.shape[1:], dtype=values.dtype)
            self._arrays[name].index_copy_(0, places, _on_host(values))


def _on_host(values: Tensor) -> Tensor:
    """From a GPU, on a stream of its own and into pinned memory, so that the next batch's kernels run meanwhile."""
    if not values.is_cuda:
        return values.cpu()
    stream = torch.cuda.Stream(values.device)
    with torch.cuda.device(values.device), torch.cuda.stream(stream):  # a new thread's own device is GPU 0
        copy = values.to("cpu", non_blocking=True)
    stream.synchronize()
    return copy
