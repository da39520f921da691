"""Waits out a fault of access that may pass, such as an outage of S3, a storm of 503s or a stale NFS handle.

A job on many GPUs should not end for that. The wait is announced once, however many threads share it, and those who
watch for stalled processes can ask `is_waiting`.
"""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from dflash_shared.terminal import note

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 4.0  # below a lease's period, so that its holder is back before it can lapse
QUIET_SECONDS = 2.0  # a shorter wait is not worth a line
_SECONDS_BETWEEN_OUTAGES = 60.0  # faults that follow each other more closely are announced as one

Result = TypeVar("Result")

_waiting_threads: set[int] = set()
_announcing = threading.Lock()
_last_seen: dict[str, float] = {}  # when each place that has been announced last kept a thread waiting


class Patience(NamedTuple):
    """How long an error is worth waiting for."""

    seconds: float
    cause: str  # a few words for the user


def is_waiting() -> bool:
    """Say whether any thread of this process is waiting out a fault, so that a lack of progress is no stall."""
    return bool(_waiting_threads)


def outlast(
    attempt: Callable[[], Result],
    place: str,
    patience_for: Callable[[Exception], Patience | None],
    max_attempts: int | None = None,
) -> Result:
    """Call `attempt` until it succeeds. Raise its error if there is no patience for it, or none is left."""
    thread = threading.get_ident()
    is_nested = thread in _waiting_threads
    attempts = 0
    pause = FIRST_PAUSE_SECONDS
    began = time.monotonic()
    try:
        while True:
            try:
                return attempt()
            except Exception as error:
                attempts += 1
                patience = patience_for(error)
                # The first attempt may have been a long transfer, or the process stopped, so it is not counted.
                if attempts == 1:
                    began = time.monotonic()
                waited = time.monotonic() - began
                if patience is None or waited >= patience.seconds or attempts == max_attempts or _is_exiting():
                    raise
            _waiting_threads.add(thread)
            if waited >= QUIET_SECONDS:
                _announce(place, patience)
            time.sleep(pause * random.uniform(0.5, 1))  # at random, so that the ranks do not all come back together
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
    finally:
        if not is_nested:
            _waiting_threads.discard(thread)


def _is_exiting() -> bool:
    """Say whether the program has ended and only waits for its threads. Python tells that only by refusing new work."""
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int)
    except RuntimeError:
        return True
    return False


def _announce(place: str, patience: Patience) -> None:
    with _announcing:
        now = time.monotonic()
        is_new = place not in _last_seen or now - _last_seen[place] > _SECONDS_BETWEEN_OUTAGES
        _last_seen[place] = now
    if is_new:
        note(f"warning: {place} is failing ({patience.cause}); trying again for up to {patience.seconds / 60:g} min")
