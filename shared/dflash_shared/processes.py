"""What both stages need to know of the processes around them."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess

from dflash_shared.errors import DFlashError


def launched_rank() -> tuple[int, int]:
    """This process's rank and the number of processes, as torchrun sets them."""
    if "MASTER_ADDR" not in os.environ or "RANK" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))


def require_one_launcher(workers: int | None) -> None:
    if workers and launched_rank()[1] > 1:
        raise DFlashError("under torchrun each process is one worker; set --nproc-per-node in place of --workers")


@contextmanager
def started(children: Sequence[BaseProcess]) -> Iterator[None]:
    """None of them outlives the block."""
    try:
        for child in children:
            child.start()
        yield
    finally:
        for child in children:
            if child.pid:
                child.kill()
                child.join()


def end_with_parent() -> None:
    """For a child process, which also leaves Ctrl-C to its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


def how_it_ended(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
