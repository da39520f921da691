"""One writer for a store: a file lock in a folder, and on S3, which has none, a lease."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count

from dflash_shared.errors import DFlashError
from dflash_shared.files import LOCK, is_vacant, sole_writer
from dflash_shared.store.location import Location
from dflash_shared.terminal import note

RENEW_SECONDS = 5.0
_RENEWALS_MISSED = 6  # by a holder that is then taken to be dead


def is_empty(store: Location) -> bool:
    return is_vacant(store.folder) if store.folder else set(store.keys()) <= {LOCK}


@contextmanager
def store_lock(store: Location) -> Iterator[Callable[[], None]]:
    """Yield a function that raises if the lock has been lost. Call it between pieces of work."""
    if store.folder:
        with sole_writer(store.folder):
            yield lambda: None
        return
    busy = DFlashError(f"another process is writing {store}; wait for it or choose another path")
    holder, stop, lost = uuid.uuid4().hex.encode(), threading.Event(), threading.Event()
    if not store.swap(LOCK, holder, _expired_version(store, busy)):
        raise busy

    def held_version() -> bytes | None:
        content, version = store.read_version(LOCK)
        return version if content and content.startswith(holder) else None

    def renew() -> None:
        for beat in count():
            if stop.wait(RENEW_SECONDS):
                return
            with suppress(DFlashError):  # an outage, which the writes will wait out or report
                version = held_version()
                if version is None:
                    return lost.set()
                store.swap(LOCK, b"%s %d" % (holder, beat), version)

    def check() -> None:
        if lost.is_set():
            raise busy

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield check
    finally:
        stop.set()
        thread.join(RENEW_SECONDS)
        with suppress(DFlashError):
            if not thread.is_alive() and held_version():
                store.write(LOCK, None)


def _expired_version(store: Location, busy: DFlashError) -> bytes:
    """Watch the lease for a while, which needs no agreement between clocks."""
    first, version = store.read_version(LOCK)
    if first is not None:
        note(f"{store} is locked; waiting up to {RENEW_SECONDS * _RENEWALS_MISSED:.0f} s to see if its writer is alive")
    content = first
    for _ in range(_RENEWALS_MISSED):
        if content is None:
            break
        time.sleep(RENEW_SECONDS)
        content, version = store.read_version(LOCK)
        if content not in (first, None):
            raise busy
    return version
