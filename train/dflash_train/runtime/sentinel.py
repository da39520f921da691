"""A tiny process that kills a rank which stays stopped, as after SIGSTOP.

The other ranks name it and end, but under torchrun nothing on the rank's own node knows. That node would wait for ever,
and the rank would keep the run's lock. This file is also the sentinel's program, so it imports only Python's own.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_TURN_SECONDS = 0.5
_STDIN = 0
_READ_BYTES = 4096


@contextmanager
def sentinel(seconds: float, last_words: str) -> Iterator[Callable[[], None]]:
    """Yield a function that this process must call at least every `seconds`, or be killed with those words."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(seconds), last_words]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as process:

        def show_life() -> None:
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(b".")

        try:
            yield show_life
        finally:
            process.kill()


def _watch(rank_pid: int, seconds: float, last_words: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # Slurm and torchrun send them to the rank's children too
        signal.signal(number, signal.SIG_IGN)
    quiet_seconds = 0.0  # counted in turns, so that a job that was suspended as a whole is not killed when it wakes
    while quiet_seconds < seconds:
        has_input, _, _ = select.select([_STDIN], [], [], _TURN_SECONDS)
        if not has_input:
            quiet_seconds += _TURN_SECONDS
        elif os.read(_STDIN, _READ_BYTES):
            quiet_seconds = 0.0
        else:  # the rank has ended
            return
    if os.getppid() == rank_pid:
        with suppress(OSError):
            print(f"error: {last_words}", file=sys.stderr)
        os.kill(rank_pid, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
