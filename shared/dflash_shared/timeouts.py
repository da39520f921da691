"""Noticing that a worker hangs.

Both stages resume exactly, so a hang needs no more than a timeout and a restart:

1. A worker that waits for another gives up after torch's timeout: that of a collective, or of the key-value store.
2. A worker that hangs with nobody waiting for it is ended by its own `Watchdog`.
3. torch's elastic agent sees the failure, ends the other workers, and starts them all again (`elastic.py`).
"""

import math
import os
from collections.abc import Iterable
from contextlib import AbstractContextManager

from dflash_shared.processes import WorkerLost, end_now, repeating
from dflash_shared.settings import DEFAULT_STALL_SECONDS
from dflash_shared.storage import retry
from dflash_shared.storage.location import is_remote

SLOW = 6  # starting, compiling, saving and validating may take this many times --stall-seconds
_S3_STALL_SECONDS = 1800.0
_TICK_SECONDS = 0.1


class Watchdog:
    """Ends this process if it makes no progress in time.

    It counts its own ticks and reads no clock, so a job that was suspended does not time out when it wakes.
    """

    def __init__(self) -> None:
        self._seconds = math.inf
        self._error: Exception | None = None
        self._idle_seconds = 0.0

    def set(self, seconds: float, error: Exception) -> None:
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


def allowing_for_s3(stall_seconds: float, paths: Iterable[str | os.PathLike[str]]) -> float:
    """Raise the default timeout if a path is on S3, so that the other workers outwait one worker's retries."""
    is_default = stall_seconds == DEFAULT_STALL_SECONDS
    return _S3_STALL_SECONDS if is_default and any(map(is_remote, paths)) else stall_seconds


def stalled(names: str, doing: str, stall_seconds: float) -> WorkerLost:
    """Return the error for workers that have timed out."""
    return WorkerLost(
        f"{names} made no progress while {doing}; check its node and device, and repeat the command to resume, "
        f"with more than --stall-seconds {stall_seconds:g} if it was only slow"
    )
