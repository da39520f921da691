"""How long this rank has gone without getting anywhere, and how long it may. `stalls.py` compares the ranks."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

SLOW = 6  # slow work may take this many times --stall-seconds


def no_collectives() -> int:
    return 0


class Progress:
    """The rank's main thread says what it is doing, and a watching thread adds up the time since."""

    def __init__(self) -> None:
        self.idle_seconds = 0.0
        self.longest_pause = 0.0  # in ordinary training
        self.doing = "starting or compiling"
        self.patience: float = SLOW  # in multiples of --stall-seconds
        self.is_asked_to_stop = False
        self.count_collectives: Callable[[], int] = no_collectives

    def made(self) -> None:
        """Note that some work is done."""
        if self.patience == 1:
            self.longest_pause = max(self.longest_pause, self.idle_seconds)
        self.idle_seconds = 0.0

    def step_taken(self) -> None:
        """Note the end of a step. After the first one, nothing is left to load or compile."""
        self.made()
        self.doing = "training"
        self.patience = 1

    def ask_to_stop(self) -> None:
        self.is_asked_to_stop = True

    def slow(self, doing: str) -> AbstractContextManager[None]:
        """Allow for work that can take much longer than a step."""
        return self._allowing(SLOW, doing)

    def transferring(self) -> AbstractContextManager[None]:
        """Allow any time for copying checkpoints to or from S3. Each request has a time limit of its own."""
        return self._allowing(math.inf, "waiting for S3")

    @contextmanager
    def _allowing(self, patience: float, doing: str) -> Iterator[None]:
        patience_before = self.patience
        doing_before = self.doing
        self.made()
        self.patience = patience
        self.doing = doing
        try:
            yield
        finally:
            self.made()
            self.patience = patience_before
            self.doing = doing_before
