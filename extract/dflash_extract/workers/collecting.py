"""Bringing a shard's batches from the device into arrays on the host, without making the device wait."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """One batch's rows of one of a shard's arrays."""

    array: str
    places: Tensor  # [rows], where they go in the array
    values: Tensor  # [rows, ...], on any device


class Collector:
    """Gathers one shard's arrays of `length` rows. A thread puts each batch in place while the next is computed."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._arrays: dict[str, Tensor] = {}
        self._thread = ThreadPoolExecutor(1)
        self._placing: Future[None] | None = None

    def add(self, batch: list[Rows]) -> None:
        """Take a batch that may still be running. This waits only for the one before, to keep the device busy."""
        batch = [replace(rows, values=rows.values.contiguous()) for rows in batch]
        gpus = {rows.values.device for rows in batch if rows.values.is_cuda}
        # The events mark the end of this batch's kernels. A thread sleeps on a blocking event, and does not spin.
        computed = [torch.cuda.current_stream(gpu).record_event(torch.cuda.Event(blocking=True)) for gpu in gpus]
        self._wait()
        self._placing = self._thread.submit(self._place, batch, computed)

    def arrays(self) -> dict[str, Tensor]:
        """Wait for the last batch, and return the arrays. Rows that no batch had are zero."""
        self._wait()
        self._thread.shutdown()
        return self._arrays

    def _wait(self) -> None:
        if self._placing:
            self._placing.result()

    def _place(self, batch: list[Rows], computed: list[torch.cuda.Event]) -> None:
        for event in computed:
            event.synchronize()
        for rows in batch:
            if rows.array not in self._arrays:
                self._arrays[rows.array] = torch.zeros(self._length, *rows.values.shape[1:], dtype=rows.values.dtype)
            self._arrays[rows.array].index_copy_(0, rows.places, _on_host(rows.values))


def _on_host(values: Tensor) -> Tensor:
    """Copy to the host. From a GPU this uses its own stream and pinned memory, so the next batch runs meanwhile."""
    if not values.is_cuda:
        return values.cpu()
    stream = torch.cuda.Stream(values.device)
    with torch.cuda.device(values.device), torch.cuda.stream(stream):  # a new thread's own device is GPU 0
        copy = values.to("cpu", non_blocking=True)
    stream.synchronize()
    return copy
