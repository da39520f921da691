"""Starting, watching and stopping child processes, and finding out whether torchrun started this one.

Extraction's workers, training's ranks and a sweep's runs all start through `Children`. Each child is a new
interpreter. That costs it a few seconds of imports, but a fork would inherit the locks of the parent's threads
and a CUDA context that it could not use.

A socket joins the child to its parent. The work goes down it and the result or the error comes back. It closes
when either process ends, however it ends, which is how the other one finds out.
"""

import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn, Self

import psutil

from dflash_shared.errors import DFlashError

_CHILD_PROGRAM = "import sys; from dflash_shared.processes import child_main; child_main(int(sys.argv[1]))"
_STDERR = 2
_READ_BYTES = 1 << 16
_IDLE_SECONDS = 1.0  # the longest single wait for input
_EXIT_POLL_SECONDS = 0.01  # the same while a child is exiting, since no input says when it is gone


def launched_rank() -> tuple[int, int]:
    """Return this process's rank and the world size, as torchrun sets them. Without torchrun they are 0 and 1."""
    if "MASTER_ADDR" not in os.environ or "RANK" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))


def require_one_launcher(workers: int | None) -> None:
    """Refuse `--workers` under torchrun, since each of its processes would start workers of its own."""
    _, world_size = launched_rank()
    if workers and world_size > 1:
        raise DFlashError("under torchrun each process is one worker; set --nproc-per-node in place of --workers")


@dataclass(frozen=True)
class _Order:
    """The parent's one message to a child."""

    work: Callable[[], Any]
    threads: int | None


@dataclass(frozen=True)
class _Report:
    """A child's one message to its parent. A child that crashes sends none."""

    result: Any = None
    error: Exception | None = None


class Child:
    """One process that `Children` has started. `Children.wait` keeps its attributes up to date."""

    def __init__(
        self, process: subprocess.Popen[bytes], connection: Connection, on_line: Callable[[str], None] | None
    ) -> None:
        self.process = process
        self.status: int | None = None  # the exit status, or minus the signal that killed it; None while it runs
        self.result: Any = None  # what its work returned
        self.error: Exception | None = None  # the DFlashError or OSError that its work raised
        self.last_line = ""  # of its output, if that is relayed
        self._connection = connection
        self._on_line = on_line
        self._unfinished_line = b""

    def how_it_ended(self) -> str:
        """Return a clause such as "was killed by SIGKILL", to follow the child's name in a message."""
        assert self.status is not None
        if self.status < 0:
            return f"was killed by {signal.Signals(-self.status).name}"
        return f"exited with status {self.status}"

    def kill(self) -> None:
        """End it at once, even if it is stopped or stuck, together with the processes that it has started."""
        if self.process.poll() is None:  # until then, no other process can have its id
            descendants = _descendants(self.process.pid)
            self.process.kill()
            _kill(descendants)

    def open_channels(self) -> list[Any]:
        """Return the socket and the pipe of output, less those that are closed. With none left, it is exiting."""
        channels = [self._connection, self.process.stdout]
        return [channel for channel in channels if channel is not None and not channel.closed]

    def read(self, channel: Any) -> None:
        """Take in what is waiting on one of the channels."""
        if channel is self._connection:
            self._read_report()
        else:
            self._relay_output(channel)

    def _read_report(self) -> None:
        try:
            message = self._connection.recv_bytes()
        except (EOFError, OSError):
            self._connection.close()
            return
        report: _Report = pickle.loads(message)
        self.result = report.result
        self.error = report.error

    def _relay_output(self, pipe: Any) -> None:
        assert self._on_line is not None
        received = os.read(pipe.fileno(), _READ_BYTES)
        lines = (self._unfinished_line + received).splitlines(keepends=True)
        self._unfinished_line = b""
        if not received:
            pipe.close()
        elif not received.endswith(b"\n"):
            self._unfinished_line = lines.pop()
        for line in lines:
            self.last_line = line.decode(errors="replace").rstrip()
            self._on_line(self.last_line)


