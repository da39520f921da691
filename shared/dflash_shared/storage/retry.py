"""Copes with slow and unreliable storage: a thread pool hides latency, and retries wait out a temporary fault.

A job on many GPUs should not end for an S3 outage, a burst of 503s or a stale NFS handle. So such errors are retried
with exponential backoff, and with one warning however many threads are waiting. A watchdog can ask `is_waiting`.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_random_exponential

from dflash_shared.terminal import note

OUTAGE_SECONDS = 25 * 60.0  # must be less than the timeout of the ranks that wait for this one
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 4.0  # less than a lease's renewal period, so that its holder is back before it expires
_QUIET_SECONDS = 2.0  # a shorter wait is not worth a warning
_SECONDS_BETWEEN_OUTAGES = 60.0  # faults that follow each other more closely share one warning

Item = TypeVar("Item")
Result = TypeVar("Result")

waiting: set[object] = set()  # one for each call that is waiting, here or in another library
_warning_lock = threading.Lock()
_last_fault_at = -math.inf


def in_threads(work: Callable[[Item], Result], items: Iterable[Item], threads: int = 8) -> Iterator[Result]:
    """Yield `work(item)` for each item, in order. After an error, the calls that have not begun are cancelled."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(work, items)
    finally:
        # Ctrl-C or an error should not have to wait for a call that is waiting out an outage.
        pool.shutdown(wait=False, cancel_futures=True)


def is_waiting() -> bool:
    """Say whether any thread of this process is waiting out a fault, so that a lack of progress is not a hang."""
    return bool(waiting)


def with_retries(
    attempt: Callable[[], Result],
    timeout_for: Callable[[Exception], float],
    describe: Callable[[Exception], str],
    max_attempts: float = math.inf,
) -> Result:
    """Call `attempt` until it succeeds, or raise its last error.

    timeout_for: for how many seconds an error is worth retrying; 0 for one that is permanent.
    describe: says what is failing and why, for the warning.
    """
    # The first attempt does not count towards the timeout. It may be a long transfer, or the process may be suspended.
    try:
        return attempt()
    except Exception as error:
        if not timeout_for(error) or max_attempts <= 1:
            raise

    def should_stop(state: RetryCallState) -> bool:
        global _last_fault_at
        error: Any = state.outcome and state.outcome.exception()
        timeout = timeout_for(error)
        waited = state.seconds_since_start or 0.0
        if waited >= timeout or 1 + state.attempt_number >= max_attempts or _is_exiting():
            return True
        if waited >= _QUIET_SECONDS:
            with _warning_lock:
                if time.monotonic() - _last_fault_at > _SECONDS_BETWEEN_OUTAGES:
                    note(f"warning: {describe(error)}; trying again for up to {timeout / 60:g} min")
                _last_fault_at = time.monotonic()
        return False

    pause = wait_random_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)  # random, so that ranks spread out
    retrying = Retrying(retry=retry_if_exception_type(Exception), wait=pause, stop=should_stop, reraise=True)
    waiting.add(retrying)
    try:
        return retrying(attempt)
    finally:
        waiting.remove(retrying)


def _is_exiting() -> bool:
    """Say whether the program has ended and only waits for its threads. Python shows that only by refusing new work."""
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int)
    except RuntimeError:
        return True
    return False
