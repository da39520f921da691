"""Reading ahead in a thread. Reads release the interpreter lock, and a forked reader could deadlock."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Fetched(Generic[T]):
    step: int
    value: T
    waited: float  # seconds
    ready: int  # items that were waiting in the queue, this one included


def prefetch(load: Callable[[int], T], steps: Iterable[int], depth: int) -> Generator[Fetched[T]]:
    """Yield `load(step)` in order, with at most `depth` more loaded or loading. Errors surface at their step."""
    upcoming = iter(steps)
    queue: deque[tuple[int, Future[T]]] = deque()
    pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")

    def fill(size: int) -> bool:
        queue.extend((step, pool.submit(load, step)) for step in islice(upcoming, max(0, size - len(queue))))
        return bool(queue)

    try:
        while fill(1):
            ready = sum(future.done() for _, future in queue)
            step, future = queue.popleft()
            fill(depth)
            began = time.perf_counter()
            value = future.result()
            yield Fetched(step, value, time.perf_counter() - began, ready)
    finally:
        pool.shutdown(cancel_futures=True)
