"""SIGTERM and Ctrl-C as a request to stop after the present step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass


@dataclass
class Stop:
    signal: int = 0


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
