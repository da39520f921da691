"""SIGTERM and Ctrl-C, turned into a request to stop after the present step so that its work can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from dflash_train.runtime.ranks import Ranks


@dataclass
class Stop:
    """Says whether this process has been asked to stop."""

    signal: int = 0  # the first one that arrived, or 0

    def agreed_by(self, ranks: Ranks) -> int:
        """Return a signal that some rank has received, or 0. Every rank must call this, and all get the same answer."""
        by_rank = torch.zeros(ranks.world_size, dtype=torch.long)
        by_rank[ranks.rank] = self.signal
        return int(ranks.all_reduce(by_rank).max())


@contextmanager
def stop_requests(forward: Callable[[], object] = lambda: None) -> Iterator[Stop]:
    """Within the block, a signal is only recorded, and `forward` is called. A second Ctrl-C interrupts at once."""
    stop = Stop()

    def record(number: int, _frame: object) -> None:
        if number == signal.SIGINT and stop.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if not stop.signal:
            stop.signal = number
        forward()

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(number, record)
                restore.callback(signal.signal, number, previous_handler)
        yield stop
