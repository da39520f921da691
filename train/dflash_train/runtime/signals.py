"""SIGTERM and Ctrl-C as a request to stop after the present step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from dflash_train.runtime.ranks import Ranks


@dataclass
class Stop:
    signal: int = 0

    def agreed_by(self, ranks: Ranks) -> int:
        """The signal that any rank has received, or 0. Every rank must call this, and all get the same answer."""
        by_rank = torch.zeros(ranks.world_size, dtype=torch.long)
        by_rank[ranks.rank] = self.signal
        return int(ranks.all_reduce(by_rank).max())


@contextmanager
def stop_requests(forward: Callable[[], object] = lambda: None) -> Iterator[Stop]:
    """A second Ctrl-C interrupts at once."""
    stop = Stop()

    def request(number: int, _: object) -> None:
        if stop.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.signal = stop.signal or number
        forward()

    with ExitStack() as handlers:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            handlers.callback(signal.signal, number, signal.signal(number, request))
        yield stop