class Children:
    """A group of child processes. None outlives the `with` block, or this process if it is killed first."""

    def __init__(self) -> None:
        self.started: list[Child] = []
        self.errors: list[Exception] = []  # in order of arrival, since an earlier one may have caused a later one

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        running = self.running()
        for child in running:
            child.kill()
        for child in running:
            child.process.wait()
            for channel in child.open_channels():
                channel.close()

    def start(
        self,
        work: Callable[[], Any],
        *,
        environment: Mapping[str, str] | None = None,
        threads: int | None = None,
        on_line: Callable[[str], None] | None = None,
        descriptors: Sequence[int] = (),
    ) -> Child:
        """Call `work()` in a new process. It is pickled, so it must come from a module other than `__main__`.

        environment: variables to add to ours. They are set before the child imports anything.
        threads: how many threads torch may use there.
        on_line: is given each line that the child prints. Such a child is cut off from the terminal, so Ctrl-C
            reaches it only if the caller passes it on.
        descriptors: open files or sockets that the child inherits, under the same numbers.
        """
        order = pickle.dumps(_Order(work, threads))
        variables = {**os.environ, **(environment or {})}
        variables["PYTHONPATH"] = os.pathsep.join(sys.path)  # so that it finds the same modules
        our_end, their_end = multiprocessing.Pipe()
        with their_end:
            process = _new_process(their_end, variables, descriptors, detached=on_line is not None)
        child = Child(process, our_end, on_line)
        self.started.append(child)
        with suppress(ConnectionError):  # it has died already, which `wait` will find
            our_end.send_bytes(order)
        return child

    def running(self) -> list[Child]:
        """Return the children that `wait` has not yet seen end."""
        return [child for child in self.started if child.status is None]

    def wait(self, timeout: float | None = None) -> list[Child]:
        """Relay output and collect reports until a child ends or `timeout` seconds pass. Return those that ended."""
        running = self.running()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while running:
            is_any_exiting = any(not child.open_channels() for child in running)
            longest_wait = _EXIT_POLL_SECONDS if is_any_exiting else _IDLE_SECONDS
            had_input = self._read_channels(min(longest_wait, deadline - time.monotonic()))
            for child in running:
                # Only now has all that it sent been read. Freeing a GPU can keep it alive a while longer.
                if not child.open_channels():
                    child.status = child.process.poll()
            ended = [child for child in running if child.status is not None]
            if ended:
                return ended
            if not had_input and time.monotonic() >= deadline:
                break
        return []

    def _read_channels(self, timeout: float) -> bool:
        """Wait for input from any child and take it in. Return whether there was any."""
        owners = {}
        for child in self.running():
            for channel in child.open_channels():
                owners[channel] = child
        ready = wait(list(owners), max(0, timeout))
        for channel in ready:
            child = owners[channel]
            child.read(channel)
            if child.error and child.error not in self.errors:
                self.errors.append(child.error)
        return bool(ready)

    def ask_to_stop(self) -> None:
        """Send SIGTERM to every child. A signal handler may call this."""
        for child in self.running():
            child.process.terminate()
            child.process.send_signal(signal.SIGCONT)  # a stopped process would not act on it


def _new_process(
    connection: Connection, environment: dict[str, str], inherited: Sequence[int], detached: bool
) -> subprocess.Popen[bytes]:
    """Start an interpreter that runs `child_main` on this end of the socket."""
    descriptor = connection.fileno()
    return subprocess.Popen(
        # Without -P, a file such as random.py in the working folder would be imported in place of Python's own.
        [sys.executable, "-P", "-c", _CHILD_PROGRAM, str(descriptor)],
        env=environment,
        pass_fds=[descriptor, *inherited],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if detached else None,
        stderr=subprocess.STDOUT if detached else None,
        start_new_session=detached,
    )


def child_main(descriptor: int) -> None:
    """Carry out the parent's order and report back. This is all that a child process runs."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    os.set_inheritable(descriptor, False)  # a program that the work starts must not keep the socket open
    connection = Connection(descriptor)
    message = connection.recv_bytes()
    # The parent sends nothing more, so this returns only when it has gone. Unpickling does the slow imports.
    _exit_after(lambda: wait([connection]))
    try:
        order: _Order = pickle.loads(message)
        if order.threads:
            import torch

            torch.set_num_threads(order.threads)
        result = order.work()
    except (DFlashError, OSError) as error:
        connection.send_bytes(pickle.dumps(_Report(error=error)))
        _exit_at_once(1)
    except Exception:
        traceback.print_exc()  # a bug, and so the user should see where
        _exit_at_once(1)
    connection.send_bytes(pickle.dumps(_Report(result=result)))


def end_with_parent() -> None:
    """Make a worker of a `multiprocessing` pool end with its parent and ignore Ctrl-C, as `Children` do."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None
    _exit_after(parent.join)


def _exit_after(wait_for_parent: Callable[[], object]) -> None:
    def watch() -> None:
        wait_for_parent()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def end_now(error: str | None = None) -> NoReturn:
    """End this process and its descendants from any thread, for when the main thread is stuck and cannot.

    With an `error`, that is printed as a command would print it, and the exit status is 1.
    """
    if error:
        with suppress(OSError):
            os.write(_STDERR, f"error: {error}\n".encode())  # the stuck thread may hold the lock of `sys.stderr`
    _exit_at_once(1 if error else 0)


def _exit_at_once(status: int) -> NoReturn:
    """Skip Python's clean-up, which could wait for a collective that will never end."""
    with suppress(OSError):
        sys.stdout.flush()
    _kill(_descendants(os.getpid()))  # one that is stopped would not notice that its parent has gone
    os._exit(status)


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            # Python's tracker deletes the others' shared memory once they have gone, and then ends by itself.
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
