"""Noticing that a worker hangs.

Both stages resume exactly, so a hang needs no more than a timeout and a restart:

1. A worker that waits for another gives up after torch's timeout: that of a collective, or of the key-value store.
2. A worker that hangs with nobody waiting for it is ended by its own `Watchdog`.
3. torch's elastic agent sees the failure, ends the other workers, and starts them all again (`launch.py`).
"""

import math
from contextlib import AbstractContextManager

from dflash_shared.processes import WorkerLost, end_now, repeating
from dflash_shared.storage import retry

SLOW = 6  # loading, compiling, saving and validating may take this many times --stall-seconds
_TICK_SECONDS = 0.1


class Watchdog:
    """Ends this process if it makes no progress in time.

    It counts its own ticks and reads no clock, so a job that was suspended does not time out when it wakes.
    """

    def __init__(self) -> None:
        self.set(math.inf, None)

    def set(self, seconds: float, error: Exception | None) -> None:
        """From now on, end with this error after `seconds` without a `reset`."""
        self.reset()
        self._seconds = seconds
        self._error = error

    def reset(self) -> None:
        self._idle_seconds = 0.0

    def running(self) -> AbstractContextManager[None]:
        return repeating(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        if retry.is_waiting():  # retries of the storage have a limit of their own
            self.reset()
        self._idle_seconds += _TICK_SECONDS
        if self._idle_seconds > self._seconds:
            end_now(self._error)


def stalled(names: str, doing: str, stall_seconds: float) -> WorkerLost:
    """Return the error for workers that have timed out."""
    return WorkerLost(
        f"{names} made no progress while {doing}; check its node and device, and repeat the command to resume, "
        f"with more than --stall-seconds {stall_seconds:g} if it was only slow"
    )
