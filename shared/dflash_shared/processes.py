"""Running a function in child processes, and ending a process that hangs or has lost its parent.

A child is a new interpreter. That costs a few seconds of imports, but a fork would inherit the locks of the parent's
threads and a CUDA context that it could not use. `multiprocessing`'s spawn would run the caller's script again.
"""

import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, Self

import psutil

from dflash_shared.errors import DFlashError

_CHILD_PROGRAM = "import sys; from dflash_shared.processes import run_task; run_task(sys.argv[1], int(sys.argv[2]))"
_STDERR = 2
_POLL_SECONDS = 0.1

_task_folder: Path | None = None  # in a child, where the parent looks for its result or error


class WorkerLost(DFlashError):
    """A worker has died or hangs. Unlike other errors, this one may not happen again after a restart."""

    @property
    def what_happened(self) -> str:
        """The message without its fix, for a job that recovers by itself."""
        return str(self).rpartition("; ")[0]


class Task:
    """A function for child processes to call. Its pickle, and their results and errors, are in a private folder."""

    def __init__(self, work: Callable[[], Any], environment: Mapping[str, str]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="dflash-"))
        (self._folder / "work").write_bytes(pickle.dumps(work))
        self._modified = 0
        variables = {**environment, "PYTHONPATH": os.pathsep.join(sys.path)}
        assignments = [f"{name}={value}" for name, value in variables.items()]
        # Without -P, a file such as random.py in the working folder would be imported in place of Python's own.
        python = [sys.executable, "-P", "-c", _CHILD_PROGRAM]
        self.command = ["env", *assignments, *python, str(self._folder), str(os.getpid())]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self) -> subprocess.Popen[str]:
        """Start one child whose output goes to a pipe. It has its own session, so Ctrl-C reaches only the parent."""
        return subprocess.Popen(
            self.command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", start_new_session=True
        )

    def result(self) -> Any:
        """Return what the function returned in a child. Only one child should return something other than None."""
        file = self._folder / "result"
        return pickle.loads(file.read_bytes()) if file.exists() else None

    def take_errors(self) -> list[Exception]:
        """Return the errors that children have reported since the last call, oldest first."""
        errors = []
        for file in sorted(self._folder.glob("error-*")):
            errors.append(pickle.loads(file.read_bytes()))
            file.unlink()
        return errors

    def has_run_lately(self) -> bool:
        """Say whether any child has run Python code since the last call, which one that is frozen has not."""
        before, self._modified = self._modified, self._folder.stat().st_mtime_ns
        return self._modified != before

    def terminate(self) -> None:
        """Send SIGTERM to the children, and SIGCONT, without which a suspended one would not act on it."""
        for child in self._children():
            with suppress(psutil.Error):
                child.terminate()
                child.resume()

    def kill(self) -> None:
        """Kill the children and all that they have started."""
        for child in self._children():
            with suppress(psutil.Error):
                _kill([*child.children(recursive=True), child])

    def _children(self) -> Iterator[psutil.Process]:
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if str(self._folder) in child.cmdline():
                    yield child


def run_task(folder: str, parent_pid: int) -> None:
    """Call a `Task`'s function and report to the parent. This is all that a child process runs."""
    global _task_folder
    _task_folder = Path(folder)
    exit_when_orphaned(parent_pid)
    try:
        work = pickle.loads((_task_folder / "work").read_bytes())
        result = work()
    except (DFlashError, OSError) as error:
        end_now(error)
    except Exception:
        traceback.print_exc()  # a bug, or a fault of the device
        end_now()
    if result is not None:
        _report("result", result)


def _report(name: str, value: Any) -> None:
    assert _task_folder
    partial = _task_folder / f"partial-{threading.get_native_id()}"
    partial.write_bytes(pickle.dumps(value))
    partial.rename(_task_folder / name)


def end_now(error: Exception | None = None) -> NoReturn:
    """Report an error and exit with status 1, from any thread.

    This skips Python's clean-up, which could wait for a thread or a collective that never ends.
    """
    with suppress(OSError):
        if error and _task_folder:
            _report(f"error-{time.time_ns()}", error)
        elif error:
            os.write(_STDERR, f"error: {error}\n".encode())  # a hung thread may hold the lock of `sys.stderr`
    _kill(psutil.Process().children(recursive=True))
    os._exit(1)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            # Python's tracker deletes the others' shared memory once they have gone, and then ends by itself.
            if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                process.kill()


@cache  # a worker may ask again, and one watcher is enough
def exit_when_orphaned(parent_pid: int) -> None:
    """End this process when its parent does, even by SIGKILL. An orphan would hold on to its GPU and its locks."""
    owner = multiprocessing.parent_process()  # under a fork server, this is not the parent that the system knows

    def watch() -> None:
        while owner.is_alive() if owner else os.getppid() == parent_pid:
            if _task_folder:
                with suppress(OSError):
                    os.utime(_task_folder)  # for `has_run_lately`
            time.sleep(_POLL_SECONDS)
        if _task_folder:
            shutil.rmtree(_task_folder, ignore_errors=True)
        end_now()

    threading.Thread(target=watch, daemon=True).start()


def end_with_parent() -> None:
    """Make a `multiprocessing` worker end with its parent, and leave Ctrl-C to that."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_when_orphaned(os.getppid())


def how_it_ended(exit_status: int) -> str:
    """Return a clause such as "was killed by SIGKILL", to follow a process's name."""
    if exit_status < 0:
        return f"was killed by {signal.Signals(-exit_status).name}"
    return f"exited with status {exit_status}"


def worker_name(rank: int, pid: int | None = None) -> str:
    """Name a worker so that the user can find it. By default it is this process."""
    return f"worker {rank} (process {pid or os.getpid()} on {socket.gethostname()})"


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


@contextmanager
def repeating(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """During the block, call `action` in a thread, with a pause of `seconds` before each call."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            action()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        stop.set()
