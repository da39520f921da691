"""Loads the next steps' rows in background threads, one for each step, while the device works on this one.

Threads suffice, because reading, decompressing and pinning release the GIL. A forked reader could deadlock.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")
_MOST_THREADS = 4


@dataclass(frozen=True)
class Fetched(Generic[T]):
    """What was loaded for a step, and whether loading kept up with training."""

    step: int
    value: T
    waited: float  # seconds that training stood still for it
    ready: int  # steps that were loaded already when it was asked for, this one included


def prefetch(load: Callable[[int], T], steps: Iterable[int], depth: int) -> Generator[Fetched[T]]:
    """Yield `load(step)` in order, with at most `depth` more loaded or loading. An error is raised at its own step."""
    upcoming = iter(steps)
    queue: deque[tuple[int, Future[T]]] = deque()
    loader = ThreadPoolExecutor(min(max(1, depth), _MOST_THREADS), thread_name_prefix="prefetch")

    def fill_queue_to(size: int) -> None:
        missing = max(0, size - len(queue))
        for step in islice(upcoming, missing):
            queue.append((step, loader.submit(load, step)))

    try:
        while True:
            fill_queue_to(1)  # with a depth of 0, nothing was started ahead
            if not queue:
                return
            ready = sum(future.done() for _, future in queue)
            step, future = queue.popleft()
            fill_queue_to(depth)

            began = time.perf_counter()
            value = future.result()
            yield Fetched(step, value, waited=time.perf_counter() - began, ready=ready)
    finally:
        # Reads that are under way are not waited for, since an outage may hold them up. They end with the program.
        loader.shutdown(wait=False, cancel_futures=True)
